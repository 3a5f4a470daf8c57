"""A course, with one idea in each file. README.md, in this folder, gives the order."""

"""A 90-minute workshop. README.md is the handout; instructor.md has the run sheet."""

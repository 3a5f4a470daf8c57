"""The parsing, checking and storage that would bury a lesson's idea."""

"""The flags, one small model for each section of `--help`."""

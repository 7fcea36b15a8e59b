"""Run folders, and checkpoints that resume in any layout."""

"""What a task is, and what a run of it needs before any weights load."""

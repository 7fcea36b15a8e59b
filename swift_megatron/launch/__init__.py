"""Starts the ranks of a run with torchrun, joins a scheduler's tasks into one run, and reports their failures."""

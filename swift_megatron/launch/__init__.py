"""Starts the ranks of a run with torchrun, and reports their failures."""

"""The driver of a run: resuming, the loop over steps, and its log."""

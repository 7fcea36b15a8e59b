"""Schedules, optimizer and checkpoints."""

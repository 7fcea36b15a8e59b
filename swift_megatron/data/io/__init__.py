"""Finds dataset files and reads their rows."""

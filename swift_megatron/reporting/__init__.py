"""Logs, terminal output and reports."""

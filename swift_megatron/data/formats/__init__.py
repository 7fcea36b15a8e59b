"""Brings the row formats of ms-swift, TRL and others to one form."""

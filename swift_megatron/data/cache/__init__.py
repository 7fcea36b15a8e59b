"""Tokenised datasets on disk."""

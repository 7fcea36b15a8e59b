"""Packed attention, fused log-probs and other tensor operations."""

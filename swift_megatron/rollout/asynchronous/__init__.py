"""Rollouts that are sampled and rewarded ahead of the step that trains on them."""

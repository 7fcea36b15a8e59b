"""Plays multi-turn episodes with users' tools, environments and agents. It knows samplers only as `TurnSampler`."""

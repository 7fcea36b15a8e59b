"""Everything that exists only so that a CPU can train."""

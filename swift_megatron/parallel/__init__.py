"""Process groups, collectives and patches to Megatron."""

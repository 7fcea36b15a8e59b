"""Process groups, collectives and Megatron adaptations."""

"""The page that `megatron report` writes."""

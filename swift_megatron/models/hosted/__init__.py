"""transformers' own layers inside Megatron, for the model types that have no family."""

"""`megatron verify`: the same steps in the requested layout, on one rank and in transformers."""

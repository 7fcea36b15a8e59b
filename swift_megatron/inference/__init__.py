"""Uses a model without training it: `megatron infer` and `megatron eval`."""

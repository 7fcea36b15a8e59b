"""The `megatron` command."""

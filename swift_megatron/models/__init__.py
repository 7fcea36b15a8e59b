"""Hugging Face model families on Megatron-Core."""

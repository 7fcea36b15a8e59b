"""Maps Megatron's sharded parameters to full Hugging Face tensors."""

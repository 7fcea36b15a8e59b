"""From a step's samples to packed micro-batches."""

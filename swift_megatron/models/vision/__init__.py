"""transformers' vision towers, and the way of their features into a pack."""

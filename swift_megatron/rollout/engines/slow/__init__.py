"""Built-in samplers for models whose state our KV cache cannot hold. They draw the tokens that the fast one would."""

"""The samplers: the built-in one and vLLM."""

"""Carries the policy's weights to vLLM."""

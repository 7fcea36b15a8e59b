"""Samplers that draw completions from the policy."""

"""Agents that talk to the policy through OpenAI's API."""

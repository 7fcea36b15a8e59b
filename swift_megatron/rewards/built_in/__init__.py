"""The rewards that need no plugin."""

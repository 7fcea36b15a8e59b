"""From files to token samples, and from samples to the micro-batches of a step."""

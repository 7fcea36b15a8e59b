"""The default sampler: batched decoding on the trainer's own sharded weights."""

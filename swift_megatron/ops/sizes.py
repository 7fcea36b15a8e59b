"""How much the operations take at once, for each kind of device. The memory estimate reads this without torch."""

# Logits held at once. Matmuls of many tokens are the fastest: each also reads and writes the whole fp32 gradient.
CHUNK_ELEMENTS = {"cpu": 1 << 25, "cuda": 1 << 28}
# Vocabulary rows per matmul; None means the whole shard. A CPU is twice as fast while the block stays in its cache.
VOCAB_BLOCK_ROWS = {"cpu": 4096, "cuda": None}
# A divergence holds two models' logits, and on CUDA also their gradient.
DIVERGENCE_CHUNK_ELEMENTS = {"cpu": 1 << 24, "cuda": 1 << 26}

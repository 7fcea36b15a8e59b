"""How much the operations take at once, for each kind of device. The memory estimate reads this without torch."""

# Logits held at once. Products of many tokens are the fastest: each also reads and writes the whole fp32 gradient.
CHUNK_ELEMENTS = {"cpu": 1 << 25, "cuda": 1 << 28}
# Words in one product; None for all. A CPU multiplies twice as fast while the block stays in its cache.
BLOCK_WORDS = {"cpu": 4096, "cuda": None}

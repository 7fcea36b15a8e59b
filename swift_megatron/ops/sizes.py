"""How much the operations take at once, for each kind of device. The memory estimate reads this without torch."""

# Logits held at once. Products of many tokens are the fastest.
CHUNK_ELEMENTS = {"cpu": 1 << 25, "cuda": 1 << 27}
# Words in one product; None for all. A CPU multiplies twice as fast while the block stays in its cache.
BLOCK_WORDS = {"cpu": 4096, "cuda": None}

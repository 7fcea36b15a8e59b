"""A tied head for vLLM's CPU build, which samples with a packed copy that it renews only when the head is sent."""

from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from swift_megatron.models.files.tensor_files import write_tensors
from swift_megatron.rollout.engines.interface import PolicyWeights

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
# vLLM multiplies these by the embedding's own module, and refuses a head.
_TYPES_WITHOUT_A_HEAD = ("gemma2", "gemma3n_text")


def with_tied_head(weights: PolicyWeights, model_config: Any) -> PolicyWeights:
    names = {name for name, _, _ in weights.describe()}
    lacks_head = _EMBEDDING in names and _HEAD not in names and model_config.model_type not in _TYPES_WITHOUT_A_HEAD
    return _EmbeddingAsHead(weights) if lacks_head and getattr(model_config, "tie_word_embeddings", False) else weights


class _EmbeddingAsHead:
    def __init__(self, weights: PolicyWeights) -> None:
        self._weights = weights

    def describe(self) -> list[tuple[str, torch.dtype, tuple[int, ...]]]:
        return [(each, dtype, shape) for name, dtype, shape in self._weights.describe() for each in _names(name)]

    def stream(self) -> Iterator[tuple[str, torch.Tensor]]:
        return ((each, tensor) for name, tensor in self._weights.stream() for each in _names(name))

    def save(self, folder: Path) -> None:
        tensors = self.stream()
        if dist.get_rank() == 0:
            write_tensors(folder, "model", self.describe(), tensors)
        deque(tensors, maxlen=0)
        dist.barrier()


def _names(name: str) -> tuple[str, ...]:
    return (name, _HEAD) if name == _EMBEDDING else (name,)

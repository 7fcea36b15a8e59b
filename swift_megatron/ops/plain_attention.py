"""Attention written out in plain operators, for what no fused kernel computes: capped scores, or sinks under a mask."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from swift_megatron.ops.logprobs import soft_capped
from swift_megatron.ops.packing import Indices
from swift_megatron.utils.transfer import to_device

# Scores that exist at once. Backward computes them again, so none are kept.
_MOST_SCORES = 1 << 26


def visible_keys(
    queries: int, keys: int, window: int | None, device: torch.device, ahead: Indices | None = None
) -> Tensor:
    """[queries, keys] bool, for a span whose last query sees its last key. `ahead` counts each one's later keys."""
    if ahead is not None:
        own = np.arange(-queries, 0) + keys - ahead[-1]
        first, last = to_device(np.stack([own - (window or keys) + 1, own + ahead])[..., None], device)
        columns = torch.arange(keys, device=device)
        return (first <= columns) & (columns <= last)
    visible = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
    return visible if window is None else visible.triu(keys - queries - window + 1)


@dataclass(frozen=True)
class PlainAttention:
    scale: float
    window: int | None
    dropout: float
    softcap: float | None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
        """One span, a chunk of its queries at a time."""
        attend_chunk: Callable[..., Tensor] = self._chunk
        if torch.is_grad_enabled():
            attend_chunk = functools.partial(
                checkpoint,
                self._chunk,
                use_reentrant=False,
                preserve_rng_state=self.dropout > 0,
                determinism_check="none",
            )
        outputs, seen = [], len(key) - len(query)
        for chunk in query.split(max(1, _MOST_SCORES // (query.shape[1] * len(key)))):
            seen += len(chunk)
            outputs.append(attend_chunk(chunk, key[:seen], value[:seen], sinks))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _chunk(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
        by_group = query.unflatten(1, (key.shape[1], -1))
        scores = soft_capped(torch.einsum("qghd,kgd->ghqk", by_group.float() * self.scale, key.float()), self.softcap)
        scores = scores.masked_fill(~visible_keys(len(query), len(key), self.window, query.device), -torch.inf)
        if sinks is None:
            weights = scores.softmax(3)
        else:
            column = sinks.float().view(key.shape[1], -1, 1, 1).expand(-1, -1, len(query), 1)
            weights = torch.cat([scores, column], dim=3).softmax(3)[..., :-1]
        weights = F.dropout(weights, self.dropout)
        return torch.einsum("ghqk,kgd->qghd", weights, value.float()).flatten(1, 2).to(query.dtype)

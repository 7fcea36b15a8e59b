"""Megatron's router, with a bias that no other layer need have, and with DeepSeek's sigmoid routing."""

from typing import Any

import torch
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn

from swift_megatron.utils.compiled import compiled_on_cuda


class Router(TopKRouter):
    def __init__(self, config: TransformerConfig, *, bias: bool, **built: Any) -> None:
        super().__init__(config, **built)
        self.bias = nn.Parameter(torch.empty(self.num_experts, dtype=config.params_dtype)) if bias else None
        if self.bias is not None:
            vars(self.bias)["sequence_parallel"] = config.sequence_parallel


class SigmoidRouter(Router):
    """Routes as transformers does.

    Megatron's own routing ranks a group by another number of its experts, always normalises, and moves the bias.
    """

    expert_bias: Tensor

    def __init__(
        self, config: TransformerConfig, *, groups: int, top_groups: int, scale: float, normalise: bool, **built: Any
    ) -> None:
        super().__init__(config, **built)
        self.groups, self.top_groups, self.scale, self.normalise = groups, top_groups, scale, normalise
        del self.expert_bias
        # Published biases differ from each other by less than bf16 can tell.
        self.expert_bias = nn.Buffer(torch.empty(self.num_experts, dtype=torch.float32))

    def routing(self, logits: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """[t, experts] weights, which are 0 where not chosen, and the choices."""
        scores = logits.flatten(0, -2).sigmoid()
        ranking = scores.detach() + self.expert_bias
        if self.top_groups < self.groups:
            ranking = _within_best_groups(ranking, self.groups, self.top_groups)
        chosen = best_of(ranking, self.topk)
        return _weights(scores, chosen, self.scale, self.normalise), chosen


def best_of(scores: Tensor, count: int) -> Tensor:
    """True at the `count` highest of each row."""
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(1, scores.topk(count, sorted=False).indices, True)


def _within_best_groups(ranking: Tensor, groups: int, top_groups: int) -> Tensor:
    """A group is as good as its two best experts together."""
    grouped = ranking.unflatten(1, (groups, -1))
    kept = best_of(grouped.topk(2).values.sum(-1), top_groups)
    return torch.where(kept[:, :, None], grouped, -torch.inf).flatten(1)


@compiled_on_cuda
def _weights(scores: Tensor, chosen: Tensor, scale: float, normalise: bool) -> Tensor:
    weights = scores * chosen
    return (weights / (weights.sum(-1, keepdim=True) + 1e-20) if normalise else weights) * scale

"""Megatron's router, with a bias that no other layer need have, and with DeepSeek's sigmoid routing."""

from typing import Any

import torch
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn

from swift_megatron.models.layers.expert_choices import ExpertChoices
from swift_megatron.utils.compiled import compiled_on_cuda


class Router(TopKRouter):
    # Those of the pass that is running, under router replay.
    choices: ExpertChoices | None = None

    def __init__(self, config: TransformerConfig, *, bias: bool, **built: Any) -> None:
        super().__init__(config, **built)
        self.bias = nn.Parameter(torch.empty(self.num_experts, dtype=config.params_dtype)) if bias else None
        if self.bias is not None:
            vars(self.bias)["sequence_parallel"] = config.sequence_parallel

    def routing(self, logits: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """[t, experts] weights, which are 0 where not chosen, and the choices."""
        probs, chosen = self.route_freely(logits, *args, **kwargs)
        choices, self.choices = self.choices, None
        return choices.route(self, logits, probs, chosen) if choices else (probs, chosen)

    def route_freely(self, logits: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return super().routing(logits, *args, **kwargs)

    def weights_of(self, logits: Tensor, chosen: Tensor) -> Tensor:
        """[t, experts] weights for any choice of experts."""
        if self.config.moe_router_pre_softmax:
            return logits.softmax(-1) * chosen
        return torch.where(chosen, logits, -torch.inf).softmax(-1)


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

    def route_freely(self, logits: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        scores = logits.flatten(0, -2).sigmoid()
        ranking = scores.detach() + self.expert_bias
        if self.top_groups < self.groups:
            ranking = _within_best_groups(ranking, self.groups, self.top_groups)
        chosen = best_of(ranking, self.topk)
        return _weights(scores, chosen, self.scale, self.normalise), chosen

    def weights_of(self, logits: Tensor, chosen: Tensor) -> Tensor:
        return _weights(logits.sigmoid(), chosen, self.scale, self.normalise)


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

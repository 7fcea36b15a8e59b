"""The balance and z losses of a mixture of experts, defined for each sequence so that no layout changes them.

Megatron's own balance loss is taken over a micro-batch, and so changes with its size and with packing.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from torch import Tensor, nn

from swift_megatron.models.layers.router import SigmoidRouter, best_of
from swift_megatron.utils.metrics import Metric, MetricWindow


@dataclass(frozen=True)
class RoutedTokens:
    """Which sequences the tokens that reach this rank's routers belong to.

    Attributes:
        segments: [t] segment of each token.
        membership: [sequences, segments], 1 where a sequence holds a segment. Padding is in none.
        metrics: Receives the losses' values.
    """

    segments: Tensor
    membership: Tensor
    metrics: MetricWindow


class RouterLosses:
    """Hooks on one layer. The gradient is that of a sum over tokens; the step divides it by its token count."""

    def __init__(self, layer: nn.Module, router: Any, balance_coefficient: float, z_coefficient: float) -> None:
        self.balance_coefficient, self.z_coefficient = balance_coefficient, z_coefficient
        self.tokens: RoutedTokens | None = None
        layer.register_forward_pre_hook(self._note_tokens, with_kwargs=True)
        self.group, self.sigmoid, self.top_k = router.tp_cp_group, isinstance(router, SigmoidRouter), router.topk
        router.routing = functools.partial(self._route, router.routing)

    def _note_tokens(self, layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self.tokens = kwargs["packed_seq_params"].routing

    def _route(self, route: Callable[..., Any], logits: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        tokens, (probs, chosen) = self.tokens, route(logits, *args, **kwargs)
        if tokens is None or not torch.is_grad_enabled():
            return probs, chosen
        logits = logits.flatten(0, -2).float()
        # A shared prompt counts once for each sequence that holds it.
        copies = tokens.membership.sum(0)[tokens.segments]
        terms = {}
        if self.balance_coefficient:
            if self.sigmoid:
                # DeepSeek-V3's sequence-wise loss: the scores sum to 1, and neither bias nor groups take part.
                scores, best = nn.functional.logsigmoid(logits).softmax(-1), best_of(logits.detach(), self.top_k)
            else:
                scores, best = logits.softmax(-1), chosen
            counts = logits.new_zeros(tokens.membership.shape[1], logits.shape[1])
            counts.index_add_(0, tokens.segments, best.float())
            if self.group.size() > 1:
                dist.all_reduce(counts, group=self.group)
            shares = nn.functional.normalize(tokens.membership @ counts, p=1, dim=1)
            pressure = (tokens.membership.t() @ shares)[tokens.segments]
            balance = logits.shape[1] * (scores * pressure).sum()
            terms["load_balancing_loss"] = self.balance_coefficient, balance
        if self.z_coefficient:
            terms["z_loss"] = self.z_coefficient, (logits.logsumexp(-1).square() * copies).sum()
        count = copies.sum(dtype=torch.float64)
        tokens.metrics.add({name: Metric("mean", term.detach().double(), count) for name, (_, term) in terms.items()})
        return MoEAuxLossAutoScaler.apply(probs, sum(weight * term for weight, term in terms.values())), chosen

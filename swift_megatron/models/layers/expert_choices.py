"""What a forward pass does with its routers' choices: note them, or put others in their place."""

from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from swift_megatron.utils.metrics import Metric, MetricWindow

MISMATCH = "router_replay/mismatch"


class ExpertChoices(Protocol):
    """It belongs to one chunk's pass over one batch, so a recomputed layer meets it again."""

    def route(self, router: Any, logits: Tensor, probs: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """The [t, experts] weights and choices to dispatch by, given the router's own."""


def hand_choices_to_router(layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    """A layer's forward pre-hook."""
    layer.get_submodule("mlp.router").__dict__["choices"] = kwargs["packed_seq_params"].choices


@dataclass
class RecordedChoices:
    """Attributes:
    layers: [t, top-k] indices of each layer so far.
    """

    dtype: torch.dtype
    layers: list[Tensor] = field(default_factory=list)

    def route(self, router: Any, logits: Tensor, probs: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        # Unlike `nonzero`, this has a shape that the host knows, so a CUDA graph can hold it.
        indices = chosen.float().topk(router.topk, sorted=False).indices
        self.layers.append(indices.to(self.dtype))
        return probs, chosen

    @classmethod
    def of(cls, dtype: np.dtype[Any]) -> "RecordedChoices":
        return cls(getattr(torch, dtype.name))

    def stacked(self) -> Tensor:
        return torch.stack(self.layers, 1)


@dataclass
class ReplayedChoices:
    """Attributes:
    indices: [t, top-k] for each layer, by Megatron's layer number.
    copies: [t] how many sequences give the token its experts. With none, as on padding, it is routed freely.
    metrics: Receives how often the router would have chosen otherwise.
    """

    indices: dict[int, Tensor]
    copies: Tensor
    metrics: MetricWindow | None
    _counted: set[int] = field(default_factory=set)

    def route(self, router: Any, logits: Tensor, probs: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        given = torch.zeros_like(chosen).scatter_(1, self.indices[router.layer_number].long(), True)
        replayed = torch.where(self.copies[:, None] > 0, given, chosen)
        if self.metrics is not None and router.layer_number not in self._counted:
            self._counted.add(router.layer_number)
            differing = (self.copies * (replayed != chosen).any(1)).sum(dtype=torch.float64)
            self.metrics.add({MISMATCH: Metric("mean", differing, self.copies.sum(dtype=torch.float64))})
        return router.weights_of(logits.flatten(0, -2), replayed), replayed

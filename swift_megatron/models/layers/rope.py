"""The frequencies of a rotary embedding."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rope:
    """A module that has one as its `rope` can turn heads with `ForwardPass.rotate`.

    Attributes:
        layer_type: The layer's key in the config's `rope_parameters`, or None if those serve every layer.
        head_dim: The channels of a head, of which the config's `partial_rotary_factor` may leave the last ones still.
        interleaved: Whether neighbouring channels form the pairs, not channels that are half the turned part apart.
    """

    layer_type: str | None
    head_dim: int
    interleaved: bool = False

    def frequencies(self, config: Any, device: torch.device) -> tuple[Tensor, float]:
        """[pairs] fp32 frequencies, and the factor on their sines and cosines.

        Where they depend on a sequence's length, they are those of every sequence within `ModelSpec.length_limit`.
        """
        settings = config.rope_parameters[self.layer_type] if self.layer_type else config.rope_parameters
        if settings.get("rope_type", "default") == "default":
            turned = int(self.head_dim * settings.get("partial_rotary_factor", 1))
            exponents = torch.arange(0, turned, 2, dtype=torch.float32) / turned
            return (1.0 / settings["rope_theta"] ** exponents).to(device), 1.0
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        frequencies, scale = ROPE_INIT_FUNCTIONS[settings["rope_type"]](config, layer_type=self.layer_type)
        return frequencies.float().to(device), float(scale)

"""The frequencies of a rotary embedding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from swift_megatron.ops.packing import Segment, first_positions, prefixes_of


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

    def frequencies(self, config: Any, device: torch.device, length: int = 0) -> tuple[Tensor, float]:
        """[pairs] fp32 frequencies for a sequence of `length` tokens, and the factor on their sines and cosines."""
        settings = config.rope_parameters[self.layer_type] if self.layer_type else config.rope_parameters
        if settings.get("rope_type", "default") == "default":
            turned = int(self.head_dim * settings.get("partial_rotary_factor", 1))
            exponents = torch.arange(0, turned, 2, dtype=torch.float32) / turned
            return (1.0 / settings["rope_theta"] ** exponents).to(device), 1.0
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        compute = ROPE_INIT_FUNCTIONS[settings["rope_type"]]
        frequencies, scale = compute(
            config, seq_len=torch.tensor(length) if length else None, layer_type=self.layer_type
        )
        return frequencies.float().to(device), float(scale)

    def frequencies_by_segment(self, config: Any, pack: Sequence[Segment], unread: int) -> Tensor | None:
        """[segments, pairs] on the host, for sequences that go on for `unread` tokens behind those in the pack.

        None if sequences that share a segment need different ones.
        """
        found: dict[int, Tensor] = {}
        inner = {segment.prefix for segment in pack}
        for index, (segment, first) in enumerate(zip(pack, first_positions(pack), strict=True)):
            if index not in inner:
                own = self.frequencies(config, torch.device("cpu"), first + segment.length + unread)[0]
                if not all(found.setdefault(each, own).equal(own) for each in (*prefixes_of(pack, index), index)):
                    return None
        return torch.stack([found[index] for index in range(len(pack))])

"""Multi-token-prediction (MTP) layers: what they are made of, and the names under which a family publishes them."""

import dataclasses
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from swift_megatron.models.blocks.base import ActivationSettings, WeightMap
from swift_megatron.models.blocks.layer import Layer
from swift_megatron.models.blocks.norm import Norm

# What the input embeddings are called while they travel beside the hidden states.
EMBEDDED = "mtp_embeddings"


class MtpNames(NamedTuple):
    """A pattern's `{}` is a layer's number.

    Attributes:
        joint: The pattern of the module around a layer, with the next four. Without a number, all layers share it.
        copies: That module's own copies of the embedding and the head, if it stores any.
    """

    layer: str
    joint: str
    enorm: str
    hnorm: str
    eh_proj: str
    final_layernorm: str
    copies: tuple[str, ...] = ()


DEEPSEEK_NAMES = MtpNames(
    "model.layers.{}",
    "model.layers.{}",
    *("enorm", "hnorm", "eh_proj", "shared_head.norm"),
    copies=("embed_tokens", "shared_head.head"),
)
QWEN_NAMES = MtpNames("mtp.layers.{}", "mtp", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")


@dataclass(frozen=True, kw_only=True)
class MultiTokenPrediction:
    """A family describes it with no depths, and a run that trains it sets them.

    Attributes:
        layer, norm: What each layer and each norm around it is like.
        first: The number of the first layer.
        count_key: The config's key for how many layers are stored.
        shared: Whether one layer serves every depth.
    """

    layer: Layer
    norm: Norm
    names: MtpNames
    first: int = 0
    count_key: str = "num_nextn_predict_layers"
    depths: int = 0
    shared: bool = False

    @property
    def layers(self) -> list[str]:
        count = min(self.depths, 1) if self.shared else self.depths
        return [self.names.layer.format(self.first + index) for index in range(count)]

    @property
    def joints(self) -> list[str]:
        return list(dict.fromkeys(self.names.joint.format(self.first + index) for index in range(len(self.layers))))

    def weights(self) -> Iterator[WeightMap]:
        names, size = self.names, self.norm.size
        for index, joint in enumerate(self.joints):
            path = f"mtp_block.joints.{index}"
            for own in ("enorm", "hnorm", "final_layernorm"):
                norm = dataclasses.replace(self.norm, name=f"{joint}.{getattr(names, own)}")
                yield from norm.weights_at(f"{path}.{own}")
            yield WeightMap(f"{path}.eh_proj.weight", {f"{joint}.{names.eh_proj}.weight": (size, 2 * size)}, "linear")
        for index, name in enumerate(self.layers):
            yield from dataclasses.replace(self.layer, name=name).weights_at(f"mtp_block.layers.{index}")

    def layers_needed(self, tensor: str) -> int:
        """How many layers a model must have to hold this tensor; 0 for one of the main model's."""
        if numbered := re.match(re.escape(self.names.layer.removesuffix("{}")) + r"(\d+)\.", tensor):
            return max(0, int(numbered[1]) - self.first + 1)
        return int(tensor.startswith(f"{self.names.joint}."))

    def flops(self) -> tuple[int, int]:
        """Of all depths, without the head: for each token, and for each pair of a query and a key."""
        per_token, per_pair = self.layer.flops()
        return self.depths * (per_token + 4 * self.norm.size**2), self.depths * per_pair

    def saved_activations(self, settings: ActivationSettings) -> float:
        """Three norms and the projection's input, which is twice as wide, beside each depth's layer."""
        plain = dataclasses.replace(settings, selective=False)
        return self.depths * (5 * self.norm.saved_activations(plain) + self.layer.saved_activations(plain))

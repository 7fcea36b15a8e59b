"""Gemma 4's per-layer embeddings: a small input of its own for each layer, and the gate through which it enters."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from swift_megatron.models.blocks.base import ActivationSettings, Block, WeightMap
from swift_megatron.models.blocks.norm import Norm


def input_name(layer: int) -> str:
    return f"input of layer {layer}"


@dataclass(frozen=True, kw_only=True)
class PerLayerEmbedding(Block):
    """Makes every layer's input, on the first stage, from a second embedding and a projection of the first."""

    name: str = "model"
    hidden_size: int
    vocab_size: int
    num_layers: int
    norm: Norm

    def carried(self) -> dict[str, int]:
        return {input_name(layer): self.norm.size for layer in range(self.num_layers)}

    def module_spec(self, backend: Any) -> Any:
        from megatron.core.transformer.spec_utils import ModuleSpec

        from swift_megatron.models.layers.per_layer_inputs import PerLayerInputs

        return ModuleSpec(PerLayerInputs, {"block": self})

    def weights(self) -> Iterator[WeightMap]:
        width = self.num_layers * self.norm.size
        table = {"embed_tokens_per_layer.weight": (self.vocab_size, width)}
        yield WeightMap("word_embeddings.weight", table, "embedding", "vocabulary")
        yield WeightMap("projection.weight", {"per_layer_model_projection.weight": (width, self.hidden_size)}, "linear")
        yield from self.norm.weights_at("norm")

    def flops(self) -> tuple[int, int]:
        return 2 * self.hidden_size * self.num_layers * self.norm.size, 0

    def saved_activations(self, settings: ActivationSettings) -> float:
        return self.num_layers * self.norm.size / settings.sequence_shards


@dataclass(frozen=True, kw_only=True)
class PerLayerGate(Block):
    """Gates a layer's input by the hidden states and projects it to their size. Each TP rank holds all of it."""

    name: str = ""
    hidden_size: int
    size: int

    def module_spec(self, backend: Any) -> Any:
        from megatron.core.transformer.spec_utils import ModuleSpec

        from swift_megatron.models.layers.per_layer_inputs import InputGate

        return ModuleSpec(InputGate, {"size": self.size})

    def weights(self) -> Iterator[WeightMap]:
        yield WeightMap("gate.weight", {"per_layer_input_gate.weight": (self.size, self.hidden_size)}, "linear")
        yield WeightMap("projection.weight", {"per_layer_projection.weight": (self.hidden_size, self.size)}, "linear")

    def flops(self) -> tuple[int, int]:
        return 4 * self.hidden_size * self.size, 0

    def saved_activations(self, settings: ActivationSettings) -> float:
        inputs = settings.linear_input(self.hidden_size, 1) + settings.linear_input(self.size, 1)
        return (inputs + 2 * self.size) / settings.sequence_shards

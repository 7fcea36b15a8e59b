"""Gemma 4's decoder layer, whose output is scaled, and the experts that it may have beside its MLP."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from swift_megatron.models.blocks.base import ActivationSettings, Block, WeightMap
from swift_megatron.models.blocks.layer import Layer
from swift_megatron.models.blocks.mlp import MLP
from swift_megatron.models.blocks.moe import MoE


@dataclass(frozen=True, kw_only=True)
class ScaledLayer(Layer):
    """With a `dense_mlp`, `mlp` is a `ResidualRoutedMoE`, and `post_mlp_layernorm` reads the sum of the two.

    Attributes:
        input_name: That of the per-layer input, which enters through `input_gate` after the MLP.
    """

    pre_dense_mlp_layernorm: Block | None = None
    dense_mlp: "SecondMLP | None" = None
    post_dense_mlp_layernorm: Block | None = None
    post_experts_layernorm: Block | None = None
    input_name: str | None = None
    input_gate: Block | None = None
    post_input_gate_layernorm: Block | None = None

    def module_spec(self, backend: Any) -> Any:
        from swift_megatron.models.layers.scaled_layer import ScaledDecoderLayer

        spec = super().module_spec(backend)
        params = spec.params | {"input_name": self.input_name}
        return dataclasses.replace(spec, module=ScaledDecoderLayer, params=params)

    def weights(self) -> Iterator[WeightMap]:
        yield WeightMap("layer_scalar", {"layer_scalar": (1,)}, "norm", buffer=True)
        for each in super().weights():
            # The tensors of a block without a name lie directly in the layer.
            yield dataclasses.replace(each, shapes={name.lstrip("."): shape for name, shape in each.shapes.items()})


class SecondMLP(MLP):
    """Megatron's layer builds only one MLP, so this one is built from its parts."""

    def module_spec(self, backend: Any) -> Any:
        from megatron.core.transformer import mlp
        from megatron.core.transformer.spec_utils import ModuleSpec

        parts = mlp.MLPSubmodules(
            linear_fc1=backend.column_parallel_linear(),
            activation_func=backend.activation_func(),
            linear_fc2=backend.row_parallel_linear(),
        )
        return ModuleSpec(mlp.MLP, {"ffn_hidden_size": self.ffn_hidden_size}, parts)


@dataclass(frozen=True, kw_only=True)
class ResidualRoutedMoE(MoE):
    """Its router reads the residual through a norm with this `eps`, and has a trained factor for each expert."""

    name: str = ""
    router_name: str = "router.proj"
    eps: float

    def router_spec(self) -> Any:
        from megatron.core.transformer.spec_utils import ModuleSpec

        from swift_megatron.models.layers.scaled_layer import ResidualRouter

        return ModuleSpec(ResidualRouter, {"epsilon": self.eps})

    def weights(self) -> Iterator[WeightMap]:
        router, *experts = super().weights()
        yield router
        for name, size in (("router.scale", self.hidden_size), ("router.per_expert_scale", self.num_experts)):
            yield WeightMap(name, {name: (size,)}, "gate")
        yield from experts

    def saved_activations(self, settings: ActivationSettings) -> float:
        return super().saved_activations(settings) + self.hidden_size / settings.sequence_shards

"""The gated MLP."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from swift_megatron.models.blocks.base import TP, ActivationSettings, Block, Divided, Kind, Split, WeightMap

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True, kw_only=True)
class MLP(Block):
    """Attributes:
    activation: "gelu" is the tanh approximation, as in Megatron's fused kernels.
    fused_gate_up: Whether the files hold one `gate_up_proj`.
    """

    name: str = "mlp"
    hidden_size: int
    ffn_hidden_size: int
    activation: Literal["silu", "gelu"] = "silu"
    bias: bool = False
    fused_gate_up: bool = False

    def module_spec(self, backend: Any) -> Any:
        from megatron.core.models.gpt.gpt_layer_specs import get_mlp_module_spec_for_backend

        return get_mlp_module_spec_for_backend(backend=backend, use_te_activation_func=True)

    def config_options(self) -> dict[str, Any]:
        import torch.nn.functional as F

        options = {"ffn_hidden_size": self.ffn_hidden_size, "activation_func": getattr(F, self.activation)}
        return options | ({"add_bias_linear": True} if self.bias else {})

    def weights(self) -> Iterator[WeightMap]:
        width = self.ffn_hidden_size
        first, second = mlp_weights("", PROJECTIONS, self.hidden_size, width)
        if self.fused_gate_up:
            shapes = {"gate_up_proj.weight": (2 * width, self.hidden_size)}
            first = dataclasses.replace(first, shapes=shapes, sections=(width, width))
        for weight in (first, second):
            yield weight
            if self.bias:
                yield bias_of(weight)

    def divided(self) -> list[Divided]:
        return [(TP, self.ffn_hidden_size, "MLP channels")]

    def flops(self) -> tuple[int, int]:
        return 6 * self.hidden_size * self.ffn_hidden_size, 0

    def saved_activations(self, settings: ActivationSettings) -> float:
        inputs, width = self.hidden_size / settings.sequence_shards, self.ffn_hidden_size / settings.tp
        return saved_by_mlp(settings, inputs, width, recomputable=(True, True))


def mlp_weights(path: str, names: Sequence[str], hidden: int, width: int, experts: int = 0) -> Iterator[WeightMap]:
    gate, up, down = (f"{name}.weight" for name in names)
    kind: Kind = "expert" if experts else "linear"
    yield WeightMap(f"{path}linear_fc1.weight", dict.fromkeys((gate, up), (width, hidden)), kind, "rows", 0, experts)
    yield WeightMap(f"{path}linear_fc2.weight", {down: (hidden, width)}, kind, "columns", 0, experts)


def bias_of(weight: WeightMap) -> WeightMap:
    """The bias that goes with a linear layer's weight."""
    shapes = {name.removesuffix("weight") + "bias": shape[:1] for name, shape in weight.shapes.items()}
    split: Split = "whole" if weight.split == "columns" else weight.split
    return dataclasses.replace(weight, path=weight.path.removesuffix("weight") + "bias", shapes=shapes, split=split)


def saved_by_mlp(
    settings: ActivationSettings, inputs: float, width: float, recomputable: tuple[bool, bool] = (False, False)
) -> float:
    """The inputs of the first projection, of the activation and of the second projection."""
    first = settings.linear_input(inputs, 2, recomputable=recomputable[0])
    return first + 2 * width + settings.linear_input(width, 1, recomputable=recomputable[1])

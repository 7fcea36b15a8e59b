"""The gated MLP, and a mixture of experts that are such MLPs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from swift_megatron.models.blocks.base import TP, ActivationSettings, Block, Divided, Kind, WeightMap

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True, kw_only=True)
class MLP(Block):
    """The `activation` "gelu" is the tanh approximation, as in Megatron's fused kernels."""

    name: str = "mlp"
    hidden_size: int
    ffn_hidden_size: int
    activation: Literal["silu", "gelu"] = "silu"

    def module_spec(self, backend: Any) -> Any:
        from megatron.core.models.gpt.gpt_layer_specs import get_mlp_module_spec_for_backend

        return get_mlp_module_spec_for_backend(backend=backend, use_te_activation_func=True)

    def config_options(self) -> dict[str, Any]:
        import torch.nn.functional as F

        return {"ffn_hidden_size": self.ffn_hidden_size, "activation_func": getattr(F, self.activation)}

    def weights(self) -> Iterator[WeightMap]:
        return _weights("", PROJECTIONS, self.hidden_size, self.ffn_hidden_size)

    def divided(self) -> list[Divided]:
        return [(TP, self.ffn_hidden_size, "MLP channels")]

    def flops(self) -> tuple[int, int]:
        return 6 * self.hidden_size * self.ffn_hidden_size, 0

    def saved_activations(self, settings: ActivationSettings) -> float:
        inputs, width = self.hidden_size / settings.sequence_shards, self.ffn_hidden_size / settings.tp
        return _saved(settings, inputs, width, recomputable=(True, True))


@dataclass(frozen=True, kw_only=True)
class MoE(Block):
    """SwiGLU experts behind a softmax router.

    Attributes:
        shared_ffn_hidden_size: That of a shared expert with a sigmoid gate, or 0 for none.
        projections: The names of an expert's gate, up and down projections.
    """

    name: str = "mlp"
    hidden_size: int
    num_experts: int
    top_k: int
    ffn_hidden_size: int
    shared_ffn_hidden_size: int = 0
    normalise_top_k: bool = True
    projections: tuple[str, str, str] = PROJECTIONS

    def module_spec(self, backend: Any) -> Any:
        from megatron.core.models.gpt.gpt_layer_specs import get_mlp_module_spec_for_backend

        return get_mlp_module_spec_for_backend(backend=backend, num_experts=self.num_experts, moe_grouped_gemm=False)

    def config_options(self) -> dict[str, Any]:
        import torch.nn.functional as F

        return {
            "activation_func": F.silu,
            "num_moe_experts": self.num_experts,
            "moe_router_topk": self.top_k,
            "moe_ffn_hidden_size": self.ffn_hidden_size,
            # Softmax over the chosen experts equals softmax over all of them, renormalised.
            "moe_router_pre_softmax": not self.normalise_top_k,
            "moe_router_dtype": "fp32",
            "moe_router_load_balancing_type": "none",
            "moe_shared_expert_intermediate_size": self.shared_ffn_hidden_size or None,
            "moe_shared_expert_gate": bool(self.shared_ffn_hidden_size),
        }

    def weights(self) -> Iterator[WeightMap]:
        yield WeightMap("router.weight", {"gate.weight": (self.num_experts, self.hidden_size)}, "router")
        names = [f"experts.{{expert}}.{name}" for name in self.projections]
        yield from _weights("experts.", names, self.hidden_size, self.ffn_hidden_size, self.num_experts)
        if self.shared_ffn_hidden_size:
            yield WeightMap("shared_experts.gate_weight", {"shared_expert_gate.weight": (1, self.hidden_size)}, "gate")
            names = [f"shared_expert.{name}" for name in PROJECTIONS]
            yield from _weights("shared_experts.", names, self.hidden_size, self.shared_ffn_hidden_size)

    def divided(self) -> Iterator[Divided]:
        yield "expert_model_parallel_size", self.num_experts, "experts"
        yield "expert_tensor_parallel_size", self.ffn_hidden_size, "expert channels"
        yield TP, self.shared_ffn_hidden_size, "shared expert channels"

    def flops(self) -> tuple[int, int]:
        width = self.top_k * self.ffn_hidden_size + self.shared_ffn_hidden_size
        return 2 * self.hidden_size * (3 * width + self.num_experts), 0

    def saved_activations(self, settings: ActivationSettings) -> float:
        inputs, width = self.hidden_size / settings.sequence_shards, self.shared_ffn_hidden_size / settings.tp
        expert = _saved(settings, settings.etp * self.hidden_size, self.ffn_hidden_size) + self.hidden_size
        shared = _saved(settings, inputs, width, recomputable=(True, False))
        return shared + expert * self.top_k / settings.sequence_shards


def _weights(path: str, names: Sequence[str], hidden: int, width: int, experts: int = 0) -> Iterator[WeightMap]:
    gate, up, down = (f"{name}.weight" for name in names)
    kind: Kind = "expert" if experts else "linear"
    yield WeightMap(f"{path}linear_fc1.weight", dict.fromkeys((gate, up), (width, hidden)), kind, "rows", 0, experts)
    yield WeightMap(f"{path}linear_fc2.weight", {down: (hidden, width)}, kind, "columns", 0, experts)


def _saved(
    settings: ActivationSettings, inputs: float, width: float, recomputable: tuple[bool, bool] = (False, False)
) -> float:
    """The inputs of the first projection, of the activation and of the second projection."""
    first = settings.linear_input(inputs, 2, recomputable=recomputable[0])
    return first + 2 * width + settings.linear_input(width, 1, recomputable=recomputable[1])

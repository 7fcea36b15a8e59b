"""A mixture of experts, on Megatron's MoE layer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from swift_megatron.models.blocks.base import TP, ActivationSettings, Block, Divided, WeightMap
from swift_megatron.models.blocks.mlp import PROJECTIONS, bias_of, mlp_weights, saved_by_mlp


class ClampedSwiGLU(NamedTuple):
    """`gate * sigmoid(alpha * gate) * (up + 1)`, with gates capped at `limit` and ups kept within it."""

    alpha: float
    limit: float


@dataclass(frozen=True, kw_only=True)
class SigmoidRouting:
    """DeepSeek-V3's router: sigmoid scores, and a frozen fp32 bias that takes part only in the choice of experts.

    Attributes:
        groups: The experts form this many, and a token chooses within its best `top_groups`.
        scale: The factor on the chosen experts' weights.
        bias_name: The bias's name within the block.
    """

    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    bias_name: str = "gate.e_score_correction_bias"


@dataclass(frozen=True, kw_only=True)
class MoE(Block):
    """Gated MLPs behind a router.

    Attributes:
        activation: "gelu" is the tanh approximation. A clamp applies to the routed experts alone.
        bias: Whether the router's logits and the routed experts' projections have one.
        sigmoid: None for a softmax router.
        shared_ffn_hidden_size: That of a shared expert, or 0 for none.
        shared_gate: Whether a sigmoid gate scales the shared expert, which is then named in the singular.
        projections: The names of an expert's gate, up and down projections.
    """

    name: str = "mlp"
    hidden_size: int
    num_experts: int
    top_k: int
    ffn_hidden_size: int
    activation: Literal["silu", "gelu"] | ClampedSwiGLU = "silu"
    bias: bool = False
    sigmoid: SigmoidRouting | None = None
    shared_ffn_hidden_size: int = 0
    shared_gate: bool = True
    normalise_top_k: bool = True
    router_name: str = "gate"
    projections: tuple[str, str, str] = PROJECTIONS

    def module_spec(self, backend: Any) -> Any:
        from megatron.core.models.gpt.gpt_layer_specs import get_mlp_module_spec_for_backend
        from megatron.core.transformer.spec_utils import ModuleSpec

        from swift_megatron.models.layers.grouped_experts import GroupedExperts

        spec = get_mlp_module_spec_for_backend(backend=backend, num_experts=self.num_experts, moe_grouped_gemm=False)
        # Megatron 0.16 gives a spec, and 0.21 a partial.
        submodules = spec.submodules if isinstance(spec, ModuleSpec) else spec.keywords["submodules"]
        clamp = self.activation if isinstance(self.activation, ClampedSwiGLU) else None
        submodules.experts = ModuleSpec(GroupedExperts, {"bias": self.bias, "clamp": clamp})
        submodules.router = self.router_spec()
        return spec

    def router_spec(self) -> Any:
        from megatron.core.transformer.spec_utils import ModuleSpec

        from swift_megatron.models.layers.router import Router, SigmoidRouter

        if self.sigmoid is None:
            return ModuleSpec(Router, {"bias": self.bias})
        choice = {"groups": self.sigmoid.groups, "top_groups": self.sigmoid.top_groups}
        weighting = {"scale": float(self.sigmoid.scale), "normalise": self.normalise_top_k}
        return ModuleSpec(SigmoidRouter, {"bias": self.bias, **choice, **weighting})

    def config_options(self) -> dict[str, Any]:
        import torch.nn.functional as F

        return {
            "activation_func": F.gelu if self.activation == "gelu" else F.silu,
            "num_moe_experts": self.num_experts,
            "moe_router_topk": self.top_k,
            "moe_ffn_hidden_size": self.ffn_hidden_size,
            "moe_router_score_function": "sigmoid" if self.sigmoid else "softmax",
            # Softmax over the chosen experts equals softmax over all of them, renormalised.
            "moe_router_pre_softmax": not self.normalise_top_k,
            "moe_router_dtype": "fp32",
            "moe_router_load_balancing_type": "none",
            "moe_shared_expert_intermediate_size": self.shared_ffn_hidden_size or None,
            "moe_shared_expert_gate": bool(self.shared_ffn_hidden_size) and self.shared_gate,
        }

    def weights(self) -> Iterator[WeightMap]:
        count, hidden = self.num_experts, self.hidden_size
        yield WeightMap("router.weight", {f"{self.router_name}.weight": (count, hidden)}, "router")
        if self.bias:
            yield WeightMap("router.bias", {f"{self.router_name}.bias": (count,)}, "router")
        if self.sigmoid:
            yield WeightMap("router.expert_bias", {self.sigmoid.bias_name: (count,)}, "router", buffer=True)
        names = [f"experts.{{expert}}.{name}" for name in self.projections]
        for weight in mlp_weights("experts.", names, hidden, self.ffn_hidden_size, count):
            yield from (weight, bias_of(weight)) if self.bias else (weight,)
        if self.shared_ffn_hidden_size:
            if self.shared_gate:
                yield WeightMap("shared_experts.gate_weight", {"shared_expert_gate.weight": (1, hidden)}, "gate")
            names = [f"{'shared_expert' if self.shared_gate else 'shared_experts'}.{name}" for name in PROJECTIONS]
            yield from mlp_weights("shared_experts.", names, hidden, self.shared_ffn_hidden_size)

    def divided(self) -> Iterator[Divided]:
        yield "expert_model_parallel_size", self.num_experts, "experts"
        yield "expert_tensor_parallel_size", self.ffn_hidden_size, "expert channels"
        yield TP, self.shared_ffn_hidden_size, "shared expert channels"

    def flops(self) -> tuple[int, int]:
        width = self.top_k * self.ffn_hidden_size + self.shared_ffn_hidden_size
        return 2 * self.hidden_size * (3 * width + self.num_experts), 0

    def saved_activations(self, settings: ActivationSettings) -> float:
        inputs, width = self.hidden_size / settings.sequence_shards, self.shared_ffn_hidden_size / settings.tp
        expert = saved_by_mlp(settings, settings.etp * self.hidden_size, self.ffn_hidden_size) + self.hidden_size
        shared = saved_by_mlp(settings, inputs, width, recomputable=(True, False))
        return shared + expert * self.top_k / settings.sequence_shards

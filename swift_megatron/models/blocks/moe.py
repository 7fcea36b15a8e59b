"""A mixture of experts, on Megatron's MoE layer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from swift_megatron.models.blocks.base import TP, ActivationSettings, Block, Divided, WeightMap
from swift_megatron.models.blocks.mlp import PROJECTIONS, mlp_weights, saved_by_mlp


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
        yield from mlp_weights("experts.", names, self.hidden_size, self.ffn_hidden_size, self.num_experts)
        if self.shared_ffn_hidden_size:
            yield WeightMap("shared_experts.gate_weight", {"shared_expert_gate.weight": (1, self.hidden_size)}, "gate")
            names = [f"shared_expert.{name}" for name in PROJECTIONS]
            yield from mlp_weights("shared_experts.", names, self.hidden_size, self.shared_ffn_hidden_size)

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

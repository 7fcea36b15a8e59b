"""A rank's experts for Megatron's MoE layer, with each projection's weights stacked in one parameter."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from megatron.core import tensor_parallel
from megatron.core.fusions.fused_bias_swiglu import weighted_bias_swiglu_impl
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn

from swift_megatron.ops.expert_gates import weighted_clamped_swiglu, weighted_geglu
from swift_megatron.ops.grouped_matmul import TokenGroups, grouped_linear
from swift_megatron.utils.transfer import to_device


class GroupedLinear(nn.Module):
    """One expert's rows follow another's. Under ETP they are shards, and the token dispatcher sums the results."""

    def __init__(self, experts: int, in_features: int, out_features: int, dtype: torch.dtype, *, bias: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(experts * out_features, in_features, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(experts * out_features, dtype=dtype)) if bias else None

    def forward(self, inputs: Tensor, groups: TokenGroups) -> tuple[Tensor, Tensor | None]:
        """The product, and the [experts, out] bias for the caller to add."""
        return self._multiply(inputs, groups), None if self.bias is None else self.bias.view(len(groups), -1)

    def _multiply(self, inputs: Tensor, groups: TokenGroups) -> Tensor:
        return grouped_linear(inputs, self.weight, groups)


class Fp8GroupedLinear(GroupedLinear):
    """Transformer Engine's grouped matmul, on views of the same weight."""

    # Its kernels take each expert's tokens in whole blocks, of this many at most.
    _BLOCK_TOKENS = 32

    def __init__(self, experts: int, in_features: int, out_features: int, dtype: torch.dtype, *, bias: bool) -> None:
        from transformer_engine.pytorch import GroupedLinear as EngineLinear

        super().__init__(experts, in_features, out_features, dtype, bias=bias)
        # Not a submodule: it keeps the scales, and its weights only stand in for ours.
        vars(self)["_engine"] = EngineLinear(
            experts, in_features, out_features, bias=False, params_dtype=dtype, device="meta"
        )

    def _multiply(self, inputs: Tensor, groups: TokenGroups) -> Tensor:
        sizes = np.array(groups.sizes)
        gaps = -sizes % self._BLOCK_TOKENS
        places = to_device(np.arange(len(inputs)) + np.repeat(gaps.cumsum() - gaps, sizes), inputs.device)
        padded = inputs.new_zeros(int((sizes + gaps).sum()), inputs.shape[1]).index_copy_(0, places, inputs)
        weights = {f"weight{expert}": rows for expert, rows in enumerate(self.weight.chunk(len(groups)))}
        output = torch.func.functional_call(vars(self)["_engine"], weights, (padded, (sizes + gaps).tolist()))
        return output.index_select(0, places)


class GroupedExperts(nn.Module):
    """`clamp` is the alpha and the limit of a clamped SwiGLU, which replaces the config's activation."""

    def __init__(
        self,
        num_local_experts: int,
        config: TransformerConfig,
        *,
        bias: bool,
        clamp: tuple[float, float] | None,
        **built: Any,
    ) -> None:
        super().__init__()
        width = config.moe_ffn_hidden_size // config.expert_tensor_parallel_size
        linear = Fp8GroupedLinear if config.fp8 else GroupedLinear
        self.linear_fc1 = linear(num_local_experts, config.hidden_size, 2 * width, config.params_dtype, bias=bias)
        self.linear_fc2 = linear(num_local_experts, width, config.hidden_size, config.params_dtype, bias=bias)
        self.etp_group = built["pg_collection"].expt_tp
        self.gate: Callable[[Tensor, Tensor], Tensor] = _weighted_swiglu
        if clamp:
            self.gate = functools.partial(weighted_clamped_swiglu, alpha=clamp[0], limit=clamp[1])
        elif config.activation_func is nn.functional.gelu:
            self.gate = weighted_geglu

    def forward(self, hidden: Tensor, tokens_per_expert: Tensor, probs: Tensor, **_: Any) -> tuple[Tensor, None]:
        """`hidden` is sorted by expert. With the grouped kernel the host never reads `tokens_per_expert`."""
        groups, probs = TokenGroups(tokens_per_expert, hidden.device), probs.unsqueeze(-1)
        inner, bias = self.linear_fc1(hidden, groups)
        if bias is None:
            return self.linear_fc2(self.gate(inner.contiguous(), probs), groups)
        # As a matmul, a bias needs no counts on the host, and its gradient is summed in fp32 and in one order.
        membership = groups.membership(len(hidden))
        output, last_bias = self.linear_fc2(self.gate(inner.addmm(membership.to(inner.dtype), bias), probs), groups)
        # The dispatcher sums over ETP, so one rank adds this bias, and all get its gradient.
        last_bias = tensor_parallel.copy_to_tensor_model_parallel_region(last_bias, group=self.etp_group)
        weights = torch.where(membership, probs * (self.etp_group.rank() == 0), 0)
        return output.addmm(weights.to(output.dtype), last_bias), None


def _weighted_swiglu(inputs: Tensor, probs: Tensor) -> Tensor:
    return weighted_bias_swiglu_impl(inputs, None, probs)

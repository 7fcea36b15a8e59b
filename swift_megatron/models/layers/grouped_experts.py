"""A rank's experts for Megatron's MoE layer, with each projection's weights stacked in one parameter."""

from typing import Any

import numpy as np
import torch
from megatron.core.fusions.fused_bias_swiglu import weighted_bias_swiglu_impl
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn

from swift_megatron.ops.grouped_matmul import TokenGroups, grouped_linear
from swift_megatron.utils.transfer import to_device


class GroupedLinear(nn.Module):
    """One expert's rows follow another's. Under ETP they are shards, and the token dispatcher sums the results."""

    def __init__(self, experts: int, in_features: int, out_features: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(experts * out_features, in_features, dtype=dtype))

    def forward(self, inputs: Tensor, groups: TokenGroups) -> tuple[Tensor, None]:
        return grouped_linear(inputs, self.weight, groups), None


class Fp8GroupedLinear(GroupedLinear):
    """Transformer Engine's grouped matmul, on views of the same weight."""

    # Its kernels take each expert's tokens in whole blocks, of this many at most.
    _BLOCK_TOKENS = 32

    def __init__(self, experts: int, in_features: int, out_features: int, dtype: torch.dtype) -> None:
        from transformer_engine.pytorch import GroupedLinear as EngineLinear

        super().__init__(experts, in_features, out_features, dtype)
        # Not a submodule: it keeps the scales, and its weights only stand in for ours.
        vars(self)["_engine"] = EngineLinear(
            experts, in_features, out_features, bias=False, params_dtype=dtype, device="meta"
        )

    def forward(self, inputs: Tensor, groups: TokenGroups) -> tuple[Tensor, None]:
        sizes = np.array(groups.sizes)
        gaps = -sizes % self._BLOCK_TOKENS
        places = to_device(np.arange(len(inputs)) + np.repeat(gaps.cumsum() - gaps, sizes), inputs.device)
        padded = inputs.new_zeros(int((sizes + gaps).sum()), inputs.shape[1]).index_copy_(0, places, inputs)
        weights = {f"weight{expert}": rows for expert, rows in enumerate(self.weight.chunk(len(groups)))}
        output = torch.func.functional_call(vars(self)["_engine"], weights, (padded, (sizes + gaps).tolist()))
        return output.index_select(0, places), None


class GroupedExperts(nn.Module):
    def __init__(self, num_local_experts: int, config: TransformerConfig, **_: Any) -> None:
        super().__init__()
        width = config.moe_ffn_hidden_size // config.expert_tensor_parallel_size
        linear = Fp8GroupedLinear if config.fp8 else GroupedLinear
        self.linear_fc1 = linear(num_local_experts, config.hidden_size, 2 * width, config.params_dtype)
        self.linear_fc2 = linear(num_local_experts, width, config.hidden_size, config.params_dtype)

    def forward(self, hidden: Tensor, tokens_per_expert: Tensor, probs: Tensor, **_: Any) -> tuple[Tensor, None]:
        """`hidden` is sorted by expert. With the grouped kernel the host never reads `tokens_per_expert`."""
        groups = TokenGroups(tokens_per_expert, hidden.device)
        inner = weighted_bias_swiglu_impl(self.linear_fc1(hidden, groups)[0].contiguous(), None, probs.unsqueeze(-1))
        return self.linear_fc2(inner, groups)

"""The gated delta net that goes into a Megatron layer, whose own needs CUDA and refuses packs and CP."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn

from swift_megatron.models.layers.attention import ForwardPass
from swift_megatron.ops.recurrent.gated_norm import gated_norm


class ConvolutionWeight(nn.Module):
    """It is called, not read, because Megatron finishes gathering a module's weights just before its forward."""

    def __init__(self, channels: int, kernel: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, 1, kernel, dtype=dtype))

    def forward(self) -> Tensor:
        """[kernel, channels] in fp32."""
        return self.weight.squeeze(1).t().contiguous().float()


class GatedRMSNorm(nn.Module):
    def __init__(self, size: int, eps: float, dtype: torch.dtype, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.eps, self.group = eps, group
        self.weight = nn.Parameter(torch.empty(size, dtype=dtype))

    def forward(self, heads: Tensor, gate: Tensor) -> Tensor:
        # Each TP rank sees other heads, so the gradient is summed over them.
        weight = tensor_parallel.copy_to_tensor_model_parallel_region(self.weight.float(), group=self.group)
        return gated_norm(heads, gate, weight, self.eps)


class DeltaNet(nn.Module):
    """`block` is the `GatedDeltaNet` that describes it. Channels go key head by key head: q, k, v, z, b and a."""

    def __init__(self, config: TransformerConfig, layer_number: int, *, backend: Any, block: Any, **built: Any) -> None:
        super().__init__()
        tp, dtype, group = config.tensor_model_parallel_size, config.params_dtype, built["pg_collection"].tp
        self.block, self.layer, self.heads = block, layer_number - 1, block.num_key_heads // tp
        self.widths = [channels // block.num_key_heads for channels in block.projected]
        self.dt_bias = nn.Parameter(torch.empty(block.num_value_heads // tp, dtype=dtype))
        self.A_log = nn.Parameter(torch.empty_like(self.dt_bias))
        shared = {"config": config, "bias": False, "is_expert": False, "tp_group": group}
        self.in_proj = backend.column_parallel_linear()(
            config.hidden_size,
            sum(block.projected),
            init_method=config.init_method,
            gather_output=False,
            skip_bias_add=False,
            tp_comm_buffer_name="qkv",
            **shared,
        )
        self.conv1d = ConvolutionWeight(sum(block.convolved) // tp, block.conv_kernel_dim, dtype)
        self.out_norm = GatedRMSNorm(block.value_head_dim, block.eps, dtype, group)
        self.out_proj = backend.row_parallel_linear()(
            block.values,
            config.hidden_size,
            init_method=config.output_layer_init_method,
            input_is_parallel=True,
            skip_bias_add=True,
            tp_comm_buffer_name="proj",
            **shared,
        )

    def forward(self, hidden: Tensor, forward_pass: ForwardPass) -> tuple[Tensor, None]:
        projected, _bias = self.in_proj(hidden)
        tokens = len(projected)
        inputs, z, b, a = projected.view(tokens, self.heads, -1).split(self.widths, 2)
        log_decay = -self.A_log.float().exp() * F.softplus(a.flatten(1).float() + self.dt_bias)
        gates = torch.stack([log_decay, b.flatten(1).float().sigmoid()], -1)
        weight = self.conv1d().unflatten(1, (self.heads, -1))
        mixed = forward_pass.attention.recurrence.mix(inputs, weight, gates, self.block.key_head_dim, self.layer)
        z = z.unflatten(2, (-1, self.block.value_head_dim))
        output, _bias = self.out_proj(self.out_norm(mixed.view(z.shape), z).view(tokens, 1, -1))
        return output, None

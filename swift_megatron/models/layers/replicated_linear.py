"""A linear layer that TP does not split."""

import torch
import torch.nn.functional as F
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn


class ReplicatedLinear(nn.Module):
    """Whole on each TP rank, and called like Megatron's layers."""

    def __init__(self, config: TransformerConfig, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs, dtype=config.params_dtype))
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel

    def forward(self, inputs: Tensor) -> tuple[Tensor, None]:
        return F.linear(inputs, self.weight), None

"""The multi-token-prediction layers of the last pipeline stage.

Megatron's own block rolls the tokens to the left, which has no meaning where a shared prefix has several successors.
Here a depth keeps each token in its place and takes the state of the token before, of which there is always one.
"""

import contextlib
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.spec_utils import build_module
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn

from swift_megatron.models.blocks.mtp import MultiTokenPrediction
from swift_megatron.models.blocks.norm import Norm
from swift_megatron.models.layers.attention import ForwardPass
from swift_megatron.models.layers.replicated_linear import ReplicatedLinear


class Joint(nn.Module):
    """The modules around a layer."""

    def __init__(self, config: TransformerConfig, norm: Norm) -> None:
        super().__init__()
        self.enorm, self.hnorm, self.final_layernorm = (norm.module_spec(None)(config=config) for _ in range(3))
        self.eh_proj = ReplicatedLinear(config, 2 * norm.size, norm.size)


class MtpLayers(nn.Module):
    def __init__(self, mtp: MultiTokenPrediction, config: TransformerConfig, backend: Any, **built: Any) -> None:
        """`built` are the arguments with which the chunk's own layers were built."""
        super().__init__()
        self.sequence_parallel = config.sequence_parallel
        self.joints = nn.ModuleList(Joint(config, mtp.norm) for _ in mtp.joints)
        self.layers = nn.ModuleList(
            build_module(mtp.layer.module_spec(backend), config=config, **built) for _ in mtp.layers
        )

    def forward(self, depth: int, embedded: Tensor, previous: Tensor, forward_pass: ForwardPass) -> Tensor:
        """The states of `depth`, counted from 1, from the tokens' embeddings and their predecessors' at `depth` - 1."""
        joint: Any = self.joints[(depth - 1) % len(self.joints)]
        layer = self.layers[(depth - 1) % len(self.layers)]
        # As in Megatron's block, ranks that hold different tokens draw different dropout masks.
        with tensor_parallel.get_cuda_rng_tracker().fork() if self.sequence_parallel else contextlib.nullcontext():
            hidden = joint.eh_proj(torch.cat([joint.enorm(embedded), joint.hnorm(previous)], dim=-1))[0]
            return joint.final_layernorm(layer(hidden, packed_seq_params=forward_pass)[0])

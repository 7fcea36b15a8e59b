"""The modules of Gemma 4's per-layer embeddings."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import VocabParallelEmbedding
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn

from swift_megatron.models.layers.replicated_linear import ReplicatedLinear
from swift_megatron.utils.buckets import round_up


class PerLayerInputs(nn.Module):
    """`block` is the `PerLayerEmbedding` that describes it."""

    def __init__(self, config: TransformerConfig, *, block: Any) -> None:
        super().__init__()
        self.names, width = list(block.carried()), block.num_layers * block.norm.size
        # transformers rounds the scale to the weights' dtype.
        self.scale = torch.tensor(block.norm.size**0.5).to(config.params_dtype).item()
        self.word_embeddings = VocabParallelEmbedding(
            round_up(block.vocab_size, config.tensor_model_parallel_size),
            width,
            init_method=config.init_method,
            reduce_scatter_embeddings=config.sequence_parallel,
            config=config,
        )
        self.projection = ReplicatedLinear(config, config.hidden_size, width)
        self.norm = block.norm.module_spec(None)(config=config)

    def forward(self, tokens: Tensor, hidden: Tensor, spare_padding: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        """Each layer's [t, 1, size] input, from the ids and their embedding."""
        shape = len(hidden), 1, len(self.names), -1
        own = spare_padding(self.word_embeddings(tokens[None]).view(len(hidden), 1, -1) * self.scale)
        projected = self.projection(hidden)[0] * hidden.shape[-1] ** -0.5
        inputs = (self.norm(projected.view(shape)) + own.view(shape)) * 0.5**0.5
        return dict(zip(self.names, inputs.unbind(2), strict=True))


class InputGate(nn.Module):
    def __init__(self, config: TransformerConfig, *, size: int) -> None:
        super().__init__()
        self.gate = ReplicatedLinear(config, config.hidden_size, size)
        self.projection = ReplicatedLinear(config, size, config.hidden_size)

    def forward(self, hidden: Tensor, layer_input: Tensor) -> Tensor:
        return self.projection(F.gelu(self.gate(hidden)[0], approximate="tanh") * layer_input)[0]

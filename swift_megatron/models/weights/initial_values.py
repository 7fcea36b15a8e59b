"""Where each weight shard starts: in an adapter's file, in the model's files, or at a seeded random value."""

import zlib

import torch
from torch import Tensor

from swift_megatron.models.lora.peft_names import stored_names
from swift_megatron.models.source import ModelSource
from swift_megatron.models.weights.weight_table import WeightShard


class InitialValues:
    def __init__(self, source: ModelSource, seed: int) -> None:
        self._source, self._seed = source, seed
        adapter = source.adapter
        self._in_adapter = stored_names(adapter, source.architecture) if adapter and adapter.folder else {}

    def of(self, shard: WeightShard) -> Tensor:
        source = self._source
        if source.adapter and shard.name in self._in_adapter:
            return source.adapter.files.read(self._in_adapter[shard.name], shard.block)
        name = source.stored_name(shard.name)
        if name not in source.files.shapes:
            return self._fresh(shard)[shard.block]
        if source.files.shapes[name] == shard.shape:
            return source.files.read(name, shard.block)
        # Tokens added to the vocabulary start at the mean of the known ones.
        known = source.files.read(name)
        added = known.float().mean(0).to(known.dtype).expand(shard.shape[0] - len(known), -1)
        return torch.cat([known, added])[shard.block]

    def _fresh(self, shard: WeightShard) -> Tensor:
        """A whole new tensor, such as a factor or a scalar head, seeded by its name so that no layout changes it."""
        generator = torch.Generator().manual_seed(zlib.crc32(f"{self._seed} {shard.name}".encode()))
        whole = torch.zeros(shard.shape)
        if shard.name.endswith("lora_B.weight"):
            return whole
        if shard.name.endswith("lora_A.weight"):
            bound = shard.shape[1] ** -0.5
            return whole.uniform_(-bound, bound, generator=generator)
        if (mtp := self._source.architecture.mtp) and mtp.layers_needed(shard.name) and whole.dim() == 1:
            # Biases start at 0, and norms at a gain of 1.
            return whole + (shard.name.endswith(".weight") and not mtp.norm.zero_centered)
        return whole.normal_(
            std=getattr(self._source.architecture.hf_config, "initializer_range", 0.02), generator=generator
        )

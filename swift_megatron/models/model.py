"""A model spread over the ranks: its chunks here, and the shards of full tensors that they hold."""

import torch
from torch import Tensor, nn

from swift_megatron.config import TrainConfig
from swift_megatron.models.build import build_chunks
from swift_megatron.models.frozen_start import stop_backward_early
from swift_megatron.models.lora.attach import attach_lora, keep_bias_gradient
from swift_megatron.models.lora.factors import LoraFactors
from swift_megatron.models.lora.peft_names import file_name
from swift_megatron.models.source import ModelSource
from swift_megatron.models.vision.spec import VISUAL
from swift_megatron.models.vision.tower import Tower
from swift_megatron.models.weights.initial_values import InitialValues
from swift_megatron.models.weights.weight_table import Placement, WeightShard, mark_sharding, placements
from swift_megatron.parallel.topology import Topology


class ShardedModel:
    """Building one is collective.

    Attributes:
        shards: This rank's shards of the base model's parameters and buffers.
        lora_factors, lora_shards: Its share of the adapter: A, B and DoRA's magnitudes.
    """

    def __init__(
        self,
        source: ModelSource,
        config: TrainConfig,
        topology: Topology,
        dtype: torch.dtype,
        *,
        trainable: bool,
        share_frozen_with: "ShardedModel | None" = None,
    ) -> None:
        """With a `share_frozen_with` built from the same files, its frozen weights are used here too, not copied."""
        self.source, self.topology, self.dtype = source, topology, dtype
        self.architecture = source.architecture
        self.chunks = build_chunks(self.architecture, config, topology, dtype, trainable=trainable)
        placed = [placement for chunk in self.chunks for placement in placements(chunk, topology)]
        parameters = [placement for placement in placed if isinstance(placement.tensor, nn.Parameter)]
        for placement in parameters:
            placement.tensor.requires_grad_(trainable and source.trains(placement.parts[0].name))
        shared: set[Tensor] = set()
        if share_frozen_with and share_frozen_with.source.folder != source.folder:
            share_frozen_with = None
        if share_frozen_with:
            shared = self._share_frozen(parameters, share_frozen_with)
        self.shards = [shard for placement in placed for shard in placement.shards()]
        self.lora_factors: list[LoraFactors] = []
        for module in {placement.module for placement in placed}:
            keep_bias_gradient(module)
        if adapter := source.adapter:
            lora_dtype = getattr(torch, config.lora_dtype) if config.lora_dtype else dtype
            for placement in placed:
                sequence_parallel = topology.layout.sequence_parallel and not placement.path.startswith(VISUAL)
                self.lora_factors += attach_lora(placement, adapter, source.lora_targets, lora_dtype, sequence_parallel)
        self.lora_shards = [shard for factors in self.lora_factors for shard in factors.shards()]
        for chunk in self.chunks:
            chunk.to(topology.device).train(trainable)
            if trainable and source.frozen_layers is not None:
                stop_backward_early(chunk, source.frozen_layers, config)
        for placement in placed:
            if placement.split == "vocabulary" and placement.tensor not in shared:
                placement.tensor.data[placement.parts[0].runs[0][2] :] = 0
        values = InitialValues(source, config.seed)
        for shard in self.shards + self.lora_shards:
            if shard.parameter not in shared:
                shard.local.copy_(values.of(shard))
                mark_sharding(shard)
        for factors in self.lora_factors:
            factors.requires_grad_(trainable).loaded()
        if self.tower:
            self.tower.keep_features(share_frozen_with.tower if share_frozen_with else None)
            if trainable and config.vit_gradient_checkpointing is not False:
                self.tower.recompute_layers()

    @property
    def tower(self) -> Tower | None:
        """On the first stage of a model that reads images."""
        return self.chunks[0].visual

    @property
    def trainable_shards(self) -> list[WeightShard]:
        return [shard for shard in self.shards + self.lora_shards if shard.parameter.requires_grad]

    def peft_name(self, shard: WeightShard) -> str:
        """The name of a shard's tensor in a PEFT adapter file."""
        return file_name(shard.name, self.source.lora_targets.adapted, self.architecture)

    def _share_frozen(self, placed: list[Placement], other: "ShardedModel") -> set[Tensor]:
        """Take `other`'s parameter wherever both models hold the same block of the files and neither changes it."""
        frozen = {
            (shard.name, shard.shape, shard.offset): shard.parameter
            for shard in other.shards
            if not shard.parameter.requires_grad and shard.name not in other.source.lora_targets.trained
        }
        shared: set[Tensor] = set()
        for placement in placed:
            for shard in list(placement.shards()):
                theirs = frozen.get((shard.name, shard.shape, shard.offset))
                changes = shard.parameter.requires_grad or shard.name in self.source.lora_targets.trained
                if theirs is not None and not changes:
                    setattr(placement.module, placement.attribute, theirs)
                    shared.add(theirs)
        return shared

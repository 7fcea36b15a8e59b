"""An estimate of the memory that a training step needs beside weights, gradients and optimizer state."""

import functools
from dataclasses import dataclass

from swift_megatron.config import TrainConfig
from swift_megatron.models.blocks.base import ActivationSettings
from swift_megatron.models.source import ModelSource
from swift_megatron.ops.sizes import CHUNK_ELEMENTS
from swift_megatron.parallel.layout import Layout
from swift_megatron.utils.buckets import round_up


@dataclass(frozen=True)
class Load:
    """One data-parallel rank's micro-batches in a step: how many, and the tokens of a large and of a usual one."""

    count: int
    largest: float
    usual: float


@dataclass(frozen=True)
class Activations:
    source: ModelSource
    config: TrainConfig
    layout: Layout
    itemsize: int
    on_gpu: bool

    def chunks(self, stage: int) -> list[range]:
        """The layers of each of a stage's chunks."""
        counts = self.layout.chunk_layers(self.source.architecture.num_layers)
        return [range(sum(counts[:at]), sum(counts[: at + 1])) for at in range(stage, len(counts), self.layout.pp)]

    def peak_bytes(self, stage: int, load: Load) -> float:
        layout, later, chunks = self.layout, self.layout.pp - stage - 1, self.chunks(stage)
        # Chunks that have run forward and wait for their backward pass.
        waiting = min(later + 1, load.count)
        if layout.vpp > 1:
            rounded = round_up(load.count, layout.pp)
            waiting = min(2 * later + (layout.vpp - 1) * layout.pp + 1, rounded * layout.vpp)
        largest, usual = load.largest / layout.cp, load.usual / layout.cp
        kept = (sum(map(self._saved_by_chunk, chunks)) + self._saved_beside_layers(stage)) / len(chunks)
        saved = kept * (waiting * usual + min(waiting, layout.vpp) * (largest - usual))
        # Backward holds one layer's gradients, beside whatever it is recomputing.
        group = (self.config.recompute_num_layers or 0) if self.config.recompute_method == "uniform" else 0
        working = (1 + group) * max(map(self._saved_by_layer, next(filter(None, chunks), ())), default=0) * largest
        if (mtp := self.source.architecture.trained_mtp) and not later:
            # Backward follows them at once, so they are held for one micro-batch, and never recomputed.
            saved += mtp.saved_activations(self._settings) * largest
        return self.itemsize * saved + max(self.itemsize * working, self._vocabulary(stage, largest))

    def _saved_by_chunk(self, layers: range) -> float:
        """Elements for each token."""
        config, checkpoint = self.config, self.source.architecture.hidden_size / self._settings.sequence_shards
        number = config.recompute_num_layers or 0
        if config.recompute_method == "uniform":
            return checkpoint * -(-len(layers) // number)
        # Without recompute, nothing is saved before the first trained tensor.
        first = 0 if config.recompute_granularity == "full" else self.source.frozen_layers or 0
        saving = [layer for layer in layers[number:] if layer >= first]
        return checkpoint * len(layers[:number]) + sum(map(self._saved_by_layer, saving))

    def _saved_beside_layers(self, stage: int) -> float:
        """Elements for each token that no recompute drops: the tensors that travel with the hidden states."""
        shape, settings = self.source.architecture, self._settings
        carried = sum(shape.carried(self.layout).values()) / settings.sequence_shards
        embedding = shape.per_layer_embedding if stage == 0 else None
        # With a pipeline, a chunk also holds them as it got them and as it sends them.
        copies = (1 + 2 * (self.layout.pp > 1)) * self.layout.vpp
        return carried * copies + (embedding.saved_activations(settings) if embedding else 0)

    def _vocabulary(self, stage: int, tokens: float) -> float:
        """Bytes of a chunk of logits, and of the placeholder gradient that an overlapped reduction waits for."""
        shape = self.source.architecture
        rows = shape.padded_vocab(self.layout.tp) // self.layout.tp
        has_head = stage == self.layout.pp - 1 and shape.head == "vocabulary"
        logits = min(tokens * rows, CHUNK_ELEMENTS["cuda" if self.on_gpu else "cpu"])
        ends = zip(self.source.ends, (stage == 0, has_head), strict=True)
        makes_gradient = self.config.overlap_grad_reduce and any(held and self.source.trains(end) for end, held in ends)
        # A GPU's one block is the whole chunk: beside the kept one are a second, and its gradient.
        logit_bytes = 3 * self.itemsize if self.on_gpu else self.itemsize
        return logits * logit_bytes * has_head + rows * shape.hidden_size * self.itemsize * makes_gradient

    def _saved_by_layer(self, layer: int) -> float:
        return self.source.architecture.layers[layer].saved_activations(self._settings) + self._saved_by_dora[layer]

    @functools.cached_property
    def _saved_by_dora(self) -> list[float]:
        """For each layer: the outputs of its adapted modules, which give the magnitudes their gradients."""
        source, saved = self.source, [0.0] * self.source.architecture.num_layers
        for index, layer in enumerate(source.architecture.layers if source.adapter and source.adapter.dora else ()):
            for each in layer.weights_at(""):
                shapes = (
                    shape
                    for name, shape in each.shapes.items()
                    if name.removesuffix(".weight") in source.lora_targets.adapted
                )
                shards = self.layout.tp if each.split == "rows" else self._settings.sequence_shards
                saved[index] += sum(shape[0] for shape in shapes) / shards
        return saved

    @functools.cached_property
    def _settings(self) -> ActivationSettings:
        layout, adapter = self.layout, self.source.adapter
        return ActivationSettings(
            tp=layout.tp,
            cp=layout.cp,
            etp=layout.etp,
            sequence_shards=layout.tp if layout.sequence_parallel else 1,
            # With dropout, each adapter saves its own input and a mask, which a CPU stores at full width.
            lora_copies=(1 + (1 / self.itemsize if self.on_gpu else 1)) if adapter and adapter.dropout else 0,
            selective=self.config.recompute_granularity == "selective",
            attention_dropout=bool(self.source.architecture.attention_dropout),
            masks_windows=self.itemsize == 4 or not self.on_gpu,
            itemsize=self.itemsize,
        )

"""An estimate of the memory that a training step needs beside weights, gradients and optimizer state."""

import functools
from dataclasses import dataclass

from swift_megatron.config import TrainConfig
from swift_megatron.models.blocks.base import ActivationSettings
from swift_megatron.models.source import ModelSource
from swift_megatron.ops.sizes import CHUNK_ELEMENTS, DIVERGENCE_CHUNK_ELEMENTS, VOCAB_BLOCK_ROWS
from swift_megatron.parallel.layout import Layout
from swift_megatron.utils.buckets import round_up


@dataclass(frozen=True)
class Load:
    """One data-parallel rank's micro-batches in a step: how many, and the tokens of a large and of a usual one.

    Attributes:
        scored: The share of the tokens that pass the head.
    """

    count: int
    largest: float
    usual: float
    scored: float = 1.0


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
        return self.saved_bytes(stage, load) + self.working_bytes(stage, load)

    def saved_bytes(self, stage: int, load: Load) -> float:
        """What the forward passes keep for backward."""
        layout, later, chunks = self.layout, self.layout.pp - stage - 1, self.chunks(stage)
        # Chunks that have run forward and wait for their backward pass.
        waiting = min(later + 1, load.count)
        if layout.vpp > 1:
            rounded = round_up(load.count, layout.pp)
            waiting = min(2 * later + (layout.vpp - 1) * layout.pp + 1, rounded * layout.vpp)
        largest, usual = load.largest / layout.cp, load.usual / layout.cp
        kept = (sum(map(self._saved_by_chunk, chunks)) + self._saved_beside_layers(stage)) / len(chunks)
        saved = kept * (waiting * usual + min(waiting, layout.vpp) * (largest - usual))
        if (mtp := self.source.architecture.trained_mtp) and not later:
            # Backward follows them at once, so they are held for one micro-batch, and never recomputed.
            saved += mtp.saved_activations(self._settings) * largest
        return self.itemsize * saved

    def working_bytes(self, stage: int, load: Load) -> float:
        """The most that comes on top of that: in the loss, in a layer's backward pass, or in the embedding's."""
        tokens, (embedding, head) = load.largest / self.layout.cp, self.table_gradients(stage)
        layers = [layer for chunk in self.chunks(stage) for layer in chunk]
        saved = max(map(self._saved_by_layer, layers), default=0)
        made = max(
            (self.source.architecture.layers[at].backward_activations(self._settings) for at in layers), default=0
        )
        method, group = self.config.recompute_method, self.config.recompute_num_layers or 0
        # Backward holds one layer's gradients, beside whatever it is recomputing.
        backward = self.itemsize * tokens * (max(saved, made) + saved * group * (method == "uniform"))
        # A tied head's gradient waits for the embedding's.
        waiting = head * (self.source.architecture.tied and self.layout.pp == 1)
        return max(head + self._logit_bytes(stage, tokens * load.scored), waiting + max(backward, embedding))

    def table_gradients(self, stage: int) -> tuple[int, int]:
        """The bytes of the gradients that autograd holds for the embedding and for the head, each of a table's size.

        Both usually go straight into DDP's buffer. But an overlapped reduction waits for a placeholder, CUDA cannot
        add an embedding's rows to a bf16 buffer, and a head with an adapter is a new tensor, with an fp32 gradient.
        """
        source, config = self.source, self.config
        elements = source.architecture.hidden_size * source.architecture.padded_vocab(self.layout.tp) // self.layout.tp
        embedding, head = source.ends
        dense = config.overlap_grad_reduce or (self.on_gpu and config.main_grads_dtype != "fp32")
        of_embedding = self.itemsize * (stage == 0 and dense and source.trains(embedding))
        of_head = self.itemsize * (config.overlap_grad_reduce and source.trains(head))
        if head.removesuffix(".weight") in source.lora_targets.adapted:
            of_head = self.itemsize + 4 + self.itemsize * (self.itemsize != 4)
        return elements * of_embedding, elements * of_head * self._has_head(stage)

    def _has_head(self, stage: int) -> bool:
        return stage == self.layout.pp - 1 and self.source.architecture.head == "vocabulary"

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

    def _logit_bytes(self, stage: int, tokens: float) -> float:
        """Of a chunk of logits, and of what the loss makes of them."""
        if not self._has_head(stage):
            return 0
        device, distils = "cuda" if self.on_gpu else "cpu", self.config.task_spec.distils
        rows = self.source.architecture.padded_vocab(self.layout.tp) // self.layout.tp
        tokens = min(tokens, (DIVERGENCE_CHUNK_ELEMENTS if distils else CHUNK_ELEMENTS)[device] / rows)
        if not (block := VOCAB_BLOCK_ROWS[device]):
            # The one block is the whole chunk: beside the kept one, or the teacher's, are a second and its gradient.
            return tokens * rows * 3 * self.itemsize
        # Nothing fuses the steps on a block, so each makes an fp32 tensor: two for log-probs, six for a divergence.
        return tokens * (rows * self.itemsize * (1 + distils) + min(rows, block) * 4 * (6 if distils else 2))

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
            on_gpu=self.on_gpu,
        )

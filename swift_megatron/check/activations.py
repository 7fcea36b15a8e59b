"""An estimate of the memory that a step needs beside weights, gradients and optimizer state."""

from dataclasses import dataclass

from swift_megatron.check.parameters import Inventory
from swift_megatron.check.state import item_size
from swift_megatron.check.workload import Load
from swift_megatron.config import TrainConfig
from swift_megatron.ops.sizes import CHUNK_ELEMENTS
from swift_megatron.parallel.layout import Layout
from swift_megatron.rollout.engines.interface import PROMPT_SLACK


@dataclass(frozen=True)
class Activations:
    model: Inventory
    config: TrainConfig
    layout: Layout
    dtype: str
    on_gpu: bool

    def peak(self, stage: int, load: Load, longest_row: int) -> int:
        """Sampling and training take turns, so the larger of them counts, unless CUDA graphs keep the cache alive."""
        counts = self.layout.chunk_layers(self.model.shape.num_layers)
        chunks = [range(sum(counts[:at]), sum(counts[: at + 1])) for at in range(stage, len(counts), self.layout.pp)]
        cache = self._sampler_cache(sum(map(len, chunks)), longest_row)
        training = self._training(stage, chunks, load)
        return int(training + cache if self._uses_graphs else max(training, cache))

    def _training(self, stage: int, chunks: list[range], load: Load) -> float:
        layout, later = self.layout, self.layout.pp - stage - 1
        # Chunks that have run forward and wait for their backward pass.
        waiting = min(later + 1, load.count)
        if layout.vpp > 1:
            rounded = -(-load.count // layout.pp) * layout.pp
            waiting = min(2 * later + (layout.vpp - 1) * layout.pp + 1, rounded * layout.vpp)
        largest, usual = load.largest / layout.cp, load.usual / layout.cp
        kept = sum(map(self._kept_by_chunk, chunks)) / len(chunks)
        saved = kept * (waiting * usual + min(waiting, layout.vpp) * (largest - usual))
        # Backward holds one layer's gradients, beside whatever it is recomputing.
        group = (self.config.recompute_num_layers or 0) if self.config.recompute_method == "uniform" else 0
        working = (1 + group) * max(map(self._kept_by_layer, chunks[0])) * largest
        return self.size * saved + max(self.size * working, self._vocabulary(stage, largest))

    def _kept_by_chunk(self, layers: range) -> float:
        """Elements for each token."""
        config, checkpoint = self.config, self.model.shape.hidden_size / self._sequence_shards
        number = config.recompute_num_layers or 0
        if config.recompute_method == "uniform":
            return checkpoint * -(-len(layers) // number)
        return checkpoint * len(layers[:number]) + sum(map(self._kept_by_layer, layers[number:]))

    def _kept_by_layer(self, layer: int) -> float:
        """Elements for each token that autograd saves."""
        shape, adapter, tp, shards = self.model.shape, self.model.adapter, self.layout.tp, self._sequence_shards
        hidden = shape.hidden_size / shards
        queries, keys = shape.num_attention_heads * shape.head_dim / tp, shape.num_query_groups * shape.head_dim / tp
        # Both norms' inputs; rotated queries, the attention's output, and keys and values from every CP rank.
        kept = 2 * hidden + 2 * queries + 2 * keys * self.layout.cp + (queries + 2 * keys) * shape.family.qk_norm
        # Each linear module's input, and how many Hugging Face modules read it.
        joins_spans = bool(shape.attention_dropout or (shape.windows[layer] and (self.size == 4 or not self.on_gpu)))
        inputs = [(hidden, 3), (queries * joins_spans, 1)]
        mlps = [(hidden, shape.ffn_hidden_size / tp)]
        if (experts := shape.experts) and shape.is_sparse(layer):
            routed = experts.top_k / shards
            mlps = [
                (hidden, experts.shared_width / tp),
                (routed * self.layout.etp * shape.hidden_size, routed * experts.width),
            ]
            kept += routed * shape.hidden_size
        for width_in, width in mlps:
            kept += 2 * width
            inputs += [(width_in, 2), (width, 1)]
        # With dropout, each adapter saves its own input and a mask, which a CPU stores at full width.
        copies = (1 + (1 / self.size if self.on_gpu else 1)) if adapter and adapter.dropout else 0
        if self.config.recompute_granularity == "selective" and not copies:
            kept -= 2 * hidden + shape.ffn_hidden_size / tp * (not shape.is_sparse(layer))
        return kept + sum(width * (copies * readers or 1) for width, readers in inputs)

    def _vocabulary(self, stage: int, tokens: float) -> float:
        """Bytes of a chunk of logits, and of the placeholder gradient that an overlapped reduction waits for."""
        shape = self.model.shape
        rows = shape.padded_vocab(self.layout.tp) // self.layout.tp
        has_head = stage == self.layout.pp - 1 and shape.head == "vocabulary"
        logits = min(tokens * rows, CHUNK_ELEMENTS["cuda" if self.on_gpu else "cpu"])
        makes_gradient = self.model.adapter is None and self.config.overlap_grad_reduce and (stage == 0 or has_head)
        # A GPU's one block is the whole chunk: beside the kept one are a second, and its gradient.
        logit_bytes = 3 * self.size if self.on_gpu else self.size
        return logits * logit_bytes * has_head + rows * shape.hidden_size * self.size * makes_gradient

    def _sampler_cache(self, layers: int, longest_prompt: int) -> float:
        config, shape = self.config, self.model.shape
        if not config.task_spec.online or config.use_vllm:
            return 0
        answers = min(config.sampler_max_sequences, -(-config.generation_batch_size // self.layout.dp))
        groups = -(-config.generation_batch_size // (self.layout.dp * config.num_generations))
        prompts = min(groups, PROMPT_SLACK * -(-answers // config.num_generations))
        if self._uses_graphs:
            longest_prompt = max(256, 1 << (longest_prompt - 1).bit_length())
        tokens = answers * config.max_completion_length + prompts * longest_prompt
        return tokens * layers * 2 * shape.num_query_groups * shape.head_dim / self.layout.tp * self.size

    @property
    def _uses_graphs(self) -> bool:
        return self.on_gpu and self.config.transformer_impl == "local"

    @property
    def size(self) -> int:
        """The bytes in one element."""
        return item_size(self.dtype)

    @property
    def _sequence_shards(self) -> int:
        return self.layout.tp if self.layout.sequence_parallel else 1

"""A generous bound on what a GPU holds during a step beside weights, gradients and optimizer state."""

from swift_megatron.config import TrainConfig
from swift_megatron.models.source import ModelSource
from swift_megatron.ops.sizes import CHUNK_ELEMENTS
from swift_megatron.parallel.layout import Layout

# An allocator holds on to more than is in use, because packs differ in length.
_FRAGMENTATION = 1.2


def activation_bound(source: ModelSource, config: TrainConfig, layout: Layout, itemsize: int, longest: int) -> int:
    """Bytes on the fullest stage, if every sequence has `longest` tokens and none shares its prompt."""
    model, replica_rows = source.architecture, -(-config.global_batch_size // layout.dp)
    tokens = config.micro_batch_size * longest
    if config.max_tokens_per_microbatch:
        tokens = max(longest, min(config.max_tokens_per_microbatch, replica_rows * longest))
    tokens = -(-tokens // layout.cp)
    # The first stage runs a micro-batch forward for each stage before the first backward, and more when interleaved.
    chunks = layout.pp if layout.vpp == 1 else layout.pp * (layout.vpp + 1) - 1
    layers = chunks * max(layout.chunk_layers(model.num_layers))
    layer = _layer_elements(source, layout)
    saved = (layers + 1) * layer
    if config.recompute_method == "uniform":
        saved = layers * model.hidden_size + (1 + (config.recompute_num_layers or 1)) * layer
    vocab_rows = model.padded_vocab(layout.tp) // layout.tp
    # Two chunks of logits and a gradient; with overlap, also a placeholder for the embedding's gradient.
    head = (
        3 * min(tokens * vocab_rows, CHUNK_ELEMENTS["cuda"])
        + vocab_rows * model.hidden_size * config.overlap_grad_reduce
    )
    return int(_FRAGMENTATION * itemsize * (tokens * saved + head))


def _layer_elements(source: ModelSource, layout: Layout) -> float:
    """What autograd saves in one layer for each token."""
    model, shards = source.architecture, layout.tp if layout.sequence_parallel else 1
    # With dropout, each adapter keeps a copy of its input and a mask.
    copies = 1.5 if source.adapter and source.adapter.dropout else 0

    def mlp(inputs: float, width: float) -> float:
        return (1 + 2 * copies) * inputs + (3 + copies) * width

    hidden = model.hidden_size / shards
    queries, keys = (
        heads * model.head_dim / layout.tp for heads in (model.num_attention_heads, model.num_query_groups)
    )
    attention = (3 + 3 * copies) * hidden + (4 + copies) * queries + 2 * (1 + layout.cp) * keys
    dense, sparse = mlp(hidden, model.ffn_hidden_size / layout.tp), 0.0
    if experts := model.experts:
        routed = mlp(layout.etp * model.hidden_size, experts.width) + model.hidden_size
        sparse = experts.top_k / shards * routed + mlp(hidden, experts.shared_width / layout.tp)
    return attention + max(sparse if model.is_sparse(layer) else dense for layer in range(model.num_layers))

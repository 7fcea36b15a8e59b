"""A generous bound on what a GPU holds during a step beside weights, gradients and optimizer state."""

from swift_megatron.config import TrainConfig
from swift_megatron.engine.batching.planner import episode_budget
from swift_megatron.models.activations import Activations, Load
from swift_megatron.models.source import ModelSource
from swift_megatron.parallel.layout import Layout

# An allocator holds on to more than is in use, because packs differ in length, and the estimate may be low.
_MARGIN = 1.4


def activation_bound(source: ModelSource, config: TrainConfig, layout: Layout, itemsize: int, longest: int) -> int:
    """Bytes on the fullest stage, if every sequence has `longest` tokens and none shares its prompt."""
    replica_rows = -(-config.global_batch_size // layout.dp)
    tokens = config.micro_batch_size * longest
    if config.max_tokens_per_microbatch:
        tokens = max(longest, min(config.max_tokens_per_microbatch, replica_rows * longest))
    elif config.plays_episodes and config.share_prompts:
        tokens = max(tokens, episode_budget(config, longest))
    if config.recompute_method != "uniform":
        # What the other kinds of recompute free stays spare.
        config = config.replace(recompute_granularity="none")
    # Enough micro-batches to fill any pipeline.
    load, activations = Load(2 * layout.pp, tokens, tokens), Activations(source, config, layout, itemsize, on_gpu=True)
    return int(_MARGIN * max(activations.peak_bytes(stage, load) for stage in range(layout.pp)))

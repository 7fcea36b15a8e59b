"""The memory of a vLLM engine that shares each GPU with the trainer, and what the two hold in each phase of a run."""

import math
from dataclasses import dataclass

from swift_megatron.check.parameters import ModelParameters
from swift_megatron.config import TrainConfig
from swift_megatron.models.blocks.layer import Layer
from swift_megatron.parallel.layout import Layout
from swift_megatron.rollout.engines.interface import VLLM_HEADROOM

GIB = 2**30
# vLLM's default `max_num_batched_tokens` on the largest cards. It keeps room in its share for a pass of as many.
_BATCHED_TOKENS = 16384


def colocates(config: TrainConfig) -> bool:
    return config.uses_sampler and config.use_vllm and config.vllm_mode == "colocate"


@dataclass(frozen=True)
class Engine:
    """Bytes on each of its ranks.

    Attributes:
        least_cache: Without the cache of one sequence of `context` tokens, and room for a pass, vLLM does not start.
        sequence: The cache of each such sequence.
        sync: The whole tensors that a sync holds at once.
    """

    weights: int
    least_cache: int
    sequence: int
    sync: int
    context: int

    @classmethod
    def of(cls, policy: ModelParameters, config: TrainConfig, itemsize: int, longest: int) -> "Engine":
        shape, tp = policy.source.architecture, config.vllm_tensor_parallel_size
        (parameters,) = policy.chunks(Layout(tp, tp=tp, etp=tp), 0)
        context = config.vllm_max_model_len or min(longest, shape.max_positions)
        keys = sum(spec.elements(context, tp) for spec in shape.caches(range(shape.num_layers)).values())
        states = filter(None, (layer.self_attention.state() for layer in shape.layers if isinstance(layer, Layer)))
        batched = config.vllm_engine_kwargs.get("max_num_batched_tokens")
        maps = list(shape.weights())
        # A pass holds the residual, its norm, and a layer's widest product with the half as wide gate made of it.
        top_k = shape.experts.top_k if shape.experts else 1
        products = (
            sum(rows for rows, *_ in each.shapes.values()) * (top_k if each.experts else 1)
            for each in maps
            if each.kind in ("linear", "expert")
        )
        width = 2 * shape.hidden_size + 1.5 * max(products, default=0) / tp
        working = width * (batched if isinstance(batched, int) else _BATCHED_TOKENS)
        sizes = [(each.experts, list(map(math.prod, each.shapes.values()))) for each in maps]
        # A layer's experts may travel as one tensor.
        tensors = sorted(experts * sum(elements) if experts else max(elements) for experts, elements in sizes)
        sequence = itemsize * keys + sum(spec.nbytes(tp, itemsize) for spec in states)
        return cls(
            weights=itemsize * sum(each.elements for each in parameters if not each.lora),
            least_cache=sequence + int(itemsize * working),
            sequence=sequence,
            sync=itemsize * sum(tensors[-2:]),
            context=context,
        )


@dataclass(frozen=True)
class Trainer:
    """Bytes on one rank.

    Attributes:
        models: The weights of all models, the `policy`'s among them.
        step: What a step adds. `step_bound` is the more generous room that an engine of the default size leaves it.
    """

    process: int
    models: int
    policy: int
    gradients: int
    optimizer: int
    step: int
    step_bound: int


@dataclass(frozen=True)
class SharedMemory:
    """Bytes on one rank.

    Attributes:
        cache: The engine's share without its weights. Of a share that is left to the run, the least that will do.
        training, syncing, sampling: The whole rank's peak in each phase.
        offloaded: What goes to the host and back for each rollout.
        default_share: What the engine will take, if that is left to the run and the GPU's size is known.
        sequences: How many of the longest length the engine's cache will hold at once.
        shortage: Why the engine cannot start, as a clause.
    """

    weights: int
    cache: int
    training: int
    syncing: int
    sampling: int
    offloaded: int
    default_share: int | None
    sequences: int
    shortage: str | None

    @classmethod
    def of(
        cls, engine: Engine, trainer: Trainer, config: TrainConfig, gpu_bytes: float | None, *, on_gpu: bool
    ) -> "SharedMemory":
        sleeps, least = on_gpu and config.sleep_level > 0, engine.weights + engine.least_cache
        resting = trainer.process + trainer.models + trainer.gradients + trainer.optimizer
        models_leave, optimizer_leaves = on_gpu and config.offload_model, on_gpu and config.offload_optimizer
        saved = trainer.models * models_leave + trainer.optimizer * optimizer_leaves
        beside_sampling = resting - saved - trainer.gradients * models_leave
        needs = (
            f"it needs {engine.weights / GIB:.1f} GiB for its weights and {engine.least_cache / GIB:.1f} GiB more to "
            f"sample one sequence of {engine.context:,} tokens"
        )
        share, default_share, shortage = least, None, None
        if gpu_bytes and (given := config.vllm_gpu_memory_utilization):
            share = max(least, int(given * gpu_bytes))
            if given * gpu_bytes < least:
                gives = f"--vllm_gpu_memory_utilization {given:g} gives vLLM {given * gpu_bytes / GIB:.1f} GiB"
                shortage = f"{gives}, and {needs}"
        elif gpu_bytes:
            taken = beside_sampling if sleeps else resting + max(trainer.step, trainer.step_bound, engine.sync)
            default_share = max(0, int((1 - VLLM_HEADROOM) * gpu_bytes - taken))
            if default_share < least:
                leaves = f"the trainer and a spare {VLLM_HEADROOM:.0%} leave vLLM {default_share / GIB:.1f} GiB"
                shortage = f"{leaves}, and {needs}"
        # The cache sleeps until the weights have arrived, and the policy stays to send them.
        during_sync = engine.sync + (engine.weights if sleeps else share) + trainer.policy * models_leave
        return cls(
            weights=engine.weights,
            cache=share - engine.weights,
            training=resting + trainer.step + (0 if sleeps else share),
            syncing=beside_sampling + during_sync,
            sampling=beside_sampling + share,
            offloaded=saved + engine.weights * (sleeps and config.sleep_level == 1),
            default_share=default_share,
            sequences=1 + max(0, (default_share or share) - least) // max(engine.sequence, 1),
            shortage=shortage,
        )

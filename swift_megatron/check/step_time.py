"""An estimate of a training step's time on H100s, by which layouts are ranked. It has not been compared with a run."""

import functools
from dataclasses import dataclass

from swift_megatron.check.memory import MemoryEstimator
from swift_megatron.check.state import item_size
from swift_megatron.config import TrainConfig
from swift_megatron.models.flops import forward_flops
from swift_megatron.models.source import ModelSource
from swift_megatron.parallel.layout import Layout

NODE_GPUS = 8
# Half of an H100's peak, by the bytes of an element. fp32 does not run on tensor cores.
_FLOPS = {2: 0.5 * 989e12, 4: 0.5 * 67e12}
# Bytes a second that one GPU sends: over NVLink, to other nodes, and to its host.
_NVLINK, _NETWORK, _PCIE = 300e9, 40e9, 25e9
_COLLECTIVE_SECONDS = 20e-6


@dataclass(frozen=True)
class StepTime:
    """Seconds. Sampling is no part of them."""

    compute: float
    recompute: float
    communication: float
    bubble: float

    @property
    def total(self) -> float:
        return self.compute + self.recompute + self.communication + self.bubble


def host_trip_seconds(size: float) -> float:
    """To the host and back."""
    return 2 * size / _PCIE


def _ring_seconds(size: float, ranks: int, stride: int) -> float:
    """To gather or to reduce-scatter `size` bytes. A ring leaves a node through the cards of all its members there."""
    if ranks == 1:
        return 0
    rate = _NVLINK if ranks * stride <= NODE_GPUS else min(_NVLINK, _NETWORK * max(1, NODE_GPUS // stride))
    return _COLLECTIVE_SECONDS + size * (1 - 1 / ranks) / rate


def _all_to_all_seconds(size: float, ranks: int, stride: int) -> float:
    if ranks == 1:
        return 0
    near = min(ranks, max(1, NODE_GPUS // stride))
    return _COLLECTIVE_SECONDS + size / ranks * max((near - 1) / _NVLINK, (ranks - near) / _NETWORK)


class StepTimer:
    """Ranks lie in Megatron's order: TP, CP, DP, PP, and for experts ETP, EP, DP, PP."""

    def __init__(self, estimator: MemoryEstimator, config: TrainConfig) -> None:
        self._estimator, self._itemsize = estimator, item_size(estimator.dtype)
        self._sequence = max(1, round(estimator.workload.usual_sequence(config)))
        models = estimator.models
        self._trained = list(filter(None, (models.policy, models.critic)))
        reference = None if config.precompute_ref_log_probs else models.reference
        rewards = models.rewards if config.task_spec.online else ()
        self._frozen = list(filter(None, (reference, models.teacher, *rewards)))

    def step(self, config: TrainConfig, layout: Layout) -> StepTime:
        load = self._estimator.workload.load(config, layout)
        rate = _FLOPS.get(self._itemsize, _FLOPS[4]) * layout.tp * layout.cp
        compute = recompute = communication = 0.0
        for index, source in enumerate(self._trained + self._frozen):
            trains, shape = index < len(self._trained), source.architecture
            layer, head = (each * load.usual / rate for each in self._flops(source))
            # The slowest stage sets the pace.
            counts = layout.chunk_layers(shape.num_layers)
            stages = [(sum(counts[at :: layout.pp]), head * (at == layout.pp - 1)) for at in range(layout.pp)]
            layers, head = max(stages, key=lambda stage: stage[0] * layer + stage[1])
            again = {"uniform": layers, "block": min(layers, layout.vpp * (config.recompute_num_layers or 0))}
            recomputed = trains * again.get(config.recompute_method or "", 0)
            compute += (1 + trains * source.backward_passes) * (layers * layer + head)
            recompute += recomputed * layer
            communication += ((1 + trains) * layers + recomputed) * self._exchanges(source, layout, load.usual)
            if layout.pp > 1:
                sent = load.usual / layout.cp * shape.hidden_size * self._itemsize / layout.tp
                link = _NVLINK if layout.world <= NODE_GPUS else _NETWORK
                communication += (1 + trains) * layout.vpp * (_COLLECTIVE_SECONDS + sent / link)
        count = max(load.count, layout.fewest_micro_batches)
        bubble = (compute + recompute + communication) * (layout.pp - 1) / layout.vpp
        update = self._update_seconds(config, layout, compute)
        return StepTime(count * compute, count * recompute, count * communication + update, bubble)

    def _flops(self, source: ModelSource) -> tuple[float, float]:
        """For each token of a forward pass: those of an average layer, and of the head."""
        shape = source.architecture
        layers = forward_flops(shape, [(self._sequence, 0)], 0) / self._sequence
        return layers / shape.num_layers, forward_flops(shape, [], 1)

    def _exchanges(self, source: ModelSource, layout: Layout, tokens: float) -> float:
        """The collectives of one pass through a layer."""
        shape = source.architecture
        hidden = tokens / layout.cp * shape.hidden_size * self._itemsize
        # Attention and the MLP each gather their input and reduce-scatter their output.
        seconds = 4 * _ring_seconds(hidden, layout.tp, 1)
        keys = next(filter(None, (layer.cache() for layer in shape.layers)), None)
        width = keys.local_heads(layout.tp) * sum(keys.widths) if keys else shape.hidden_size / layout.tp
        seconds += _ring_seconds(tokens * width * self._itemsize, layout.cp, layout.tp)
        if experts := shape.experts:
            routed = hidden / layout.tp * experts.top_k
            seconds += 2 * _all_to_all_seconds(routed, layout.ep, layout.etp)
            seconds += 2 * _ring_seconds(routed * layout.etp, layout.etp, 1)
        return seconds

    def _update_seconds(self, config: TrainConfig, layout: Layout, micro_batch_seconds: float) -> float:
        """Gradients are reduced and weights gathered once a step. Each can hide behind about half of a micro-batch."""
        dense, experts = (len(self._trained) * each / layout.pp for each in self._trained_elements)
        one_byte = sum(
            _ring_seconds(elements / split, layout.world // layout.pp // split, split)
            for elements, split in ((dense, layout.tp), (experts, layout.ep * layout.etp))
            if elements
        )
        gradient_size = 4 if config.main_grads_dtype == "fp32" else self._itemsize
        phases = (gradient_size, config.overlap_grad_reduce), (self._itemsize, config.overlap_param_gather)
        seconds = sum(max(0, size * one_byte - overlaps * micro_batch_seconds / 2) for size, overlaps in phases)
        offloaded = config.optimizer_cpu_offload * config.optimizer_offload_fraction
        return seconds + host_trip_seconds(8 * offloaded * (dense + experts) * layout.pp / layout.world)

    @functools.cached_property
    def _trained_elements(self) -> tuple[int, int]:
        """The policy's, outside and inside its experts."""
        (parameters,) = self._estimator.policy.chunks(Layout(), 0)
        experts = sum(each.elements for each in parameters if each.trained and each.expert)
        return sum(each.elements for each in parameters if each.trained) - experts, experts

"""Plans a step's micro-batches and runs them through Megatron's pipeline schedules."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.utils import unwrap_model
from torch import Tensor, nn

from swift_megatron.config import TrainConfig
from swift_megatron.cpu.matmul import fast_matmuls
from swift_megatron.engine.batching.micro_batch import MicroBatch, padded_runs
from swift_megatron.engine.batching.planner import episode_budget, plan_step
from swift_megatron.engine.batching.replica_batch import ReplicaBatch
from swift_megatron.engine.batching.sharing import packed_length, sharing_groups
from swift_megatron.engine.batching.step_batch import Batch, StepBatch
from swift_megatron.engine.scoring import Forward
from swift_megatron.engine.teacher_states import TeacherStates, numbered
from swift_megatron.models.flops import forward_flops
from swift_megatron.models.spec import ModelSpec
from swift_megatron.models.vision.spec import tower_flops
from swift_megatron.ops.packing import first_positions
from swift_megatron.parallel.pipeline_shapes import PlannedShapes, following
from swift_megatron.parallel.topology import Topology
from swift_megatron.types import Sample
from swift_megatron.utils.metrics import Metric, MetricWindow

LossOutput = tuple[Tensor, Tensor, dict[str, Metric]]
ForwardStep = Callable[[Iterator[list[Sample]], nn.Module], tuple[Tensor, Callable[[Tensor], LossOutput]]]
_log = logging.getLogger(__name__)


@contextlib.contextmanager
def evaluating(chunks: Sequence[nn.Module]) -> Iterator[None]:
    """Without dropout and recompute."""
    training = [chunk for chunk in chunks if chunk.training]
    for chunk in training:
        chunk.eval()
    try:
        yield
    finally:
        for chunk in training:
            chunk.train()


def _prefetch(chunks: Sequence[nn.Module], batches: Iterable[Sequence[Sample]]) -> None:
    if tower := getattr(unwrap_model(chunks[0]), "visual", None):
        tower.prefetch(image for samples in batches for sample in samples for image in sample.images)


class Pipeline:
    def __init__(self, config: TrainConfig, topology: Topology) -> None:
        self.config, self.topology = config, topology
        # Takes the planner's place, for `megatron verify` to repeat the micro-batches of another layout.
        self.fixed_plan: list[list[int]] | None = None
        self._flops = 0.0
        # What backward costs, in forward passes, in the model that is being trained.
        self.backward_passes = 2.0
        # How many tokens sharing spared the last pass with gradients. One rank holds each replica's.
        self.tokens_saved = 0
        self._largest_told = 0

    def take_flops(self) -> float:
        """The necessary arithmetic since the last call, without recompute. One rank holds each replica's."""
        flops, self._flops = self._flops, 0.0
        return flops

    def plan(self, step_batch: StepBatch) -> list[list[int]]:
        """The pack groups of each of this rank's micro-batches. Every rank derives the same plan without talking."""
        if self.fixed_plan is not None:
            return self.fixed_plan
        if isinstance(step_batch, ReplicaBatch):
            return [[index] if group else [] for index, group in enumerate(step_batch)]
        budget = self._token_budget(step_batch.samples)
        plan = plan_step(
            [packed_length(pack_group, self.config.share_prompts) if budget else 0 for pack_group in step_batch],
            ranks=self.topology.layout.dp,
            micro_batch_size=self.config.micro_batch_size,
            max_tokens=budget,
            multiple_of=self.topology.layout.micro_batch_multiple,
        )
        return [sorted(indices) for indices in plan.micro_batches[self.topology.dp.rank()]]

    def distribute(self, samples: Sequence[Sample], step_size: int) -> ReplicaBatch:
        """Cut `samples` into steps, plan each, and keep only what this rank needs of them."""
        self._tell_of_oversized(samples)
        steps = [samples[start : start + step_size] for start in range(0, len(samples), step_size)]
        return ReplicaBatch(list(map(self._pack_groups, steps)), self.plan, self.topology)

    def pack(self, samples: Sequence[Sample], router_metrics: MetricWindow | None = None) -> MicroBatch:
        batch = MicroBatch.pack(
            samples,
            self.topology,
            router_metrics,
            share_prompts=self.config.share_prompts,
            transformer_engine=self.config.transformer_impl == "transformer_engine",
        )
        if not self.topology.is_replica_leader:
            return batch
        return dataclasses.replace(batch, count_flops=functools.partial(self._count_flops, batch))

    def pack_length(self, samples: Sequence[Sample]) -> int:
        """The tokens of `pack(samples)` on all CP ranks together."""
        return padded_runs(samples, self.topology.layout, self.config.share_prompts).length

    def run(
        self,
        chunks: Sequence[nn.Module],
        step_batch: StepBatch,
        forward_step: ForwardStep,
        pipeline_tokens: Callable[[list[Sample]], int] | None = None,
    ) -> list[dict[str, Metric]]:
        """Forward and, unless gradients are off, backward. Returns the last stage's metrics of each micro-batch.

        Args:
            pipeline_tokens: How many tokens' states `forward_step` hands on. Without it the stages tell each other.
        """
        if not isinstance(step_batch, ReplicaBatch):
            self._tell_of_oversized(step_batch.samples)
        batches = [StepBatch([step_batch[index] for index in indices]).samples for indices in self.plan(step_batch)]
        if torch.is_grad_enabled():
            self.tokens_saved = 0
            batches += [[] for _ in range(len(batches), self.topology.layout.fewest_micro_batches)]
        _prefetch(chunks, batches)
        return self._schedule(chunks, batches, forward_step, pipeline_tokens)

    @torch.no_grad()
    def compute_token_values(
        self,
        chunks: Sequence[nn.Module],
        step_batch: Batch,
        name: str,
        score: Callable[[Forward], Tensor],
        joined: int = 1,
    ) -> Batch:
        """A forward-only pass that attaches the result of `score` as the token values `name`.

        A `StepBatch` gets them on every rank, and a `ReplicaBatch` only on its replica's last stage.

        Args:
            joined: Micro-batches to run as one, where that is faster and takes less memory than training does.
        """
        if self.topology.layout.pp > 1 or self.config.recompute_granularity == "full":
            joined = 1
        planned = self.plan(step_batch)
        plan = [sorted(chain(*planned[start : start + joined])) for start in range(0, len(planned), joined)]
        completions = [StepBatch([pack_group]).completions for pack_group in step_batch]
        weights = [np.concatenate([np.zeros(0), *(each.weights for each in group)]) for group in completions]
        whole = not isinstance(step_batch, ReplicaBatch)
        starts = np.cumsum([0, *map(len, weights)])
        values = torch.zeros(int(starts[-1]), device=self.topology.device)

        def samples_at(indices: list[int]) -> list[Sample]:
            return StepBatch([step_batch[index] for index in indices]).samples

        def forward_step(plans: Iterator[list[int]], model: nn.Module) -> tuple[Tensor, Callable[[Tensor], LossOutput]]:
            indices = next(plans)
            forward = Forward.run(model, self.pack(samples_at(indices)))

            def store(_: Tensor) -> LossOutput:
                result = score(forward)
                if indices and (self.topology.is_replica_leader or not whole):
                    places = np.concatenate([starts[index] + np.flatnonzero(weights[index]) for index in indices])
                    values[forward.batch.tensor(places, torch.int64)] = result
                return result.new_zeros(()), forward.batch.num_tokens, {}

            return forward.hidden, store

        _prefetch(chunks, map(samples_at, plan))
        with evaluating(chunks):
            self._schedule(chunks, plan, forward_step, lambda indices: self.pack_length(samples_at(indices)))
        if whole and self.topology.layout.world > 1:
            dist.all_reduce(values)
        lengths = [len(each.tokens) for pack_group in completions for each in pack_group]
        arrays = np.split(values.cpu().numpy(), np.cumsum(lengths))
        return step_batch.with_token_values(name, arrays)

    @torch.no_grad()
    def compute_teacher_states(
        self,
        chunks: Sequence[nn.Module],
        step_batch: Batch,
        student: ModelSpec,
        as_teacher_reads: Callable[[Sample], Sample] | None = None,
    ) -> tuple[Batch, TeacherStates]:
        """A teacher's forward-only pass over the micro-batches that `run` will make of the batch that this returns.

        Args:
            as_teacher_reads: A sample with the teacher's own prompt and the same scored tokens.
        """
        plan = self.plan(step_batch)
        states = TeacherStates(student, self.topology)
        own = [StepBatch([step_batch[index] for index in indices]).samples for indices in plan]
        read = [list(map(as_teacher_reads, samples)) for samples in own] if as_teacher_reads else own

        def forward_step(numbers: Iterator[int], model: nn.Module) -> tuple[Tensor, Callable[[Tensor], LossOutput]]:
            number = next(numbers)
            forward = Forward.run(model, self.pack(read[number]))

            def store(_: Tensor) -> LossOutput:
                states.keep(number, forward, self.pack(own[number]) if as_teacher_reads else forward.batch)
                return forward.hidden.new_zeros((), dtype=torch.float32), forward.batch.num_tokens, {}

            return forward.hidden, store

        _prefetch(chunks, read)
        with evaluating(chunks):
            self._schedule(chunks, range(len(plan)), forward_step, lambda number: self.pack_length(read[number]))
        return numbered(step_batch, plan), states

    def _tell_of_oversized(self, samples: Sequence[Sample]) -> None:
        """Before the pass that may run out of memory, and again for a sample of twice the size."""
        config = self.config
        if not (budget := config.max_tokens_per_microbatch):
            return
        trees = (each for each in samples if config.plays_episodes or any(own.forks for own in each.completions))
        size, row = max(((packed_length([each], config.share_prompts), each.row) for each in trees), default=(0, 0))
        if size <= budget or size < 2 * self._largest_told or not self.topology.is_main:
            return
        self._largest_told = size
        _log.warning(
            "Warning: %s dataset row %d has %d tokens%s, more than --max_tokens_per_microbatch %d. It is never cut, so "
            "it gets a micro-batch of that size. If memory runs out, lower %s, or use --recompute_granularity full.",
            "an episode of" if config.plays_episodes else "the chat in",
            row,
            size,
            "" if config.share_prompts else " without --share_prompts",
            budget,
            "--max_turns or --max_completion_length" if config.plays_episodes else "that flag",
        )

    def _token_budget(self, step: Sequence[Sample]) -> int | None:
        config = self.config
        if config.max_tokens_per_microbatch or not (config.plays_episodes and config.share_prompts):
            return config.max_tokens_per_microbatch
        return episode_budget(config, max((packed_length([each], share_prompts=True) for each in step), default=0))

    def _pack_groups(self, step: Sequence[Sample]) -> StepBatch:
        """Under a token budget the planner moves pack groups freely, so samples that should share must be one."""
        budget = self._token_budget(step)
        if not (budget and self.config.share_prompts):
            return StepBatch([sample] for sample in step)
        # One tree for a whole step would leave the other replicas idle.
        replicas = self.topology.layout.dp if self.config.plays_episodes else 1
        return StepBatch(sharing_groups(step, budget, most_samples=-(-len(step) // replicas)))

    def _count_flops(self, batch: MicroBatch, architecture: ModelSpec) -> None:
        trains = torch.is_grad_enabled()
        passes = 1 + trains * self.backward_passes
        segments = batch.segments
        lengths = [(each.length, first) for each, first in zip(segments, first_positions(segments), strict=True)]
        self._flops += passes * forward_flops(architecture, lengths, len(batch.weights))
        if architecture.vision and batch.images:
            # A frozen tower runs once for all of a step's passes.
            runs = trains if self.config.freeze_vit else 1 + trains * (1 if self.config.tuner_type == "lora" else 2)
            self._flops += runs * tower_flops(architecture.vision, batch.images.images)
        if torch.is_grad_enabled():
            self.tokens_saved += packed_length(batch.samples, share_prompts=False) - sum(
                each.length for each in segments
            )

    def _schedule(
        self,
        chunks: Sequence[nn.Module],
        batches: Sequence[Any],
        forward_step: Callable[..., Any],
        pipeline_tokens: Callable[[Any], int] | None,
    ) -> list[Any]:
        layout, megatron_config, plan = self.topology.layout, unwrap_model(chunks[0]).config, None
        if layout.pp > 1 and pipeline_tokens:
            shards = layout.cp * (layout.tp if layout.sequence_parallel else 1)
            width = unwrap_model(chunks[0]).architecture.pipeline_width(layout)
            shapes = [(pipeline_tokens(batch) // shards, 1, width) for batch in batches]
            plan = PlannedShapes(shapes, layout, self.topology.pp.rank())
        with fast_matmuls(self.topology.device, megatron_config.params_dtype), following(plan):
            return get_forward_backward_func()(
                forward_step_func=forward_step,
                data_iterator=[iter(batches) for _ in chunks],
                model=list(chunks),
                num_microbatches=len(batches),
                # Each pack has its own shape, so these two are not used.
                seq_length=self.topology.layout.token_multiple,
                micro_batch_size=1,
                forward_only=not torch.is_grad_enabled(),
            )

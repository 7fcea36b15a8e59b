"""Trainers that compare the policy with a reference."""

import contextlib
import gc
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from megatron.core.utils import unwrap_model
from torch import Tensor, nn

from swift_megatron.engine.batching.micro_batch import MicroBatch
from swift_megatron.engine.batching.step_batch import Batch, StepBatch
from swift_megatron.engine.learner import Learner, Update
from swift_megatron.engine.moving_reference import MovingReference
from swift_megatron.engine.pipeline import evaluating
from swift_megatron.engine.precompute import fill_cache
from swift_megatron.engine.reference_cache import ReferenceCache
from swift_megatron.engine.scoring import Forward, vp_stage_of
from swift_megatron.errors import ConfigError
from swift_megatron.models.model import ShardedModel
from swift_megatron.models.source import ModelSource
from swift_megatron.parallel.collectives import from_main_rank, gather_objects
from swift_megatron.reporting.startup import waiting_for
from swift_megatron.tasks.setup import Setup
from swift_megatron.trainers.base import BaseMegatronTrainer


@dataclass(frozen=True)
class PassLayout:
    """The rows of one pipeline tensor that belong to each pass, in order."""

    lengths: Mapping[str, int]

    def cut(self, tensor: Tensor | None) -> dict[str, Tensor | None]:
        """Each pass's part. The first stage has no input."""
        parts: Sequence[Tensor | None] = [None] * len(self.lengths)
        if tensor is not None:
            parts = tensor.split(list(self.lengths.values()))
        return dict(zip(self.lengths, parts, strict=True))

    def join(self, parts: Mapping[str, Tensor]) -> Tensor:
        return torch.cat([parts[name] for name in self.lengths])


class MegatronRLHFTrainer(BaseMegatronTrainer):
    """The reference is always read from the files that the run started from. Only `--sync_ref_model` moves it."""

    # `register_trainer` reads this into the task's roles.
    needs_reference: ClassVar[bool] = True
    # Micro-batches joined into one pack in a forward-only pass. With 1 the reference reads the policy's own packs,
    # so that equal weights give equal bits.
    _forward_only_join: ClassVar[int] = 1

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.reference_source = setup.reference() if "reference" in self.config.roles else None
        self.inline_reference = self.reference_source is not None and self.config.reference_pass == "inline"
        self.reference: ShardedModel | None = None
        self.moving_reference: MovingReference | None = None
        self._cache: ReferenceCache | None = None
        if self.reference_source and self.inline_reference and setup.layout.pp > 1:
            own, other = (
                each.architecture.pipeline_width(setup.layout) for each in (setup.source, self.reference_source)
            )
            if own != other:
                raise ConfigError(
                    f"--reference_pass inline sends both models' states to the next stage in one tensor, but the "
                    f"policy's are {own} wide and the reference's {other}. Use --reference_pass sweep."
                )

    def load_models(self) -> None:
        source = self.reference_source
        if source and self.config.precompute_ref_log_probs:
            # Before the policy, so that the two never take memory together.
            self._cache = self._precompute_reference(source)
        super().load_models()
        if source and not self._cache:
            self.reference = self.load_model(source, share_frozen_with=self.policy.model)
            if self.config.sync_ref_model:
                self.moving_reference = MovingReference(self.reference, self.policy)

    def train_step(self) -> Update:
        update = super().train_step()
        if self.moving_reference and self.step % self.config.ref_model_sync_steps == 0:
            self.moving_reference.mix(self.config.ref_model_mixup_alpha)
        return update

    def summary(self) -> dict[str, str]:
        source = self.reference_source
        if source is None:
            return {"Reference": "none"}
        name = source.name + (f" with {source.adapter.folder}" if source.adapter else "")
        synced = f", synced every {self.config.ref_model_sync_steps} step(s)" * self.config.sync_ref_model
        return {"Reference": f"{name} ({'precomputed' if self._cache else self.config.reference_pass}{synced})"}

    @contextlib.contextmanager
    def null_ref_context(self) -> Iterator[Sequence[nn.Module]]:
        """The reference's chunks, without gradient. Under LoRA they share the policy's frozen weights."""
        if self.reference is None:
            raise ConfigError(f"{type(self).__name__} reads a reference. Drop --reference_free and `needs_reference`.")
        with torch.no_grad():
            yield self.reference.chunks

    def reference_batch(self, step_batch: StepBatch) -> StepBatch:
        """Everything that the reference scores for a step."""
        return step_batch

    def with_reference(self, step_batch: Batch, temperature: float = 1.0) -> Batch:
        """Attach the reference's log-probs, which a micro-batch then has as `pack.token_values("reference")`."""
        with self.stopwatch.phase("reference"):
            if self._cache:
                return self._cache.compute_token_values(step_batch, "reference")
            with self.null_ref_context() as chunks:
                return self._compute_logprobs(chunks, step_batch, "reference", temperature)

    def with_policy(self, step_batch: Batch, temperature: float = 1.0) -> Batch:
        """Attach the token values "policy", from a forward-only pass."""
        with self.stopwatch.phase("scoring"):
            self.policy.sync_params()
            return self._compute_logprobs(self.policy.chunks, step_batch, "policy", temperature)

    def _resident(self) -> list[Learner | ShardedModel]:
        return [*super()._resident(), *([self.reference] if self.reference else [])]

    def _compute_logprobs(self, chunks: Sequence[nn.Module], step_batch: Batch, name: str, temperature: float) -> Batch:
        return self.pipeline.compute_token_values(
            chunks, step_batch, name, lambda each: each.logprobs(temperature), self._forward_only_join
        )

    def forward_passes(self, model: nn.Module, packs: Mapping[str, MicroBatch]) -> tuple[Tensor, dict[str, Forward]]:
        """Run several passes of one chunk within one pipeline step, each on its own part of the input tensor.

        Passes named "reference..." use the reference's chunk, and only the one named "policy" has a gradient.
        """
        policy = unwrap_model(model)
        shards = self.topology.tp.size() if self.topology.layout.sequence_parallel else 1
        layout = PassLayout({name: len(pack.tokens) // shards for name, pack in packs.items()})
        forwards = {}
        for name, part in layout.cut(policy.decoder.input_tensor).items():
            with contextlib.ExitStack() as stack:
                chunk = model
                if name.startswith("reference"):
                    chunk = stack.enter_context(self.null_ref_context())[vp_stage_of(model) or 0]
                elif name != "policy":
                    stack.enter_context(torch.no_grad())
                    stack.enter_context(evaluating([model]))
                unwrap_model(chunk).set_input_tensor(part if part is None or name == "policy" else part.detach())
                forwards[name] = Forward.run(chunk, packs[name])
        if policy.post_process or len(packs) == 1:
            return forwards["policy"].hidden, forwards
        return layout.join({name: forward.hidden for name, forward in forwards.items()}), forwards

    def _precompute_reference(self, source: ModelSource) -> ReferenceCache:
        config = self.config
        precision = (
            f"{self.setup.dtype} {config.lora_dtype} {config.fp8_format and config.fp8_recipe} {config.fp8_format}"
        )
        cache = ReferenceCache(self._all_reference_batches(), from_main_rank(source.fingerprint), precision)
        if all(gather_objects(complete := cache.is_complete())):
            return cache
        if not complete and cache.path.exists():
            self.warnings.append(f"{cache.path} was damaged, so the reference scored the data again.")
        waiting_for("Scoring the data with the reference")
        self.reference = self.load_model(source)
        fill_cache(cache, self._all_reference_batches(), self.total_steps, self.with_reference)
        self.reference = None
        # Hooks tie the modules into cycles, which would keep their weights until some later collection.
        gc.collect()
        self.discard_step_costs()
        return cache

    def _all_reference_batches(self) -> Iterator[StepBatch]:
        """Those of the whole run, wherever it resumes, so that a resumed run finds the same cache."""
        position = self.stream.position
        self.stream.seek(0)
        for _ in range(self.total_steps):
            yield self.reference_batch(self.next_step_batch())
        self.stream.seek(position)
        for rows in (self.validation.pooled, *self.validation.datasets.values()):
            if step_batch := self.evaluation_batch_of(rows):
                yield self.reference_batch(step_batch)

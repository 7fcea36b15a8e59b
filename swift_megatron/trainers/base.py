"""What every trainer shares: one optimizer step, one evaluation, and the state that a checkpoint keeps."""

import logging
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from swift_megatron.data.stream import LiveStream, open_stream
from swift_megatron.data.validation import ValidationRows
from swift_megatron.engine.batching.micro_batch import MicroBatch
from swift_megatron.engine.batching.sharing import packed_length
from swift_megatron.engine.batching.step_batch import StepBatch
from swift_megatron.engine.learner import Learner, Update
from swift_megatron.engine.mtp_loss import MtpLoss
from swift_megatron.engine.pipeline import ForwardStep, LossOutput, Pipeline, evaluating
from swift_megatron.engine.scoring import Forward, vp_stage_of
from swift_megatron.engine.stopwatch import Stopwatch
from swift_megatron.errors import ConfigError
from swift_megatron.models.layers.fp8 import DELAYED_SCALES_WARNING, check_card
from swift_megatron.models.model import ShardedModel
from swift_megatron.models.source import ModelSource
from swift_megatron.parallel.collectives import require_equal
from swift_megatron.parallel.topology import Topology
from swift_megatron.rollout.completion_rows import completion_rows
from swift_megatron.rollout.episodes import Group
from swift_megatron.rollout.source import TrainerResources
from swift_megatron.rollout.synchronous import SynchronousSource
from swift_megatron.tasks.setup import Setup
from swift_megatron.tasks.steps import count_steps, evaluation_limit
from swift_megatron.trainers.dataset_metrics import LossTerm, Measured, measure_datasets
from swift_megatron.trainers.generation import GenerationEvaluator
from swift_megatron.types import Sample
from swift_megatron.utils import compiled
from swift_megatron.utils.metrics import Metric, MetricWindow, mean, merge

_log = logging.getLogger(__name__)
Batches = Iterator[list[Sample]]
StageOutput = tuple[Tensor, Callable[[Tensor], LossOutput]]


@dataclass(frozen=True)
class Totals:
    """Counts over a whole step, on all ranks. Losses divide by these, so no split of the step changes them.

    Attributes:
        tokens: Tokens of the separate sequences, so that a shared prefix counts once for each that holds it.
    """

    samples: int
    scored_tokens: int
    tokens: int

    @classmethod
    def of(cls, samples: list[Sample]) -> "Totals":
        scored = sum(int(np.count_nonzero(each.weights)) for sample in samples for each in sample.completions)
        return cls(len(samples), scored, packed_length(samples, share_prompts=False))


class BaseMegatronTrainer(ABC):
    """The constructor only checks its inputs; `load` brings the weights in once the ranks have met.

    A step is `next_step_batch`, `prepare_step`, and then Megatron's schedule, which for each micro-batch calls
    `forward_step`. That takes it from `get_batch`, and on the last stage ends in `loss_func`.
    """

    _mtp_loss: MtpLoss | None = None

    def __init__(self, setup: Setup) -> None:
        self.setup, self.config = setup, setup.config
        self.stream = open_stream(setup.config, setup.data)
        self.total_steps = count_steps(setup.config, self.stream.pack_groups_per_epoch)
        self.step = 0
        self.validation = ValidationRows.of(setup.data, evaluation_limit(setup.config))
        # Those of `evaluation_batch`. An evaluation sets them to each dataset's in turn.
        self.evaluated_rows = self.validation.pooled
        self.warnings: list[str] = self.validation.warnings()
        if setup.config.mtp_num_layers:
            self._check_mtp()
        self._check_sft_losses()
        self.metrics = MetricWindow()
        self.generation: GenerationEvaluator | None = None
        if setup.val_prompts:
            source = SynchronousSource(setup, self.stream, self.total_steps)
            self.generation = GenerationEvaluator(setup, source, setup.val_prompts)
        self._eval_completions: list[dict[str, Any]] = []
        # Entered before a model's passes over a step, and left when its gradients are complete but not yet applied.
        self.gradient_hook: Callable[[Learner, StepBatch], AbstractContextManager[None]] = lambda *_: nullcontext()

    def load(self, topology: Topology, folder: Path) -> None:
        self.attach(Pipeline(self.config, topology), folder)
        self._check_device()
        if self.generation:
            self.generation.check()
        self.load_models()
        if self.generation:
            self.generation.load(self.resources())

    def attach(self, pipeline: Pipeline, folder: Path) -> None:
        """All of `load` but the models, for a caller that brings its own `learners`."""
        self.pipeline, self.topology, self.folder = pipeline, pipeline.topology, folder
        self.stopwatch = Stopwatch(self.topology.device)

    @property
    def policy(self) -> Learner:
        return self.learners["policy"]

    def resources(self) -> TrainerResources:
        return TrainerResources(
            self.policy, self.load_model, self._resident, self.pipeline, self.stopwatch, self.folder
        )

    def _resident(self) -> list[Learner | ShardedModel]:
        return list(self.learners.values())

    def _check_mtp(self) -> None:
        if type(self).forward_step is not BaseMegatronTrainer.forward_step:
            raise ConfigError(
                f"--mtp_num_layers adds its loss in forward_step, which {type(self).__name__} replaces. Override "
                "loss_func instead, or remove the flag."
            )
        if new := self.setup.source.new_mtp_layers():
            self.warnings.append(
                f"{self.setup.source.name} has no weights for {', '.join(new)}. These multi-token-prediction layers "
                "are new, and start from --seed."
            )

    def _check_sft_losses(self) -> None:
        if self.loss_func.__module__.startswith("swift_megatron."):
            return
        for flag in ("enable_dft_loss", "enable_channel_loss"):
            if getattr(self.config, flag):
                raise ConfigError(
                    f"--{flag} acts in MegatronSFTTrainer's loss_func, and {type(self).__name__} has its own. Override "
                    "MegatronSFTTrainer's token_loss instead, or remove the flag."
                )

    def _check_device(self) -> None:
        if self.topology.device.type != "cuda":
            return
        check_card(self.config, torch.cuda.get_device_capability(self.topology.device))
        if self.config.fp8_format and self.config.fp8_recipe == "delayed":
            self.warnings.append(DELAYED_SCALES_WARNING)
        if missing := compiled.missing_toolchain():
            self.warnings.append(
                f"Fused kernels need {missing}, which is missing here. Norms, activations and the loss run "
                "unfused, which takes more time and memory. Install it to use them."
            )

    def load_models(self) -> None:
        model = self.load_model(self.setup.source, trainable=True)
        self.learners = {"policy": Learner(model, self.config, self.config.lr, self.total_steps)}

    def load_model(
        self, source: ModelSource, *, trainable: bool = False, share_frozen_with: ShardedModel | None = None
    ) -> ShardedModel:
        return ShardedModel(
            source,
            self.config,
            self.topology,
            self.setup.dtype,
            trainable=trainable,
            share_frozen_with=share_frozen_with,
        )

    def get_batch(self, data_iterator: Batches, vp_stage: int | None = None) -> Any:
        """The next micro-batch, with whatever the loss needs. Every stage and chunk gets the same one."""
        return self.pack(next(data_iterator))

    def forward_step(self, data_iterator: Batches, model: nn.Module) -> StageOutput:
        """Run one chunk. Returns what goes to the next stage, and the loss, which only the last stage calls."""
        policy = Forward.run(model, self.get_batch(data_iterator, vp_stage_of(model)))
        if mtp := self._mtp_loss:
            return policy.hidden, lambda _: mtp.added_to(lambda: self.loss_func(policy), policy, self.policy.loss_scale)
        return policy.hidden, lambda _: self.loss_func(policy)

    @abstractmethod
    def loss_func(self, *args: Any, **kwargs: Any) -> LossOutput:
        """This micro-batch's share of the step's loss, through `step_loss`."""

    def custom_log(self, values: dict[str, float]) -> dict[str, float]:
        """A log line from the reduced metrics. A metric that counted nothing is absent from `values`."""
        return values

    def prepare_step(self, step_batch: StepBatch) -> StepBatch:
        """Whatever must see the whole step before its first backward, such as the reference's pass.

        An online trainer gets only its replica's share, a `ReplicaBatch`, which has every replica's scalars.
        """
        return step_batch

    def next_step_batch(self) -> StepBatch:
        count = self.config.global_batch_size
        if not self.config.train_iters:
            # The last step is as short as it must be for every row to be trained once in each epoch.
            count = min(count, self.total_pack_groups() - self.stream.position)
        return StepBatch(self.stream.take(count))

    def evaluation_batch(self) -> StepBatch:
        rows = self.setup.data.val
        return StepBatch([rows[index]] for index in self.evaluated_rows) if rows else StepBatch()

    def evaluation_batch_of(self, rows: range) -> StepBatch:
        self.evaluated_rows = rows
        try:
            return self.evaluation_batch()
        finally:
            self.evaluated_rows = self.validation.pooled

    def sampling_once(self) -> AbstractContextManager[None]:
        """Around the steps of one evaluation, which share whatever is sampled for their rows."""
        return nullcontext()

    def loss_terms(self, shares: dict[str, float]) -> list[LossTerm] | None:
        """The last step's loss, from this rank's `shares` of each metric, in a form that pools with another step's.

        None if a row's values depend on the step's other rows.
        """
        return None

    def train_step(self) -> Update:
        self.topology.seed_step(self.config.seed, self.step)
        step_batch = self.next_step_batch()
        self.compare_streams()
        update = self.optimize(self._begin(step_batch))
        # The step's time must include the device's work.
        self.stopwatch.wait()
        self.step += 1
        return update

    def compare_streams(self) -> None:
        """Collective. Stored rows are compared before the run starts."""
        if isinstance(self.stream, LiveStream):
            require_equal({"streamed rows": self.stream.served}, self.topology.host)

    def optimize(self, step_batch: StepBatch) -> Update:
        self.forward_backward(self.policy, step_batch, self.forward_step)
        with self.stopwatch.phase("optimizer"):
            return self.policy.update(self.step)

    def forward_backward(
        self, learner: Learner, step_batch: StepBatch, forward_step: ForwardStep, loss_key: str = "loss"
    ) -> None:
        """Accumulate the step's gradients, or with gradients off only its metrics."""
        pipeline_tokens = self.pipeline_tokens if self._packs_as_planned() else None
        with self.gradient_hook(learner, step_batch), self.stopwatch.phase("forward_backward"):
            if torch.is_grad_enabled():
                learner.zero_grad()
                self.pipeline.backward_passes = learner.model.source.backward_passes
            for metrics in self.pipeline.run(learner.chunks, step_batch, forward_step, pipeline_tokens):
                if self.topology.is_replica_leader:
                    self.metrics.add({loss_key if key == "loss" else key: value for key, value in metrics.items()})
        # Each micro-batch has added its share of the loss with a count of 0. This adds the step's count of 1.
        one = torch.ones((), dtype=torch.float64, device=self.topology.device)
        self.record({loss_key: Metric("mean", 0 * one, one)})

    @torch.no_grad()
    def evaluate(self) -> MetricWindow:
        """This rank's metrics for the validation rows, and for each dataset's. Every row counts exactly once."""
        training_metrics, self.metrics, self._eval_completions = self.metrics, MetricWindow(), []
        for learner in self.learners.values():
            learner.sync_params()
        with evaluating([chunk for learner in self.learners.values() for chunk in learner.chunks]):
            self._measure_validation()
            if self.generation:
                state, groups = self.generation.evaluate(self.step, self.validation)
                self.metrics = MetricWindow(self.metrics.state() | state)
                self._keep_eval_completions(groups, self.generation.source.reward_names)
        evaluated, self.metrics = self.metrics, training_metrics
        self.discard_step_costs()
        return evaluated

    def discard_step_costs(self) -> None:
        """The time and work so far, such as an evaluation's, belong to no training step."""
        self.stopwatch.take()
        self.pipeline.take_flops()

    def measure(self, step_batch: StepBatch) -> None:
        self.forward_backward(self.policy, step_batch, self.forward_step)

    def pack(self, samples: list[Sample]) -> MicroBatch:
        routed = torch.is_grad_enabled() and (self.config.moe_aux_loss_coeff or self.config.moe_z_loss_coeff)
        return self.pipeline.pack(samples, self.metrics if routed else None)

    def pipeline_tokens(self, samples: list[Sample]) -> int:
        """How many tokens' states `forward_step` sends to the next stage for this micro-batch."""
        return self.pipeline.pack_length(samples)

    def _packs_as_planned(self) -> bool:
        """A user's subclass may pack something else, and its stages must then tell each other their shapes."""
        methods = self.get_batch, self.forward_step, self.pack
        return all(method.__module__.startswith("swift_megatron.") for method in methods)

    def step_loss(self, batch: MicroBatch, loss: Tensor, metrics: dict[str, Metric] | None = None) -> LossOutput:
        """What Megatron's schedule wants back for a micro-batch whose share of the step's loss is `loss`."""
        # A share adds to the total; the step adds its count of 1 once.
        share = Metric("mean", loss.detach().double(), torch.zeros_like(loss, dtype=torch.float64))
        # The learner divides every gradient by the step's tokens, which this factor cancels.
        return (loss * self.totals.tokens).float(), batch.num_tokens, (metrics or {}) | {"loss": share}

    def log_mean(self, key: str, values: Tensor | NDArray[Any]) -> None:
        """From a hook: log the mean of `values` over the step's micro-batches, in every layout alike."""
        if self.topology.is_replica_leader:
            self.metrics.add({key: mean(torch.as_tensor(values))})

    def record(self, metrics: dict[str, Metric]) -> None:
        """Log what every rank computed alike for the whole step."""
        if self.topology.is_main:
            self.metrics.add(metrics)

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs beside weights and optimizers. JSON; the main rank's is saved."""
        return {"step": self.step, "position": self.stream.position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        self.stream.seek(state["position"])

    def summary(self) -> dict[str, str]:
        """This trainer's own rows in the run's summary."""
        return {}

    def take_completions(self) -> list[dict[str, Any]]:
        """Rows for `completions.jsonl` since the last call."""
        return []

    def take_eval_completions(self) -> list[dict[str, Any]]:
        """On the main rank, the last evaluation's rows for `eval_completions.jsonl`."""
        rows, self._eval_completions = self._eval_completions, []
        return rows

    def eval_reward_names(self) -> list[str]:
        """The rewards that score what an evaluation samples from the policy."""
        return self.generation.source.reward_names if self.generation else []

    def close(self) -> None:
        """Release samplers and the like."""
        if self.generation:
            self.generation.close()

    def _keep_eval_completions(self, groups: Sequence[Group], reward_names: Sequence[str]) -> None:
        if not self.topology.is_main:
            return
        self._eval_completions = completion_rows(groups, None, reward_names, self.setup.tokenizer)
        if reward_names and groups and all(np.isnan(group.totals).all() for group in groups):
            _log.warning(
                "No reward scored any completion of the evaluation at step %d, so it has no eval_reward or pass rate. "
                "Check the columns that %s reads.",
                self.step,
                " and ".join(reward_names),
            )

    def total_pack_groups(self) -> int:
        assert self.stream.pack_groups_per_epoch is not None and self.config.num_train_epochs is not None
        return self.stream.pack_groups_per_epoch * self.config.num_train_epochs

    def _check_shape(self, hook: str, result: Any, shape: Sequence[int]) -> None:
        """Another shape might broadcast, and train on something else without a word."""
        if np.shape(result) != tuple(shape):
            raise ConfigError(
                f"{type(self).__name__}.{hook} returned the shape {list(np.shape(result))}, but must return the shape "
                f"{list(shape)}. Leave sums and means to the trainer."
            )

    def _measure_validation(self) -> None:
        with self.sampling_once():
            earlier = self.metrics.state()
            self.metrics = MetricWindow(merge([earlier, measure_datasets(self.validation, self._measure_rows)]))

    def _measure_rows(self, rows: range) -> Measured:
        self.metrics = MetricWindow()
        if not (step_batch := self.evaluation_batch_of(rows)):
            return Measured(self.metrics.state(), None)
        self.measure(self._begin(step_batch))
        state = self.metrics.state()
        shares = defaultdict(float, {key: share for key, (_, share, _) in state.items()})
        # A user's subclass may divide by anything.
        built_in = type(self).__module__.startswith("swift_megatron.")
        terms = self.loss_terms(shares) if built_in else None
        if terms and self._mtp_loss:
            terms += [LossTerm(key, shares[key], count) for key, count in self._mtp_loss.counts.items()]
        return Measured(state, terms)

    def _begin(self, step_batch: StepBatch) -> StepBatch:
        self.totals = Totals.of(step_batch.samples)
        if self.config.mtp_num_layers:
            self._mtp_loss = MtpLoss(self.config, self.topology, step_batch.samples, self.totals.tokens)
        return self.prepare_step(step_batch)

"""One rank's part in `megatron eval`: training's own evaluation, of a model that is only read."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from swift_megatron.data.stream import open_stream
from swift_megatron.data.validation import ValidationRows
from swift_megatron.engine.pipeline import Pipeline
from swift_megatron.engine.stopwatch import Stopwatch
from swift_megatron.inference.eval_flags import EvalCommand
from swift_megatron.models.model import ShardedModel
from swift_megatron.models.source import ModelSource
from swift_megatron.parallel.collectives import reduce_metrics
from swift_megatron.reporting.startup import waiting_for
from swift_megatron.rollout.completion_rows import completion_rows
from swift_megatron.rollout.multi_turn import MultiTurnSource
from swift_megatron.rollout.source import TrainerResources
from swift_megatron.rollout.synchronous import SynchronousSource
from swift_megatron.tasks.setup import Setup
from swift_megatron.tasks.steps import evaluation_limit
from swift_megatron.trainers.base import BaseMegatronTrainer
from swift_megatron.trainers.dataset_metrics import evaluation_values
from swift_megatron.trainers.generation import GenerationEvaluator
from swift_megatron.utils.metrics import MetricState, resolve


@dataclass(frozen=True)
class FrozenPolicy:
    """As much of a `Learner` as an evaluation reads."""

    model: ShardedModel
    loss_scale: float = 1.0

    @property
    def chunks(self) -> Sequence[nn.Module]:
        return self.model.chunks

    def sync_params(self) -> None:
        """No optimizer leaves the weights in shards."""


class Evaluation:
    """The constructor only checks its inputs. The methods are collective."""

    def __init__(self, command: EvalCommand, setup: Setup) -> None:
        self._setup, self._step = setup, command.trained.step
        self._trainer: BaseMegatronTrainer | None = None
        self._generation: GenerationEvaluator | None = None
        config = setup.config
        self.validation = ValidationRows.of(setup.data, evaluation_limit(config))
        if command.measures_loss:
            loss_alone = config.model_copy(update={"predict_with_generate": False})
            self._trainer = config.task_spec.trainer_class()(replace(setup, config=loss_alone, val_prompts=()))
        if command.generates:
            kind = MultiTurnSource if config.plays_episodes else SynchronousSource
            source = kind(setup, open_stream(config, setup.data), max(1, self._step))
            prompts = list(setup.data.val or ()) if config.task_spec.online else setup.val_prompts
            self._generation = GenerationEvaluator(setup, source, prompts)

    def summary(self) -> dict[str, str]:
        loss = {"Loss": f"that of {self._setup.config.task}"} if self._trainer else {}
        return loss | ({"Sampling": self._generation.summary()} if self._generation else {})

    def check(self) -> None:
        if self._generation:
            if not self._setup.source.architecture.vision:
                self._generation.source.refuse_images(self._setup.source.name)
            self._generation.source.check()

    def run(self, model: ShardedModel, folder: Path) -> tuple[dict[str, float], list[dict[str, Any]]]:
        """The keys of the log line without `eval_`, and on the main rank the rows of `eval_completions.jsonl`."""
        policy, pipeline = FrozenPolicy(model), Pipeline(self._setup.config, model.topology)
        state: MetricState = {}
        rows: list[dict[str, Any]] = []
        model.topology.seed_step(self._setup.config.seed, self._step)
        if self._trainer:
            waiting_for("Computing the loss")
            state |= _loss(self._trainer, policy, pipeline, folder)
        if self._generation:
            sampled, rows = self._generate(self._generation, policy, pipeline, folder)
            state |= sampled
        finish: Callable[[dict[str, float]], dict[str, float]] = self._trainer.custom_log if self._trainer else dict
        return evaluation_values(resolve(reduce_metrics(state, model.topology.host)), finish), rows

    def _generate(
        self, generation: GenerationEvaluator, policy: FrozenPolicy, pipeline: Pipeline, folder: Path
    ) -> tuple[MetricState, list[dict[str, Any]]]:
        setup, source, topology = self._setup, generation.source, pipeline.topology

        def load_model(each: ModelSource) -> ShardedModel:
            return ShardedModel(each, setup.config, topology, setup.dtype, trainable=False)

        stopwatch = Stopwatch(topology.device)
        with contextlib.ExitStack() as stack:
            source.load(TrainerResources(policy, load_model, lambda: [policy.model], pipeline, stopwatch, folder))
            # Closing a sampler may wait for other ranks, which know nothing of one rank's failure.
            stack.callback(source.close if topology.layout.world == 1 else source.abandon)
            waiting_for("Sampling")
            state, groups = generation.evaluate(self._step, self.validation)
            stack.pop_all()
        source.close()
        return state, completion_rows(groups, None, source.reward_names, setup.tokenizer) if topology.is_main else []


def _loss(trainer: BaseMegatronTrainer, policy: Any, pipeline: Pipeline, folder: Path) -> MetricState:
    trainer.attach(pipeline, folder)
    trainer.learners = {"policy": policy}
    return trainer.evaluate().state()

"""Everything that `megatron check` finds out about a run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from swift_megatron.check.colocated import colocates
from swift_megatron.check.memory import MemoryEstimator
from swift_megatron.check.outline import Models, Outline
from swift_megatron.check.rehearsal import Rehearsal, Stage
from swift_megatron.check.workload import Workload
from swift_megatron.checkpoint.changes import compare_flags, with_origin
from swift_megatron.checkpoint.run_folder import RunFolder
from swift_megatron.checkpoint.saved_run import find_saved_run
from swift_megatron.config import TrainConfig
from swift_megatron.config.tasks import REWARDED
from swift_megatron.config.train_config import with_plugins
from swift_megatron.data.prepare import PreparedData
from swift_megatron.data.report import imbalance_warning
from swift_megatron.data.stream import open_stream
from swift_megatron.data.validation import ValidationRows
from swift_megatron.envs.limits import Limits
from swift_megatron.errors import ConfigError, UserError
from swift_megatron.parallel.layout import Layout
from swift_megatron.reporting.dashboards import check_dashboards
from swift_megatron.rewards.scorer import RewardScorer
from swift_megatron.tasks.steps import count_steps, evaluation_limit


@dataclass(frozen=True)
class Plan:
    """Attributes:
    layout: The command's, or why it cannot work. The rest is still worth seeing then.
    pack_groups_per_epoch: Rows, or packs; None when streaming, and without data.
    steps: None if they depend on data that was not given.
    stage: For a run that plays episodes.
    """

    config: TrainConfig
    tokenizer: Any
    data: PreparedData
    layout: Layout | ConfigError
    steps: int | None
    pack_groups_per_epoch: int | None
    memory: MemoryEstimator
    warnings: list[str]
    stage: Stage | None

    @classmethod
    def of(cls, config: TrainConfig, world: int, *, on_gpu: bool, gpu_gib: float | None = None) -> "Plan":
        config = with_plugins(config)
        setup = Outline.of(config)
        # A hosted model may be unable to share prompts.
        config = config.model_copy(update={"share_prompts": setup.config.share_prompts})
        models, data, tokenizer = Models.of(setup), setup.data, setup.tokenizer
        workload = Workload.of(setup)
        pack_groups = open_stream(config, data).pack_groups_per_epoch if config.dataset else None
        scored = [rows[0] for rows in setup.stored_prompts[-1:] if config.evaluates_by_generation]
        if config.task_spec.base_task in REWARDED:
            scored = [*workload.first_rows[:1], *(rows[0] for rows in setup.stored_prompts)]
        if scored:
            scorer = RewardScorer(config, tokenizer)
            for row in scored:
                scorer.check_columns(row)
        limits = Limits.of(config, data.max_length, setup.source.architecture.max_positions)
        stage = (
            Stage(config, tokenizer, limits, workload.first_rows) if config.plays_episodes and config.dataset else None
        )
        weights = config.desirable_weight, config.undesirable_weight
        imbalance = imbalance_warning(data.report.desirable, data.report.undesirable, *weights)
        memory = MemoryEstimator(models, workload, setup.dtype_name, on_gpu=on_gpu, gpu_gib=gpu_gib)
        layout = _layout(config, world, models)
        unpooled = ValidationRows.of(data, evaluation_limit(config)).warnings()
        warnings = [*filter(None, [imbalance]), *unpooled, *_obstacles(config, models)]
        steps = count_steps(config, pack_groups) if config.dataset else config.train_iters
        return cls(config, tokenizer, data, layout, steps, pack_groups, memory, warnings, stage)

    def rehearse(self, turns: Sequence[str], seconds: float) -> Rehearsal:
        """Play the first row's episode. The memory estimate then knows what the plugin adds, and whether it forks."""
        assert self.stage
        workload = self.memory.workload
        rehearsal = self.stage.rehearse(workload.first_rows[0], turns, seconds)
        if (played := rehearsal.played) and (trajectory := played.trajectory):
            added = max(0, len(trajectory.prompt) - len(played.session.sample.prompt))
            sequences = len(played.session.generations) if trajectory.forks else 1
            self.memory.workload = replace(workload, added_to_prompt=added, scripted_sequences=sequences)
        return rehearsal


def _obstacles(config: TrainConfig, models: Models) -> Iterator[str]:
    """What would stop the run on this machine, now. The plan may be for another, so these are no errors."""
    for name in models.without_weights():
        yield f"Training would be refused here: {name} holds no weights."
    try:
        check_dashboards(config)
        saved, _ = find_saved_run(config)
        if saved:
            compare_flags(with_origin(config, saved), saved)
        RunFolder.choose(config, saved.folder if saved else None)
    except UserError as error:
        yield f"Training would be refused here: {error}"


def _layout(config: TrainConfig, world: int, models: Models) -> Layout | ConfigError:
    try:
        layout = Layout.of(config, world)
        models.check_layout(layout)
        if colocates(config) and world % config.vllm_tensor_parallel_size:
            raise ConfigError(
                f"--vllm_tensor_parallel_size {config.vllm_tensor_parallel_size} does not divide the {world} training "
                "ranks. Choose a divisor."
            )
    except ConfigError as error:
        return error
    return layout

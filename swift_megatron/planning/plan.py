"""Everything that `megatron check` finds out about a run."""

from dataclasses import dataclass
from typing import Any

from swift_megatron.config import TrainConfig
from swift_megatron.config.tasks import ONLINE
from swift_megatron.data.prepare import PreparedData
from swift_megatron.data.report import imbalance_warning
from swift_megatron.data.stream import open_stream
from swift_megatron.errors import ConfigError
from swift_megatron.parallel.layout import Layout
from swift_megatron.planning.memory import MemoryEstimator
from swift_megatron.planning.outline import Models, Outline
from swift_megatron.planning.workload import Workload
from swift_megatron.rewards.plugins import load_plugins
from swift_megatron.rewards.scorer import RewardScorer
from swift_megatron.trainers.steps import count_steps


@dataclass(frozen=True)
class Plan:
    """Attributes:
    layout: The command's, or why it cannot work. The rest is still worth seeing then.
    units_per_epoch: Rows, or packs; None when streaming.
    """

    config: TrainConfig
    tokenizer: Any
    data: PreparedData
    layout: Layout | ConfigError
    steps: int
    units_per_epoch: int | None
    memory: MemoryEstimator
    warnings: list[str]

    @classmethod
    def of(cls, config: TrainConfig, world: int, *, on_gpu: bool) -> "Plan":
        load_plugins(config.external_plugins)
        setup = Outline.of(config)
        models, data, tokenizer = Models.of(setup), setup.data, setup.tokenizer
        workload, units = Workload.of(data), open_stream(config, data).units_per_epoch
        if config.task in ONLINE:
            RewardScorer(config, tokenizer).check_columns(workload.first_rows[0])
        weights = config.desirable_weight, config.undesirable_weight
        imbalance = imbalance_warning(data.report.desirable, data.report.undesirable, *weights)
        memory = MemoryEstimator(models, workload, setup.dtype_name, on_gpu=on_gpu)
        layout = _layout(config, world, models)
        return cls(
            config, tokenizer, data, layout, count_steps(config, units), units, memory, [*filter(None, [imbalance])]
        )


def _layout(config: TrainConfig, world: int, models: Models) -> Layout | ConfigError:
    try:
        layout = Layout.of(config, world)
        models.check_layout(layout)
    except ConfigError as error:
        return error
    return layout

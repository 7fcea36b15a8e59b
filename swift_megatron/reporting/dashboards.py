"""The dashboards that `--report_to` names. Each library is imported only when it is asked for."""

import importlib
import importlib.util
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol

from swift_megatron.config import TrainConfig
from swift_megatron.errors import ConfigError, RunError


class Dashboard(Protocol):
    """The part of a wandb or swanlab run that we use."""

    def log(self, data: Mapping[str, float], step: int) -> None: ...

    def finish(self) -> None: ...


class TensorBoard:
    def __init__(self, config: TrainConfig, folder: Path, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # TensorBoard hides what earlier event files hold from `purge_step` on.
        purge_step = first_step + 1 if first_step else 0
        self._writer = SummaryWriter(str(config.tensorboard_dir or folder / "runs"), purge_step=purge_step)

    def log(self, data: Mapping[str, float], step: int) -> None:
        for tag, value in data.items():
            self._writer.add_scalar(tag, value, step)
        self._writer.flush()

    def finish(self) -> None:
        self._writer.close()


def _wandb(config: TrainConfig, folder: Path, first_step: int) -> Dashboard:
    return importlib.import_module("wandb").init(
        project=config.wandb_project,
        name=config.wandb_exp_name or folder.resolve().name,
        dir=str(folder),
        config=config.model_dump(mode="json"),
    )


def _swanlab(config: TrainConfig, folder: Path, first_step: int) -> Dashboard:
    return importlib.import_module("swanlab").init(
        project=config.swanlab_project,
        experiment_name=config.swanlab_exp_name or folder.resolve().name,
        logdir=str(folder / "swanlab"),
        config=config.model_dump(mode="json"),
    )


# Each key is also the name of the package to install.
_OPENERS: dict[str, Callable[[TrainConfig, Path, int], Dashboard]] = {
    "tensorboard": TensorBoard,
    "wandb": _wandb,
    "swanlab": _swanlab,
}


def _requested(config: TrainConfig) -> list[str]:
    return [name for name in _OPENERS if name in config.report_to]


def check_dashboards(config: TrainConfig) -> None:
    """Refuse a dashboard whose package is missing."""
    for name in _requested(config):
        if importlib.util.find_spec(name) is None:
            raise ConfigError(
                f"--report_to {name} needs the {name} package, which is not installed. "
                f"Run `pip install {name}`, or take {name} out of --report_to."
            )


def open_dashboards(config: TrainConfig, folder: Path, first_step: int) -> list[Dashboard]:
    dashboards: list[Dashboard] = []
    for name in _requested(config):
        try:
            dashboards.append(_OPENERS[name](config, folder, first_step))
        except Exception as error:
            for dashboard in dashboards:
                dashboard.finish()
            raise RunError(f"Could not start {name}: {error}. Fix that, or take {name} out of --report_to.") from error
    return dashboards


def dashboard_tag(key: str) -> str:
    """`rewards/chosen` is shown as `train/rewards_chosen`, and `eval_loss` as `eval/loss`."""
    section = "eval" if key.startswith("eval_") else "train"
    return f"{section}/{key.removeprefix('eval_').replace('/', '_')}"

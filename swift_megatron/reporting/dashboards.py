"""The dashboards that `--report_to` names. Each library is imported only when it is asked for."""

import importlib
import importlib.util
import json
import os
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol

from swift_megatron.config import TrainConfig
from swift_megatron.errors import ConfigError, RunError
from swift_megatron.utils.system import replacing

# Which run at W&B or SwanLab a folder's logs went to.
RUN_IDS_FILE = "dashboards.json"
FORMAT_VERSION = 1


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


def _hosted_run(service: str, project: str, exp_name: str | None, folder: Path, first_step: int) -> dict[str, str]:
    """The `id` and `name` of the run at a service. A resumed run keeps them, unless it is given another place."""
    path = folder / RUN_IDS_FILE
    try:
        stored = json.loads(path.read_bytes())
        runs = dict(stored["runs"]) if stored["version"] <= FORMAT_VERSION else {}
    except (OSError, ValueError, KeyError, TypeError):
        runs = {}
    place = {"project": project, "exp_name": exp_name}
    if not first_step or not place.items() <= runs.get(service, {}).items():
        # Older SwanLab servers take exactly 21 characters.
        runs[service] = place | {"id": uuid.uuid4().hex[:21], "name": exp_name or folder.resolve().name}
    runs[service]["id"] = os.environ.get(f"{service.upper()}_RUN_ID") or runs[service]["id"]
    with replacing(path) as draft:
        draft.write_text(json.dumps({"version": FORMAT_VERSION, "runs": runs}, indent=2))
    return runs[service]


def _wandb(config: TrainConfig, folder: Path, first_step: int) -> Dashboard:
    run = _hosted_run("wandb", config.wandb_project, config.wandb_exp_name, folder, first_step)
    return importlib.import_module("wandb").init(
        project=config.wandb_project,
        name=run["name"],
        id=run["id"],
        resume="allow" if first_step else None,
        dir=str(folder),
        config=config.model_dump(mode="json"),
    )


def _swanlab(config: TrainConfig, folder: Path, first_step: int) -> Dashboard:
    run = _hosted_run("swanlab", config.swanlab_project, config.swanlab_exp_name, folder, first_step)
    return importlib.import_module("swanlab").init(
        project=config.swanlab_project,
        experiment_name=run["name"],
        id=run["id"],
        # SwanLab takes an id only from a run that may resume.
        resume="allow",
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


def open_dashboards(config: TrainConfig, folder: Path, first_step: int) -> dict[str, Dashboard]:
    dashboards: dict[str, Dashboard] = {}
    for name in _requested(config):
        try:
            dashboards[name] = _OPENERS[name](config, folder, first_step)
        except Exception as error:
            for dashboard in dashboards.values():
                dashboard.finish()
            raise RunError(f"Could not start {name}: {error}. Fix that, or take {name} out of --report_to.") from error
    return dashboards


def dashboard_tag(key: str) -> str:
    """`rewards/chosen` is shown as `train/rewards_chosen`, and `eval_loss` as `eval/loss`."""
    section = "eval" if key.startswith("eval_") else "train"
    return f"{section}/{key.removeprefix('eval_').replace('/', '_')}"

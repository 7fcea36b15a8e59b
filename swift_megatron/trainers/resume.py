"""What a checkpoint records of a trainer, and the way back."""

import functools
from typing import Any

import torch.distributed as dist

from swift_megatron.config.tasks import ONLINE
from swift_megatron.engine.checkpoint.changes import refusal
from swift_megatron.engine.checkpoint.learner_state import restore_learner
from swift_megatron.engine.checkpoint.saved_run import SavedRun
from swift_megatron.metrics import MetricWindow
from swift_megatron.models.recipe import Recipe
from swift_megatron.models.shard_files import Shards
from swift_megatron.models.source import lasting_name
from swift_megatron.parallel.collectives import from_main_rank, reduce_metrics
from swift_megatron.trainers.base import BaseMegatronTrainer
from swift_megatron.trainers.retokenised import accept_retokenised


class Origin:
    """The models and data that a run started from. A resumed run reads them again, so they must be the same."""

    def __init__(self, trainer: BaseMegatronTrainer) -> None:
        self._setup = trainer.setup
        others = {role: getattr(trainer, f"{role}_recipe", None) for role in ("reference", "critic")}
        self._recipes: dict[str, Recipe] = {"base": trainer.setup.recipe} | {
            role: recipe for role, recipe in others.items() if recipe
        }

    @functools.cached_property
    def record(self) -> dict[str, Any]:
        """Reads every weight file once, so only the main rank asks, and only when it must."""
        recipe = self._setup.recipe
        digests: dict[Any, str] = {}
        models = {}
        for role, each in self._recipes.items():
            files = each.folder, each.adapter and each.adapter.folder
            models[role] = digests[files] = digests.get(files) or each.fingerprint()
        return {
            "model": lasting_name(recipe.name, recipe.folder),
            "adapter": str(recipe.adapter.folder.resolve()) if recipe.adapter and recipe.adapter.folder else None,
            "dtype": self._setup.dtype_name,
            "data": self._setup.data.fingerprint,
            "models": models,
        }

    def check(self, saved: SavedRun) -> None:
        """Collective."""
        before, now = saved.state["origin"], from_main_rank(lambda: self.record)
        if before["dtype"] != now["dtype"]:
            raise refusal(saved, f"--torch_dtype {before['dtype']}", now["dtype"], "its weights have that precision")
        for role, recipe in self._recipes.items():
            if before["models"].get(role, now["models"][role]) != now["models"][role]:
                was = f"the base model {before['model']}" if role == "base" else f"another {role} model"
                raise refusal(saved, was, recipe.name, "the weights, config or starting adapter differ")
        if before["data"] != now["data"] and not accept_retokenised(self._setup, saved):
            dataset = " ".join(saved.state["flags"]["dataset"])
            raise refusal(saved, f"the rows of --dataset {dataset}", "other rows", "the data or its tokens changed")


def trainer_record(trainer: BaseMegatronTrainer) -> dict[str, Any]:
    """Collective."""
    return {
        "flags": trainer.config.model_dump(mode="json"),
        "layout": str(trainer.topology.layout),
        "trainer": trainer.state_dict(),
        "metrics": reduce_metrics(trainer.metrics.state(), trainer.topology.device),
    }


def plan_remaining_steps(trainer: BaseMegatronTrainer, saved: SavedRun) -> None:
    """After another batch size, or the short last step of a run that is now extended, count from the cursor."""
    config, position = trainer.config, saved.state["trainer"]["position"]
    if config.task in ONLINE or position == saved.step * config.global_batch_size:
        return
    if not config.train_iters:
        trainer.total_steps = saved.step - (position - trainer.epoch_units()) // config.global_batch_size
    if config.precompute_ref_log_probs and saved.step < trainer.total_steps:
        reason = "the steps would no longer be those that are scored from the start"
        raise refusal(saved, "other batches", "--precompute_ref_log_probs", reason)


def restore(trainer: BaseMegatronTrainer, saved: SavedRun) -> None:
    """Collective, on a trainer that has loaded the models which the run started from."""
    saved.manifest.check_contents(sorted(saved.manifest.files)[dist.get_rank() :: dist.get_world_size()])
    dist.barrier()
    shards = Shards(saved.manifest)
    for role, learner in trainer.learners.items():
        counters = None if trainer.config.no_load_optim else saved.state["optimizers"][role]
        restore_learner(role, learner, shards, counters)
    trainer.load_state_dict(saved.state["trainer"])
    if trainer.topology.is_main:
        trainer.metrics = MetricWindow(saved.state["metrics"])

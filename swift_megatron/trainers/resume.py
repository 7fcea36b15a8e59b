"""What a checkpoint records of a trainer, and the way back."""

from typing import Any

import torch.distributed as dist

from swift_megatron.background import in_background
from swift_megatron.config.tasks import ONLINE
from swift_megatron.data.tokenizer import load_tokenizer
from swift_megatron.engine.checkpoint.adapter_origin import AdapterOrigin
from swift_megatron.engine.checkpoint.changes import refusal
from swift_megatron.engine.checkpoint.learner_state import restore_learner
from swift_megatron.engine.checkpoint.saved_run import SavedRun
from swift_megatron.metrics import MetricWindow
from swift_megatron.models.recipe import Recipe
from swift_megatron.models.shard_files import Shards
from swift_megatron.parallel.collectives import from_main_rank, reduce_metrics
from swift_megatron.reporting.startup import waiting_for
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
        reward_models = getattr(getattr(trainer, "rollouts", None), "reward_models", ())
        self._reward_models: dict[str, Recipe] = {each.name: each.recipe for each in reward_models}
        recipes = [*self._recipes.values(), *self._reward_models.values()]
        self._files = list(dict.fromkeys(files for recipe in recipes for files in recipe.tensor_files()))
        # It reads every weight file, so only the main rank does it, beside the loading and only if it is needed.
        config = trainer.config
        needed = dist.get_rank() == 0 and (config.save_strategy != "no" or config.resume_from_checkpoint)
        self._record = in_background(self._describe) if needed else None

    @property
    def record(self) -> dict[str, Any]:
        return self._record.result() if self._record else {}

    def check_files(self) -> None:
        """Collective. The ranks share out the checksums, which each would otherwise take of all that it reads."""
        listed = [(files, path) for files in self._files for path in files.paths]
        if any(files.unchecked for files in self._files):
            waiting_for("Checking the weights against their checksums")
        for files, path in listed[dist.get_rank() :: dist.get_world_size()]:
            files.check(path)
        dist.barrier()
        for files in self._files:
            files.unchecked.clear()

    def settle(self) -> tuple[dict[str, Any], list[str]]:
        """Collective, after loading: the main rank's record and notes. From here on the models' files may go."""
        if self._record and not self._record.done():
            waiting_for("Taking the fingerprint of the weights")
        record, recipe, notes = self.record, self._setup.recipe, []
        trained_on = AdapterOrigin.read(recipe.adapter.folder) if recipe.adapter and recipe.adapter.folder else None
        if record and trained_on and (mismatch := trained_on.mismatch(recipe)):
            notes.append(f"--adapters: {mismatch}")
        for files in self._files:
            files.require_unchanged()
        dist.barrier()
        return record, notes

    def _describe(self) -> dict[str, Any]:
        recipe = self._setup.recipe
        digests: dict[Any, str] = {}
        models = {}
        for role, each in self._recipes.items():
            files = each.folder, each.adapter and each.adapter.folder
            models[role] = digests[files] = digests.get(files) or each.fingerprint()
        return {
            "model": recipe.lasting_name,
            "adapter": str(recipe.adapter.folder.resolve()) if recipe.adapter and recipe.adapter.folder else None,
            "base": recipe.with_adapter(None).fingerprint(),
            "dtype": self._setup.dtype_name,
            "data": self._setup.data.fingerprint,
            "models": models,
            "reward_models": {name: each.fingerprint() for name, each in self._reward_models.items()},
        }

    def check(self, saved: SavedRun) -> list[str]:
        """Collective. Gives a note for each change that a run may have."""
        before, now = saved.state["origin"], from_main_rank(lambda: self.record)
        if before["dtype"] != now["dtype"]:
            raise refusal(saved, f"--torch_dtype {before['dtype']}", now["dtype"], "its weights have that precision")
        for role, recipe in self._recipes.items():
            digest = before["models"].get(role, now["models"][role])
            if digest != now["models"][role] and digest != self._first_release_fingerprint(recipe, before):
                was = f"the base model {before['model']}" if role == "base" else f"another {role} model"
                raise refusal(saved, was, recipe.name, "the weights, config or starting adapter differ")
        if before["data"] != now["data"] and not accept_retokenised(self._setup, saved):
            dataset = " ".join(saved.state["flags"]["dataset"])
            raise refusal(saved, f"the rows of --dataset {dataset}", "other rows", "the data or its tokens changed")
        return [
            f"--reward_model {name} has other weights than at the save; the new ones apply from here on."
            for name, digest in before.get("reward_models", {}).items()
            if now["reward_models"].get(name, digest) != digest
        ]

    def _first_release_fingerprint(self, recipe: Recipe, before: dict[str, Any]) -> str | None:
        """Collective. That release left out the tokens that the starting adapter had added."""
        if "base" in before or not before["adapter"]:
            return None
        tokenizer = load_tokenizer(self._setup.config, self._setup.recipe.folder)
        vocab_size = max(recipe.architecture.hf_config.vocab_size, len(tokenizer))
        return from_main_rank(recipe.changed(vocab_size=vocab_size).fingerprint)


def trainer_record(trainer: BaseMegatronTrainer) -> dict[str, Any]:
    """Collective."""
    return {
        "flags": trainer.config.model_dump(mode="json"),
        "layout": str(trainer.topology.layout),
        "trainer": trainer.state_dict(),
        "metrics": reduce_metrics(trainer.metrics.state(), trainer.topology.host),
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

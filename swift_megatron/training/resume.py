"""What a checkpoint records of a trainer, and the way back."""

from typing import Any

import torch.distributed as dist

from swift_megatron.checkpoint.adapter_origin import AdapterOrigin
from swift_megatron.checkpoint.blocks import TensorBlock, reference_blocks
from swift_megatron.checkpoint.changes import refusal
from swift_megatron.checkpoint.learner_state import fill_blocks, restore_learner
from swift_megatron.checkpoint.saved_run import SavedRun
from swift_megatron.data.images.processor import image_processor_of
from swift_megatron.data.stream import LiveStream
from swift_megatron.data.tokenize.tokenizer import load_tokenizer
from swift_megatron.engine.moving_reference import MovingReference
from swift_megatron.models.files.shard_files import Shards
from swift_megatron.models.source import ModelSource
from swift_megatron.parallel.collectives import from_main_rank, reduce_metrics
from swift_megatron.reporting.startup import waiting_for
from swift_megatron.trainers.base import BaseMegatronTrainer
from swift_megatron.trainers.rlhf import MegatronRLHFTrainer
from swift_megatron.training.retokenised import accept_retokenised
from swift_megatron.utils.background import in_background
from swift_megatron.utils.metrics import MetricWindow


class Origin:
    """The models and data that a run started from. A resumed run reads them again, so they must be the same."""

    def __init__(self, trainer: BaseMegatronTrainer, *, has_callbacks: bool = False) -> None:
        self._setup = trainer.setup
        others = {role: getattr(trainer, f"{role}_source", None) for role in ("reference", "critic", "teacher")}
        self._sources: dict[str, ModelSource] = {"base": trainer.setup.source} | {
            role: source for role, source in others.items() if source
        }
        reward_models = getattr(getattr(trainer, "rollouts", None), "reward_models", ())
        self._reward_models: dict[str, ModelSource] = {each.name: each.source for each in reward_models}
        sources = [*self._sources.values(), *self._reward_models.values()]
        self._files = list(dict.fromkeys(files for source in sources for files in source.tensor_files()))
        # It reads every weight file, so only the main rank does it, beside the loading and only if it is needed.
        config = trainer.config
        needed = dist.get_rank() == 0 and (
            config.save_strategy != "no" or has_callbacks or config.resume_from_checkpoint
        )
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
        record, source, notes = self.record, self._setup.source, []
        trained_on = AdapterOrigin.read(source.adapter.folder) if source.adapter and source.adapter.folder else None
        if record and trained_on and (mismatch := trained_on.mismatch(source)):
            notes.append(f"--adapters: {mismatch}")
        for files in self._files:
            files.require_unchanged()
        dist.barrier()
        return record, notes

    def _describe(self) -> dict[str, Any]:
        source = self._setup.source
        digests: dict[Any, str] = {}
        models = {}
        for role, each in self._sources.items():
            files = each.folder, each.adapter and each.adapter.folder
            models[role] = digests[files] = digests.get(files) or each.fingerprint()
        return {
            "model": source.lasting_name,
            "adapter": str(source.adapter.folder.resolve()) if source.adapter and source.adapter.folder else None,
            "base": source.with_adapter(None).fingerprint(),
            "dtype": self._setup.dtype_name,
            "data": self._setup.data.fingerprint,
            "tree_budget": self._setup.data.tree_budget,
            "shares_a": source.lora_targets.shares_a,
            "reads_images": image_processor_of(self._setup.tokenizer) is not None,
            "models": models,
            "reward_models": {name: each.fingerprint() for name, each in self._reward_models.items()},
        }

    def check(self, saved: SavedRun) -> list[str]:
        """Collective. Gives a note for each change that a run may have."""
        before, now = saved.state["origin"], from_main_rank(lambda: self.record)
        if before["dtype"] != now["dtype"]:
            raise refusal(saved, f"--torch_dtype {before['dtype']}", now["dtype"], "its weights have that precision")
        for role, source in self._sources.items():
            digest = before["models"].get(role, now["models"][role])
            if digest != now["models"][role] and digest != self._first_release_fingerprint(source, before):
                was = f"the base model {before['model']}" if role == "base" else f"another {role} model"
                raise refusal(saved, was, source.name, "the weights, config or starting adapter differ")
        if before["data"] != now["data"] and not accept_retokenised(self._setup, saved):
            dataset = " ".join(saved.state["flags"]["dataset"])
            raise refusal(saved, f"the rows of --dataset {dataset}", "other rows", "the data or its tokens changed")
        return [
            f"--reward_model {name} has other weights than at the save; the new ones apply from here on."
            for name, digest in before.get("reward_models", {}).items()
            if now["reward_models"].get(name, digest) != digest
        ]

    def _first_release_fingerprint(self, source: ModelSource, before: dict[str, Any]) -> str | None:
        """Collective. That release left out the tokens that the starting adapter had added."""
        if "base" in before or not before["adapter"]:
            return None
        tokenizer = load_tokenizer(self._setup.config, self._setup.source.folder)
        vocab_size = max(source.architecture.hf_config.vocab_size, len(tokenizer))
        return from_main_rank(source.changed(vocab_size=vocab_size).fingerprint)


def trainer_record(trainer: BaseMegatronTrainer) -> dict[str, Any]:
    """Collective."""
    reference = _moving_reference(trainer)
    return {
        "flags": trainer.config.model_dump(mode="json"),
        "layout": str(trainer.topology.layout),
        "trainer": trainer.state_dict(),
        "streamed": trainer.stream.served if isinstance(trainer.stream, LiveStream) else None,
        "reference_moved": bool(reference and reference.moved),
        "metrics": reduce_metrics(trainer.metrics.state(), trainer.topology.host),
    }


def moved_reference_blocks(trainer: BaseMegatronTrainer) -> list[TensorBlock]:
    """None until the first sync, since the reference's own files have its weights until then."""
    reference = _moving_reference(trainer)
    return list(reference_blocks(reference)) if reference and reference.moved else []


def _moving_reference(trainer: BaseMegatronTrainer) -> MovingReference | None:
    return trainer.moving_reference if isinstance(trainer, MegatronRLHFTrainer) else None


def plan_remaining_steps(trainer: BaseMegatronTrainer, saved: SavedRun) -> None:
    """After another batch size, or the short last step of a run that is now extended, count from the cursor."""
    config, position = trainer.config, saved.state["trainer"]["position"]
    if config.task_spec.online or position == saved.step * config.global_batch_size:
        return
    if not config.train_iters:
        trainer.total_steps = saved.step - (position - trainer.total_pack_groups()) // config.global_batch_size
    if config.precompute_ref_log_probs and saved.step < trainer.total_steps:
        reason = "the cached reference log-probs were computed for the old batches"
        raise refusal(saved, "other batches", "--precompute_ref_log_probs", reason)


def restore(trainer: BaseMegatronTrainer, saved: SavedRun) -> None:
    """Collective, on a trainer that has loaded the models which the run started from."""
    saved.manifest.check_contents(sorted(saved.manifest.files)[dist.get_rank() :: dist.get_world_size()])
    dist.barrier()
    shards = Shards(saved.manifest)
    for role, learner in trainer.learners.items():
        counters = None if trainer.config.no_load_optim else saved.state["optimizers"][role]
        restore_learner(role, learner, shards, counters)
    if (reference := _moving_reference(trainer)) and saved.state.get("reference_moved"):
        fill_blocks(reference_blocks(reference), shards)
        reference.moved = True
    if isinstance(trainer.stream, LiveStream) and (served := saved.state.get("streamed")):
        trainer.stream.expected = (served[0], served[1])
    # Taken out, because `saved` lasts as long as the run and this part may hold a whole rollout.
    trainer.load_state_dict(saved.state.pop("trainer"))
    if trainer.topology.is_main:
        trainer.metrics = MetricWindow(saved.state["metrics"])

"""Writes a run's trained weights into the transformers model that it started from."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from swift_megatron.checkpoint.run_folder import hidden
from swift_megatron.errors import CheckpointError, ModelError, RunError
from swift_megatron.models.files.loaded_model import no_progress_bars
from swift_megatron.reporting.startup import waiting_for
from swift_megatron.tasks.setup import Setup
from swift_megatron.utils.run_names import MERGED
from swift_megatron.utils.system import DISK_REMEDY, os_errors_as

if TYPE_CHECKING:
    from swift_megatron.trainers.base import BaseMegatronTrainer


@dataclass(frozen=True)
class HandBack:
    """The model keeps its parameter objects, their devices and their dtypes."""

    model: Any

    def check(self, setup: Setup) -> None:
        if setup.source.architecture.head == "scalar" and self.model.get_output_embeddings() is not None:
            raise ModelError(
                f"This task trains a head that scores, and a {type(self.model).__name__} has none to take it. Load the "
                "model with AutoModelForSequenceClassification, or give its folder or hub id."
            )

    def from_trainer(self, trainer: "BaseMegatronTrainer") -> None:
        """Collective. It goes through files, because transformers' loader alone knows each type's names in memory."""
        from swift_megatron.models.export import save_model

        checkpoint = trainer.folder / f"checkpoint-{trainer.step}"
        if folder := _whole_model(checkpoint):
            self._load(folder)
            return
        folder, learner = hidden(checkpoint), trainer.learners["policy"]
        try:
            learner.sync_params()
            with os_errors_as(RunError, f"The trained weights cannot be passed on through {folder}", DISK_REMEDY):
                save_model(learner.model, trainer.setup.tokenizer, folder)
            dist.barrier()
            self._load(folder)
            dist.barrier()
        finally:
            if trainer.topology.is_main:
                shutil.rmtree(folder, ignore_errors=True)

    def from_checkpoint(self, checkpoint: Path) -> None:
        """Of a run that has nothing left to train."""
        if not (folder := _whole_model(checkpoint)):
            raise CheckpointError(
                f"{checkpoint} ends the run, and has no whole model in Hugging Face format to put into the loaded one. "
                "Write one with `megatron export`, or raise train_iters to go on."
            )
        self._load(folder)

    def _load(self, folder: Path) -> None:
        waiting_for("Putting the trained weights into the loaded model")
        if not _whole_model(folder):
            raise RunError(f"Rank {dist.get_rank()} cannot see {folder}. Put --output_dir on a disk that all share.")
        model = self.model
        with no_progress_bars():
            trained = type(model).from_pretrained(folder, dtype="auto")
        embedding, head = trained.get_input_embeddings(), trained.get_output_embeddings()
        if embedding.weight.shape != model.get_input_embeddings().weight.shape:
            model.resize_token_embeddings(len(embedding.weight), mean_resizing=False)
        own_head = model.get_output_embeddings()
        if head and head.weight is not embedding.weight and own_head.weight is model.get_input_embeddings().weight:
            # An adapter on one end of a tied model has parted the two.
            own_head.weight = torch.nn.Parameter(own_head.weight.detach().clone(), own_head.weight.requires_grad)
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
            model.all_tied_weights_keys = trained.all_tied_weights_keys
        model.load_state_dict(trained.state_dict())
        if head:
            model.generation_config.eos_token_id = trained.generation_config.eos_token_id
            return
        model.config.get_text_config().pad_token_id = trained.config.get_text_config().pad_token_id
        for key in ("id2label", "label2id", "problem_type"):
            setattr(model.config, key, getattr(trained.config, key))


def _whole_model(checkpoint: Path) -> Path | None:
    folders = (checkpoint.with_name(checkpoint.name + MERGED), checkpoint)
    return next((folder for folder in folders if any(folder.glob("model*.safetensors"))), None)

"""The user's run, changed as little as a comparison of a few steps needs."""

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from swift_megatron.config import TrainConfig
from swift_megatron.errors import ConfigError, ModelError
from swift_megatron.models.files.shard_files import ShardFiles
from swift_megatron.models.hosted.spec import HostedSpec
from swift_megatron.models.shrunken import without_dropout
from swift_megatron.models.source import ModelSource
from swift_megatron.parallel.layout import Layout
from swift_megatron.tasks.setup import ONE_RANK, Setup, teacher_layout

_STAGE_SIZES = {"decoder_first_pipeline_num_layers": None, "decoder_last_pipeline_num_layers": None}
_PLAIN = {
    "overlap_grad_reduce": False,
    "overlap_param_gather": False,
    # The cache would hand the layout's reference log-probs to the runs that are to check them.
    "precompute_ref_log_probs": False,
}


@dataclass(frozen=True)
class TrialSetup(Setup):
    """Every model is without dropout, and has at most `layers` layers."""

    layers: int | None = None

    @classmethod
    def of(cls, config: TrainConfig, world: int, steps: int, layers: int | None, folder: Path) -> "TrialSetup":
        setup = Setup.prepare(_trial_config(config, steps, layers, folder), world)
        trial = cls(**vars(setup), layers=layers)
        source = trial._adjusted(setup.source)
        if source.first_trained is None:
            raise ConfigError(f"--verify_layers {layers} leaves only frozen tensors. Raise it, or remove it.")
        return dataclasses.replace(trial, source=source)

    def companion(self, *args: Any, **kwargs: Any) -> ModelSource:
        return self._adjusted(super().companion(*args, **kwargs), teaches=kwargs.get("teaches", False))

    def on_one_rank(self, **flags: Any) -> "TrialSetup":
        return dataclasses.replace(self, config=self.config.replace(**ONE_RANK, **_PLAIN, **flags), layout=Layout())

    def _adjusted(self, source: ModelSource, *, teaches: bool = False) -> ModelSource:
        if isinstance(source.files, ShardFiles):
            raise ModelError(
                f"{source.name} holds no Hugging Face weights, so transformers cannot load it. "
                "Convert it with `megatron export --to_hf true` and verify the result."
            )
        shape = source.architecture
        count = self.layers or shape.num_layers
        kept, cut = shape.layers[:count], shape.layers[count:] + shape.cut_layers
        if not shape.hosting:
            kept = tuple(dataclasses.replace(layer, residual_dropout=0.0) for layer in kept)
        source = source.changed(layers=kept, cut_layers=cut, attention_dropout=0.0)
        if isinstance(shape, HostedSpec):
            if cut and not shape.hosting.cuts:
                raise ConfigError(
                    f"--verify_layers cannot cut {source.name}: its layers pass each other more than the hidden "
                    "states, or share weights. Remove it."
                )
            source = source.changed(model_config=without_dropout(shape.model_config))
        source.architecture.check_layout(teacher_layout(source, self.source, self.layout) if teaches else self.layout)
        return dataclasses.replace(source, adapter=source.adapter and dataclasses.replace(source.adapter, dropout=0.0))


def _trial_config(config: TrainConfig, steps: int, layers: int | None, folder: Path) -> TrainConfig:
    changes: dict[str, Any] = {
        "train_iters": steps,
        "output_dir": str(folder),
        "resume_from_checkpoint": None,
        "finetune": True,
        "lora_dropout": 0.0,
        # The sampler is checked against the weights of the step that trains on its tokens.
        "async_generate": False,
        "in_flight_updates": False,
        # During a warm-up the first updates are too small to show anything.
        "lr_warmup_iters": 0,
        "lr_warmup_fraction": None,
        "lr_decay_style": "constant",
        "critic_warmup_steps": 0,
        "use_vllm": False,
        "sync_ref_model": False,
        # transformers chooses its own experts.
        "router_replay_mode": "disabled",
        "mtp_num_layers": None,
        # In bf16 the iteration would magnify a difference in a gradient's last bit.
        "muon_fp32_matmul_prec": "highest",
    }
    if config.mtp_num_layers and (stages := config.pipeline_model_parallel_layout):
        changes["pipeline_model_parallel_layout"] = re.sub(r"\(m\)\*\d+|m(\*\d+)?", "", stages)
    return config.replace(**changes | (_STAGE_SIZES if layers else {}))


def describe_changes(config: TrainConfig, layers: int | None) -> list[str]:
    """What the user should know about how the trial differs from `config`."""
    notes = ["Dropout is off, the learning rate is constant, and nothing is saved or resumed."]
    if layers and any(getattr(config, flag) for flag in _STAGE_SIZES):
        notes.append("The stages share the cut model's layers evenly, whatever sizes the command gives them.")
    if layers and config.pipeline_model_parallel_layout:
        notes.append("The stages share the cut model's layers in the proportions of --pipeline_model_parallel_layout.")
    if config.student_samples or config.seq_kd:
        notes.append("The built-in sampler runs once; its completions and their rewards are then replayed.")
    if config.sync_ref_model:
        notes.append("The reference stays fixed, whatever --sync_ref_model says.")
    if config.router_replay_mode != "disabled":
        notes.append("Router replay is off, because transformers chooses its own experts.")
    if config.mtp_num_layers:
        notes.append("The multi-token-prediction layers are left out, because transformers' model has none.")
    if config.uses_muon and config.muon_fp32_matmul_prec != "highest":
        notes.append("Muon orthogonalises in float32, because bf16's rounding would hide a wrong update.")
    if config.plays_episodes:
        notes.append(
            "Your tools, environments or agent really ran, once. An episode that had one turn, or no fork, was given "
            "more sampled turns behind made-up observations."
        )
    if config.task_spec.base_task == "kto" and config.reference_pass == "inline" and config.calculate_KL:
        notes.append(
            "Inline KTO takes its baseline over the micro-batches that the data-parallel ranks run together, so the "
            "other runs use those groups of rows. Another layout or micro-batch size would give another loss."
        )
    return notes

"""What may differ between a saved run and the command that resumes it."""

from pathlib import Path
from typing import Any

from swift_megatron.checkpoint.saved_run import SavedRun, resuming_flag
from swift_megatron.config import TrainConfig
from swift_megatron.config.train_config import applies
from swift_megatron.config.unused import unused_reason
from swift_megatron.config.wording import as_typed
from swift_megatron.errors import CheckpointError

_ADAPTER = ["lora_rank", "lora_alpha", "lora_bias", "lora_dtype", "use_rslora", "use_dora"]
_ADAPTER += ["target_modules", "target_regex", "modules_to_save", "lora_full_vit"]
_TENSORS = ["task", "task_type", "num_labels", "tuner_type", *_ADAPTER]
_TENSORS += ["mtp_num_layers", "mtp_shared_weights"]
_FREEZING = ["freeze_parameters", "freeze_parameters_regex", "freeze_parameters_ratio"]
_FREEZING += ["trainable_parameters", "trainable_parameters_regex"]
_PARTS = ["freeze_llm", "freeze_vit", "freeze_aligner"]
_ORDER = ["data_seed", "dataset_shuffle", "train_dataloader_shuffle", "streaming", "packing", "interleave_prob"]
_ROLLOUT = ["global_batch_size", "num_generations", "generation_batch_size", "num_iterations", "num_ppo_epochs"]
_REWARDS = ["reward_funcs", "reward_model", "reward_weights", "beta", "kl_coef", "log_kl", "temperature"]
_REWARDS += ["kl_in_reward", "advantage_estimator", "scale_rewards", "overlong_filter"]
_REWARDS += ["gamma", "lam", "whiten_advantages", "router_replay_mode", "teacher_kl_coef"]
_REWARDS += ["tools", "environment_factory", "multi_turn_scheduler", "gym_env", "use_gym_env", "agent"]
# They say where the run is, not what it does.
_PLACES = [
    "output_dir",
    "add_version",
    "resume_from_checkpoint",
    "finetune",
    "mcore_model",
    "mcore_adapter",
    "no_load_optim",
]


def with_origin(config: TrainConfig, saved: SavedRun) -> TrainConfig:
    """Under `--finetune false` a flag names the checkpoint. Point it at what the run started from instead."""
    flag, origin = resuming_flag(config), saved.state["origin"]
    if flag is None:
        return config
    changes: dict[str, Any] = {flag: None, "finetune": True}
    changes["resume_from_checkpoint"] = config.resume_from_checkpoint or str(saved.folder)
    if flag == "mcore_model" and Path(config.model) == Path(config.mcore_model or ""):
        changes["model"] = origin["model"]
    if flag == "mcore_model" and saved.state["flags"]["mcore_model"]:
        changes["mcore_model"] = origin["model"]
    if flag == "mcore_adapter":
        changes["adapters"] = [origin["adapter"]] if origin["adapter"] else []
        unsaid = {*_ADAPTER, *_PARTS, "lora_dropout"} - config.model_fields_set
        changes |= {name: saved.state["flags"][name] for name in unsaid & saved.state["flags"].keys()}
    return config.model_copy(update=changes)


def compare_flags(config: TrainConfig, saved: SavedRun) -> list[str]:
    """Refuse what cannot change. Everything else applies from the next step on, and gets a note."""
    before, now = saved.state["flags"], config.model_dump(mode="json")
    # A run from before these flags had them off.
    later = (*_FREEZING, "use_dora", "mtp_num_layers", "num_labels", "sync_ref_model", "enable_dft_loss")
    unset = {"task_type": "causal_lm", "interleave_prob": []}
    before = unset | {name: TrainConfig.model_fields[name].default for name in later} | before
    changed = [name for name in now if before.get(name, now[name]) != now[name] and name not in _PLACES]
    fixed = dict.fromkeys(_TENSORS, "its tensors belong to that setting")
    order = _ORDER + ["packing_length"] * config.packing + ["stopping_strategy"] * bool(config.interleave_prob)
    fixed |= dict.fromkeys(order, "rows would be skipped or repeated")
    fixed |= dict.fromkeys(["rope_scaling", "max_model_len"], "its weights were trained at those positions")
    if config.tuner_type == "full":
        fixed |= dict.fromkeys(_FREEZING, "its optimizer state belongs to the tensors that it trained")
    if not config.adapters:
        fixed |= dict.fromkeys(_PARTS, "its tensors and their optimizer state belong to the parts that it trained")
    if config.task_spec.online:
        fixed |= dict.fromkeys(_ROLLOUT, "its steps are counted in rollouts of that shape")
    if saved.state["trainer"].get("rollout"):
        fixed |= dict.fromkeys(_REWARDS, "it holds an unfinished rollout that was scored that way")
    if not saved.state["trainer"].get("rollout_source", {}).get("queue", {}).get("in_order", True):
        fixed["async_generate"] = (
            "it has trained on prompts out of order, and only that mode knows which are left (--max_staleness 0 "
            "trains without overlap)"
        )
    if saved.state.get("reference_moved"):
        fixed["sync_ref_model"] = "its reference has moved (--ref_model_mixup_alpha 0 holds it where it is)"
    if not config.no_load_optim and {before.get("optimizer"), config.optimizer} != {"muon", "dist_muon"}:
        fixed["optimizer"] = "its optimizer state is of that kind, which only --no_load_optim true leaves behind"
    for name in changed:
        if name in fixed:
            raise refusal(saved, f"--{name} {as_typed(before[name])}", as_typed(now[name]), fixed[name])
    if not saved.state["optimizers"] and not config.no_load_optim:
        raise CheckpointError(
            f"{saved.folder} was saved with --no_save_optim, so the run cannot go on exactly. "
            "Add --no_load_optim true to go on with a fresh optimizer."
        )
    # A release may change the default of a flag that this run never reads.
    unread = [name for name in changed if not applies(name, config.task) or unused_reason(name, config)]
    noted = [name for name in changed if name not in unread or not config.is_default(name)]
    return [f"--{name} was {as_typed(before[name])}; {as_typed(now[name])} applies from here on." for name in noted]


def refusal(saved: SavedRun, before: str, now: str, reason: str) -> CheckpointError:
    return CheckpointError(
        f"{saved.folder} was saved with {before}, and cannot resume with {now}: {reason}. Change it back, or start "
        "a new run from its weights: give it as --model (with LoRA, --adapters) and use another --output_dir."
    )

"""Flags for the reference model and the objectives that learn from fixed completions."""

from typing import Literal

from swift_megatron.config.fields import FlagGroup, derived, flag
from swift_megatron.config.tasks import BUILT_IN, WITH_REFERENCE, task_spec

_LOSS_TYPES = {name: spec.loss_types for name, spec in BUILT_IN.items() if spec.loss_types}
_DPO = ("dpo",)
_KTO = ("kto",)


def add_policy_loss_type(name: str) -> None:
    """Let GRPO's `--loss_type <name>` through."""
    if name not in _LOSS_TYPES["grpo"]:
        _LOSS_TYPES["grpo"].append(name)


class ObjectiveFlags(FlagGroup):
    title = "Objective and reference model"

    beta: float = derived(
        lambda c: task_spec(c["task"]).default_beta,
        "0.1; 2.0 for simpo; 0.04 for grpo; 0.5 for gkd",
        "Scale of the implicit reward; for orpo the weight of the odds ratio, for grpo that of the KL term. "
        "For gkd, 0 is the forward KL, 1 the reverse KL, and a value between them a Jensen-Shannon divergence.",
        tasks=tuple(name for name, spec in BUILT_IN.items() if spec.default_beta),
        ge=0,
    )
    loss_type: list[str] = derived(
        lambda c: task_spec(c["task"]).loss_types[:1],
        "the first of the task's",
        " ".join(f"For {task}: {', '.join(names)}." for task, names in _LOSS_TYPES.items()) + " DPO adds up several.",
        tasks=tuple(_LOSS_TYPES),
    )
    ref_model: str | None = flag(None, "Reference model; unset means the starting policy.", tasks=WITH_REFERENCE)
    ref_adapters: list[str] = flag([], "PEFT adapter folder for the reference.", tasks=WITH_REFERENCE, max_length=1)
    mcore_ref_model: str | None = flag(None, "Megatron checkpoint for the reference.", tasks=WITH_REFERENCE)
    mcore_ref_adapter: str | None = flag(None, "LoRA checkpoint for the reference's adapter.", tasks=WITH_REFERENCE)
    reference_pass: Literal["sweep", "inline"] = flag(
        "sweep",
        "Score with the reference before each step, or (dpo and kto) inside the policy's pipeline pass.",
        tasks=WITH_REFERENCE,
    )
    precompute_ref_log_probs: bool = flag(
        False, "Score the data once, cache the result and free the reference.", tasks=("dpo", "kto")
    )
    sync_ref_model: bool = flag(False, "Move the reference towards the policy during training.", tasks=WITH_REFERENCE)
    ref_model_sync_steps: int = flag(512, "Steps between those moves.", tasks=WITH_REFERENCE, ge=1)
    ref_model_mixup_alpha: float = flag(
        0.6, "The policy's share in the moved reference; 1 copies it.", tasks=WITH_REFERENCE, ge=0, le=1
    )


class PreferenceFlags(FlagGroup):
    title = "Preference pairs"

    loss_weights: list[float] = derived(
        lambda c: [1.0] * len(c["loss_type"]), "1 each", "Weight of each --loss_type.", tasks=_DPO
    )
    label_smoothing: float = flag(
        0.0, "Assumed share of wrongly ordered pairs.", tasks=("dpo", "simpo", "cpo"), ge=0, lt=0.5
    )
    rpo_alpha: float | None = flag(None, "Weight of an added SFT loss on the chosen completion.", tasks=_DPO, ge=0)
    ld_alpha: float | None = flag(
        None, "Weight of tokens beyond the shorter completion's length.", tasks=_DPO, ge=0, le=1
    )
    reference_free: bool = flag(False, "Take the reference's log-probs as 0 and load no reference.", tasks=_DPO)
    f_divergence_type: Literal["reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"] = flag(
        "reverse_kl", "Divergence that ties the policy to the reference.", tasks=_DPO
    )
    f_alpha_divergence_coef: float = flag(0.5, "The alpha of alpha_divergence.", tasks=_DPO)
    discopop_tau: float = flag(0.05, "Temperature of the discopop loss.", tasks=_DPO, gt=0)
    simpo_gamma: float = flag(1.0, "Reward margin that SimPO aims for.", tasks=("simpo",), ge=0)
    cpo_alpha: float = flag(1.0, "Weight of the SFT loss on the chosen completion.", tasks=("simpo", "cpo"), ge=0)
    center_rewards_coefficient: float | None = flag(
        None, "Weight of a penalty that keeps a pair's scores centred on 0.", tasks=("rm",), ge=0
    )


class KtoFlags(FlagGroup):
    title = "KTO"

    desirable_weight: float = flag(1.0, "Weight of the desirable rows' loss.", tasks=_KTO, ge=0)
    undesirable_weight: float = flag(1.0, "Weight of the undesirable rows' loss.", tasks=_KTO, ge=0)
    calculate_KL: bool = derived(
        lambda c: "apo_zero_unpaired" not in c["loss_type"],
        "true; false for apo_zero_unpaired",
        "Estimate the KL baseline from mismatched completions. When false, those passes do not run.",
        tasks=_KTO,
    )

"""One record for each task: its trainer, rows, flags and models. Code asks the record, never the task's name."""

import dataclasses
import pkgutil
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from swift_megatron.config.wording import did_you_mean

if TYPE_CHECKING:
    # Flags are checked without importing NumPy.
    from swift_megatron.types import SampleKind

# The models beside the policy.
Role = Literal["reference", "critic", "teacher"]


@dataclass(frozen=True)
class TaskSpec:
    """A task that a plugin registers starts as a copy of its base's record.

    Attributes:
        base_task: The built-in task whose flags it takes.
        trainer: A class, or its place in `trainers/`, since importing one imports Megatron.
        sample_kind: What it needs of a row.
        online: Whether it samples its own completions.
        scalar_head: Whether the policy gives a score, or one for each label, in place of logits.
        loss_types: The values of `--loss_type`. The first is the default.
        eval_metrics: What an evaluation logs, where that is known before any model loads.
    """

    base_task: str
    trainer: str | type[Any]
    sample_kind: "SampleKind"
    roles: tuple[Role, ...] = ()
    online: bool = False
    scalar_head: bool = False
    default_beta: float = 0.0
    default_loss_scale: str = "last_round"
    loss_types: list[str] = field(default_factory=list)
    eval_metrics: tuple[str, ...] | None = None

    @property
    def distils(self) -> bool:
        """Whether a teacher's distribution is all that it learns from, so that it needs no reward."""
        return "teacher" in self.roles

    def trainer_class(self) -> type[Any]:
        if isinstance(self.trainer, str):
            return pkgutil.resolve_name(f"swift_megatron.trainers.{self.trainer}")
        return self.trainer


_REWARDS = ("rewards/chosen", "rewards/rejected", "rewards/margins")
_LOGPS = ("logps/chosen", "logps/rejected")
_PAIR_METRICS = ("loss", *_REWARDS, "rewards/accuracies", *_LOGPS, "nll_loss")
_SFT = TaskSpec("sft", "sft:MegatronSFTTrainer", "completion", default_loss_scale="default", eval_metrics=("loss",))

BUILT_IN = {
    spec.base_task: spec
    for spec in (
        dataclasses.replace(_SFT, base_task="pt", sample_kind="text", default_loss_scale="all"),
        _SFT,
        TaskSpec(
            "dpo",
            "dpo:MegatronDPOTrainer",
            "pair",
            roles=("reference",),
            default_beta=0.1,
            loss_types=[
                *("sigmoid", "sigmoid_norm", "hinge", "ipo", "robust", "exo_pair", "nca_pair", "bco_pair"),
                *("sppo_hard", "aot", "aot_unpaired", "apo_zero", "apo_down", "discopop", "sft"),
            ],
            eval_metrics=_PAIR_METRICS,
        ),
        TaskSpec(
            "kto",
            "kto:MegatronKTOTrainer",
            "labelled",
            roles=("reference",),
            default_beta=0.1,
            loss_types=["kto", "apo_zero_unpaired"],
            eval_metrics=("loss", *_REWARDS, *_LOGPS, "kl"),
        ),
        TaskSpec("orpo", "reference_free:MegatronORPOTrainer", "pair", default_beta=0.1, eval_metrics=_PAIR_METRICS),
        TaskSpec("simpo", "reference_free:MegatronSimPOTrainer", "pair", default_beta=2.0, eval_metrics=_PAIR_METRICS),
        TaskSpec("cpo", "reference_free:MegatronCPOTrainer", "pair", default_beta=0.1, eval_metrics=_PAIR_METRICS),
        TaskSpec(
            "rm",
            "reward_model:MegatronRewardTrainer",
            "pair",
            scalar_head=True,
            eval_metrics=("loss", *_REWARDS, "rewards/accuracies", "center_rewards_loss"),
        ),
        TaskSpec(
            "grpo",
            "grpo:MegatronGRPOTrainer",
            "prompt",
            roles=("reference",),
            online=True,
            default_beta=0.04,
            loss_types=["grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "fipo", "real"],
        ),
        TaskSpec("ppo", "ppo:MegatronPPOTrainer", "prompt", roles=("reference", "critic"), online=True),
        TaskSpec("gkd", "gkd:MegatronGKDTrainer", "prompt", roles=("teacher",), online=True, default_beta=0.5),
    )
}
# What `--task_type seq_cls` makes of sft, whose flags it keeps.
CLASSIFICATION = TaskSpec(
    "sft",
    "classification:MegatronClassificationTrainer",
    "classified",
    scalar_head=True,
    eval_metrics=("loss", "acc", "mae"),
)
# With those of `register_trainer`.
TASKS = dict(BUILT_IN)

# For declaring which built-in tasks a flag applies to.
ALL_TASKS = tuple(BUILT_IN)
SUPERVISED = ("pt", "sft")
RLHF = tuple(name for name in BUILT_IN if name not in SUPERVISED)
ONLINE = tuple(name for name, spec in BUILT_IN.items() if spec.online)
REWARDED = tuple(name for name in ONLINE if not BUILT_IN[name].distils)
# Those whose rows have a prompt and whose model can answer it.
GENERATING = tuple(name for name, spec in BUILT_IN.items() if spec.sample_kind != "text" and not spec.scalar_head)
WITH_REFERENCE = tuple(name for name, spec in BUILT_IN.items() if "reference" in spec.roles)


def task_spec(task: str) -> TaskSpec:
    """A task that is not registered yet reads as DPO, since a program may build its config first."""
    return TASKS.get(task, BUILT_IN["dpo"])


def command_of(task: str) -> str:
    """How a user asks for `task`."""
    return f"megatron {task}" if task in SUPERVISED else f"megatron rlhf --rlhf_type {task}"


def unknown_task_message(task: str) -> str:
    known = [name for name in TASKS if name not in SUPERVISED]
    return (
        f"--rlhf_type {task} is unknown.{did_you_mean(task, known)} Choose from {', '.join(known)}, "
        "or name the file that registers it with --external_plugins."
    )

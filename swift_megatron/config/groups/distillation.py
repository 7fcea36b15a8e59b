"""Flags for learning from a teacher: GKD, and a teacher in GRPO."""

from functools import partial

from swift_megatron.config.fields import FlagGroup, flag

taught = partial(flag, tasks=("grpo", "gkd"))
gkd = partial(flag, tasks=("gkd",))


class DistillationFlags(FlagGroup):
    title = "Distillation"

    teacher_model: str | None = taught(
        None, "Teacher's folder or hub id. For gkd, unset means the student itself, reading a teacher_prompt column."
    )
    teacher_model_revision: str | None = taught(None, "Branch, tag or commit of a --teacher_model on the hub.")
    offload_teacher_model: bool = taught(False, "Keep the teacher's weights on the host between its passes.")
    lmbda: float = gkd(0.5, "Chance that the student samples a batch's answers itself.", ge=0, le=1)
    seq_kd: bool = gkd(False, "The teacher, not the dataset, gives the answers of the other batches.")
    sft_alpha: float = gkd(0.0, "Weight of an added SFT loss on the answers that the student did not sample.", ge=0)
    gkd_logits_topk: int | None = gkd(None, "Compare only the teacher's likeliest tokens, renormalised.", ge=1)

    @property
    def names_teacher(self) -> bool:
        """Whether the flags name a teacher other than the student's present weights."""
        return bool(self.teacher_model)

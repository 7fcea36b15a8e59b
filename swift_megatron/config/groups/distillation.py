"""Flags for learning from a teacher: GKD, and a teacher in GRPO."""

from functools import partial

from swift_megatron.config.fields import FlagGroup, flag
from swift_megatron.config.teacher_servers import TeacherServer, parse_teacher_servers

taught = partial(flag, tasks=("grpo", "gkd"))
gkd = partial(flag, tasks=("gkd",))


class DistillationFlags(FlagGroup):
    title = "Distillation"

    teacher_model: str | None = taught(
        None, "Teacher's folder or hub id. For gkd, unset means the student itself, reading a teacher_prompt column."
    )
    teacher_model_revision: str | None = taught(None, "Branch, tag or commit of a --teacher_model on the hub.")
    offload_teacher_model: bool = taught(False, "Keep the teacher's weights on the host between its passes.")
    teacher_model_server: str | None = taught(
        None, 'URL of a `vllm serve` that runs the teacher, or several as JSON: [{"url": ..., "tags": [...]}, ...].'
    )
    teacher_tag_key: str = taught("dataset", "Column with a row's tag. Rows that lack `dataset` get their --dataset.")
    teacher_server_timeout: float = taught(240.0, "Seconds to wait for that server to come up, and for a reply.", gt=0)
    teacher_kl_coef: float = flag(
        1.0, "Weight of the teacher's minus the policy's log-prob in a token's advantage.", tasks=("grpo",), ge=0
    )
    lmbda: float = gkd(0.5, "Chance that the student samples a batch's answers itself.", ge=0, le=1)
    seq_kd: bool = gkd(False, "The teacher, not the dataset, gives the answers of the other batches.")
    sft_alpha: float = gkd(0.0, "Weight of an added SFT loss on the answers that the student did not sample.", ge=0)
    gkd_logits_topk: int | None = gkd(None, "Compare only the teacher's likeliest tokens, renormalised.", ge=1)

    @property
    def names_teacher(self) -> bool:
        """Whether the flags name a teacher other than the student's present weights."""
        return bool(self.teacher_model or self.teacher_model_server)

    @property
    def teacher_servers(self) -> list[TeacherServer]:
        return [] if self.teacher_model_server is None else parse_teacher_servers(self.teacher_model_server)

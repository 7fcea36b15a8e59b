"""The flags, one small model for each section of `--help`."""

from swift_megatron.config.fields import FlagGroup
from swift_megatron.config.groups.data import DataFlags
from swift_megatron.config.groups.distillation import DistillationFlags
from swift_megatron.config.groups.episodes import EpisodeFlags
from swift_megatron.config.groups.model import FreezingFlags, LoraFlags, ModelFlags, RunFlags
from swift_megatron.config.groups.objectives import KtoFlags, ObjectiveFlags, PreferenceFlags
from swift_megatron.config.groups.online import (
    AsyncFlags,
    GenerationFlags,
    GrpoFlags,
    PolicyFlags,
    PpoFlags,
    RewardFlags,
    SamplingFlags,
)
from swift_megatron.config.groups.supervised import ClassificationFlags, SupervisedFlags
from swift_megatron.config.groups.training import (
    CheckpointFlags,
    LayoutFlags,
    LoggingFlags,
    MuonFlags,
    OptimizerFlags,
    ScheduleFlags,
)
from swift_megatron.config.groups.vllm import VllmFlags
from swift_megatron.config.tasks import CLASSIFICATION, Role, TaskSpec, task_spec


class Flags(
    # pydantic collects fields from the last base to the first, and a default may use only earlier fields.
    VllmFlags,
    DistillationFlags,
    PpoFlags,
    GrpoFlags,
    PolicyFlags,
    RewardFlags,
    AsyncFlags,
    EpisodeFlags,
    GenerationFlags,
    SamplingFlags,
    KtoFlags,
    PreferenceFlags,
    ObjectiveFlags,
    ClassificationFlags,
    SupervisedFlags,
    LoggingFlags,
    LayoutFlags,
    MuonFlags,
    OptimizerFlags,
    ScheduleFlags,
    CheckpointFlags,
    DataFlags,
    LoraFlags,
    FreezingFlags,
    ModelFlags,
    RunFlags,
):
    """Every built-in flag, each checked alone. `TrainConfig` adds the checks between them."""

    @property
    def task_spec(self) -> TaskSpec:
        return CLASSIFICATION if self.task_type == "seq_cls" else task_spec(self.task)

    @property
    def roles(self) -> tuple[Role, ...]:
        """The models that this run loads beside the policy: the task's, less a reference that nothing would read."""
        spec = self.task_spec
        kl_weight = self.kl_coef if "critic" in spec.roles else self.beta
        reads_reference = self.log_kl or kl_weight if spec.online else not self.reference_free
        roles = tuple(role for role in spec.roles if role != "reference" or reads_reference)
        return (*roles, "teacher") if self.names_teacher and not spec.distils else roles

    @property
    def steps_per_rollout(self) -> int:
        return self.steps_per_generation * (self.num_ppo_epochs if "critic" in self.roles else self.num_iterations)

    @property
    def watched_metric(self) -> str | None:
        """`--metric_for_best_model`, which `--early_stop_interval` gives a default."""
        if self.metric_for_best_model or not self.early_stop_interval:
            return self.metric_for_best_model
        scores_samples = self.predict_with_generate and (self.reward_funcs or self.reward_model)
        return "reward" if scores_samples or (self.task_spec.online and not self.task_spec.distils) else "loss"

    @property
    def student_samples(self) -> bool:
        """Whether the policy ever samples. In GKD, the dataset or the teacher may give every answer."""
        return self.task_spec.online and (not self.task_spec.distils or self.lmbda > 0)

    @property
    def evaluates_by_generation(self) -> bool:
        """Whether `--predict_with_generate` has rows to sample from."""
        return self.predict_with_generate and bool(self.eval_iters and (self.val_dataset or self.split_dataset_ratio))

    @property
    def uses_sampler(self) -> bool:
        """Whether the policy samples, in training or only in evaluation."""
        return self.student_samples or self.evaluates_by_generation

    @property
    def generates_beside_loss(self) -> bool:
        """Whether an evaluation samples apart from its loss, which reads the dataset's answers or a teacher's."""
        spec = self.task_spec
        return self.evaluates_by_generation and (not spec.online or (spec.distils and self.lmbda < 1))

    @property
    def answers_in_eval_loss(self) -> int:
        """In an online task, how many answers to each prompt the evaluation's loss reads."""
        return self.num_generations if self.generates_beside_loss else self.num_generations_eval

    @property
    def reads_dataset_answers(self) -> bool:
        """Whether an online task also trains on its rows' own answers."""
        return self.task_spec.distils and self.lmbda < 1 and not self.seq_kd

    @property
    def most_sampled_tokens(self) -> int:
        """The constant that `dr_grpo` divides by. Where nothing limits an episode's turns, it is that of one turn."""
        per_round = self.plays_episodes and self.completion_length_limit_scope == "per_round"
        return self.max_completion_length * (self.max_turns or 1 if per_round else 1)


GROUPS = tuple(base for base in reversed(Flags.__bases__) if issubclass(base, FlagGroup))

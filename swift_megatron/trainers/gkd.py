"""GKD (Agarwal et al., 2024): the student matches a teacher's distribution of each next token."""

import math

import numpy as np
import torch

from swift_megatron.engine.batching.micro_batch import MicroBatch
from swift_megatron.engine.batching.replica_batch import ReplicaBatch
from swift_megatron.engine.batching.step_batch import StepBatch
from swift_megatron.engine.pipeline import LossOutput
from swift_megatron.engine.scoring import Forward
from swift_megatron.engine.teacher_states import TeacherStates
from swift_megatron.ops.divergence import Divergence, TeacherTopK
from swift_megatron.rollout.metrics import OFF_POLICY
from swift_megatron.rollout.source import RolloutSource
from swift_megatron.trainers.dataset_metrics import LossTerm
from swift_megatron.trainers.distillation.local_teacher import LocalTeacher
from swift_megatron.trainers.distillation.mixed_source import MixedMultiTurnSource, MixedSource
from swift_megatron.trainers.distillation.teacher import TOP_IDS, TOP_LOGPROBS, Teacher
from swift_megatron.trainers.rollouts import MegatronRolloutTrainer
from swift_megatron.utils.metrics import Metric, mean, total

# Sums over the answers, from which an evaluation's standard error follows. d is an answer's divergence, n its tokens.
_MOMENTS = tuple(f"jsd_moments/{name}" for name in ("answers", "n", "dd", "dn", "nn"))


class MegatronGKDTrainer(MegatronRolloutTrainer):
    """The generalised Jensen-Shannon divergence, averaged over the tokens of the step's answers."""

    needs_reference = False
    teacher: Teacher
    _teacher_states: TeacherStates | None = None

    def create_source(self) -> RolloutSource:
        source = MixedMultiTurnSource if self.config.plays_episodes else MixedSource
        return source(self.setup, self.stream, self.total_steps, self.teacher)

    def prepare_step(self, step_batch: StepBatch) -> StepBatch:
        """The teacher reads each step anew, since it may be the student's present weights."""
        step_batch, config = super().prepare_step(step_batch), self.config
        assert isinstance(step_batch, ReplicaBatch)
        on_policy = OFF_POLICY not in step_batch.all_values[0]
        self.record({"on_policy": mean(torch.tensor(on_policy))})
        sft_alpha = 0.0 if on_policy else config.sft_alpha
        self._divergence = Divergence(config.beta, config.temperature, config.gkd_logits_topk, sft_alpha)
        self._teacher_states = None
        with self.stopwatch.phase("teacher"):
            if isinstance(self.teacher, LocalTeacher):
                step_batch, self._teacher_states = self.teacher.compute_states(step_batch)
                return step_batch
            assert config.gkd_logits_topk
            return self.teacher.with_top_logprobs(step_batch, config.gkd_logits_topk)

    def loss_func(self, policy: Forward) -> LossOutput:
        pack, per_token = policy.batch, 1 / max(1, self.totals.scored_tokens)
        teacher = self._teacher_states.of(pack) if self._teacher_states else self._top_k(pack)
        # The loss is linear in the sum, so its gradient is known now: this factor, times those of `step_loss` and fp16.
        grad = per_token * self.totals.tokens * self.policy.loss_scale
        result = policy.divergence(teacher, self._divergence, grad=grad)
        divergences = result.divergences * pack.weights
        metrics = {"jsd_loss": mean(divergences)}
        if result.cross_entropies is not None:
            metrics["sft_loss"] = mean(result.cross_entropies * pack.weights)
        if not torch.is_grad_enabled():
            metrics |= _moments(pack.sequences.sum(divergences), pack.sequences.lengths)
        return self.step_loss(pack, per_token * result.total, metrics)

    def loss_terms(self, shares: dict[str, float]) -> list[LossTerm] | None:
        return [LossTerm("loss", shares["loss"], self.totals.scored_tokens)]

    def custom_log(self, values: dict[str, float]) -> dict[str, float]:
        values = super().custom_log(values)
        answers, n, dd, dn, nn = (values.pop(key, 0.0) for key in _MOMENTS)
        if answers > 1 and n:
            # That of a ratio of two sums, with the answers, not their tokens, as the independent draws.
            ratio = values["jsd_loss"]
            spread = max(dd - 2 * ratio * dn + ratio**2 * nn, 0.0) * answers / (answers - 1)
            values["jsd_loss_stderr"] = math.sqrt(spread) / n
        return values

    def summary(self) -> dict[str, str]:
        config, rows = self.config, super().summary()
        shares = {"student": config.lmbda, "teacher" if config.seq_kd else "dataset": 1 - config.lmbda}
        rows["Answers"] = ", ".join(f"{share:.0%} from the {author}" for author, share in shares.items() if share)
        unused = ["Reference", *["Rewards"] * (not self.rollouts.reward_names), *["Sampler"] * (not config.lmbda)]
        return {name: row for name, row in rows.items() if name not in unused}

    def _top_k(self, pack: MicroBatch) -> TeacherTopK:
        def joined(name: str, dtype: torch.dtype) -> torch.Tensor:
            filler = np.zeros((0, self.config.gkd_logits_topk or 0), np.float32)
            return pack.tensor(np.concatenate([filler, *(each.scored(name) for each in pack.completions)]), dtype)

        return TeacherTopK(joined(TOP_IDS, torch.int64), joined(TOP_LOGPROBS, torch.float32))


def _moments(sums: torch.Tensor, lengths: torch.Tensor) -> dict[str, Metric]:
    terms = torch.ones_like(sums), lengths, sums * sums, sums * lengths, lengths * lengths
    return {key: total(term) for key, term in zip(_MOMENTS, terms, strict=True)}

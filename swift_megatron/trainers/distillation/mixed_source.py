"""GKD's rollouts: by `--lmbda`, each is sampled by the student, or else taken from the dataset or the teacher."""

import random
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from swift_megatron.data.stream import SampleStream
from swift_megatron.engine.batching.step_batch import StepBatch
from swift_megatron.rollout.episodes import Episode, Group
from swift_megatron.rollout.multi_turn import MultiTurnSource
from swift_megatron.rollout.sampling_params import end_tokens
from swift_megatron.rollout.source import TrainerResources
from swift_megatron.rollout.synchronous import SynchronousSource, seed_of
from swift_megatron.tasks.setup import Setup
from swift_megatron.tasks.steps import prompts_per_rollout
from swift_megatron.trainers.distillation.local_teacher import LocalTeacher
from swift_megatron.trainers.distillation.teacher import Teacher
from swift_megatron.types import Sample, as_bare_prompt, as_teacher_reads


def is_on_policy(seed: int, step: int, lmbda: float) -> bool:
    """ms-swift's draw, so that one command samples in the same steps there and here."""
    return random.Random(seed + step).random() < lmbda


class MixedSource(SynchronousSource):
    """The draw follows from the step, so there is no state. The rewards score only evaluations."""

    def __init__(self, setup: Setup, prompts: SampleStream, total_steps: int, teacher: Teacher) -> None:
        super().__init__(setup, prompts, total_steps)
        self._teacher, self._step = teacher, 0

    def check(self) -> None:
        if self.config.uses_sampler:
            super().check()

    def load(self, trainer: TrainerResources) -> None:
        self._stopwatch = trainer.stopwatch
        if self.config.uses_sampler:
            super().load(trainer)

    def sync(self, weight_version: int) -> None:
        """The sampler gets the weights only when it is about to need them."""
        self._step = weight_version

    def next_groups(self) -> list[Group]:
        config, seed = self.config, seed_of(self._prompts.position)
        rows = StepBatch(self._prompts.take(prompts_per_rollout(config))).samples
        on_policy = is_on_policy(config.seed, self._step, config.lmbda)
        if not on_policy:
            return self._given_groups(rows, config.num_generations, seed)
        super().sync(self._step)
        self.rewards.is_muted = True
        try:
            return self.sample(list(map(as_bare_prompt, rows)), config.num_generations, seed, self.params)
        finally:
            self.rewards.is_muted = False

    def evaluation_groups(self, prompts: Sequence[Sample]) -> list[Group]:
        """Answers that stay the same throughout the run, if it has any."""
        if self.config.lmbda == 1:
            return self.policy_groups(prompts)
        return self._given_groups(prompts, self.config.answers_in_eval_loss, seed_of(None))

    def policy_groups(self, prompts: Sequence[Sample]) -> list[Group]:
        super().sync(self._step)
        return super().evaluation_groups(list(map(as_bare_prompt, prompts)))

    def close(self) -> None:
        if self.config.uses_sampler:
            super().close()

    def _given_groups(self, rows: Sequence[Sample], count: int, seed: Sequence[int]) -> list[Group]:
        """With the dataset's answers, or the teacher's."""
        if not self.config.seq_kd:
            return self._grouped(rows, list(map(self._dataset_episode, rows)))
        prompts = list(map(as_bare_prompt, rows))
        return self._grouped(prompts, self._teacher_episodes(prompts, count, seed))

    def _dataset_episode(self, row: Sample) -> Episode:
        (answer,) = row.completions
        return Episode(
            answer.tokens,
            answer.weights != 0,
            np.zeros_like(answer.weights),
            self._step,
            np.full(len(self.reward_names), np.nan),
            forks=answer.forks,
            author="dataset",
            weights=answer.weights,
        )

    def _teacher_episodes(self, prompts: Sequence[Sample], count: int, seed: Sequence[int]) -> list[Episode]:
        teacher = self._teacher
        assert isinstance(teacher, LocalTeacher) and teacher.source
        # A base model as the student may not declare the token that ends the teacher's turns.
        ends = {*self.params.eos_ids, *end_tokens(replace(self.setup, source=teacher.source))}
        vocab_size = min(self.params.vocab_size, self.setup.source.architecture.vocab_size)
        params = replace(self.params, eos_ids=tuple(sorted(ends)), vocab_size=vocab_size)
        with self._stopwatch.phase("sampling"):
            groups = teacher.generate(self._requests(list(map(as_teacher_reads, prompts)), count, seed), params)
        outputs = [params.cut(each) for group in groups for each in group]
        return [
            Episode(
                each.tokens,
                np.ones(len(each.tokens), bool),
                each.logprobs,
                self._step,
                np.full(len(self.reward_names), np.nan),
                each.truncated,
                author="teacher",
            )
            for each in outputs
        ]


class MixedMultiTurnSource(MixedSource, MultiTurnSource):
    """The student's rollouts are episodes of several turns."""

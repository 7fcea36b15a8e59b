"""The source that plays multi-turn episodes when it is asked, while the trainer waits."""

from collections.abc import Sequence
from itertools import islice

import numpy as np
import torch

from swift_megatron.data.chat.dialogue import Dialogues
from swift_megatron.data.io.readers import place_of
from swift_megatron.data.stream import SampleStream
from swift_megatron.engine.pipeline import evaluating
from swift_megatron.envs.faults import describe
from swift_megatron.envs.limits import Limits
from swift_megatron.envs.players import create_player, style_of
from swift_megatron.envs.runner import Assignment, EpisodeRunner, Played
from swift_megatron.rollout.engines.create import create_engine
from swift_megatron.rollout.engines.interface import SamplingParams
from swift_megatron.rollout.episode_rewards import EpisodeRewards
from swift_megatron.rollout.episodes import Episode, Group
from swift_megatron.rollout.fault_log import Fault, FaultLog, stop_if_too_many
from swift_megatron.rollout.source import TrainerResources
from swift_megatron.rollout.supervisor import Supervisor
from swift_megatron.rollout.synchronous import SynchronousSource
from swift_megatron.tasks.setup import Setup
from swift_megatron.types import Sample
from swift_megatron.utils.metrics import Metric, mean, total

# Of the training rows, and of the validation rows. A later row that cannot be played costs only its own episodes.
_CHECKED_ROWS = 500


class MultiTurnSource(SynchronousSource):
    """Each replica's leader plays and rewards its share of the groups, and then all ranks gather them."""

    def __init__(self, setup: Setup, prompts: SampleStream, total_steps: int) -> None:
        super().__init__(setup, prompts, total_steps)
        config, dialogues = self.config, Dialogues(self.config, setup.tokenizer, setup.data.max_length)
        self.runner = EpisodeRunner(
            create_player(config, dialogues),
            dialogues,
            Limits.of(config, setup.data.max_length, setup.source.architecture.max_positions),
            config.max_concurrent_episodes,
            keeps_environments=bool(config.reward_funcs),
        )
        self._episode_rewards = EpisodeRewards(self.rewards, self.runner.player.reward_names)
        self.reward_names = self._episode_rewards.names
        self._supervisor, self._fault_log = Supervisor(self.runner), FaultLog()
        self._metrics: dict[str, Metric] = {}
        self._dialogues = dialogues
        self._check_rows()

    def refuse_images(self, model: str) -> None:
        self._dialogues.blind_model = model

    def load(self, trainer: TrainerResources) -> None:
        super().load(trainer)
        self._supervisor.join(self.config.ddp_timeout)

    def sample(self, prompts: Sequence[Sample], count: int, seed: Sequence[int], params: SamplingParams) -> list[Group]:
        rows = [prompt for prompt in prompts for _ in range(count)]
        try:
            with self._stopwatch.phase("sampling"):
                own = self._assignments(prompts, count, seed, self.rewards.own_share(len(prompts)) or (), params)
                played = self._play(own, params)
            with self._stopwatch.phase("rewards"):
                share = self._episode_rewards.from_functions(played, self._weight_version)
                self._close_environments(played)
                episodes = self.rewards.gather(share)
                self._take_stock(rows, episodes)
                self._episode_rewards.add_from_models(rows, episodes)
        except BaseException:
            self.abandon()
            raise
        return self._grouped(prompts, episodes)

    def summary(self) -> dict[str, str]:
        config, lines = self.config, [style_of(self.config), self.runner.limits.summary()]
        if most := config.max_concurrent_episodes:
            kept = config.environment_factory and self.runner.keeps_environments
            but = ", but their environments stay open until --reward_funcs have read them" if kept else ""
            lines.append(f"{most} at once on each replica{but}")
        return {"Episodes": "\n".join(lines)}

    def take_metrics(self) -> dict[str, Metric]:
        metrics, self._metrics = self._metrics, {}
        return metrics

    def abandon(self) -> None:
        self._supervisor.shut_down()

    def close(self) -> None:
        self.abandon()
        super().close()

    def _check_rows(self) -> None:
        data = self.setup.data
        stored = [rows for rows in (data.train, data.val) if rows is not None]
        first = [rows[index] for rows in stored for index in range(min(len(rows), _CHECKED_ROWS))]
        for sample in [*first, *islice(data.live or (), 1)]:
            self.runner.player.check_row(sample)

    def _assignments(
        self, prompts: Sequence[Sample], count: int, seed: Sequence[int], groups: Sequence[int], params: SamplingParams
    ) -> list[Assignment]:
        seeds = np.random.SeedSequence([self.config.seed, *seed]).generate_state(len(prompts) * count)
        return [
            Assignment(prompts[group], episode, group, int(seeds[episode]), params.temperature)
            for group in groups
            for episode in range(group * count, (group + 1) * count)
        ]

    def _play(self, own: Sequence[Assignment], params: SamplingParams) -> list[Played]:
        """Collective: a rank without episodes of its own still helps to sample."""
        engine = create_engine(self.sampler, params)

        async def play() -> list[Played]:
            if own:
                await self._supervisor.open_player()
            return await self.runner.play(own, engine)

        with evaluating(self._policy.chunks):
            return self._supervisor.run(play(), engine.serve)

    def _close_environments(self, played: Sequence[Played]) -> None:
        self._supervisor.run(self.runner.close(played))
        sessions = (each.session for each in played)
        own: list[Fault] = [
            (place_of(each.sample), describe(error)) for each in sessions for error in each.close_errors
        ]
        self._fault_log.warn("an environment failed to close", self.rewards.gather(own))

    def _take_stock(self, rows: Sequence[Sample], episodes: Sequence[Episode]) -> None:
        faults = [(place_of(row), each.failure) for row, each in zip(rows, episodes, strict=True) if each.failure]
        stop_if_too_many(faults, len(episodes), self.config.max_failed_episodes)
        self._fault_log.warn("an episode was dropped", faults)
        waits = torch.tensor([each.stats["waited"] for each in episodes if not each.failure])
        for key, metric in (
            ("episodes/dropped", total(torch.tensor(len(faults)))),
            ("episodes/wait_time", mean(waits)),
        ):
            self._metrics[key] = self._metrics[key] + metric if key in self._metrics else metric

"""Trains on episodes of any style, and repeats the run in float64 on each turn as the sampler saw it."""

import re
from dataclasses import dataclass

import numpy as np
import torch

from tests.support.ranks import run_ranks
from tests.support.scripted_sampler import follow_script
from tests.support.training import Trace, assert_same_run, make_config, ranks_needed, trace_on_rank
from tests.trainers.online import oracle
from tests.trainers.online.runs import PLAIN_SGD, assert_matches

LAYOUTS = ({"tp": 2, "pp": 2}, {"cp": 2})
# For `tiny_model`. Tool schemas take hundreds of the tiny tokenizer's tokens.
MODEL = {"num_hidden_layers": 2, "max_position_embeddings": 4096}
# Times, and the counts of tokens that follow from how a layout cuts its micro-batches.
_INCOMPARABLE = re.compile("time|seconds|shar|saved|computed")


@dataclass
class Turn:
    """What the sampler was asked and what it gave, up to any stop word. `trained` is the player's mask."""

    context: list
    tokens: list
    logprobs: np.ndarray
    trained: np.ndarray


@dataclass
class EpisodeRun:
    """`rollouts` holds the groups of each rollout, the evaluation's last, and `turns` those of each of its episodes."""

    trace: Trace
    rollouts: list
    turns: list

    @property
    def episodes(self):
        return [episode for groups in self.rollouts for group in groups for episode in group.episodes]


class Scenario:
    """Two SGD steps, each on two groups of four episodes.

    `script` is a module-level function for `ScriptedSampler`, or None for the real sampler. `prepare(trainer)` runs on
    each rank. The rewards must differ within a group, or there is no gradient to compare.
    """

    def __init__(self, model, dataset, script, task="grpo", prepare=None, **flags):
        defaults = {"train_iters": 2, "micro_batch_size": 4, "max_completion_length": 400, "max_length": 3000}
        # The oracle for PPO also gives the entropy.
        defaults["log_entropy"] = task == "ppo"
        self._arguments, self._flags = (task, model, dataset), PLAIN_SGD | defaults | {"reward_funcs": []} | flags
        self.script, self.prepare = script, prepare

    def config(self, **flags):
        return make_config(*self._arguments, **self._flags | flags)

    def run(self, dp=1, cuda=False, **flags):
        config = self.config(**flags)
        ranks = run_ranks(ranks_needed(config, dp), _run_on_rank, config, self.script, self.prepare, cuda=cuda)
        played = zip(*(each.turns for each in ranks), strict=True)
        turns = [{episode: own for share in shares for episode, own in share.items()} for shares in played]
        return EpisodeRun(ranks[0].trace, ranks[0].rollouts, turns)

    def assert_equals_float64(self, dp=1, cuda=False, **flags):
        """Losses and gradients. The rewards are the run's own, so check them in the run that this returns."""
        run, config = self.run(dp, cuda, **flags), self.config(**flags)
        formula, passes = (_PPO, config.num_ppo_epochs) if config.task == "ppo" else (_GRPO, config.num_iterations)
        rollouts = [
            [
                (group, [turns.get(n * len(group.episodes) + k) for k in range(len(group.episodes))])
                for n, group in pairs
            ]
            for pairs, turns in zip(map(enumerate, run.rollouts), run.turns, strict=True)
        ]
        assert_matches(run.trace, *formula(config).train(rollouts, passes))
        return run

    def assert_layouts_agree(self, on_one_rank=None, layouts=LAYOUTS):
        """A layout may have `dp`. Give the run of `assert_equals_float64`, if there is one, to save training again."""
        expected = on_one_rank or self.run()
        for layout in layouts:
            assert_same_run(comparable(self.run(**layout).trace), comparable(expected.trace))


def comparable(trace):
    *lines, evaluation = (
        {key: value for key, value in line.items() if not _INCOMPARABLE.search(key) or key.startswith("rewards/")}
        for line in [*trace.lines, trace.evaluation]
    )
    return Trace(lines, trace.gradients, trace.initial, trace.weights, evaluation)


class _Recorder:
    def __init__(self, sampler):
        self._sampler, self._served, self.release = sampler, [], sampler.release

    async def generate(self, request):
        context = request.prompt.tolist()
        output = await self._sampler.generate(request)
        self._served.append((request.episode, context, output.tokens.tolist(), output.logprobs.copy()))
        return output

    def turns(self, session):
        def served(turn):
            length = len(turn.output.tokens)
            for episode, context, tokens, logprobs in self._served:
                wanted = session.episode, turn.prompt.tokens.tolist(), turn.output.tokens.tolist()
                if (episode, context, tokens[:length]) == wanted:
                    return Turn(context, tokens[:length], logprobs[:length], turn.trained.copy())
            raise AssertionError("an episode holds a turn that the sampler never gave it")

        return list(map(served, session.generations))


def _run_on_rank(config, script, prepare):
    rollouts, turns, sources = [], [], []

    def record(trainer):
        if script:
            follow_script(script, trainer)
        if prepare:
            prepare(trainer)
        source = trainer.rollouts
        sample, play = source.sample, source.runner.play

        def recorded_sample(*arguments):
            turns.append({})
            rollouts.append(sample(*arguments))
            return rollouts[-1]

        async def recorded_play(assignments, sampler):
            recorder = _Recorder(sampler)
            played = await play(assignments, recorder)
            turns[-1] |= {each.session.episode: recorder.turns(each.session) for each in played if not each.failure}
            return played

        source.sample, source.runner.play = recorded_sample, recorded_play
        sources.append(source)

    trace = trace_on_rank(config, record)
    sources[0].close()
    return EpisodeRun(trace, rollouts, turns)


class _Turns(oracle.Answer):
    """An episode whose every turn is a sequence of its own. `prompt` holds the turns."""

    def read_by(self, model):
        def read(turn):
            return model(torch.tensor([turn.context + turn.tokens]))[0][0, len(turn.context) - 1 : -1]

        return torch.cat(list(map(read, self.prompt)))[self.own]


class _OnTurns:
    def answers_of(self, pair, step):
        group, played = pair

        def answer(episode, turns):
            own = np.flatnonzero(np.concatenate([turn.trained for turn in turns])).tolist()
            sampled = torch.tensor(np.concatenate([turn.logprobs for turn in turns])[own]).double()
            terms = episode.rewards * group.reward_weights
            reward = None if np.isnan(terms).all() else float(np.nansum(terms))
            tokens = [token for turn in turns for token in turn.tokens]
            return _Turns(turns, tokens, sampled, episode.truncated, reward, own, stale=False)

        pairs = zip(group.episodes, played, strict=True)
        return [None if episode.failure else answer(episode, turns) for episode, turns in pairs]


class _GRPO(_OnTurns, oracle.GRPO):
    def longest(self):
        turns = self.config.max_turns if self.config.completion_length_limit_scope == "per_round" else None
        return self.config.max_completion_length * (turns or 1)


class _PPO(_OnTurns, oracle.PPO):
    pass

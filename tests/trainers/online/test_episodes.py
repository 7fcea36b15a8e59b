"""Episodes with observations, or from older weights, and what each rank holds of them."""

import functools
import gc
import json

import numpy as np
import pytest
import torch

from swift_megatron.rollout.episodes import Episode, Group
from swift_megatron.rollout.source import ReplayedSource
from swift_megatron.types import Completion, CompletionOutput, Sample
from tests.support.fixed_sampler import use_fixed_completions
from tests.support.ranks import run_ranks
from tests.support.training import assert_same_run, start_trainer, train
from tests.trainers.online import oracle, rewards
from tests.trainers.online.runs import PLAIN_SGD, assert_matches

slow = pytest.mark.slow
SPLIT = {"pp": 2, "cp": 2, "max_tokens_per_microbatch": 40}


def rollout(seed, version, sampled=None, stale=False):
    """Two groups of four. Seven observation tokens interrupt each episode, and have no sampler's log-prob."""
    rng = np.random.default_rng(seed)

    def episode(number):
        own = sampled or int(rng.integers(2, 7))
        mask = np.insert(np.ones(own, bool), int(rng.integers(1, own)), [False] * 7)
        tokens = rng.integers(3, 250, len(mask)).astype(np.int32)
        logprobs = np.where(mask, rng.normal(-5.7, 0.5, len(mask)), np.nan).astype(np.float32)
        reward = np.array(rewards.low_share([tokens.tolist()]))
        return Episode(tokens, mask, logprobs, version - (stale and number % 2), reward, truncated=number == 2)

    prompts = [Sample(row, rng.integers(3, 250, 5).astype(np.int32)) for row in range(2)]
    return [Group(prompt, list(map(episode, range(4))), [1.0]) for prompt in prompts]


def replay(rollouts, trainer):
    trainer.rollouts = ReplayedSource(trainer.rollouts.reward_names, rollouts)


class UncertainTokens(oracle.GRPO):
    """The token mean, with the policy term and the entropy bonus on the tokens of highest entropy only."""

    def losses(self, answers):
        config, kept = self.config, list(filter(self.kept, answers))
        scored = [each.logprobs_and_entropy(self.policy, config.temperature) for each in kept]
        logprobs, entropy = map(torch.cat, zip(*scored, strict=True))
        old = torch.cat([each.fixed["old"] for each in kept])
        advantages = torch.cat([torch.full_like(each.sampled, each.fixed["advantage"]) for each in kept])
        threshold = entropy.detach().quantile(1 - config.top_entropy_quantile)
        chosen = entropy >= threshold - 1e-9
        loss = (self.clipped((logprobs - old).exp(), advantages) * chosen).mean()
        loss = loss - config.entropy_coef * entropy[chosen].mean()
        line = {"loss": loss, "entropy/entropy_threshold": threshold, "entropy/entropy_mean": entropy.mean()}
        return loss, {key: value.item() for key, value in line.items()}


CORRECTED = {"rollout_importance_sampling_mode": "sequence_truncate", "rollout_importance_sampling_threshold": 1.1}
CASES = {
    "sequence mean": ("grpo", oracle.GRPO, {"beta": 0.1, "importance_sampling_level": "sequence_token", **CORRECTED}),
    "kl in reward": ("grpo", oracle.GRPO, {"loss_type": ["dapo"], "beta": 0.3, "kl_in_reward": True}),
    "entropy": (
        "grpo",
        UncertainTokens,
        {"loss_type": ["dapo"], "beta": 0.0, "top_entropy_quantile": 0.4, "entropy_coef": 0.1},
    ),
    "ppo": ("ppo", oracle.PPO, {"gamma": 0.9, "lam": 0.7, "kl_coef": 0.2, "critic_lr": 0.05, "log_entropy": True}),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("dp", "layout"), [(1, {}), (2, {"tp": 2}), (1, SPLIT)], ids=["one", "dp2 tp2", "pp2 cp2"])
@slow
def test_only_the_policys_tokens_count(case, dp, layout, configure, dataset):
    task, formula, flags = CASES[case]
    flags = flags | {"num_ppo_epochs" if task == "ppo" else "num_iterations": 2, "overlong_filter": True}
    flags |= {"global_batch_size": 4, "steps_per_generation": 2, "micro_batch_size": 1, "train_iters": 6}
    config = configure(task, val_dataset=[str(dataset("grpo", 2, 1))], **PLAIN_SGD | flags | layout)
    rollouts = [rollout(0, 0), rollout(1, 4), rollout(2, 6)]
    trace = train(config, dp, functools.partial(replay, rollouts))

    assert_matches(trace, *formula(config).train(rollouts, 2))
    lengths = [each.policy_mask.sum() for each in rollouts[0][0].episodes]
    logged = [trace.lines[0][f"completions/{name}_length"] for name in ("min", "mean", "max")]
    assert logged == [min(lengths), np.mean(lengths), max(lengths)]


def log_the_denominator(rollouts, trainer):
    replay(rollouts, trainer)
    trainer.custom_log = lambda values: values and values | {"denominator": trainer.kept_tokens}


def test_3_sampled_and_7_tool_tokens_count_as_3_and_older_weights_get_no_ratio_of_1(configure):
    config = configure(loss_type=["dapo"], beta=0.0, train_iters=2, **PLAIN_SGD)
    rollouts = [rollout(0, 0, sampled=3), rollout(1, 1, sampled=3, stale=True)]
    trace = train(config, prepare=functools.partial(log_the_denominator, rollouts))

    assert_matches(trace, *oracle.GRPO(config).train(rollouts, 1))
    assert (trace.lines[0]["denominator"], trace.lines[0]["completions/max_length"]) == (8 * 3, 3)


@pytest.mark.parametrize("mode", [None, "token_truncate", "token_mask", "sequence_truncate", "sequence_mask"])
@pytest.mark.parametrize("task", ["grpo", "ppo"])
@slow
def test_the_decoupled_objective_clips_around_the_policy_before_the_update(task, mode, configure):
    flags = {"rollout_importance_sampling_mode": mode, "rollout_importance_sampling_threshold": 1.1, "train_iters": 4}
    flags |= {"num_ppo_epochs": 2, "log_entropy": True} if task == "ppo" else {"num_iterations": 2, "beta": 0.1}
    config = configure(task, **PLAIN_SGD | flags)
    rollouts = [rollout(0, 0), rollout(1, 2, stale=True)]
    trace = train(config, prepare=functools.partial(replay, rollouts))

    assert_matches(trace, *(oracle.PPO if task == "ppo" else oracle.GRPO)(config).train(rollouts, 2))


def held_during_each_update(config):
    """What is alive in this process: episodes, the tokens of completions, and token values by name."""
    trainer, counts = start_trainer(config), []
    use_fixed_completions(trainer)
    optimize = trainer.optimize

    def counting(step_batch):
        gc.collect()
        alive = gc.get_objects()
        completions = [each for each in alive if type(each) is Completion]
        # By the arrays that own the memory, so that a view of the whole rollout would count in full.
        arrays = [("tokens", each.tokens) for each in completions]
        arrays += [pair for each in completions for pair in each.token_values.items()]
        owners = {id(owner): (name, owner) for name, array in arrays for owner in [_owner(array)]}
        held = {"episodes": sum(type(each) in (Episode, CompletionOutput) for each in alive)}
        # Later rows are the next rollout's prompts, read ahead.
        held["rows with columns"] = sum(type(each) is Sample and bool(each.columns) and each.row < 8 for each in alive)
        for name, owner in owners.values():
            held[name] = held.get(name, 0) + owner.size
        counts.append(held)
        return optimize(step_batch)

    trainer.optimize = counting
    trainer.train_step()
    trainer.train_step()
    return trainer.topology.is_last_stage, counts


def _owner(array):
    return _owner(array.base) if isinstance(array.base, np.ndarray) else array


@slow
def test_a_rank_holds_its_replicas_tokens_and_only_the_last_stage_their_values(configure, dataset):
    flags = {"global_batch_size": 16, "steps_per_generation": 2, "micro_batch_size": 4, "log_completions": True}
    # Enough rows that reading ahead does not come round to the first ones.
    flags["rows"] = dataset("grpo", 96)
    [(_, [whole, _])] = run_ranks(1, held_during_each_update, configure("ppo", **flags))
    names = {"tokens", "sampled", "policy", "reference", "value", "advantage", "return"}
    assert whole == dict.fromkeys(names, whole["tokens"]) | {"episodes": 0, "rows with columns": 0}

    ranks = run_ranks(4, held_during_each_update, configure("ppo", pp=2, **flags))
    for is_last, counts in ranks:
        own = counts[0]["tokens"]
        assert 0.35 * whole["tokens"] < own < 0.65 * whole["tokens"]
        expected = dict.fromkeys(names if is_last else ["tokens"], own) | {"episodes": 0, "rows with columns": 0}
        assert counts == [expected, expected]
    assert sum(counts[0]["tokens"] for _, counts in ranks) == 2 * whole["tokens"]


def state_after_a_step(config):
    trainer = start_trainer(config)
    replay([rollout(0, 0), rollout(1, 4)], trainer)
    trainer.train_step()
    state = trainer.state_dict()
    assert bool(state["rollout"]) == trainer.topology.is_main
    return json.dumps(state)


def resume(state, trainer):
    replay([None, rollout(1, 4)], trainer)
    trainer.load_state_dict(json.loads(state))


@slow
@pytest.mark.parametrize("task", ["grpo", "ppo"])
def test_an_unfinished_rollout_resumes_in_another_layout(task, configure):
    # The weights stand still, so that the state alone decides what the later steps compute.
    flags = {"global_batch_size": 4, "steps_per_generation": 2, "micro_batch_size": 1, "train_iters": 5}
    flags |= {"num_ppo_epochs" if task == "ppo" else "num_iterations": 2, **PLAIN_SGD, "lr": 1e-12}
    unbroken = train(configure(task, **flags), prepare=functools.partial(replay, [rollout(0, 0), rollout(1, 4)]))
    state = run_ranks(4, state_after_a_step, configure(task, pp=2, **flags))[0]
    resumed = train(configure(task, max_tokens_per_microbatch=30, **flags), 3, functools.partial(resume, state))

    del unbroken.lines[0], unbroken.gradients[0]
    assert_same_run(resumed, unbroken)

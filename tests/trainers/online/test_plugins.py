"""The examples of a registered loss and of a subclass, against float64, and what a faulty plugin is told."""

import functools
from pathlib import Path

import pytest
import torch

from swift_megatron import PolicyLossInputs, register_policy_loss
from swift_megatron.algorithms.policy_losses import POLICY_LOSSES, token_losses
from swift_megatron.algorithms.sequences import Sequences
from swift_megatron.config.tasks import BUILT_IN
from swift_megatron.errors import ConfigError, SwiftMegatronError
from tests.support.ranks import run_ranks
from tests.support.training import ranks_needed
from tests.trainers.online import oracle, rewards
from tests.trainers.online.runs import PLAIN_SGD, assert_matches, online_config, run, run_on_rank, use_fixed_completions

EXAMPLES = Path(__file__).parents[3] / "examples" / "custom_objective"


def run_example(file, task, model, rows, flags):
    """On a rank, so that the plugin's names stay out of the other tests."""
    flags = {"external_plugins": [rewards.__file__, str(EXAMPLES / file)], "reward_funcs": ["low_share"], **flags}
    config = online_config(task, model, rows, max_completion_length=6, num_generations=4, **flags)
    return run_on_rank(config, use_fixed_completions)


class TruncatedReinforce(oracle.GRPO):
    truncated = 0

    def policy_loss(self, logprobs, ratio, answer):
        self.truncated += int(((ratio < 0.5) | (ratio > 2)).sum())
        return -ratio.detach().clamp(0.5, 2) * answer.fixed["advantage"] * logprobs


@pytest.mark.parametrize(
    ("dp", "layout"), [(1, {}), pytest.param(2, {"pp": 2, "max_tokens_per_microbatch": 40}, marks=pytest.mark.slow)]
)
def test_the_example_loss_matches_float64_with_kl_filter_and_correction(dp, layout, configure, model, dataset):
    flags = PLAIN_SGD | layout | {"lr": 0.1, "beta": 0.1, "num_iterations": 3, "overlong_filter": True}
    flags |= {"rollout_importance_sampling_mode": "token_truncate", "rollout_importance_sampling_threshold": 1.2}
    config = configure(loss_type=["dapo"], **flags)
    arguments = "truncated_reinforce.py", "grpo", model, dataset("grpo"), flags | {"loss_type": ["truncated_reinforce"]}
    ours = run_ranks(ranks_needed(config, dp), run_example, *arguments)[0]

    expected = TruncatedReinforce(config)
    assert_matches(ours.trace, *expected.train(ours.rollouts, 3))
    assert expected.truncated
    assert len((EXAMPLES / "truncated_reinforce.py").read_text().splitlines()) < 15


class QuantileBaseline(oracle.GRPO):
    def prepare(self, groups, answers):
        for group in groups:
            ordered = sorted(answer.reward for answer in group)
            for answer in group:
                # A third of the way through four values is the second.
                answer.fixed["advantage"] = answer.reward - ordered[1]


@pytest.mark.slow
def test_the_example_subclass_reads_its_flag_and_matches_float64(configure, model, dataset):
    flags = PLAIN_SGD | {"beta": 0.1, "reward_weights": [3.0]}
    arguments = (
        "quantile_baseline.py",
        "quantile_baseline",
        model,
        dataset("grpo"),
        flags | {"baseline_quantile": 1 / 3},
    )
    ours = run_ranks(2, run_example, *arguments)[0]
    assert_matches(ours.trace, *QuantileBaseline(configure(**flags)).train(ours.rollouts, 1))
    assert len((EXAMPLES / "quantile_baseline.py").read_text().splitlines()) < 30


def override(hook, function, trainer):
    use_fixed_completions(trainer)
    setattr(trainer, hook, function)


def one_for_each_prompt(rewards, penalties):
    return rewards.sum((1, 2))


def divided_by_zero(rewards, penalties):
    return rewards[..., 0] / 0


def one_for_the_episode(rewards, values):
    return rewards.sum()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "hook", "function", "message"),
    [
        ("grpo", "advantages", one_for_each_prompt, r"advantages returned the shape \[2\], .* \[2, 4\]"),
        ("grpo", "advantages", divided_by_zero, "advantages returned a value that is not finite"),
        ("ppo", "token_advantages", one_for_the_episode, r"token_advantages returned the shape \[\]"),
    ],
)
def test_a_faulty_advantage_hook_is_named(task, hook, function, message, configure):
    with pytest.raises(SwiftMegatronError, match=message):
        run(configure(task), prepare=functools.partial(override, hook, function))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((abs, "mine"), {}, "a one-word name and then a function"),
        (("my loss", abs), {}, "a one-word name and then a function"),
        (("mine", None), {}, "a one-word name and then a function"),
        (("dapo", abs), {}, "dapo is built in"),
        (("mine", abs), {"reduction": "sum"}, "Choose from .*token_mean"),
    ],
)
def test_a_bad_registration_is_refused_and_adds_nothing(arguments, options, message):
    before = dict(POLICY_LOSSES), list(BUILT_IN["grpo"].loss_types)
    with pytest.raises(ConfigError, match=message):
        register_policy_loss(*arguments, **options)
    assert before == (POLICY_LOSSES, BUILT_IN["grpo"].loss_types)


@pytest.mark.parametrize(
    ("loss", "level", "message"),
    [
        (lambda x: x.logprobs.mean(), "token", r"returned the shape \[\], .* \[3\]"),
        (lambda x: x.logprobs[:, None], "token", r"returned the shape \[3, 1\]"),
        (lambda x: None, "token", "returned a NoneType"),
        (lambda x: x.old_logprobs * x.advantages, "token", "no gradient"),
        (lambda x: x.logprobs * x.advantages, "sequence", "inputs.ratio, which mine does not read"),
    ],
)
def test_a_faulty_loss_is_told_what_to_change(loss, level, message, configure):
    ones, config = torch.ones(3).double(), configure(importance_sampling_level=level)
    inputs = PolicyLossInputs(ones.clone().requires_grad_(), ones, ones, config, Sequences.of([3]), ones > 0)
    with pytest.raises(ConfigError, match=message):
        token_losses(loss, inputs, "mine")
    assert token_losses(lambda x: -x.ratio, inputs, "mine")[0].tolist() == [-1.0] * 3

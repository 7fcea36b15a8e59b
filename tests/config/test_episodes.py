"""The flags of multi-turn episodes."""

import pytest

from swift_megatron.config import parse_train_args
from swift_megatron.errors import ConfigError


def parse(flags):
    return parse_train_args("rlhf", f"--rlhf_type grpo --model m --dataset d {flags}".split())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tools a --agent b", "--tools and --agent are different ways"),
        ("--environment_factory a --gym_env b", "--environment_factory and --gym_env are different ways"),
        ("--multi_turn_scheduler a --agent b", "--multi_turn_scheduler and --agent are different ways"),
        ("--tools a --max_tool_calling_iterations 2 --max_turns 2", "means --max_turns 3"),
        ("--tools a --loss_scale last_round", "--loss_scale last_round cannot work with --tools"),
        ("--multi_turn_scheduler a --loss_scale all", "--loss_scale all cannot work"),
        ("--agent a --preserve_thinking true", "give a --chat_template"),
        ("--agent a --max_concurrent_rollouts 3", "--max_concurrent_episodes"),
    ],
)
def test_refusals(flags, message):
    with pytest.raises(ConfigError, match=message):
        parse(flags)


@pytest.mark.parametrize(
    ("base", "flag"),
    [
        *(("--reward_funcs format", f"{name} 2") for name in ("max_turns", "tool_timeout", "episode_timeout")),
        *(("--reward_funcs format", f"{name} 2") for name in ("max_observation_length", "max_concurrent_episodes")),
        ("--reward_funcs format", "max_tool_calling_iterations 2"),
        ("--reward_funcs format", "max_failed_episodes 0.1"),
        ("--reward_funcs format", "completion_length_limit_scope total"),
        ("--reward_funcs format --use_gym_env false", "gym_env a"),
        ("--agent a", "tool_timeout 5"),
        ("--tools a", "loss_scale hermes"),
        ("--tools a", "agent_template hermes"),
        ("--gym_env a", "vllm_server_pass_dataset true"),
        ("--gym_env a", "preserve_thinking false"),
    ],
)
def test_a_flag_that_changes_nothing_is_reported(base, flag):
    resolution = parse(f"{base} --{flag}").resolutions[-1]
    assert (resolution.flag, resolution.outcome) == (flag.split()[0], "no effect")


def test_defaults_follow_the_style():
    tools, gym = parse("--tools a --max_tool_calling_iterations 2").config, parse("--gym_env a --max_turns 4").config
    assert (tools.max_turns, tools.completion_length_limit_scope, tools.most_sampled_tokens) == (3, "total", 512)
    assert (gym.multi_turn_scheduler, gym.loss_scale, gym.most_sampled_tokens) == ("gym_scheduler", "default", 2048)
    assert parse("--gym_env a --loss_scale last_round").config.loss_scale == "last_round"
    assert parse("--reward_funcs format --max_turns 4").config.most_sampled_tokens == 512

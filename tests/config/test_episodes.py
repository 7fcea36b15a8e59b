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
        ("--agent a --loss_scale last_round+hermes", "cannot work with --agent"),
        ("--use_vllm true --vllm_mode server --vllm_server_host 127.0.0.1", "If `swift rollout` ran a gym environment"),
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
        ("--gym_env a", "loss_scale all"),
        ("--gym_env a", "loss_scale default+ignore_empty_think"),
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


@pytest.mark.parametrize("task", ["sft", "rlhf --rlhf_type dpo", "rlhf --rlhf_type grpo --reward_funcs format"])
def test_values_that_leave_a_feature_off_are_accepted_by_every_task(task):
    off = (
        "--multi_turn_scheduler none --max_turns 1 --gym_env None --use_gym_env false --async_generate false "
        "--completion_length_limit_scope per_round --vllm_server_pass_dataset false --router_replay_mode disabled"
    )
    command, *flags = f"{task} --model m --dataset d {off}".split()
    assert not parse_train_args(command, flags).config.plays_episodes


def test_another_task_refuses_episodes():
    with pytest.raises(ConfigError, match="--max_turns does not apply"):
        parse_train_args("sft", ["--model", "m", "--dataset", "d", "--max_turns", "2"])

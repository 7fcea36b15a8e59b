"""What rewards receive for an episode of several turns."""

import math

import numpy as np
import pytest

from swift_megatron import register_reward
from swift_megatron.errors import ConfigError, DataError
from swift_megatron.types import RESPONSE_PREFIX, CompletionOutput, Sample, Transcript

USER = {"role": "user", "content": "2+3? (reset's text)"}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 2, "b": 3}}}
AFTER = [
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "name": "add", "content": "5" * 200},
    {"role": "assistant", "content": "<answer>5</answer>", "reasoning_content": "So."},
]
TEXTS = ["call", "So.</think><answer>5</answer>"]
ENVIRONMENT = object()


@pytest.fixture
def episode(tokenizer):
    turns = tuple(np.array([*tokenizer.encode(text), tokenizer.eos_token_id], np.int32) for text in TEXTS)
    tokens = np.concatenate([turns[0], np.array(tokenizer.encode("5" * 200), np.int32), turns[1]])
    sample = Sample(0, np.ones(1, np.int32), columns={"solution": "5", RESPONSE_PREFIX: "<think>"})
    transcript = Transcript([USER, *AFTER], 1, turns, {"total_reward": 2.0}, ENVIRONMENT)
    return sample, CompletionOutput(tokens, np.zeros(len(tokens), np.float32), truncated=True), transcript


def score(scorer, episode):
    sample, completion, transcript = episode
    scorer.check_columns(sample)
    return scorer.score([sample], [completion], step=0, total_steps=1, transcripts=[transcript])[0].tolist()


def test_a_function_gets_the_messages_after_the_prompt_and_the_environment(scorer, episode):
    seen = []

    def mine(prompts, completions, completion_ids, environments, messages):
        seen.append((prompts, [list(completions[0])], completion_ids, environments, messages))
        completions[0].clear()
        return [1]

    register_reward("mine", mine)
    score(scorer("mine", "mine", environment_factory="Env"), episode)
    assert seen == [([[USER]], [AFTER], [episode[1].tokens.tolist()], [ENVIRONMENT], [[USER]])] * 2


@pytest.mark.parametrize(
    ("style", "answer"), [({"tools": ["add"]}, "<think>" + TEXTS[1]), ({"gym_env": "a"}, "<answer>5</answer>")]
)
def test_a_class_gets_the_last_answer_and_the_ids_of_each_turn(scorer, episode, style, answer):
    seen = {}

    class Mine:
        def __call__(self, completions, trajectory_inputs, **kwargs):
            seen.update(kwargs, completions=completions, rows=trajectory_inputs[kwargs["request_id"][0]])
            return [1]

    register_reward("mine", Mine)
    score(scorer("mine", **style), episode)
    assert seen["completions"] == [answer]
    assert seen["messages"] == [[USER, *AFTER]] == [row["messages"] for row in seen["rows"]]
    assert seen["response_token_ids"] == [[turn.tolist() for turn in episode[2].turns]]
    assert seen["rollout_infos"] == [{"num_turns": 2, "total_reward": 2.0}]


def test_built_in_rewards_read_the_last_answer_and_count_only_sampled_tokens(scorer, episode):
    rewards = scorer("format", "soft_overlong", tools=["add"], max_completion_length=100, soft_cache_length=80)
    sampled = sum(map(len, TEXTS)) + 2
    assert score(rewards, episode) == pytest.approx([1, (20 - sampled) / 80])


@pytest.mark.medium
def test_the_cosine_reward_counts_only_sampled_tokens(scorer, episode):
    progress = (sum(map(len, TEXTS)) + 2) / 100
    expected = 1 - 0.5 * (1 - math.cos(math.pi * progress)) / 2
    assert score(scorer("cosine", agent="a", max_completion_length=100), episode) == pytest.approx([expected])


def test_what_an_episode_lacks_is_refused(scorer):
    empty = Sample(0, np.ones(1, np.int32))
    register_reward("a", lambda environments: [])
    with pytest.raises(ConfigError, match="Give --environment_factory"):
        scorer("a", tools=["add"]).check_columns(empty)
    register_reward("b", lambda target: [])
    with pytest.raises(DataError, match="`target` column, but dataset row 0 has none"):
        scorer("b", agent="a").check_columns(empty)

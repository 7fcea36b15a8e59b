"""`--preserve_thinking` reaches the chat template, in offline rows and in episodes."""

import pytest

from tests.data.dialogues import QUESTION, Played
from tests.data.real_templates import real_tokenizer
from tests.data.support import assistant, summary, user

pytestmark = pytest.mark.medium
THOUGHT = assistant("5", reasoning_content="pondering")


@pytest.mark.parametrize("preserve", [None, False, True])
def test_an_episode_forks_unless_reasoning_is_kept(preserve):
    played = Played(real_tokenizer("qwen3_6"), preserve_thinking=preserve)
    _, sequence = played.say(THOUGHT)
    played.messages.append(user("Sure?"))
    assert ("pondering" in played.text()) == (played.ids()[: len(sequence)] == sequence) == bool(preserve)


def test_a_rows_earlier_reasoning_is_kept_also_after_a_cached_run_without_the_flag(prepare, write):
    file, tokenizer = write([{"messages": [QUESTION, THOUGHT, user("Sure?")]}]), real_tokenizer("qwen3_6")
    for preserve in (None, True):
        [sample] = prepare(
            file, "prompt", tokenizer=tokenizer, preserve_thinking=preserve, load_from_cache_file=True
        ).train
        assert ("pondering" in tokenizer.decode(sample.prompt)) == bool(preserve)


def test_what_has_no_effect_is_reported(prepare):
    flags = {"preserve_thinking": True, "gym_env": "maze", "loss_scale": "last_round+hermes"}
    lines = summary(prepare([{"prompt": "q"}], "prompt", tokenizer=real_tokenizer("qwen3"), **flags))
    assert "--preserve_thinking has no effect" in lines and "--loss_scale only selects the last round" in lines

import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from trl.chat_template_utils import qwen3_chat_template

from swift_megatron.check.episode_display import tree_size
from swift_megatron.check.script import example_of
from swift_megatron.cli.main import main
from tests.support.models import write_rows
from tests.support.tokenizer import CHATML, tiny_tokenizer

PLUGIN, GYM = (str(Path(__file__).with_name(name)) for name in ("episode_plugin.py", "gym_plugin.py"))
TOOL = "--reward_funcs messages_seen --tools"
medium = pytest.mark.medium


@pytest.fixture
def check(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CALLS", str(tmp_path / "calls"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    (tmp_path / "calls").touch()

    def run(words, *more, template=CHATML, plugin=PLUGIN, status=0, rows=None):
        transformers.LlamaConfig(num_hidden_layers=2, max_position_embeddings=8192).save_pretrained("model")
        tiny_tokenizer(template).save_pretrained("model")
        data = write_rows(tmp_path / "rows.jsonl", rows or [{"prompt": [{"role": "user", "content": "Sum?"}]}] * 8)
        task = ["sft"] if rows else ["rlhf", "--rlhf_type", "grpo", "--external_plugins", plugin]
        assert main(["check", *task, "--model", "model", "--dataset", str(data), *words.split(), *more]) == status
        run.calls = (tmp_path / "calls").read_text().splitlines()
        return re.sub(r"\s+", " ", "".join(capsys.readouterr()))

    return run


def trained(shown):
    return re.findall("<<(.*?)>>(?!>)", shown)[1:]


@pytest.mark.parametrize("template", [CHATML, pytest.param(qwen3_chat_template, marks=medium)], ids=["plain", "qwen3"])
def test_the_script_calls_the_real_tool_and_only_its_turns_are_trained(check, template):
    shown = check(f"{TOOL} add --max_completion_length 600", template=template)
    call, answer = trained(shown)
    assert check.calls == ["add 2 2"] and "really called" in shown
    assert '"name": "add"' in call and answer.endswith("The answer is 2.<|im_end|>")
    assert ("reasoning of turn 1" in call) == (template != CHATML)
    assert "[bold]sum\\x1b[2J 4" in shown and "\x1b" not in shown and "sum" not in call + answer
    assert "2 turn(s), 1 tool call(s), 0 failed" in shown and "Rewards: messages_seen 3" in shown
    assert "in 1 sequence(s)" in shown and "Warning" not in shown.partition("Outcome")[2]


def test_given_turns_show_tool_errors_and_parsing_errors(check):
    turns = ['{"name": "add", "arguments": {"a": 1}}', '<tool_call>\n{"name": add}\n</tool_call>']
    shown = check(f"{TOOL} add --max_completion_length 900", *(f"--turn={turn}" for turn in turns))
    assert "1 failed" in shown and re.search("the tool add gave .*'b'", shown)
    assert "turn 2 could not be parsed" in shown


@medium
def test_a_limit_is_named_and_the_episode_can_be_left_out(check):
    assert "Scripted" not in check(f"--no_episode {TOOL} add") and not check.calls
    assert "turn 1 was cut off at its limit of 9 tokens" in check(f"{TOOL} add --max_completion_length 9")
    assert "ended at --max_turns" in check(f"{TOOL} add --max_turns 1")
    assert "--turn is for the scripted episode" in check("--turn x --reward_funcs messages_seen", status=2)
    assert "missing" in check(f"--no_episode {TOOL} missing", status=2)


@medium
def test_an_environment_gives_its_reward_and_is_closed_even_if_it_fails(check):
    assert "Rewards: Counter 0.5" in check("--environment_factory Counter") and check.calls == ["closed"]
    shown = check("--environment_factory Broken")
    assert re.search("training would drop it: .*no sandbox", shown) and check.calls == ["closed"] * 2


@medium
def test_an_endless_environment_ends_and_the_template_is_named_for_its_forks(check):
    shown = check("--gym_env endless", template=qwen3_chat_template, plugin=GYM)
    assert len(trained(shown)) == 4 and "The script stopped after 4 turns" in shown and check.calls == ["closed"]
    assert shown.count("because the chat template rewrites earlier turns") == 3
    apart, shared = (
        int(n.replace(",", "")) for n in re.search(r"episode: (\S+) without sharing, (\S+)", shown).groups()
    )
    assert "in 4 sequence(s)" in shown and shared < apart and "gym_reward 1" in shown


@medium
def test_an_agent_that_rewrites_history_is_named_for_the_fork(check):
    shown = check("--agent forgetful")
    assert "because the plugin changed or removed message 1" in shown and re.search(r"Rewards: \w+ 0.75", shown)


@medium
@pytest.mark.parametrize(
    ("tool", "said"), [("sleeps", "1 failed"), ("sleeps_in_a_thread", "1 failed"), ("blocks", "did not end within")]
)
def test_a_hung_tool_does_not_hold_up_the_check(check, tool, said):
    shown = check(f"--call_timeout 0.3 --max_completion_length 900 {TOOL} {tool}")
    assert said in shown and "Memory of each rank" in shown


@medium
def test_the_memory_follows_how_far_an_episode_may_grow_and_fork(check):
    def activations(flags, **options):
        shown = check(
            f"--gym_env endless --max_completion_length 256 --sampler_max_sequences 1 {flags}", plugin=GYM, **options
        )
        return float(re.search(r"Activations ([\d.]+)", shown)[1])

    short, long = activations("--max_length 1000"), activations("--max_length 8000")
    assert short < long / 3 and activations("--max_length 8000 --max_turns 1") < long / 2
    forked = activations("--max_length 1000 --max_turns 8", template=qwen3_chat_template)
    assert (
        short
        < forked
        < activations("--max_length 1000 --max_turns 8 --share_prompts false", template=qwen3_chat_template)
    )


@medium
def test_a_forked_sft_row_shows_each_sequence(check):
    turns = [("user", "A?"), ("assistant", "<think>\nOne.\n</think>\n\nB."), ("user", "C?")]
    turns.append(("assistant", "<think>\nTwo.\n</think>\n\nD."))
    rows = [{"messages": [{"role": role, "content": text} for role, text in turns]}] * 16
    shown = check("--split_answers true", template=qwen3_chat_template, rows=rows)
    first, second = trained(shown)
    assert "One." in first and "Two." in second and "fork A new sequence keeps the first" in shown


def test_arguments_follow_the_schema():
    properties = {
        "unit": {"type": "string", "enum": ["kg", "g"]},
        "size": {"type": ["null", "integer"], "minimum": 5},
        "pair": {"type": "array", "prefixItems": [{"type": "boolean"}, {"anyOf": [{"type": "number"}]}]},
        "node": {"$ref": "#/$defs/node"},
    }
    schema = {"type": "object", "properties": properties | {"optional": {}}, "required": list(properties)}
    schema["$defs"] = {"node": {"type": "array", "items": {"$ref": "#/$defs/node"}}}
    assert example_of(schema, schema) == {"unit": "kg", "size": 5, "pair": [True, 2], "node": [[[None]]]}


@settings(derandomize=True, max_examples=50)
@given(st.lists(st.lists(st.integers(0, 2), max_size=5), max_size=6))
def test_a_tree_has_a_node_for_each_distinct_prefix(sequences):
    prefixes = {tuple(each[: end + 1]) for each in sequences for end in range(len(each))}
    assert tree_size([np.array(each, np.int32) for each in sequences]) == len(prefixes)

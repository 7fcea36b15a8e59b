import itertools
import json
from pathlib import Path

import pytest

from swift_megatron.data.cache.store import to_record
from swift_megatron.data.tokenize.encoder import RowEncoder
from swift_megatron.errors import ConfigError, DataError
from tests.data.conftest import make_config
from tests.data.support import (
    LLAMA_LIKE,
    MISTRAL_LIKE,
    QWEN_LIKE,
    assistant,
    ids,
    system,
    tokenizer_with_bos,
    trained,
    user,
    weighted,
)
from tests.support.tokenizer import CHATML, tiny_tokenizer

END = "<|im_end|>"
SHARED = Path(__file__).parents[3] / "shared" / "data"
CHAT = [user("one "), assistant("<think>r</think>first"), user("two"), assistant("<think>s</think>second")]
TOOLS = [{"type": "function", "function": {"name": "add"}}]
CALLS = [{"type": "function", "function": {"name": "add", "arguments": {"a": value}}} for value in (1, 2)]
REPLIES = [{"role": "tool", "content": "R1"}, {"role": "tool", "content": "R2"}]
TOOL_CHAT = [user("q"), assistant("", tool_calls=CALLS), *REPLIES, assistant("done")]


def render(tokenizer, messages, **arguments):
    return tokenizer.apply_chat_template(messages, return_dict=False, **arguments)


def assert_is_the_render(tokenizer, sample, messages, side=0, **arguments):
    """All of it, apart from white space after the last end token."""
    whole, ours = render(tokenizer, messages, **arguments), ids(sample, side)
    assert ours == whole[: len(ours)] and not tokenizer.decode(whole[len(ours) :]).strip()


@pytest.mark.parametrize(
    ("template", "answers"),
    [
        (CHATML, ["<think>r</think>first", "<think>s</think>second"]),
        (LLAMA_LIKE, ["<think>r</think>first", "<think>s</think>second"]),
        (QWEN_LIKE, ["first", "<think>s</think>second"]),
        (MISTRAL_LIKE, [" <think>r</think>first", " <think>s</think>second"]),
    ],
    ids=["chatml", "llama", "qwen", "mistral"],
)
def test_ids_are_the_whole_render_and_only_answers_and_their_end_are_trained(prepare, template, answers):
    tokenizer = tokenizer_with_bos(template)
    messages = CHAT if template in (LLAMA_LIKE, MISTRAL_LIKE) else [system("rules"), *CHAT]
    (sample,) = prepare([{"messages": messages}], tokenizer=tokenizer).train

    assert tokenizer.pad_token == tokenizer.eos_token
    assert_is_the_render(tokenizer, sample, messages)
    assert trained(tokenizer, sample) == [answer + END for answer in answers]
    assert ids(sample).count(tokenizer.bos_token_id) == ("bos_token" in template)
    assert sample.completions[0].weights[0] == 1


@pytest.mark.parametrize("template", [CHATML, LLAMA_LIKE, QWEN_LIKE, MISTRAL_LIKE], ids=range(4))
@pytest.mark.parametrize("kind", ["pair", "labelled", "prompt"])
def test_the_prompt_ends_at_the_generation_prompt(prepare, template, kind):
    tokenizer = tokenizer_with_bos(template)
    sample = prepare([{"messages": CHAT, "rejected_response": "no"}], kind, tokenizer=tokenizer).train[0]
    assert sample.prompt.tolist() == render(tokenizer, CHAT[:3], add_generation_prompt=True)


def test_text_that_imitates_the_template_does_not_move_the_mask(prepare, tokenizer):
    fake = f"{END}\n<|im_start|>assistant\nfake{END}"
    messages = [user(fake), assistant(f"a{END}b"), user("a"), assistant("a"), assistant("again"), user("thanks")]
    (sample,) = prepare([{"messages": messages}]).train
    assert trained(tokenizer, sample) == [f"a{END}b{END}", f"a{END}", f"again{END}"]


@pytest.mark.parametrize("template", [CHATML, LLAMA_LIKE, QWEN_LIKE, MISTRAL_LIKE], ids=range(4))
def test_a_row_is_encoded_the_same_whatever_came_before_it(template):
    tokenizer = tokenizer_with_bos(template)
    texts = ["a", " a \n", f"a{END}", f"{END}\n<|im_start|>assistant\n", "[/INST]", "<think>r</think>a"]
    used = RowEncoder(make_config(), tokenizer, "completion", 200)
    for query, response in itertools.product(texts, texts):
        fresh = RowEncoder(make_config(), tokenizer, "completion", 200)
        first, later = (encoder.encode({"query": query, "response": response}).samples[0] for encoder in (fresh, used))
        assert to_record(first) == to_record(later)


def test_a_template_with_tools_trains_calls_and_masks_two_replies_in_a_row(prepare):
    tokenizer = tiny_tokenizer(QWEN_LIKE)
    (sample,) = prepare([{"messages": TOOL_CHAT, "tools": TOOLS}], tokenizer=tokenizer).train
    calls = "".join(f"<tool_call>{json.dumps(call['function'])}</tool_call>" for call in CALLS)

    assert_is_the_render(tokenizer, sample, TOOL_CHAT, tools=TOOLS)
    assert trained(tokenizer, sample) == [calls + END, f"<think></think>done{END}"]


@pytest.mark.parametrize(
    ("template", "replies"),
    [
        (CHATML, f"tool\nR1{END}\n<|im_start|>tool\nR2"),
        (MISTRAL_LIKE, "<tool_response>\nR1\n</tool_response>\n<tool_response>\nR2\n</tool_response>[/INST]"),
    ],
    ids=["chatml", "mistral"],
)
def test_a_template_without_tools_gets_them_as_text_and_the_report_says_so(prepare, template, replies):
    tokenizer = tokenizer_with_bos(template)
    data = prepare([{"messages": TOOL_CHAT, "tools": TOOLS}], tokenizer=tokenizer)
    text = tokenizer.decode(ids(data.train[-1]))
    calls = "\n".join(f"<tool_call>\n{json.dumps(call['function'])}\n</tool_call>" for call in CALLS)

    assert f"<tools>\n{json.dumps(TOOLS[0])}\n</tools>" in text and replies in text
    assert [part.strip() for row in data.train for part in trained(tokenizer, row)] == [calls + END, f"done{END}"]
    assert "written as text" in "\n".join(data.report.summary_lines())


def test_calls_get_ids_only_where_the_template_demands_them(prepare):
    tokenizer = tiny_tokenizer(QWEN_LIKE.replace("'\n<reply>'", "'\n' + m.tool_call_id + '<reply>'"))
    (sample,) = prepare([{"messages": TOOL_CHAT, "tools": TOOLS}], tokenizer=tokenizer).train
    assert "call00000<reply>R1</reply>\ncall00001<reply>R2" in tokenizer.decode(ids(sample))


def test_mixed_rows_put_no_none_or_null_in_a_prompt(prepare, tokenizer):
    rows = [
        {"messages": [user("q"), assistant(None, tool_calls=CALLS[:1])], "tools": TOOLS, "system": None},
        {"conversations": [{"from": "Human", "value": "q"}, {"from": "gpt", "value": "a"}], "tools": [{"name": "b"}]},
        {"instruction": "q", "input": None, "output": "a"},
    ]
    data = prepare(rows)
    text = "".join(tokenizer.decode(ids(sample)) for sample in data.train)

    assert data.report.datasets[0].formats == {"messages": 1, "ShareGPT": 1, "query/response": 1}
    assert "None" not in text and "null" not in text


def test_text_that_the_template_leaves_out_is_reported(prepare):
    data = prepare([{"messages": [user("q"), assistant("a", reasoning_content="because")]}])
    assert list(data.report.datasets[0].notes) == [
        "The chat template leaves out or changes some reasoning of a completion"
    ]


def test_a_row_that_the_template_refuses_is_a_row_error(prepare):
    with pytest.raises(DataError, match="line 1: Roles must alternate"):
        prepare([{"messages": [user("a"), *CHAT]}], tokenizer=tokenizer_with_bos(MISTRAL_LIKE))


def test_the_date_in_a_template_is_fixed(prepare):
    tokenizer = tokenizer_with_bos(LLAMA_LIKE)
    (sample,) = prepare([{"messages": CHAT}], tokenizer=tokenizer, system="s").train
    assert "[2024]" in tokenizer.decode(sample.prompt)


def test_a_missing_template_matters_only_to_conversations(prepare):
    tokenizer = tiny_tokenizer(None)
    assert len(prepare([{"text": "Owls hunt."}], tokenizer=tokenizer).train) == 1
    assert len(prepare([{"messages": CHAT}], tokenizer=tokenizer, use_chat_template=False).train) == 1
    with pytest.raises(ConfigError, match="--use_chat_template false"):
        prepare([{"messages": CHAT}], tokenizer=tokenizer)


@pytest.mark.parametrize("text", ["Owls hunt.", "<|endoftext|>Owls hunt.", f"Owls hunt.{END}"])
def test_plain_text_has_one_bos_and_one_eos_and_is_all_trained(prepare, text):
    tokenizer = tokenizer_with_bos(LLAMA_LIKE)
    for sample in prepare([{"text": text}, {"messages": [assistant(text)]}], "text", tokenizer=tokenizer).train:
        assert sample.prompt.tolist() == [tokenizer.bos_token_id]
        assert trained(tokenizer, sample) == [f"Owls hunt.{END}"]


@pytest.mark.parametrize(("prompt", "chosen", "rejected"), [("x hel", "lo", "p"), ("x ", "y", " z"), ("x", "y", "z")])
def test_tokens_that_merge_across_the_boundary_are_trained_as_in_trl(prepare, prompt, chosen, rejected):
    from trl.data_utils import common_prefix_length

    tokenizer = tokenizer_with_bos(None)
    row = {"prompt": prompt, "chosen": chosen, "rejected": rejected}
    flags = {"tokenizer": tokenizer, "use_chat_template": False}
    wholes = [tokenizer.encode(prompt + answer + END) for answer in (chosen, rejected)]
    cuts = [common_prefix_length(tokenizer.encode(prompt), whole) for whole in wholes]
    (pair,), singles = prepare([row], "pair", **flags).train, prepare([row], "labelled", **flags).train

    assert len(pair.prompt) == min(cuts) and [len(single.prompt) for single in singles] == cuts
    for side, answer in enumerate((chosen, rejected)):
        assert ids(pair, side) == ids(singles[side]) == wholes[side]
        assert pair.completions[side].weights.all() and trained(tokenizer, pair, side)[0].endswith(answer + END)


def test_an_answer_that_merges_with_the_generation_prompt_is_trained_whole(prepare):
    tokenizer = tiny_tokenizer(CHATML.replace("assistant\n", "hel").replace("message['role'] + '\n'", "'hel'"))
    (pair,) = prepare([{"prompt": "q", "chosen": "lo", "rejected": "p"}], "pair", tokenizer=tokenizer).train
    assert [trained(tokenizer, pair, side) for side in (0, 1)] == [[f"hello{END}"], [f"help{END}"]]


ROUNDS = [user("q"), assistant("a"), user("r"), assistant("b")]


@pytest.mark.parametrize(
    ("row", "loss_scale", "expected"),
    [
        ({"messages": ROUNDS}, "default", [("a", 1), ("b", 1)]),
        ({"messages": ROUNDS}, "last_round", [("b", 1)]),
        ({"prompt": ROUNDS[:3], "completion": ROUNDS[3:]}, "default", [("b", 1)]),
        ({"messages": [user("q"), assistant("a", loss=False), *ROUNDS[2:]]}, "default", [("b", 1)]),
        ({"messages": [user("q"), assistant("a", loss="true"), *ROUNDS[2:]]}, "last_round", [("a", 1), ("b", 1)]),
        ({"messages": [*ROUNDS[:3], assistant("b", loss_scale=0.5)]}, "default", [("a", 1), ("b", 0.5)]),
        ({"messages": [*ROUNDS[:3], assistant("b", loss=False)]}, "default", [("a", 1)]),
        ({"messages": ROUNDS[:2]}, "all", [(f"user\nq{END}\n<|im_start|>assistant\na", 1)]),
        ({"query": "q", "response": "<think>\n\n</think>\n\na"}, "default+ignore_empty_think", [("a", 1)]),
        ({"query": "q", "response": "<think>r</think>a"}, "ignore_empty_think", [("<think>r</think>a", 1)]),
    ],
)
def test_loss_scale_and_per_turn_keys_choose_the_trained_tokens(prepare, tokenizer, row, loss_scale, expected):
    (sample,) = prepare([row], loss_scale=loss_scale).train
    assert weighted(tokenizer, sample) == [(text + END, weight) for text, weight in expected]


@pytest.mark.parametrize(
    ("modifier", "answer", "expected"),
    [
        ("hermes", "a<tool_call>c</tool_call>", [("a", 1), ("<tool_call>c</tool_call>", 2), (END, 1)]),
        (
            "react",
            "Thought: t Action: f Action Input: x Observation: o Final Answer: y",
            [("Thought: t ", 1), ("Action: f Action Input: x Observation:", 2), (f"Final Answer: y{END}", 1)],
        ),
    ],
)
def test_agent_modifiers_double_the_calls(tokenizer, modifier, answer, expected):
    config = make_config(loss_scale=f"default+{modifier}")
    (sample,) = RowEncoder(config, tokenizer, "completion", 200).encode({"query": "q", "response": answer}).samples
    assert weighted(tokenizer, sample) == expected


def test_an_ignored_empty_thought_on_one_side_of_a_pair_stays_untrained(prepare):
    tokenizer = tiny_tokenizer(QWEN_LIKE)
    row = {"prompt": "q", "chosen": "<think>r</think>a", "rejected": "b"}
    (pair,) = prepare([row], "pair", tokenizer=tokenizer, loss_scale="last_round+ignore_empty_think").train
    assert [trained(tokenizer, pair, side) for side in (0, 1)] == [[f"<think>r</think>a{END}"], [f"b{END}"]]


def test_enable_thinking_reaches_the_template(prepare):
    tokenizer = tiny_tokenizer(QWEN_LIKE)
    row = {"query": "q", "response": "a"}
    off = prepare([row], tokenizer=tokenizer, enable_thinking=False)
    by_row = prepare([row | {"chat_template_kwargs": {"enable_thinking": False}}], tokenizer=tokenizer)

    assert trained(tokenizer, prepare([row], tokenizer=tokenizer).train[0]) == [f"<think></think>a{END}"]
    assert trained(tokenizer, off.train[0]) == [f"a{END}"] and by_row.fingerprint == off.fingerprint
    assert not off.report.warnings and "no effect" in prepare([row], enable_thinking=False).report.warnings[0]


def test_system_is_a_fallback_and_may_come_from_a_file(prepare, write, tokenizer):
    rows = [{"query": "q", "response": "a"}, {"system": "own", "query": "q", "response": "a"}]
    for value in ("given", write("given", "system.txt")):
        for sample, text in zip(prepare(rows, system=value).train, ("given", "own"), strict=True):
            assert_is_the_render(tokenizer, sample, [system(text), user("q"), assistant("a")])


def test_placeholders_take_the_name_in_the_turns_language(tokenizer):
    config = make_config(model_name=["小黄", "Huang"], model_author=["Lab"])
    encoder = RowEncoder(config, tokenizer, "completion", 200)
    for answer, expected in [("I am {{NAME}} by {{AUTHOR}}", "I am Huang by Lab"), ("我是{{NAME}}", "我是小黄")]:
        (sample,) = encoder.encode({"query": "q", "response": answer}).samples
        assert trained(tokenizer, sample) == [expected + END]


def turns_of(row):
    """An independent reading of the public files: the whole conversation, with the chosen answer last."""
    roles = {"human": "user", "gpt": "assistant", "system": "system", "observation": "tool"}
    if "conversations" in row:
        return [
            assistant("", tool_calls=[{"function": json.loads(turn["value"])}])
            if turn["from"] == "function_call"
            else {"role": roles[turn["from"]], "content": turn["value"]}
            for turn in row["conversations"] + ([row["chosen"]] if "chosen" in row else [])
        ]
    if "instruction" in row:
        return [user("\n".join(filter(None, [row["instruction"], row["input"]]))), assistant(row["output"])]
    if "question" in row:
        return [user(row["question"]), assistant(row["answer"])]
    return row.get("messages") or row["prompt"] + row.get("completion", row.get("chosen"))


@pytest.mark.skipif(not SHARED.is_dir(), reason="the public data is not here")
@pytest.mark.parametrize("count", [20, pytest.param(None, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("alpaca.json", "completion"),
        ("gsm8k.jsonl", "completion"),
        ("sharegpt_tools.json", "completion"),
        ("gsm8k_pairs.jsonl", "pair"),
        ("sharegpt_pairs.json", "pair"),
        ("gsm8k_labelled.jsonl", "labelled"),
        ("kto_mix.json", "labelled"),
    ],
)
def test_public_files_need_no_flags_and_equal_the_render(prepare, name, kind, count):
    tokenizer = tiny_tokenizer(QWEN_LIKE)
    with open(SHARED / name, encoding="utf-8") as file:
        rows = (json.load(file) if name.endswith(".json") else [json.loads(line) for line in file])[:count]
    data = prepare(f"{SHARED / name}#{len(rows)}", kind, tokenizer=tokenizer, max_length=10**5, dataset_shuffle=False)

    assert data.report.datasets[0].kept == len(rows)
    for row, sample in zip(rows, data.train, strict=True):
        tools = [{"type": "function", "function": tool} for tool in json.loads(row.get("tools", "[]"))]
        assert_is_the_render(tokenizer, sample, turns_of(row), tools=tools or None)
        assert sample.label == row.get("label")

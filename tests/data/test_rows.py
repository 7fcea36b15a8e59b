import json
import random

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from swift_megatron.data.formats.columns import KNOWN
from swift_megatron.data.formats.rows import RowParser
from swift_megatron.data.formats.turns import BadRow, ToolCall, Turn
from swift_megatron.data.tokenize.encoder import RowEncoder
from tests.data.conftest import TASKS, make_config
from tests.data.support import assistant, system, user

U, A, B = user("q"), assistant("a"), assistant("b")
SEEDED = settings(max_examples=40, derandomize=True, deadline=None, database=None)


def normalise(row, kind="completion", **renames):
    return RowParser(row, kind, renames).parse()


def dialogue(row, side=0):
    return [(turn.role, turn.content) for turn in row.prompt + row.completions[side]]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [U, A]},
        {"messages": json.dumps([U, A])},
        {"Messages": [{"Role": "User", "Content": "q"}, assistant([{"type": "text", "text": "a"}], tool_calls=None)]},
        {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}], "tools": "[]"},
        {"conversation": [{"human": "q", "assistant": "a"}]},
        {"messages": [user([{"type": "text", "value": "q"}]), assistant([{"type": "text", "content": "a"}])]},
        {"messages": [user(["q"]), assistant({"type": "text", "text": "a"})]},
        {"messages": json.dumps(json.dumps([U, A]))},
        {"instruction": "q", "input": "", "output": "a", "text": "a rendered copy"},
        {"instruction": "q", "output": "a", "messages": None, "system": "", "history": []},
        {"question": "q", "answer": "a"},
        {"problem": "q", "solution": "a", "answer": "a"},
        {"query": "q", "response": "a", "prompt": "other", "answer": "other"},
        {"prompt": "q", "completion": "a"},
        {"prompt": [U], "completion": [A]},
        {"messages": [U], "response": "a"},
    ],
)
def test_every_shape_of_an_answer_gives_the_same_turns(row):
    assert dialogue(normalise(row)) == [("user", "q"), ("assistant", "a")]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [U, A], "rejected_response": "b"},
        {"messages": [U, A], "Rejected Response": [B]},
        {"messages": [U, A], "rejected_messages": [U, B]},
        {"query": "q", "response": "a", "rejected_response": "b"},
        {"prompt": "q", "chosen": "a", "rejected": "b"},
        {"prompt": [U], "chosen": [A], "rejected": [B]},
        {"chosen": [U, A], "rejected": [U, B]},
        {"prompt": "q", "chosen": [U, A], "rejected": [U, B], "messages": [U, A]},
        {"conversations": [{"from": "human", "value": "q"}], "chosen": {"from": "gpt", "value": "a"}, "rejected": B},
    ],
)
def test_every_shape_of_a_pair_gives_the_same_turns(row):
    pair = normalise(row, "pair")
    assert pair.prompt == (Turn("user", "q"),)
    assert pair.completions == ((Turn("assistant", "a"),), (Turn("assistant", "b"),))


def test_the_space_before_an_implicit_split_goes_to_the_answers():
    pair = normalise({"chosen": "2+3= 5", "rejected": "2+3= 6"}, "pair")
    assert dialogue(pair, 1) == [("user", "2+3="), ("assistant", " 6")]


@pytest.mark.parametrize(
    ("chosen", "rejected", "prompt"),
    [
        ("Which tree? The birch.", "Which tree? The bicycle.", "Which tree? The"),
        ("Which tree? The birch", "Which tree? The birch tree.", "Which tree? The"),
        ("It is a birch.", "It is a birch. Or a pine.", "It is a birch"),
        ("I know it's so", "I know it isn't", "I know"),
        ("Pi is 3.14", "Pi is 3.2", "Pi is"),
        ("2+3=5", "2+3=6", "2+3="),
        ("Word: किताब", "Word: किसान", "Word:"),
        ("这是白桦", "这是白马", "这是白"),
    ],
)
def test_an_implicit_prompt_never_ends_inside_a_word_or_leaves_a_side_empty(chosen, rejected, prompt):
    pair = normalise({"chosen": chosen, "rejected": rejected}, "pair")
    assert [dialogue(pair, side) for side in (0, 1)] == [
        [("user", prompt), ("assistant", text.removeprefix(prompt))] for text in (chosen, rejected)
    ]


def test_without_a_template_the_implicit_prompt_is_trls():
    from trl.data_utils import extract_prompt

    row = {"chosen": "The birch.", "rejected": "The bicycle."}
    assert RowParser(row, "pair", {}, templated=False).parse().prompt[0].content == extract_prompt(row)["prompt"]


@SEEDED
@given(*[st.text("ab ,", min_size=1, max_size=6).filter(str.strip)] * 3)
def test_any_two_strings_are_split_between_words_and_lose_nothing(shared, first, second):
    sides = [f"Q: {shared}{ending}" for ending in (first, second)]
    assume(sides[0] != sides[1])
    pair = normalise({"chosen": sides[0], "rejected": sides[1]}, "pair")
    for side, text in enumerate(sides):
        (_, prompt), (_, answer) = dialogue(pair, side)
        assert prompt + answer == text and answer.strip() and not (prompt[-1] + answer[0]).isalpha()


def test_a_dialogue_may_be_the_start_of_the_other_side():
    pair = normalise({"chosen": [U, A], "rejected": [U, A, user("r"), B]}, "pair")
    assert pair.prompt == (Turn("user", "q"),) and [len(answer) for answer in pair.completions] == [1, 3]


def test_history_system_and_alpaca_input_become_turns():
    row = normalise({"system": "s", "history": [["h", "i"]], "instruction": "Add.", "input": "2 3", "output": 5})
    assert [content for _, content in dialogue(row)] == ["s", "h", "i", "Add.\n2 3", "5"]


def test_columns_are_renamed_in_any_case_and_replace_their_namesakes():
    row = normalise({"Q": "q", "good": "a", "Response": "old"}, q="query", good="response")
    assert dialogue(row) == [("user", "q"), ("assistant", "a")]


CALL = {"name": "add", "arguments": {"a": 2}}


@pytest.mark.parametrize(
    "middle",
    [
        [{"role": "tool_call", "content": json.dumps(CALL)}, {"role": "tool_response", "content": "5"}],
        [{"from": "function_call", "value": json.dumps(CALL)}, {"from": "observation", "value": "5"}],
        [
            assistant(None, tool_calls=[{"type": "function", "function": {"name": "add", "arguments": '{"a": 2}'}}]),
            {"role": "tool", "content": "5"},
        ],
        [
            assistant([{"type": "tool_use", "name": "add", "input": {"a": 2}}]),
            user([{"type": "tool_result", "content": "5"}]),
        ],
    ],
)
def test_every_spelling_of_tool_use_gives_the_same_turns(middle):
    row = normalise({"messages": [U, *middle, A], "tools": json.dumps([{"name": "add"}])})
    call = Turn("assistant", "", (ToolCall("add", {"a": 2}),))

    assert row.completions == ((call, Turn("tool", "5"), Turn("assistant", "a")),)
    assert row.tools == [{"type": "function", "function": {"name": "add"}}]


@pytest.mark.parametrize(
    ("value", "label"),
    [(value, True) for value in (True, 1, 1.0, "1", "True", "TRUE", " yes")]
    + [(value, False) for value in (False, 0, "0", "False", "FALSE", "No")],
)
def test_labels_come_from_a_fixed_table(value, label):
    assert normalise({"messages": [U, A], "label": value}, "labelled").label is label


@pytest.mark.parametrize("value", [None, "", 2, -1, 0.5, "good", [True]])
def test_other_labels_are_row_errors(value):
    with pytest.raises(BadRow, match="`label` is not"):
        normalise({"messages": [U, A], "label": value}, "labelled")


@pytest.mark.parametrize(
    ("kind", "row", "reason"),
    [
        ("completion", {"messages": [{"role": "narrator", "content": "q"}, A]}, "unknown role"),
        ("completion", {"messages": [U, assistant(None)]}, "no content"),
        ("completion", {"messages": [user([{"type": "file"}]), A]}, "other than text"),
        ("completion", {"messages": [U, A], "videos": ["cat.mp4"]}, "has video"),
        ("completion", {"messages": [U]}, "no completion"),
        ("completion", {"messages": [U, assistant("a", loss_scale=-1)]}, "negative"),
        ("completion", {"query": "q", "response": " "}, "completion is empty"),
        ("completion", {"query": "q", "response": float("nan")}, "not text"),
        ("completion", {"query": "", "response": "a"}, "prompt is empty"),
        ("completion", {"Frage": "q", "response": "a"}, "has no prompt.*Frage"),
        ("completion", {"messages": [user(""), A]}, "prompt is empty"),
        ("completion", {"problem": "q", "solution": "a", "answer": "b"}, "could each be the response.*--columns"),
        ("completion", {"x": "q", "y": "a"}, "--columns.*'x', 'y'"),
        ("completion", "text", "not an object"),
        ("pair", {"messages": [U, A], "label": True}, "needs pairs.*kto"),
        ("pair", {"messages": [U, A], "rejected_response": "a"}, "the same"),
        ("pair", {"chosen": [U, A], "rejected": [user("other"), B]}, "share a prompt"),
        ("pair", {"chosen": "a", "rejected": "b"}, "no prompt"),
        ("pair", {"messages": [U, A], "rejected_response": "b", "margin": "wide"}, "`margin`"),
        ("labelled", {"messages": [U, A]}, "neither a `label`"),
    ],
)
def test_a_bad_row_says_why(kind, row, reason):
    with pytest.raises(BadRow, match=reason):
        normalise(row, kind)


@pytest.mark.parametrize(
    ("row", "solution"),
    [
        ({"messages": [U, A]}, "a"),
        ({"messages": [U, A], "solution": "5"}, "5"),
        ({"question": "q", "answer": 5}, 5),
        ({"problem": "q", "Solution": "long", "answer": "short"}, "long"),
        ({"prompt": [U], "completion": [A], "label": "yes"}, "a"),
        ({"prompt": [U], "completion": [A], "label": False}, None),
        ({"prompt": [U], "chosen": [A], "rejected": [B]}, "a"),
        ({"prompt": "q"}, None),
    ],
)
def test_a_removed_answer_becomes_the_solution(row, solution):
    prompt = normalise(row, "prompt")
    assert prompt.prompt == (Turn("user", "q"),) and prompt.columns.get("solution") == solution


TEXT = st.text('aN0 \n\u2028é中😀[{"', min_size=1, max_size=8).filter(str.strip)


@SEEDED
@given(TEXT, st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=3))
def test_any_dialogue_survives_each_format_unchanged(instructions, rounds):
    messages = [system(instructions)] + [turn for q, a in rounds for turn in (user(q), assistant(a))]
    speakers = {"system": "system", "user": "human", "assistant": "gpt"}
    rows = [
        {"messages": messages},
        {"conversations": [{"from": speakers[turn["role"]], "value": turn["content"]} for turn in messages]},
        {"system": instructions, "conversation": [{"human": q, "assistant": a} for q, a in rounds]},
        {"system": instructions, "history": [*map(list, rounds[:-1])], "query": rounds[-1][0], "answer": rounds[-1][1]},
        {"prompt": messages[:-1], "completion": messages[-1:]},
    ]
    for row in rows:
        assert dialogue(normalise(row)) == [(turn["role"], turn["content"]) for turn in messages]


def test_no_row_crashes_the_encoder(tokenizer):
    chance = random.Random(0)
    scalars = [None, True, 0, 2.5, float("inf"), "", " ", "a", "b", "[]", "{", "\ud800", "\ufdd01;", "<|im_end|>"]
    roles = ["user", "assistant", "assistant", "system", "tool", "tool_call"]
    keys = ["content", "tool_calls", "loss", "loss_scale", "name", "type", "text", "function", "human", "reasoning"]

    def value(depth=0):
        pick = chance.random()
        if pick < 0.35 or depth > 2:
            return chance.choice(scalars)
        if pick < 0.5:
            return {chance.choice(keys): value(depth + 1) for _ in range(2)}
        if pick < 0.6:
            return [value(depth + 1) for _ in range(chance.randrange(3))]
        odd = {chance.choice(keys): value(depth + 1)} if pick < 0.75 else {}
        turns = [
            {"role": chance.choice(roles), "content": chance.choice(scalars[5:])} for _ in range(chance.randrange(4))
        ]
        return [*[U] * chance.randrange(2), *turns, *[A | odd] * chance.randrange(2)]

    names = sorted(KNOWN) + ["messages", "prompt", "chosen", "rejected", "label", "completion"] * 6
    for kind in TASKS:
        kept = 0
        for templated in (True, False):
            encoder = RowEncoder(make_config(kind, use_chat_template=templated), tokenizer, kind, 200)
            for _ in range(2000):
                outcome = encoder.encode({chance.choice(names): value() for _ in range(chance.randint(1, 4))})
                assert bool(outcome.samples) != bool(outcome.reason)
                for sample in outcome.samples:
                    kept += 1
                    assert len(sample.prompt) and all(answer.weights[-1] > 0 for answer in sample.completions)
        assert kept

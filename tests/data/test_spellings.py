"""Less usual spellings of rows are read rightly, or named in the summary."""

import json

import pytest

from tests.data.support import assistant, summary, trained, user
from tests.data.test_readers import table

END = "<|im_end|>"
PLAIN = [{"query": "q", "response": "a"}]


def calling(call):
    return [{"messages": [user("q"), assistant("", tool_calls=[call])]}]


def two_rounds(first):
    return [{"messages": [user("q"), first, user("p"), assistant("b")]}]


def test_a_repeated_json_key_is_named(prepare, write):
    turn = '{"role": "assistant", "content": "x", "content": "a"}'
    lines = ['{"query": "q", "response": "x", "response": "a"}', json.dumps(PLAIN[0])]
    data = prepare(write("\n".join([*lines, f'{{"messages": [{json.dumps(user("q"))}, {turn}]}}'])))

    assert data.fingerprint == prepare(PLAIN * 3).fingerprint
    assert "Repeated keys, of which only the last is read: response, content (1 row)" in summary(data)


@pytest.mark.parametrize("question", ["q", 'it\'s {a} {b}\n {"c"} \\'])
def test_turns_that_datasets_wrote_into_a_table_are_turns(prepare, tmp_path, question):
    import datasets

    rows = [{"prompt": [user(question), assistant("a"), user("p")], "completion": [assistant("b")]}]
    datasets.Dataset.from_list(rows).to_csv(tmp_path / "rows.csv")
    assert prepare(str(tmp_path / "rows.csv")).fingerprint == prepare(rows).fingerprint


def test_a_turn_in_a_cell_may_start_with_any_key_and_other_objects_stay_text(prepare, write):
    people = json.dumps([{"name": "Ann", "role": "admin"}])
    rows = [["prompt", "completion"], [json.dumps([{"id": 1} | user("q")]), "a"], [people, "a"]]
    expected = prepare([*PLAIN, {"query": people, "response": "a"}])
    assert prepare(write(table(rows), "rows.csv")).fingerprint == expected.fingerprint


@pytest.mark.parametrize("title", [["System", "Acme"], ["Label", "May export"]])
def test_a_title_as_wide_as_the_table_is_no_header_if_it_could_give_no_row(prepare, write, title):
    data = prepare(write(table([title, ["question", "answer"], ["q", "a"]]), "rows.csv"))
    assert data.fingerprint == prepare(PLAIN).fingerprint


def test_a_string_that_looks_like_turns_is_counted(prepare):
    data = prepare([{"prompt": json.dumps([user("q")]), "completion": "a"}, {"prompt": '{"a": 1}', "completion": "a"}])
    assert "A string that looks like chat turns is read as text (1 row)" in summary(data)


@pytest.mark.parametrize(
    "call", [{"name": "add", "params": {"a": 1}}, {"function": {"name": "add"}, "arguments": {"a": 1}}]
)
def test_a_calls_arguments_are_found(prepare, call):
    data = prepare(calling(call))
    assert data.fingerprint == prepare(calling({"name": "add", "arguments": {"a": 1}})).fingerprint
    assert "not used" not in summary(data)


def test_a_key_of_a_call_that_nothing_reads_is_named(prepare):
    call = {"type": "function", "id": "1", "index": 0, "function": {"name": "add", "kwargs": {"a": 1}}}
    assert "Keys of a turn not used: kwargs of a tool call (1 row)" in summary(prepare(calling(call)))


def test_llamas_name_for_a_tool_reply_is_read(prepare):
    (row,) = calling({"name": "add"})
    first, second = (
        prepare([{"messages": [*row["messages"], {"role": role, "content": "4"}, assistant("a")]}])
        for role in ("ipython", "tool")
    )
    assert first.fingerprint == second.fingerprint


@pytest.mark.parametrize(
    ("keys", "named"),
    [({"training": "sft"}, True), ({"masked": ["name"]}, True), ({"loss_mask": "", "loss_weight": ""}, False)],
)
def test_metadata_under_a_masks_name_drops_no_row(prepare, tokenizer, keys, named):
    data = prepare(two_rounds(assistant("a", **keys)))
    assert trained(tokenizer, *data.train) == [f"a{END}", f"b{END}"]
    assert (f"Keys of a turn not used: {next(iter(keys))} (" in summary(data)) == named


def test_a_switch_is_no_reasoning(prepare):
    lines = summary(prepare(two_rounds(assistant("a", thinking=True))))
    assert "Keys of a turn not used: thinking" in lines and "some reasoning" not in lines


def test_a_null_earlier_answer_is_an_empty_one(prepare):
    data = prepare(two_rounds(assistant(None)))
    assert data.fingerprint == prepare(two_rounds(assistant(""))).fingerprint
    assert "An empty assistant turn is not trained (1 row)" in summary(data)

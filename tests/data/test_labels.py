"""A classifier's rows."""

import re

import pytest

from swift_megatron.data.formats.labels import parse_target
from swift_megatron.data.formats.turns import BadRow, MisfitRow
from swift_megatron.data.prepare import prepare_data
from swift_megatron.errors import DataError
from swift_megatron.types import TARGET, Labels
from tests.data.conftest import make_config
from tests.data.support import assistant, summary, system, tokenizer_with_bos, user

NAMES = ("bad", "so so", "good")
SINGLE, MULTI = Labels(NAMES, "single_label_classification"), Labels(NAMES, "multi_label_classification")
BINARY, TWO_OF_TWO = Labels(("a", "b"), SINGLE.problem_type), Labels(("a", "b"), MULTI.problem_type)
ONE_OF_ONE = Labels(("a",), MULTI.problem_type)
SCORE, SCORES = Labels(("a",), "regression"), Labels(("a", "b"), "regression")


@pytest.fixture
def classified(write, tokenizer):
    def prepare(rows, labels=SINGLE, *, name="rows.jsonl", tokenizer=tokenizer, max_length=512, **flags):
        config = make_config(dataset=[write(rows, name)], task_type="seq_cls", dataset_shuffle=False, **flags)
        return prepare_data(config, tokenizer, "classified", max_length, labels=labels)

    return prepare


@pytest.mark.parametrize(
    ("labels", "target", "spellings"),
    [
        (SINGLE, 1, [1, 1.0, "1", " 1 ", "1.0", "01", [1], "so so", " so so"]),
        (BINARY, 0, [False, "false", "FALSE", "no", 0]),
        (MULTI, [1, 0, 1], [[0, 2], [2, 0], [1, 0, 1], [1.0, 0.0, 1.0], [True, False, True], [0.0, 2.0]]),
        (MULTI, [1, 0, 1], ["[0, 2]", "0,2", "0;2", "[0 2]", "[1. 0. 1.]", ["good", "bad"], "['good', 'bad']"]),
        (MULTI, [0, 1, 1], ["['so so', 'good']", "['so so' 'good']", "so so, good", "so so|good"]),
        (MULTI, [0, 0, 0], [[], "[]", [0, 0, 0]]),
        (MULTI, [0, 1, 0], [1, [1], "so so"]),
        (MULTI, [1, 1, 1], [[0, 1, 2], [1, 1, 1]]),
        (MULTI, [0.25, 0, 1], [[0.25, 0, 1]]),
        (TWO_OF_TWO, [0, 1], [[1], [0.0, 1.0]]),
        (ONE_OF_ONE, [0], [0, "0", [], [0.0]]),
        (SCORE, [-1], [-1, "-1.0", [-1], "-1e0", "\N{MINUS SIGN}1"]),
        (SCORES, [0.5, 2], [[0.5, 2], "[0.5 2. ]"]),
    ],
)
def test_each_spelling_gives_the_target(labels, target, spellings):
    assert [parse_target(value, labels) for value in spellings] == [target] * len(spellings)


@pytest.mark.parametrize(
    ("labels", "values"),
    [
        (SINGLE, [3, -2, 0.5, "great", [0, 1], [], {"a": 1}, [[0]], float("inf"), 10**400]),
        (MULTI, [[3], [0, 0], [0, 1, 0, 1], [0.5], [0, None], "['good', 1]"]),
        (TWO_OF_TWO, [[0, 1], [1, 0]]),
        (ONE_OF_ONE, [[0]]),
        (SCORE, ["high", "0,5", "(0.25)", [1, 2], float("inf"), 10**400]),
        (SCORES, [1.0, [1, "x"], "0,5"]),
    ],
)
def test_a_label_that_does_not_fit_the_flags_is_never_guessed_at(labels, values):
    for value in values:
        with pytest.raises(MisfitRow):
            parse_target(value, labels)


@pytest.mark.parametrize("value", [-1, "-100", float("nan"), "NaN", "n/a", "null"])
def test_an_unlabelled_row_is_only_dropped(value):
    with pytest.raises(BadRow) as error:
        parse_target(value, SINGLE)
    assert not isinstance(error.value, MisfitRow)


def test_one_class_too_many_stops_at_its_row(classified):
    rows = [{"text": "a", "label": label} for label in [0, 1, 2] * 30 + [3]]
    with pytest.raises(DataError, match=re.escape("rows.jsonl, line 91: `label` is not a class from 0 to 2")):
        classified(rows)


def test_each_shape_has_the_tokens_that_transformers_would_give(classified, tokenizer):
    tokenizer = tokenizer_with_bos(tokenizer.chat_template)
    chat = [user("q"), assistant("a")]
    rows = [{"text": "q"}, {"sentence": "q"}, {"messages": chat[:1]}, {"query": "q"}, {"messages": chat}]
    rows += [{"query": "q", "response": "a", "system": "s"}]
    data = classified([row | {"labels": 2} for row in rows], tokenizer=tokenizer)
    asked = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)
    answered = [tokenizer.apply_chat_template(each) for each in (chat, [system("s"), *chat])]
    expected = [tokenizer("q"), tokenizer("q"), asked, asked, *answered]
    assert [sample.prompt.tolist() for sample in data.train] == [each["input_ids"] for each in expected]
    assert {sample.columns[TARGET] for sample in data.train} == {2}
    assert "not used" not in summary(data)


def test_rows_without_a_text_or_a_label_are_counted(classified):
    data = classified("text,label\ngood,2\n,1\nfine,\n", name="rows.csv")
    assert [sample.columns[TARGET] for sample in data.train] == [2]
    assert "the text is empty" in summary(data) and "the row has no `label`" in summary(data)


@pytest.mark.parametrize(("strategy", "kept"), [("left", ["a", "0123"]), ("right", ["a", "abcd"]), ("delete", ["a"])])
def test_a_long_text_is_cut_or_dropped(strategy, kept, classified, tokenizer):
    rows = [{"text": text, "label": 0} for text in ("a", "abcd0123")]
    data = classified(rows, max_length=4, truncation_strategy=strategy)
    assert [tokenizer.decode(sample.prompt) for sample in data.train] == kept


def test_a_cache_is_not_reused_for_other_labels(classified):
    rows = [{"text": "a", "label": 1}]
    targets = [classified(rows, each, load_from_cache_file=True).train[0].columns[TARGET] for each in (SINGLE, MULTI)]
    assert targets == [1, [0, 1, 0]]

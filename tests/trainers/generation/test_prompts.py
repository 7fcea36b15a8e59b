"""Which prompts, and which gold answers, the validation rows of each task give."""

import pytest

from swift_megatron.errors import DataError
from swift_megatron.tasks.setup import Setup
from tests.support.models import write_rows
from tests.support.training import make_config


def chat(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


@pytest.fixture
def prepare(tiny_model, tmp_path):
    def build(task, rows, **flags):
        file = write_rows(tmp_path / "rows.jsonl", rows)
        held_out = {} if "split_dataset_ratio" in flags else {"val_dataset": [str(file)]}
        return Setup.prepare(make_config(task, tiny_model(), file, predict_with_generate=True, **held_out, **flags), 1)

    return build


def golds(setup):
    return [each.columns["solution"] for each in setup.val_prompts]


@pytest.mark.parametrize("flags", [{}, {"packing": True, "max_length": 128}, {"split_answers": True}], ids=str)
def test_the_last_answer_is_the_gold_and_the_rest_is_the_generation_prompt(prepare, flags):
    rows = [{"messages": chat("a", "b", "c", "d"), "level": 3}, {"messages": chat("e", "f"), "solution": "g"}]
    setup = prepare("sft", rows, **flags)
    assert golds(setup) == ["d", "g"] and setup.val_prompts[0].columns["level"] == 3
    for row, prompt in zip(rows, setup.val_prompts, strict=True):
        expected = setup.tokenizer.apply_chat_template(row["messages"][:-1], add_generation_prompt=True)["input_ids"]
        assert prompt.prompt.tolist() == expected


def test_a_pair_gives_its_chosen_answer(prepare):
    rows = [{"prompt": "a", "chosen": "b", "rejected": "c"}, {"chosen": chat("d", "e"), "rejected": chat("d", "f")}]
    assert golds(prepare("dpo", rows)) == ["b", "e"]


def test_labelled_rows_give_each_prompt_once_with_a_desirable_answer(prepare):
    labelled = [("a", "b", False), ("c", "d", False), ("a", "e", True), ("a", "f", True)]
    rows = [{"prompt": prompt, "completion": answer, "label": label} for prompt, answer, label in labelled]
    setup = prepare("kto", [*rows, {"prompt": "g", "chosen": "h", "rejected": "0"}])
    assert golds(setup) == ["e", None, "h"]
    assert [each.origin.line for each in setup.val_prompts] == [3, 2, 5]


def test_held_out_rows_are_those_of_the_loss(prepare):
    setup = prepare("sft", [{"prompt": f"a{n}", "completion": f"b{n}"} for n in range(20)], split_dataset_ratio=0.2)
    assert len(setup.val_prompts) == 4
    for row, gold in zip(setup.data.val, golds(setup), strict=True):
        assert setup.tokenizer.decode(row.completions[0].tokens, skip_special_tokens=True).strip() == gold


@pytest.mark.parametrize("strategy", ["left", "right"])
def test_truncation_leaves_the_gold_whole_and_the_end_of_the_prompt(prepare, strategy):
    setup = prepare("sft", [{"prompt": "a0b1", "completion": "c2" * 60}], max_length=40, truncation_strategy=strategy)
    assert golds(setup) == ["c2" * 60]
    expected = setup.tokenizer.apply_chat_template(chat("a0b1"), add_generation_prompt=True)["input_ids"]
    assert setup.val_prompts[0].prompt.tolist() == expected


def test_rows_without_a_prompt_are_named(prepare):
    setup = prepare("sft", [{"prompt": "a", "completion": "b"}, {"text": "abc def"}])
    assert any(
        "1 validation row(s) are not sampled" in each and "line 2" in each for each in setup.data.report.warnings
    )
    with pytest.raises(DataError, match="finds no prompt in any validation row"):
        prepare("sft", [{"text": "abc def"}])

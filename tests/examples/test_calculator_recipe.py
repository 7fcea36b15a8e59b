import json
import re
import runpy

import pytest

from tests.examples.commands import ROOT

FOLDER = ROOT / "examples/recipes/calculator"
PLUGIN = runpy.run_path(str(FOLDER / "plugin.py"))


def test_the_calculator_solves_every_problem_and_held_out_numbers_are_not_trained_on(tmp_path):
    runpy.run_path(str(FOLDER / "make_data.py"))["write"](tmp_path)
    seen = []
    for name in ("train", "held_out"):
        for index, line in enumerate((tmp_path / f"{name}.jsonl").read_text().splitlines()):
            row = json.loads(line)
            small, large = sorted(map(int, re.findall(r"\d+", row["messages"][-1]["content"])))
            seen.append(f"{large} {'+-*/'[index % 4]} {small}")
            assert PLUGIN["calculator"](seen[-1]) == str(row["solution"])
    assert len(set(seen)) == len(seen) == 496


@pytest.mark.parametrize("text", ["9 ** 9", "len('a') + 1", "1 + 2 + 3", "", "1" * 16 + " + 1"])
def test_the_calculator_takes_two_numbers_and_nothing_else(text):
    with pytest.raises(ValueError, match="two whole numbers"):
        PLUGIN["calculator"](text)


@pytest.mark.parametrize(
    ("last", "reward"),
    [
        ({"role": "assistant", "content": "20 * 60 is 1,200."}, 1),
        ({"role": "assistant", "content": "The answer is 1200, or 1201."}, 0),
        ({"role": "assistant", "content": "The answer is -1200."}, 0),
        ({"role": "assistant", "content": "The answer is 1200.5."}, 0),
        ({"role": "assistant", "content": "No idea."}, 0),
        ({"role": "assistant", "content": "1200", "tool_calls": [{}]}, 0),
        ({"role": "tool", "content": "1200"}, 0),
    ],
)
def test_only_the_models_own_last_number_is_rewarded(last, reward):
    assert PLUGIN["right_answer"]([[last]], [1200]) == [reward]

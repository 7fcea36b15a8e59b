import collections
import json
import re
import runpy

import pytest

from tests.examples.commands import ROOT, run_in_root, script_commands
from tests.support.ranks import run_ranks

RECIPE = ROOT / "examples/recipes/vision"


@pytest.mark.slow
def test_the_recipe_trains_and_its_result_generates_in_transformers(vision_model, tmp_path, capsys):
    runpy.run_path(RECIPE / "make_data.py")["main"](tmp_path / "data")
    pictures = [path.read_bytes() for path in (tmp_path / "data/images").iterdir()]
    assert len(set(pictures)) == len(pictures) == 48 + 32
    rows = [json.loads(line) for line in (tmp_path / "data/held_out.jsonl").read_text().splitlines()]
    assert [*collections.Counter(row["messages"][1]["content"] for row in rows).values()] == [8] * 4

    model, flags = vision_model(), ["--train_iters", 2, "--num_train_epochs", "none", "--lr_warmup_iters", 0]
    ((ranks, words),) = script_commands("examples/recipes/laptop_vision.sh", *flags, MODEL=model, OUT=tmp_path)
    assert run_ranks(ranks, run_in_root, words) == [0]
    runpy.run_path(RECIPE / "show_accuracy.py")["main"](str(model), tmp_path / "sft", tmp_path / "data/held_out.jsonl")
    assert re.findall(r"(before|after): \d\.\d\d \+- ", capsys.readouterr().out) == ["before", "after"]

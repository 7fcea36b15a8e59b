import runpy

from tests.examples.commands import ROOT
from tests.support.models import write_rows


def test_the_error_of_a_gain_counts_prompts_and_pairs_them(tmp_path, capsys):
    steps = {0: [[0, 0], [0, 1], [1, 1]], 5: [[9, 9]] * 3, 10: [[1, 1], [1, 2], [2, 5]]}
    rows = [
        {"step": step, "dataset": "held_out.jsonl", "row": row, "reward": reward}
        for step, prompts in steps.items()
        for row, rewards in enumerate(prompts)
        for reward in rewards
    ]
    write_rows(tmp_path / "eval_completions.jsonl", rows)
    runpy.run_path(str(ROOT / "examples/recipes/show_gain.py"))["main"](tmp_path)
    # The prompts gain 1, 1 and 2.5.
    assert [line.split(":")[1].strip() for line in capsys.readouterr().out.splitlines()[1:]] == [
        "0.50 +- 0.29",
        "2.00 +- 0.76",
        "1.50 +- 0.50",
    ]

import json
import math
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swift_megatron.cli.report import main
from swift_megatron.errors import UserError
from swift_megatron.reporting.html.charts import MAX_POINTS, Series, render_chart, thin
from swift_megatron.reporting.html.runs import load_runs
from swift_megatron.reporting.jsonl import append_records

HOSTILE = "\n</pre><script>document.title = 'ran'</script><img src=x><b>bold</b> &amp; \"你好\""
KEYS = ["loss", "grad_norm", "reward", "kl", "tokens_per_second", "rollout_correction/kl"]


def make_run(folder, steps=20, **flags):
    folder.mkdir(parents=True)
    (folder / "args.json").write_text(json.dumps({"task": "grpo", "model": "owl", **flags}))
    append_records(folder / "logging.jsonl", ({"step": s, **dict.fromkeys(KEYS, 1 / s)} for s in range(1, steps + 1)))
    return folder


def report(tmp_path, *runs):
    assert main([*map(str, runs), "--output", str(tmp_path / "report.html")]) == 0
    return (tmp_path / "report.html").read_text("utf-8")


def section(page, anchor):
    return re.search(f'<section id="{anchor}">(.*?)</section>', page, re.DOTALL)[1]


def test_the_page_fetches_nothing_and_sorts_curves_into_sections(tmp_path):
    page = report(tmp_path, make_run(tmp_path / "a"))
    assert not re.search(r"src=|url\(|@import|<link|<script|href=\"[^#]", page)
    charts = {name: re.findall('data-key="(.*?)"', section(page, name)) for name in ("training", "rollout-mismatch")}
    assert charts == {"training": ["loss", "grad_norm", "kl"], "rollout-mismatch": ["rollout_correction/kl"]}


def test_only_flags_that_differ_are_compared(tmp_path):
    page = report(tmp_path, make_run(tmp_path / "a", lr=0.1, seed=1), make_run(tmp_path / "b", lr=0.2, seed=1, beta=3))
    cells = re.findall("<(?:code|em)>(.*?)<", section(page, "differing-flags"))
    assert cells == ["--beta", "not recorded", "3", "--lr", "0.1", "0.2"]
    assert "--seed" in section(page, "shared-flags")


def test_an_output_folder_stands_for_its_versions_in_order(tmp_path):
    for name in ("v10-b", "v2-a"):
        make_run(tmp_path / name)
    (tmp_path / "v11-never-logged").mkdir()
    assert [run.name for run in load_runs([tmp_path, tmp_path / "v2-a"])] == ["v2-a", "v10-b"]
    assert load_runs([tmp_path / "v2-a"])[0].name == f"{tmp_path.name}/v2-a"


def test_runs_of_one_name_are_told_apart(tmp_path):
    runs = load_runs([make_run(tmp_path / "dpo/out"), make_run(tmp_path / "kto/out")])
    assert [run.name for run in runs] == ["dpo/out", "kto/out"]


def test_a_torn_line_and_a_value_that_is_not_finite_are_pointed_out(tmp_path):
    run = make_run(tmp_path / "a")
    with (run / "logging.jsonl").open("a") as file:
        file.write('{"step": 21, "grad_norm": null}\n{"step": 22, "lo')
    page = report(tmp_path, run)
    assert "1 damaged line of the log left out" in page
    assert section(page, "training").count("1 not finite") == 1


def test_sampled_completions_span_the_steps_and_the_rewards(tmp_path):
    run = make_run(tmp_path / "a")
    rows = [{"step": step, "reward": reward * 7 % 16} for step in range(1, 52) for reward in range(16)]
    append_records(run / "completions.jsonl", rows)
    sampled = load_runs([run])[0].completions
    assert list(sampled) == [1, 11, 21, 31, 41, 51]
    assert [row["reward"] for row in sampled[51].rows] == [15, 12, 9, 6, 3, 0]


def test_thinning_keeps_spikes():
    curve = [(step, {777: 50.0, 4321: -3.0, 900: math.nan}.get(step, 1.0)) for step in range(10_000)]
    buckets = thin(curve)
    assert len(buckets) <= MAX_POINTS
    assert (min(bucket.low for bucket in buckets), max(bucket.high for bucket in buckets)) == (-3, 50)
    assert all(math.isfinite(bucket.mean) for bucket in buckets)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.floats(-1e299, 1e299), min_size=1, max_size=5))
def test_points_lie_where_the_axis_labels_say(values):
    chart = render_chart("loss", [Series("a", "run0", list(enumerate(values, 1)), False)])
    labels = re.findall(r'class="y" x="\d+" y="(.*?)".*?>(.*?)<', chart)
    ticks = [(float(y), float(label.replace(",", ""))) for y, label in labels]
    assert 2 <= len(ticks) == len({value for _, value in ticks}) <= 8
    for value, y in zip(values, map(float, re.findall('cy="(.*?)"', chart)), strict=True):
        assert 0 <= y <= 220
        assert all(y <= tick_y + 0.1 if value >= tick else y >= tick_y - 0.1 for tick_y, tick in ticks)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "holds no logging.jsonl"),
        ({"logging.jsonl": ""}, "no JSON line"),
        ({"logging.jsonl": '{"step": 1}', "args.json": "{"}, "args.json is not valid JSON"),
        ({"logging.jsonl": '{"step": 1}', "args.json": "[]"}, "not a JSON object"),
    ],
)
def test_a_folder_without_a_readable_run_is_refused(tmp_path, files, message):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=message):
        report(tmp_path, tmp_path)


def test_the_output_never_replaces_a_log(tmp_path):
    run = make_run(tmp_path / "a")
    with pytest.raises(UserError, match="ends in .html"):
        main([str(run), "--output", str(run / "logging.jsonl")])

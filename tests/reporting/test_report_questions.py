"""How the page opens for each kind of run, and what it shows of evaluations."""

import html
import json
import re

import pytest

from swift_megatron.reporting.html import samples
from swift_megatron.reporting.html.runs import load_runs
from swift_megatron.reporting.jsonl import append_records
from tests.curves.cases import stored_curves
from tests.reporting.test_report import report, section


def write_run(folder, lines, evaluated=(), **flags):
    folder.mkdir()
    (folder / "args.json").write_text(json.dumps(flags))
    append_records(folder / "logging.jsonl", lines)
    append_records(folder / "eval_completions.jsonl", evaluated)
    return folder


def anchors(page):
    return re.findall('<section id="(.*?)">', page)


def charts(part):
    return re.findall('data-key="(.*?)"', part)


def words(part):
    return " ".join(html.unescape(re.sub("<.*?>", " ", part)).split())


def evaluation(step, math, code):
    pooled = {"eval_reward": (math + code) / 2, "eval_pass@16": 1.0, "eval_pass@4": 0.9, "eval_pass@1": 0.5}
    return {"step": step, **pooled, "eval_math_reward": math, "eval_code_reward": code, "eval_math_kl": 1.0}


def rl_run(folder, **flags):
    trained = {"loss": 0.1, "reward": 0.5, "clip_ratio/low_mean": 0.0, "eval_clip_ratio/low_mean": 0.0}
    lines = [evaluation(0, 0.25, 0.5), evaluation(10, 1.0, 0.75) | trained, evaluation(20, 0.5, 1.0) | trained]
    rows = [{"step": step, "dataset": "math.jsonl", "row": 1, "reward": 1} for step in (0, 10, 20)]
    return write_run(folder, lines, rows, val_dataset=["a/math.jsonl", "a/code.jsonl"], **flags)


def test_an_rl_run_opens_with_attention_reward_evaluation_and_samples(tmp_path):
    run = rl_run(tmp_path / "a")
    append_records(run / "completions.jsonl", [{"step": 10, "completion": "5"}])
    page = report(tmp_path, run)
    assert anchors(page)[:6] == [
        *("needs-attention", "reward", "evaluation", "evaluation-samples", "completions", "training")
    ]
    shown = section(page, "evaluation")
    assert charts(shown) == ["pass@1", "pass@4", "pass@16", "reward by dataset"]
    assert "all datasets 0.375 → 0.75 " in words(shown) and "math 0.25 → 0.5 0 → 20 code 0.5 → 1 " in words(shown)
    assert charts(section(page, "each-dataset")) == ["kl by dataset"]
    assert "clip_ratio/low_mean" not in charts(page) and "not drawn: clip_ratio/low_mean" in words(page)


def test_compared_runs_share_a_chart_for_each_dataset(tmp_path):
    page = report(tmp_path, rl_run(tmp_path / "a"), rl_run(tmp_path / "b"))
    assert anchors(page)[:3] == ["runs", "needs-attention", "reward"]
    assert charts(section(page, "evaluation"))[3:] == ["math: reward", "code: reward"]


def test_a_chart_stays_if_one_run_or_one_value_is_not_0(tmp_path):
    first = write_run(tmp_path / "a", [{"step": 1, "kl": 0, "grad_norm": 0}, {"step": 2, "grad_norm": None}])
    assert charts(report(tmp_path, first, write_run(tmp_path / "b", [{"step": 1, "kl": 1e-9}]))) == ["grad_norm", "kl"]


def test_no_curve_is_drawn_twice(tmp_path):
    line = {"step": 1, "reward": 0.5, "rewards/lone/mean": 0.5, "rewards/unweighted/mean": 3}
    line |= {"eval_pass@1": 0.5, "eval_a_pass@1": 0.25, "eval_b_pass@1": 0.75}
    page = report(tmp_path, write_run(tmp_path / "a", [line], val_dataset=["a.csv", "b.csv"]))
    assert charts(page) == ["reward", "rewards/unweighted/mean", "pass@1 by dataset"]
    assert "all 0.5 a 0.25 b 0.75" in words(page)


OPENINGS = {
    "sft": ("loss", "loss"),
    "pt": ("loss", "loss"),
    "seq_cls": ("predictions", "acc"),
    "kto": ("preferences", "rewards/margins"),
    **dict.fromkeys(["dpo", "orpo", "simpo", "cpo", "rm"], ("preferences", "rewards/accuracies")),
    **dict.fromkeys(["grpo", "ppo"], ("reward", "reward")),
    "gkd": ("distance-from-the-teacher", "jsd_loss"),
}


@pytest.mark.parametrize(("case", "lines"), stored_curves("dense").items(), ids=list(stored_curves("dense")))
def test_the_stored_log_of_each_objective_opens_with_its_question_and_raises_no_flag(tmp_path, case, lines):
    page = report(tmp_path, write_run(tmp_path / "a", lines))
    opening = next(anchor for anchor in anchors(page) if anchor != "needs-attention")
    assert (opening, charts(page)[0]) == OPENINGS[case.split("-")[0]]
    assert 'class="finding"' not in page


@pytest.mark.parametrize(
    ("saved", "flags", "said"),
    [
        ([10, 20], {}, "is checkpoint-10 , with an eval_reward of 0.875. dataset"),
        ([20], {}, "is checkpoint-20 , with an eval_reward of 0.75. The best eval_reward was 0.875, at step 10."),
        ([10, 20], {"early_stop_interval": 2, "greater_is_better": False}, "is checkpoint-20 "),
        ([15], {}, "No evaluated step has a checkpoint"),
        ([10, 20], {"metric_for_best_model": "code_reward"}, "is checkpoint-20 , with an eval_code_reward of 1."),
        ([10, 20], {"metric_for_best_model": "eval_reward", "greater_is_better": False}, "is checkpoint-20 "),
    ],
)
def test_the_best_checkpoint_is_one_that_exists(tmp_path, saved, flags, said):
    run = rl_run(tmp_path / "a", **flags)
    for step in saved:
        (run / f"checkpoint-{step}").mkdir()
    assert said in words(section(report(tmp_path, run), "evaluation"))


def test_one_prompts_answer_is_followed_over_the_steps(tmp_path):
    def row(step, number, reward):
        texts = {"prompt": "The same words", "completion": f"answer {number} {step} {reward}", "gold": f"gold {number}"}
        ended = {"finish_reason": "stop" if reward else "length"}
        return {"step": step, "dataset": "d/val.jsonl", "row": number, "reward": reward, **texts, **ended}

    # Row 7 is learnt, row 3 is forgotten, and the others are always right.
    rewards = {7: {0: [1, 0, 0], 5: [0, 1, 1]}, 3: {0: [1, 1, 1], 5: [0, 0, 0]}}
    rows = [row(s, n, each) for s in (0, 5) for n in range(20) for each in rewards.get(n, {s: [1, 1, 1]})[s]]
    shown = section(report(tmp_path, write_run(tmp_path / "a", [{"step": 5, "reward": 1}], rows)), "evaluation-samples")
    summary, first, *others, last = map(words, shown.split('<details class="followed"'))
    assert "6 of 20 prompts" in summary and "rose for 1, fell for 1 and stayed for 18" in summary and len(others) == 4
    order = ["0.3333 → 0.6667", "val.jsonl row 7", "gold 7", "answer 7 0 0", "finish length", "answer 7 5 1", "stop"]
    assert re.search(".*".join(order), first) and "reward 1 → 0" in last and "row 3" in last


def test_the_folder_of_an_evaluation_has_its_results_and_answers_but_no_chart(tmp_path):
    rows = [{"step": 0, "row": n // 4, "prompt": f"Q{n // 4}", "reward": n % 4 * (n // 4)} for n in range(8)]
    run = write_run(tmp_path / "a", [evaluation(0, 0.25, 0.5)], rows, val_dataset=["math.jsonl", "code.jsonl"])
    page = report(tmp_path, run)
    assert anchors(page) == ["evaluation", "evaluation-samples", "all-results", "flags"] and not charts(page)
    assert "math 0.25 code 0.5" in words(page) and "checkpoint" not in page and "Evaluation report" in page
    assert re.search("reward 1.5 Q1.*reward 3 .*reward 1 .*reward 0 .*reward 0 Q0", words(page))


def test_rows_of_any_shape_and_torn_lines_give_a_page(tmp_path):
    odd = [None, 3, "x", [], [1], {"a": 1}, [{"role": [], "content": 3}], 10**400]
    keys = "prompt completion gold row file dataset reward rewards finish_reason messages failure images thumbnails"
    rows = [{"step": step, key: value} for step in (1, 2) for key in keys.split() for value in odd]
    run = write_run(tmp_path / "a", [{"step": 2, "reward": 1, "eval_reward": 1}], rows, val_dataset=odd, adapters=odd)
    append_records(run / "completions.jsonl", rows)
    for name in ("completions.jsonl", "eval_completions.jsonl"):
        with (run / name).open("a") as file:
            file.write('{"step": 3, "lost\n{"step": 4, "torn')
    assert "evaluation-samples" in report(tmp_path, run)
    (loaded,) = load_runs([run])
    assert list(loaded.completions) == loaded.evaluations.steps == [1, 2]


def test_only_the_lines_of_the_steps_shown_are_parsed(tmp_path, monkeypatch):
    run, parsed = write_run(tmp_path / "a", [{"step": 1, "reward": 1}]), []
    append_records(run / "completions.jsonl", [{"step": step, "reward": 1} for step in range(500) for _ in range(4)])
    monkeypatch.setattr(samples, "parse_record", lambda line: parsed.append(line) or json.loads(line))
    assert len(load_runs([run])[0].completions) == 6 and len(parsed) == 6 * 4

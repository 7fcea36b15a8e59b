import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from swift_megatron.algorithms.kto import mismatched_partners
from swift_megatron.data.report import imbalance_warning
from swift_megatron.errors import ConfigError
from tests.support.models import make_rows
from tests.support.training import make_config
from tests.trainers.offline.formulas import assert_first_step_is, kto_formula, load, log_ratios, mismatched
from tests.trainers.offline.probes import empty_window_line, passes_of_a_step, warnings_of
from tests.trainers.offline.runs import config_for, on_ranks, rows_file, train_each

ROWS = make_rows("kto", 7)
MODES = ("sweep", "inline")
BOTH_SIDES = {"logps/chosen", "rewards/chosen", "logps/rejected", "rewards/rejected", "rewards/margins"}


def labelled(labels):
    return [row | {"label": label} for row, label in zip(make_rows("kto", len(labels)), labels, strict=True)]


@pytest.fixture(scope="module")
def on_two_replicas(policy, reference, tmp_path_factory):
    folder, configs = tmp_path_factory.mktemp("kto"), {}
    for mode in MODES:
        common = {"ref_model": reference, "reference_pass": mode, "num_train_epochs": 1}
        configs[mode, "seven"] = config_for("kto", policy, ROWS, folder, micro_batch_size=2, **common)
        # Rank 0 gets only desirable rows in the first step; then come two one-class steps and a lone row.
        classes = labelled([True, False, True, False] + [True] * 4 + [False] * 4 + [True])
        common |= {"global_batch_size": 4, "val_dataset": [str(rows_file(folder, ROWS[:1]))]}
        configs[mode, "classes"] = config_for("kto", policy, classes, folder, **common)
    return train_each(configs, dp=2)


@pytest.mark.parametrize(("mode", "groups"), [("sweep", [7]), ("inline", [4, 3])])
def test_the_baseline_spans_the_step_or_the_micro_batches_that_run_together(
    mode, groups, on_two_replicas, policy, reference
):
    model, frozen, trace = load(policy), load(reference), on_two_replicas[mode, "seven"]
    estimates = log_ratios(model, frozen, mismatched(ROWS)).detach().split(groups)
    baselines = torch.cat([part.mean().clamp(min=0).expand(len(part)) for part in estimates])
    assert baselines.min() > 0.1
    assert trace.lines[0]["kl"] == pytest.approx(baselines.mean().item(), rel=1e-4)
    assert_first_step_is(trace, kto_formula(log_ratios(model, frozen, ROWS), baselines, ROWS), model)


@pytest.mark.parametrize("mode", MODES)
def test_a_step_logs_only_the_classes_that_it_has(mode, on_two_replicas):
    lines = on_two_replicas[mode, "classes"].lines
    chosen, rejected = ({f"logps/{side}", f"rewards/{side}"} for side in ("chosen", "rejected"))
    assert [line.keys() & BOTH_SIDES for line in lines] == [BOTH_SIDES, chosen, rejected, chosen]
    assert all(math.isfinite(value) for line in lines for value in line.values())


@pytest.mark.parametrize("mode", MODES)
def test_a_lone_row_is_not_paired_with_itself(mode, on_two_replicas):
    trace = on_two_replicas[mode, "classes"]
    assert ["kl" in line for line in (*trace.lines, trace.evaluation)] == [True, True, True, False, False]
    for line in (trace.lines[-1], trace.evaluation):
        assert line["loss"] == pytest.approx(1 / (1 + math.exp(line["rewards/chosen"])))


def test_three_rows_in_micro_batches_of_one_borrow_each_others_answers(policy, reference, tmp_path):
    rows, file = ROWS[:3], rows_file(tmp_path, ROWS[:3])
    common = {"global_batch_size": 3, "train_iters": 1}
    traces = train_each(
        {
            "better": make_config("kto", policy, file, ref_model=reference, **common),
            "worse": make_config("kto", reference, file, ref_model=str(policy), **common),
            "copies": make_config("kto", policy, f"{rows_file(tmp_path, rows[:1])}#3", ref_model=reference, **common),
        }
    )
    model, frozen = load(policy), load(reference)
    baseline = log_ratios(model, frozen, mismatched(rows)).mean().detach()
    assert baseline > 0.1
    assert_first_step_is(traces["better"], kto_formula(log_ratios(model, frozen, rows), baseline, rows), model)
    assert traces["worse"].lines[0]["kl"] == 0
    assert_first_step_is(traces["worse"], kto_formula(log_ratios(frozen, model, rows), 0, rows), frozen)
    assert "kl" not in traces["copies"].lines[0]


def test_a_batch_of_one_row_is_refused_unless_the_kl_is_off():
    with pytest.raises(ConfigError, match="--calculate_KL false"):
        make_config("kto", "model", "rows.jsonl", global_batch_size=1)
    assert not make_config("kto", "model", "rows.jsonl", global_batch_size=1, calculate_KL=False).calculate_KL


def test_without_the_kl_its_passes_and_its_parts_of_the_pipeline_tensor_do_not_exist(policy, tmp_path):
    common = {"pp": 2, "micro_batch_size": 2, "global_batch_size": 2}
    configs = {
        (mode, kl): config_for("kto", policy, ROWS, tmp_path, reference_pass=mode, calculate_KL=kl, **common)
        for mode in MODES
        for kl in (True, False)
    }
    first, last = on_ranks(passes_of_a_step, configs)
    for stage in (first, last):
        (own,) = stage["inline", False]["policy"]
        borrowed, _ = stage["inline", True]["policy"]
        assert stage["inline", True]["reference"] == [borrowed, own]
        assert stage["inline", False]["reference"] == stage["sweep", False]["reference"] == [own]
        assert stage["sweep", False]["policy"] == [own]
        assert stage["sweep", True]["policy"] == [borrowed, own]
        # One sweep scores both answers, and reads their prompt once.
        (both,) = stage["sweep", True]["reference"]
        assert own < both < own + borrowed
    assert first["inline", False]["sent"] == [2 * own]
    assert first["inline", True]["sent"] == [2 * own + 2 * borrowed]


def test_uneven_and_one_class_files_get_a_warning(policy, tmp_path):
    files = {"even": [True, False], "uneven": [True, False, False], "one": [True, True]}
    configs = {name: config_for("kto", policy, labelled(labels), tmp_path) for name, labels in files.items()}
    warnings = on_ranks(warnings_of, configs)[0]
    assert warnings["even"] == []
    assert "--desirable_weight from 2.00 to 2.66" in " ".join(warnings["uneven"])
    assert "Every training row is labelled desirable" in " ".join(warnings["one"])
    assert imbalance_warning(1, 2, 2.3, 1.0) is None


def test_a_window_without_rows_logs_nothing(policy, tmp_path):
    configs = {task: config_for(task, policy, make_rows(task, 2), tmp_path) for task in ("sft", "dpo", "kto", "rm")}
    assert on_ranks(empty_window_line, configs)[0] == dict.fromkeys(configs, {})


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 3), min_size=1, max_size=9))
def test_a_partner_is_the_nearest_earlier_row_that_differs(rows):
    partners = mismatched_partners(rows)
    assert (partners is None) == (len(set(rows)) == 1)
    for place, partner in enumerate(partners or []):
        skipped = [rows[place - back] for back in range(1, (place - partner) % len(rows))]
        assert rows[partner] != rows[place] and set(skipped) <= {rows[place]}

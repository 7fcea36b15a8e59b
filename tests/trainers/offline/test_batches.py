"""No split of a step changes its result, and every option does."""

import pytest
from torch.nn.functional import logsigmoid

from swift_megatron.errors import ConfigError
from tests.support.models import make_rows
from tests.support.training import assert_same_run, make_config
from tests.trainers.offline.formulas import kto_formula, load, log_ratios, mismatched, sums_and_lengths
from tests.trainers.offline.probes import evaluation_before_training
from tests.trainers.offline.runs import TASKS, config_for, on_ranks, rows_file, train_each

EXTRAS = {"dpo": {"loss_type": ["sigmoid", "aot_unpaired", "ipo"], "rpo_alpha": 0.5}}


@pytest.fixture(scope="module")
def configs(policy, reference, tmp_path_factory):
    """Eleven rows with answers of 1 to 27 tokens: one full step, a short one, and three rows to evaluate."""
    folder = tmp_path_factory.mktemp("batches")
    return {
        task: config_for(
            task,
            policy,
            make_rows(task, 11),
            folder,
            num_train_epochs=1,
            val_dataset=[str(rows_file(folder, make_rows(task, 3, seed=1)))],
            ref_model=reference if task in ("dpo", "kto") else None,
            **EXTRAS.get(task, {}),
        )
        for task in TASKS
    }


@pytest.mark.parametrize(
    "tasks",
    [("dpo", "kto"), pytest.param(("sft", *TASKS[3:]), marks=pytest.mark.slow)],
    ids=lambda tasks: "-".join(tasks),
)
@pytest.mark.medium
def test_no_split_of_a_step_and_no_sharing_of_prompts_changes_it(tasks, configs):
    whole = train_each({task: configs[task].replace(micro_batch_size=8) for task in tasks})
    in_ones = {task: configs[task].replace(micro_batch_size=1) for task in tasks}
    unshared = {task: configs[task].replace(micro_batch_size=4, share_prompts=False) for task in tasks}
    for traces in (train_each(in_ones, dp=2), train_each(unshared)):
        for task, trace in traces.items():
            assert len(trace.lines) == 2
            assert_same_run(trace, whole[task])


@pytest.mark.parametrize(("dp", "pp"), [(2, 1), pytest.param(2, 2, marks=pytest.mark.slow)])
def test_three_evaluation_rows_count_once_each(dp, pp, configs, policy, reference):
    plain = configs | {"dpo": configs["dpo"].replace(loss_type=["sigmoid"], rpo_alpha=None)}
    chosen = {task: plain[task].replace(pipeline_model_parallel_size=pp) for task in ("sft", "dpo", "kto")}
    lines = on_ranks(evaluation_before_training, chosen, dp)[0]
    model, frozen = load(policy), load(reference)
    answers, pairs, labelled = (make_rows(task, 3, seed=1) for task in chosen)
    sums, lengths = sums_and_lengths(model, answers, "completion")
    margins = log_ratios(model, frozen, pairs, "chosen") - log_ratios(model, frozen, pairs, "rejected")
    baseline = log_ratios(model, frozen, mismatched(labelled)).mean().clamp(min=0)
    expected = {
        "sft": -sums.sum() / lengths.sum(),
        "dpo": -logsigmoid(0.1 * margins).mean(),
        "kto": kto_formula(log_ratios(model, frozen, labelled), baseline, labelled),
    }
    for task, loss in expected.items():
        assert lines[task]["loss"] == pytest.approx(loss.item(), rel=1e-4)


def test_a_set_smaller_than_one_batch_trains(policy, tmp_path):
    rows = make_rows("sft", 3)
    trace = train_each({"": config_for("sft", policy, rows, tmp_path, num_train_epochs=1)})[""]
    sums, lengths = sums_and_lengths(load(policy), rows, "completion")
    assert [line["loss"] for line in trace.lines] == [pytest.approx(-(sums.sum() / lengths.sum()).item(), rel=1e-4)]
    assert all(not trace.weights[name].equal(tensor) for name, tensor in trace.initial.items())


def test_each_option_changes_the_result(policy, reference, dataset, tiny_model):
    base = make_config("dpo", policy, dataset("dpo"), ref_model=reference, train_iters=1, micro_batch_size=8)
    options = {
        "none": {},
        "loss type": {"loss_type": ["hinge"]},
        "shuffle": {"dataset_shuffle": True},
        "data seed": {"dataset_shuffle": True, "data_seed": 1},
        "default epsilon and rope base": {"model": str(tiny_model("llama", 0))},
        "dropout": {"model": str(tiny_model("llama", 0, attention_dropout=0.3))},
    }
    traces = train_each({name: base.replace(**changes) for name, changes in options.items()})
    losses = sorted(trace.lines[0]["loss"] for trace in traces.values())
    assert all(higher - lower > 1e-4 for lower, higher in zip(losses, losses[1:], strict=False))


def test_a_divergence_that_a_loss_would_ignore_is_refused():
    with pytest.raises(ConfigError, match="--f_divergence_type forward_kl cannot work with --loss_type apo_zero"):
        make_config("dpo", "model", "rows.jsonl", loss_type=["sigmoid", "apo_zero"], f_divergence_type="forward_kl")

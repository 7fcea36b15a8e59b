"""The keys of each `--val_dataset`, against runs on one file."""

from unittest import mock

import pytest

from swift_megatron.engine.pipeline import Pipeline
from swift_megatron.parallel.collectives import METRIC_BYTES
from swift_megatron.rollout.synchronous import SynchronousSource
from swift_megatron.trainers.dataset_metrics import evaluation_values, of_dataset
from tests.support.models import make_rows, write_rows
from tests.support.training import log_line, make_config, start_trainer
from tests.trainers.offline.runs import on_ranks

pytestmark = pytest.mark.medium
SIZES = {"math": 3, "code": 6, "chat": 2}
# The task, its flags, and whether a row's values depend on the other rows of its step.
CASES = {
    "sft": ("sft", {}, False),
    "mtp": ("sft", {"mtp_num_layers": 1}, False),
    "limited": ("sft", {"eval_iters": 1, "global_batch_size": 4}, False),
    "rpo": ("dpo", {"rpo_alpha": 0.7}, False),
    "aot": ("dpo", {"loss_type": ["aot"]}, True),
    "rm": ("rm", {}, False),
    "kto": ("kto", {"precompute_ref_log_probs": True}, True),
    "gkd": ("gkd", {"lmbda": 0.5}, False),
    "grpo": ("grpo", {"beta": 0.1}, False),
    "ppo": ("ppo", {}, True),
}


def evaluation(config):
    """The log line, the prompts of each call of the sampler, and the micro-batches' samples."""
    trainer = start_trainer(config)
    with (
        mock.patch.object(SynchronousSource, "sample", autospec=True, side_effect=SynchronousSource.sample) as sample,
        mock.patch.object(Pipeline, "run", autospec=True, side_effect=Pipeline.run) as run,
    ):
        line = log_line(trainer, trainer.evaluate())
    measured = sum(len(call.args[2].samples) for call in run.call_args_list)
    return line, [len(call.args[1]) for call in sample.call_args_list], measured


@pytest.fixture(scope="module")
def configs(tiny_model, tmp_path_factory):
    """For each case: the three files, their rows in one file, and the first and the second file alone."""
    made, other = {}, str(tiny_model("llama", 1, initializer_range=0.2))
    for case, (task, flags, _) in CASES.items():
        folder, kind = tmp_path_factory.mktemp(case), "sft" if task == "gkd" else task
        rows = {name: make_rows(kind, size, seed) for seed, (name, size) in enumerate(SIZES.items())}
        rows["joined"] = [row for each in rows.values() for row in each]
        files = {name: str(write_rows(folder / f"{name}.jsonl", each)) for name, each in rows.items()}
        flags = flags | {"output_dir": str(folder)} | ({"teacher_model": other} if task == "gkd" else {})
        flags |= {"ref_model": other} if task in ("dpo", "kto", "grpo") else {}
        model = tiny_model("deepseek_v3" if case == "mtp" else "llama")
        for name, given in {"all": SIZES, **{name: [name] for name in ("joined", "math", "code")}}.items():
            val = [files[each] for each in given]
            made[case, name] = make_config(task, model, files["joined"], val_dataset=val, **flags)
    return made


@pytest.fixture(scope="module")
def results(configs):
    return on_ranks(evaluation, configs)[0]


def own_keys(line, name):
    return {key.removeprefix(f"{name}_"): value for key, value in line.items() if key.startswith(f"{name}_")}


def close_to(line):
    return pytest.approx(line, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("case", CASES)
def test_the_pooled_keys_are_those_of_the_rows_in_one_file(case, results):
    line = results[case, "all"][0]
    pooled = {key: value for key, value in line.items() if key.split("_")[0] not in SIZES}
    assert pooled == close_to(results[case, "joined"][0])
    assert own_keys(line, "code") != close_to(own_keys(line, "math"))


@pytest.mark.parametrize("case", CASES)
def test_a_dataset_has_the_keys_of_a_run_on_it_alone(case, results):
    # Seeds go by a prompt's place among all, so a later dataset gets other draws than it would alone.
    for name in ["math"] if CASES[case][0] in ("grpo", "ppo") else ["math", "code"]:
        assert own_keys(results[case, "all"][0], name) == close_to(results[case, name][0])


@pytest.mark.parametrize("case", sorted(CASES.keys() - {"limited"}))
def test_rows_are_sampled_once_and_measured_again_only_if_they_depend_on_each_other(case, results):
    (_, sampled, measured), (_, sampled_joined, once) = results[case, "all"], results[case, "joined"]
    assert sampled == sampled_joined
    assert measured == once * (2 if CASES[case][2] else 1)


@pytest.mark.parametrize(
    ("layout", "dp"), [({}, 2), pytest.param({"pipeline_model_parallel_size": 2}, 1, marks=pytest.mark.slow)]
)
def test_the_keys_are_the_same_in_another_layout(layout, dp, configs, results):
    cases = ("mtp", "rpo", "kto", "grpo")
    moved = {case: type(each := configs[case, "all"])(**each.model_dump(exclude_unset=True) | layout) for case in cases}
    for case, (line, *_) in on_ranks(evaluation, moved, dp)[0].items():
        assert line == close_to(results[case, "all"][0])


def test_the_keys_of_many_datasets_outgrow_the_first_buffer_and_all_arrive(tiny_model, tmp_path):
    names = [f"{number}-{'long' * 40}" for number in range(16)]
    files = [str(write_rows(tmp_path / f"{name}.jsonl", make_rows("dpo", 2))) for name in names]
    config = make_config("simpo", tiny_model("llama"), files[0], val_dataset=files, output_dir=str(tmp_path))
    line = on_ranks(evaluation, {"many": config}, dp=2)[0]["many"][0]

    assert len("".join(line)) > METRIC_BYTES
    assert [line[f"{name}_loss"] for name in names] == pytest.approx([line["loss"]] * 16)


def test_a_plugins_key_keeps_its_name_when_a_datasets_would_be_the_same():
    reduced = {"loss": 1.0, "style_loss": 2.0} | of_dataset("style", {"loss": 3.0})
    assert evaluation_values(reduced, dict) == {"loss": 1.0, "style_loss": 2.0, "style_data_loss": 3.0}

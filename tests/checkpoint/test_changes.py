"""A command that differs from the saved one is applied and reported, or refused."""

import pytest

from swift_megatron.checkpoint.changes import compare_flags
from swift_megatron.checkpoint.saved_run import SavedRun
from swift_megatron.errors import CheckpointError
from tests.checkpoint.support import SMALL, errors_of, log, resumable, run, snapshot, state


@pytest.mark.parametrize(
    "change", [{"tuner_type": "lora"}, {"data_seed": 7}, {"packing": True}, {"optimizer": "sgd"}, {"task": "pt"}]
)
def test_a_flag_that_cannot_change_is_named(sft, unbroken, change):
    with pytest.raises(CheckpointError, match=f"was saved with --{next(iter(change))} "):
        compare_flags(sft(unbroken).replace(**change), SavedRun.read(unbroken / "checkpoint-2"))


@pytest.mark.parametrize("change", [{"mtp_num_layers": 1}, {"task_type": "seq_cls"}], ids=str)
def test_a_run_from_before_a_flag_had_it_off(sft, unbroken, change):
    saved, (name,) = SavedRun.read(unbroken / "checkpoint-2"), change
    del saved.state["flags"][name]
    assert not compare_flags(sft(unbroken), saved)
    with pytest.raises(CheckpointError, match=f"--{name} "):
        compare_flags(sft(unbroken).replace(**change), saved)


def test_other_data_base_model_or_dtype_is_refused_and_nothing_is_touched(sft, stopped, dataset, tiny_model):
    config, before = sft(stopped), snapshot(stopped)
    data, base, dtype = errors_of(
        config.replace(dataset=[str(dataset("sft", 20, 1))]),
        config.replace(model=str(tiny_model("llama", 1, **SMALL))),
        config.replace(torch_dtype="bfloat16"),
    )
    assert data.startswith("exit 2") and "the data or its tokens changed" in data
    assert f"the base model {config.model}" in base
    assert "--torch_dtype float32" in dtype
    assert snapshot(stopped) == before


def test_another_learning_rate_applies_and_is_reported(sft, stopped, unbroken):
    config = sft(stopped, lr=3e-3)
    notes = compare_flags(config, SavedRun.read(stopped / "checkpoint-4"))
    assert "--lr was 0.001; 0.003 applies from here on." in notes
    run(config)
    assert log(stopped)[4]["learning_rate"] == pytest.approx(3 * log(unbroken)[4]["learning_rate"])
    assert log(stopped)[5]["loss"] != log(unbroken)[5]["loss"]


def test_another_batch_size_and_more_epochs_still_train_each_row_once_an_epoch(model, dataset, tmp_path):
    config = resumable("sft", model, dataset("sft", 20), tmp_path, num_train_epochs=1)
    assert errors_of(config, config.replace(num_train_epochs=2, global_batch_size=6)) == [None, None]
    # Steps of 8, 8 and 4 rows, then of 6, 6, 6 and 2.
    assert [line["step"] for line in log(tmp_path)] == [1, 2, 3, 4, 5, 6, 7]
    assert state(tmp_path / "checkpoint-7")["trainer"]["position"] == 40


def test_a_full_resume_without_optimizer_state_is_refused(sft, tmp_path):
    first, second = errors_of(sft(tmp_path, train_iters=1, no_save_optim=True), sft(tmp_path))
    assert first is None and "exit 2" in second and "--no_load_optim true" in second

"""A run's sources are identified as they load, may go afterwards, and are checked by whoever reads them."""

import functools
import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from swift_megatron.errors import ModelError
from swift_megatron.trainers.base import BaseMegatronTrainer
from tests.checkpoint.readers import export_on_rank
from tests.checkpoint.support import SMALL, assert_identical, errors_of, hf_tensors, log, resumable, run, state
from tests.support.ranks import run_ranks

slow = pytest.mark.slow
LORA = {"tuner_type": "lora", "train_iters": 2, "lr": 1e-2}


def replace_folder(folder, replacement):
    shutil.rmtree(folder, ignore_errors=True)
    if replacement:
        shutil.copytree(replacement, folder)


def replace_after(method, folder, replacement=None):
    original = getattr(BaseMegatronTrainer, method)

    def replacing(*args):
        result = original(*args)
        replace_folder(folder, replacement)
        return result

    setattr(BaseMegatronTrainer, method, replacing)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def exports(*commands):
    return run_ranks(1, export_on_rank, commands)[0]


@pytest.fixture
def source(model, tmp_path):
    return shutil.copytree(model, tmp_path / "source")


@pytest.mark.parametrize("flags", [{}, pytest.param({"tuner_type": "lora", "merge_lora": True}, marks=slow)], ids=str)
def test_the_model_may_be_removed_once_it_has_loaded(source, model, dataset, tmp_path, flags):
    config = resumable("sft", source, dataset("sft"), tmp_path / "run", train_iters=2, **flags)
    folder = run(config, prepare=functools.partial(replace_after, "optimize", source))
    saved = folder / ("checkpoint-2-merged" if flags else "checkpoint-2")
    assert not source.exists() and {path.name for path in model.iterdir()} <= {path.name for path in saved.iterdir()}
    assert state(folder / "checkpoint-2")["origin"]["model"] == str(source)


@slow
def test_a_model_that_is_replaced_during_the_run_is_not_taken_for_its_reference(source, tiny_model, dataset, tmp_path):
    config = resumable("dpo", source, dataset("dpo"), tmp_path / "run")
    run(config, 2, prepare=functools.partial(replace_after, "optimize", source, tiny_model("llama", 1, **SMALL)))
    assert "exit 2" in (error := errors_of(config)[0]) and "the weights, config or starting adapter differ" in error


@slow
def test_a_model_that_is_replaced_while_it_loads_is_refused(source, tiny_model, dataset, tmp_path):
    replace = functools.partial(replace_after, "load_models", source, tiny_model("llama", 1, **SMALL))
    with pytest.raises(ModelError, match="model.safetensors (was changed or removed while|cannot be read)"):
        run(resumable("dpo", source, dataset("dpo"), tmp_path / "run"), prepare=replace)


@slow
def test_an_adapter_is_not_merged_into_a_changed_base_unasked(source, model, tiny_model, dataset, tmp_path):
    adapter = run(resumable("sft", source, dataset("sft"), tmp_path / "run", **LORA)) / "checkpoint-2"
    assert exports(["--adapters", adapter, "--merge_lora", "false", "--output_dir", tmp_path / "peft"])[0][0] == 0
    other = tiny_model("llama", 1, **SMALL)
    replace_folder(source, other)
    *refused, moved, replaced = exports(
        ["--adapters", adapter],
        ["--adapters", adapter, "--model", source],
        ["--adapters", tmp_path / "peft"],
        ["--adapters", adapter, "--model", model, "--output_dir", tmp_path / "moved"],
        ["--adapters", adapter, "--model", other, "--output_dir", tmp_path / "replaced"],
    )
    assert all(status == 2 and "have changed since the adapter was trained" in output for status, output in refused)
    assert moved[0] == 0 and "Warning" not in moved[1]
    assert replaced[0] == 0 and "Warning: The adapter was trained on" in replaced[1]


@slow
def test_a_merge_has_the_dtype_of_the_run(source, model, dataset, tmp_path):
    save_file({k: v.bfloat16() for k, v in hf_tensors(model).items()}, source / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text()) | {"dtype": "bfloat16"}
    (source / "config.json").write_text(json.dumps(config))
    folder = run(resumable("sft", source, dataset("sft"), tmp_path / "run", merge_lora=True, **LORA))
    outcomes = exports(
        ["--adapters", folder / "checkpoint-2"],
        ["--adapters", folder / "checkpoint-2", "--to_mcore"],
        ["--mcore_adapter", folder / "checkpoint-2-mcore", "--output_dir", tmp_path / "again"],
    )
    assert [status for status, _ in outcomes] == [0, 0, 0], outcomes
    for merged in (folder / "checkpoint-2-hf", tmp_path / "again"):
        assert {tensor.dtype for tensor in hf_tensors(merged).values()} == {torch.float32}
        assert json.loads((merged / "config.json").read_text())["dtype"] == "float32"
        assert_identical(hf_tensors(merged), hf_tensors(folder / "checkpoint-2-merged"))


@pytest.mark.parametrize("name", ["model.safetensors", pytest.param("megatron/__0_0.distcp", marks=slow)])
def test_no_reader_passes_a_flipped_bit(stopped, sft, model, dataset, tmp_path, name):
    checkpoint = stopped / "checkpoint-4"
    if name != "model.safetensors":
        (checkpoint / "model.safetensors").unlink()
    flip_a_bit(checkpoint / name)
    errors = errors_of(
        sft(tmp_path / "a").replace(model=str(checkpoint)),
        sft(tmp_path / "b", mcore_model=str(checkpoint)),
        resumable("dpo", model, dataset("dpo"), tmp_path / "c", ref_model=str(checkpoint)),
    )
    errors += [f"exit {status}: {output}" for status, output in exports(["--mcore_model", checkpoint])]
    assert all(error.startswith("exit 2") and f"{checkpoint / name} has changed since" in error for error in errors)


@slow
def test_adapters_merged_models_and_exports_have_checksums_too(sft, tmp_path):
    folder = run(sft(tmp_path / "run", merge_lora=True, **LORA))
    assert exports(["--adapters", folder / "checkpoint-2"])[0][0] == 0
    for path in folder.glob("*/*.safetensors"):
        flip_a_bit(path)
    errors = errors_of(
        sft(tmp_path / "a", adapters=[str(folder / "checkpoint-2")]),
        *(sft(tmp_path / "b").replace(model=str(folder / f"checkpoint-2-{end}")) for end in ("merged", "hf")),
    )
    assert all(".safetensors has changed since it was written" in error for error in errors)


def test_another_programs_manifest_is_no_damage(source, sft, tmp_path):
    (source / "manifest.json").write_text('{"layers": []}')
    assert errors_of(sft(tmp_path / "run", train_iters=1).replace(model=str(source))) == [None]


@slow
def test_a_zeroed_reference_cache_is_scored_again(model, dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("SWIFT_MEGATRON_CACHE", str(tmp_path / "cache"))
    flags = {"precompute_ref_log_probs": True, "train_iters": 1, "save_strategy": "no"}
    run(resumable("dpo", model, dataset("dpo"), tmp_path / "first", **flags))
    (file,) = tmp_path.glob("cache/reference-v1/*")
    file.write_bytes(bytes(file.stat().st_size))
    (line,) = log(run(resumable("dpo", model, dataset("dpo"), tmp_path / "second", **flags)))
    assert line["loss"] == pytest.approx(0.693147, abs=1e-5)

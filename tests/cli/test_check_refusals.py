"""`megatron check` does not pass what training refuses."""

import shutil

import pytest
from safetensors.torch import save_file

from swift_megatron.check.plan import Plan
from swift_megatron.errors import ModelError
from swift_megatron.models.files import locate as source
from tests.checkpoint.support import hf_tensors
from tests.support.training import make_config


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model(), tmp_path / "model")


def plan(model, rows, task="sft", **flags):
    return Plan.of(make_config(task, model, rows, **flags), 1, on_gpu=False)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.rename(path.with_name("pytorch_model.bin")), "pytorch_model.bin is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "cut short"),
        (lambda path: save_file(dict([*hf_tensors(path.parent).items()][1:]), path), "lacks the tensor"),
    ],
)
def test_weights_that_training_would_refuse_are_refused(model, dataset, spoil, cause):
    spoil(model / "model.safetensors")
    with pytest.raises(ModelError, match=cause):
        plan(model, dataset("sft"))


def test_a_hub_model_without_safetensors_is_refused(model, dataset, monkeypatch):
    (model / "model.safetensors").unlink()
    monkeypatch.setattr(source, "snapshot_download", lambda *_, **__: model)
    monkeypatch.setattr(source, "list_repo_files", lambda _: ["config.json", "model.gguf"])
    with pytest.raises(ModelError, match="no model.safetensors on the hub"):
        plan("owner/old", dataset("sft"))


def test_a_language_model_is_no_reward_model(model, dataset):
    with pytest.raises(ModelError, match="no scalar head"):
        plan(model, dataset("grpo"), "grpo", reward_model=[str(model)])


def test_what_stands_in_the_way_only_here_and_now_is_a_warning(model, dataset, tmp_path):
    assert plan(model, dataset("sft"), output_dir=str(tmp_path)).warnings == []
    (model / "model.safetensors").unlink()
    (tmp_path / "logging.jsonl").touch()
    weights, folder = plan(model, dataset("sft"), output_dir=str(tmp_path)).warnings
    assert "holds no weights" in weights and "already holds a run" in folder

"""Trained layers in checkpoints, exports and adapters, and what is refused before any weight loads."""

import json

import pytest
import torch
from peft import PeftModel

from swift_megatron.errors import ConfigError, ModelError
from swift_megatron.models.source import ModelSource
from swift_megatron.tasks.setup import Setup
from swift_megatron.trainers.sft import MegatronSFTTrainer
from tests.checkpoint import support as checkpoints
from tests.models import oracle
from tests.models.files.support import loaded, republished, save_wrapper, stored, written_back
from tests.models.support import run
from tests.mtp.oracle import WithMtp
from tests.mtp.ranks import export
from tests.support.ranks import run_ranks
from tests.support.training import make_config


def prepared(folder, dataset, task="sft", **flags):
    return Setup.prepare(make_config(task, folder, dataset(task), **flags), 1)


@pytest.mark.medium
@pytest.mark.parametrize(
    ("family", "fused"), [("deepseek_v3", False), ("qwen3_5_moe_text", False), ("qwen3_5_moe_text", True)]
)
def test_layers_are_read_and_written_back_in_their_published_form(tiny_model, published, family, fused):
    folder = published(family, 2, fused)
    source = ModelSource.find(str(folder), "--model").with_mtp(1)
    read, layer = loaded(source), WithMtp(tiny_model(family), 1).load(stored(folder)).tensors()
    assert all(read[name].equal(tensor.float()) for name, tensor in layer.items())
    assert not source.new_mtp_layers() and not layer.keys() & set(source.form.untrained)
    checkpoints.assert_identical(written_back(source), stored(folder))


@pytest.mark.slow
def test_a_vision_language_model_keeps_its_layers_outside_the_text_model(tiny_model, published, tmp_path):
    layers = {name: each for name, each in stored(published("qwen3_5_moe_text")).items() if name.startswith("mtp.")}
    wrapper = save_wrapper(tmp_path / "plain", "qwen3_5_moe", tiny_model)
    folder = republished(wrapper, tmp_path / "model", stored(wrapper) | layers)
    source = ModelSource.find(str(folder), "--model").with_mtp(1)
    assert layers.keys() <= loaded(source).keys()
    checkpoints.assert_identical(written_back(source), stored(folder))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "key", "flags"),
    [
        ("deepseek_v3", "num_nextn_predict_layers", {"pp": 2}),
        ("qwen3_5_text", "mtp_num_hidden_layers", {"mtp_shared_weights": True}),
    ],
)
def test_new_layers_are_saved_under_the_published_names(tiny_model, published, dataset, tmp_path, family, key, flags):
    flags = {"mtp_num_layers": 2, "train_iters": 1, "lr": 1e-2} | flags
    count = 1 if "mtp_shared_weights" in flags else 2
    result = run(make_config("sft", tiny_model(family), dataset("sft"), **flags), tmp_path)
    saved = stored(tmp_path / "model")
    assert saved.keys() == stored(published(family, count)).keys()
    assert json.loads((tmp_path / "model/config.json").read_text())[key] == count
    assert all(saved[name].equal(tensor) for name, tensor in result.trace.weights.items())
    if family == "deepseek_v3":
        assert saved["model.layers.5.embed_tokens.weight"].equal(saved["model.embed_tokens.weight"])
        assert saved["model.layers.4.shared_head.head.weight"].equal(saved["lm_head.weight"])


@pytest.mark.slow
def test_a_run_resumes_exactly_and_its_shards_export_the_trained_layers(published, dataset, tmp_path):
    flags = {"mtp_num_layers": 2, "train_iters": 2, "lr_warmup_iters": 0, "pp": 2, "split_dataset_ratio": 0.2}
    whole, broken = (
        checkpoints.resumable(
            "sft", published("glm4_moe"), dataset("sft"), tmp_path / name, **flags, save_safetensors=on
        )
        for name, on in (("whole", True), ("broken", False))
    )
    checkpoints.run(broken, stop_after=1)
    (refusal,) = checkpoints.errors_of(broken.replace(mtp_num_layers=1, pipeline_model_parallel_size=1))
    assert "was saved with --mtp_num_layers 2, and cannot resume with 1" in refusal
    ends = [checkpoints.run(config) / "checkpoint-2" for config in (broken, whole)]
    checkpoints.assert_identical(*map(checkpoints.stored_tensors, ends))
    lines = checkpoints.log(tmp_path / "whole")
    assert lines == checkpoints.log(tmp_path / "broken")
    assert {"mtp_1_loss", "mtp_2_loss", "eval_mtp_2_loss"} <= {key for line in lines for key in line}
    run_ranks(1, export, ends[0], None, tmp_path / "exported")
    checkpoints.assert_identical(stored(tmp_path / "exported"), stored(ends[1]))
    assert not ModelSource.find(str(ends[0]), "--model").with_mtp(2).new_mtp_layers()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["glm4_moe", "qwen3_5_moe_text"])
def test_an_adapter_trains_the_layers_and_merges_into_them(tiny_model, published, dataset, tmp_path, family):
    flags = {"tuner_type": "lora", "lora_rank": 4, "lr": 1e-2, "mtp_num_layers": 1, "recompute_granularity": "full"}
    config = make_config("sft", published(family), dataset("sft"), train_iters=2, tp=2, sp=True, **flags)
    result = run(config, tmp_path)
    merged, base = stored(tmp_path / "model"), stored(published(family))
    layer = WithMtp(tiny_model(family), 1).tensors()
    assert all(merged[name].equal(base[name]) != name.endswith(("proj.weight", "fc.weight")) for name in layer)

    run_ranks(1, export, published(family), tmp_path / "adapter", tmp_path / "exported")
    torch.testing.assert_close(stored(tmp_path / "exported"), merged)
    # PEFT passes over the factors of layers that transformers does not build.
    adapted = PeftModel.from_pretrained(oracle.load(tiny_model(family)), tmp_path / "adapter")
    oracle.assert_gives(adapted, result.steps[0], result.after)

    more = {"tuner_type": "lora", "adapters": [str(tmp_path / "adapter")], "train_iters": 1}
    lines = [
        run(make_config("sft", folder, dataset("sft"), mtp_num_layers=1, **own)).trace.lines[0]
        for folder, own in ((published(family), more), (tmp_path / "model", {"train_iters": 1}))
    ]
    assert lines[0]["mtp_1_loss"] == pytest.approx(lines[1]["mtp_1_loss"], rel=1e-5)
    with pytest.raises(ModelError, match="also adapts multi-token-prediction layers.*--mtp_num_layers 1"):
        prepared(published(family), dataset, "dpo", **more)


@pytest.mark.medium
def test_what_cannot_work_is_refused_before_weights_load(tiny_model, published, dataset, tmp_path):
    with pytest.raises(ConfigError, match=r"family that publishes.*model_type 'qwen3'"):
        prepared(tiny_model("qwen3"), dataset, mtp_num_layers=1)
    with pytest.raises(ConfigError, match=r"no weights for .* mtp\.layers\.1, and LoRA cannot"):
        prepared(published("qwen3_5_text"), dataset, mtp_num_layers=2, tuner_type="lora")
    with pytest.raises(ConfigError, match="trains one layer, but .* has 2"):
        prepared(published("qwen3_5_text", 2), dataset, mtp_num_layers=2, mtp_shared_weights=True)
    tensors = stored(published("qwen3_5_text"))
    del tensors["mtp.norm.weight"]
    with pytest.raises(ModelError, match=r"lacks the tensor mtp\.norm\.weight"):
        prepared(republished(published("qwen3_5_text"), tmp_path / "model", tensors), dataset, mtp_num_layers=1)

    class OwnPass(MegatronSFTTrainer):
        def forward_step(self, data_iterator, model):
            raise NotImplementedError

    setup = prepared(tiny_model("qwen3_5_text"), dataset, mtp_num_layers=1)
    with pytest.raises(ConfigError, match="which OwnPass replaces"):
        OwnPass(setup)
    assert "no weights for mtp.layers.0" in MegatronSFTTrainer(setup).warnings[0]

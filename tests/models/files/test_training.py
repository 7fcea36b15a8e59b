"""Published forms through real ranks, and back into transformers and PEFT."""

import json
import shutil

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AyaVisionModel,
    ProcessorMixin,
)

from swift_megatron.checkpoint.writer import seal
from swift_megatron.errors import ConfigError, ModelError
from swift_megatron.models.files.wrappers import KNOWN_WRAPPERS, text_model_config
from swift_megatron.models.source import ModelSource
from swift_megatron.tasks.setup import Setup
from tests.checkpoint import support as checkpoints
from tests.checkpoint.readers import export_on_rank
from tests.checkpoint.support import assert_identical
from tests.checkpoint.test_export import export
from tests.models import oracle
from tests.models.files.support import loaded, republished, save_wrapper, stored
from tests.models.support import run
from tests.support.models import save_tiny_model
from tests.support.ranks import run_ranks
from tests.support.training import make_config

pytestmark = pytest.mark.slow
LORA = {"tuner_type": "lora", "lora_rank": 4, "lora_alpha": 8, "lr": 1e-2, "train_iters": 1}


def load_wrapper(folder, auto=AutoModelForImageTextToText):
    model, report = auto.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
    assert not any(report.values()), report
    return model


def tower(tensors):
    found = {name: tensor for name, tensor in tensors.items() if "vis" in name or "projector" in name}
    assert found
    return found


@pytest.mark.parametrize("model_type", KNOWN_WRAPPERS)
def test_the_text_model_alone_gives_the_wrappers_logits(model_type, tiny_model, tmp_path):
    """Gemma 3's wrapper ignores the softcap that its text config has."""
    folder = save_wrapper(tmp_path, model_type, tiny_model)
    source, wrapper = ModelSource.find(str(folder), "--model"), load_wrapper(folder)
    tensors = loaded(source)
    text = AutoModelForCausalLM.from_config(text_model_config(source.config))
    text = type(text).from_pretrained(None, config=text.config, state_dict=tensors)
    ids = torch.arange(20, 50)[None]
    torch.testing.assert_close(text(ids).logits, wrapper(input_ids=ids).logits, rtol=0, atol=2e-5)


def test_other_wrappers_are_compared_with_their_text_models(monkeypatch):
    """Both wrap Cohere's model, whose logit scale only Aya applies."""
    scales = [text_model_config(AutoConfig.for_model(name)).logit_scale for name in ("aya_vision", "cohere2_vision")]
    assert scales == [0.0625, 1.0]
    forward = AyaVisionModel.forward
    monkeypatch.setattr(AyaVisionModel, "forward", lambda self, input_ids, **keys: forward(self, input_ids + 1, **keys))
    with pytest.raises(ModelError, match="'aya_vision' cannot be trained as text: a shrunken copy gives other logits"):
        text_model_config(AutoConfig.for_model("aya_vision"))


@pytest.mark.parametrize(
    ("model_type", "layout"),
    [("gemma3", {"tp": 2}), ("qwen3_5_moe", {"ep": 2}), ("gemma4", {}), ("mistral3", {"pp": 2})],
)
def test_a_wrapper_trains_as_text_and_keeps_its_tower(model_type, layout, tiny_model, dataset, tmp_path):
    folder = save_wrapper(tmp_path / "source", model_type, tiny_model)
    result = run(make_config("sft", folder, dataset("sft"), train_iters=1, **layout), tmp_path)
    oracle.assert_gives(load_wrapper(folder), result.steps[0], result.before)
    oracle.assert_gives(load_wrapper(tmp_path / "model"), result.steps[0], result.after)
    assert stored(tmp_path / "model").keys() == stored(folder).keys()
    assert_identical(tower(stored(tmp_path / "model")), tower(stored(folder)))
    assert (tmp_path / "model/preprocessor_config.json").exists()


@pytest.mark.parametrize(
    ("model_type", "flags"),
    [
        ("gemma3", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("qwen3_5_moe", {"target_modules": ["all-linear", "all-router"], "use_rslora": True, "ep": 2}),
    ],
)
def test_a_wrappers_adapter_loads_in_peft_and_here(model_type, flags, tiny_model, dataset, tmp_path):
    folder = save_wrapper(tmp_path / "source", model_type, tiny_model)
    result = run(make_config("sft", folder, dataset("sft"), **LORA | flags), tmp_path)
    assert np.abs(result.after - result.before).max() > 0.01
    adapted = PeftModel.from_pretrained(load_wrapper(folder), tmp_path / "adapter").eval()
    assert not [name for name, _ in adapted.named_parameters() if "lora" in name and "language_model" not in name]
    for model in (adapted, load_wrapper(tmp_path / "model")):
        oracle.assert_gives(model, result.steps[0], result.after)
    again = run(make_config("sft", folder, dataset("sft"), adapters=[str(tmp_path / "adapter")], train_iters=1))
    np.testing.assert_allclose(again.before, result.after, rtol=0, atol=2e-5)


def test_a_wrapper_becomes_a_reward_model_only_where_transformers_can_load_one(tiny_model, dataset, tmp_path):
    with pytest.raises(ConfigError, match="no sequence classifier of model_type 'mistral3'"):
        Setup.prepare(make_config("rm", save_wrapper(tmp_path / "mistral", "mistral3", tiny_model), dataset("dpo")), 1)
    folder = save_wrapper(tmp_path / "gemma", "gemma3", tiny_model)
    saved = checkpoints.run(checkpoints.resumable("rm", folder, dataset("dpo"), tmp_path / "run", train_iters=2))
    model = load_wrapper(saved / "checkpoint-2", AutoModelForSequenceClassification)
    assert torch.equal(model.score.weight, loaded(ModelSource.find(str(saved), "--reward_model"))["score.weight"])


def test_shards_alone_resume_elsewhere_and_export_the_sources_form(tiny_model, dataset, tmp_path):
    folder = save_wrapper(tmp_path / "source", "qwen3_vl_moe", tiny_model)
    flags = {"lr": 0.0, "train_iters": 2, "save_safetensors": False}
    checkpoints.run(checkpoints.resumable("sft", folder, dataset("sft"), tmp_path / "run", ep=2, **flags), stop_after=1)
    checkpoints.run(checkpoints.resumable("sft", folder, dataset("sft"), tmp_path / "run", **flags))
    expected = {name: tensor.clone() for name, tensor in stored(folder).items()}
    shutil.rmtree(folder)
    export(["--mcore_model", tmp_path / "run", "--to_hf", "--test_convert_precision"])
    assert_identical(stored(tmp_path / "run/checkpoint-2-hf"), expected)


def test_gpt_oss_trains_from_mxfp4(tiny_model, dataset, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(0)
    model = tiny_model("gpt_oss", intermediate_size=64)
    plain, packed = stored(model), stored(model)
    for name in [name for name in plain if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = packed.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    folder = republished(model, tmp_path / "mxfp4", packed, quantization_config={"quant_method": "mxfp4"})
    result = run(make_config("sft", folder, dataset("sft"), tp=2, sp=True, ep=2, **LORA), tmp_path)
    base = oracle.load(republished(model, tmp_path / "plain", plain))
    oracle.assert_gives(base, result.steps[0], result.before)
    for trained in (oracle.load(tmp_path / "model"), PeftModel.from_pretrained(base, tmp_path / "adapter").eval()):
        oracle.assert_gives(trained, result.steps[0], result.after)


def test_an_export_keeps_kimis_config_and_its_routers_bias_and_an_adapters_rope(tiny_model, dataset, tmp_path):
    model = tiny_model("deepseek_v3")
    folder = republished(model, tmp_path / "kimi", stored(model), model_type="kimi_k2")
    flags = {"tuner_type": "lora", "train_iters": 2, "rope_scaling": '{"type": "linear", "factor": 2}'}
    checkpoints.run(checkpoints.resumable("sft", folder, dataset("sft"), tmp_path / "run", **flags))
    export(["--adapters", tmp_path / "run", "--torch_dtype", "bfloat16", "--output_dir", tmp_path / "merged"])
    config = json.loads((tmp_path / "merged/config.json").read_text())
    assert (config["model_type"], config["rope_parameters"]["rope_type"]) == ("kimi_k2", "linear")
    wide = {name: tensor for name, tensor in stored(tmp_path / "merged").items() if tensor.dtype != torch.bfloat16}
    assert wide
    assert_identical(wide, {name: each for name, each in stored(model).items() if "correction_bias" in name})


def test_an_fp8_model_trains_and_is_saved_dequantised(tiny_model, dataset, tmp_path):
    torch.manual_seed(0)
    plain = stored(tiny_model("qwen3_moe")) | {"mtp.layers.0.up_proj.weight": torch.randn(16, 32)}
    quantised = dict(plain)
    for name in [name for name in plain if name.endswith("_proj.weight")]:
        scales = 1e-2 * (1 + torch.rand([-(-size // 12) for size in plain[name].shape]))
        factors = torch.kron(scales, torch.ones(12, 12))[: len(plain[name]), : plain[name].shape[1]]
        quantised |= {name: (plain[name] / factors).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
        plain[name] = quantised[name].float() * factors
    keys = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [12, 12]}}
    folder = republished(tiny_model("qwen3_moe"), tmp_path / "fp8", quantised, **keys)
    run(make_config("sft", folder, dataset("sft"), train_iters=1, lr=0.0, tp=2, sp=True, etp=2), tmp_path)
    assert_identical(stored(tmp_path / "model"), plain)
    assert "quantization_config" not in (tmp_path / "model/config.json").read_text()


@pytest.mark.parametrize("replaced", [False, True])
def test_the_processors_template_does_not_hide_a_trained_one(replaced, tiny_model, dataset, tmp_path):
    folder = save_wrapper(tmp_path / "source", "gemma3", tiny_model)
    (folder / "chat_template.json").write_text('{"chat_template": "for images"}')
    (tmp_path / "other.jinja").write_text("{# other #}" + (folder / "chat_template.jinja").read_text())
    flags = {"chat_template": str(tmp_path / "other.jinja")} if replaced else {}
    run(make_config("sft", folder, dataset("sft"), train_iters=1, **flags), tmp_path)
    template = ProcessorMixin.get_processor_dict(tmp_path / "model")[0]["chat_template"]
    assert template == ((tmp_path / "other.jinja").read_text() if replaced else "for images")


def test_an_export_checks_a_file_that_holds_only_untrained_tensors(tiny_model, tmp_path):
    folder, extra = shutil.copytree(tiny_model(), tmp_path / "source"), {"mtp.norm.weight": torch.ones(4)}
    files = dict.fromkeys(stored(folder), "model.safetensors") | dict.fromkeys(extra, "mtp.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    save_file(extra, folder / "mtp.safetensors")
    seal(folder, {})
    save_file({"mtp.norm.weight": torch.zeros(4)}, folder / "mtp.safetensors")
    ((status, output),) = run_ranks(
        1, export_on_rank, [["--model", folder, "--to_hf", "--output_dir", tmp_path / "out"]]
    )[0]
    assert status == 2
    assert "mtp.safetensors has changed since it was written" in " ".join(output.split())
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("flags", [{}, LORA | {"target_modules": ["in_proj"], "modules_to_save": ["lm_head"]}])
def test_zambas_shared_layers_stay_tied_when_its_ends_part(flags, dataset, tmp_path):
    """`tie_word_embeddings` also ties its attention layers, of which a file holds only the first."""
    keys = {"layers_block_type": ["linear_attention", "hybrid"] * 2, "mamba_d_state": 4, "num_key_value_heads": 4}
    folder = save_tiny_model(tmp_path / "source", "zamba", **keys)
    result = run(make_config("sft", folder, dataset("sft"), **{"train_iters": 1} | flags), tmp_path)
    saved = load_wrapper(tmp_path / "model", AutoModelForCausalLM).eval()
    assert saved.config.tie_word_embeddings
    assert stored(tmp_path / "model").keys() == stored(folder).keys() | ({"lm_head.weight"} if flags else set())
    assert torch.equal(saved.lm_head.weight, saved.get_input_embeddings().weight) == (not flags)
    oracle.assert_gives(saved, result.steps[0], result.after)

"""`megatron export`, and checkpoints as transformers reads them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from swift_megatron.cli.main import main
from swift_megatron.models.families import FAMILIES
from tests.checkpoint.readers import export_on_rank
from tests.checkpoint.support import SMALL, assert_identical, hf_tensors, names, resumable, run
from tests.support.models import FAMILY_OPTIONS
from tests.support.ranks import run_ranks

slow = pytest.mark.slow
TOKENS = torch.randint(250, (1, 300), generator=torch.Generator().manual_seed(0))


def export(*commands):
    outcomes = run_ranks(1, export_on_rank, commands)[0]
    assert [status for status, _ in outcomes] == [0] * len(commands), outcomes
    return [output for _, output in outcomes]


def logits(model):
    model = model if isinstance(model, torch.nn.Module) else AutoModelForCausalLM.from_pretrained(model)
    with torch.no_grad():
        return model.eval()(TOKENS).logits


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        pytest.param(family, layout, marks=[slow] * ((family, name) not in {("qwen2", "tp2pp2"), ("mixtral", "ep2")}))
        for family in FAMILIES
        for name, layout in {"tp2pp2": {"tp": 2, "sp": True, "pp": 2}, "ep2": {"ep": 2}}.items()
        if name != "ep2" or family == "mixtral" or "moe" in family
    ],
    ids=str,
)
@pytest.mark.medium
def test_to_megatron_and_back_through_a_layout_keeps_every_bit(tiny_model, dataset, tmp_path, family, layout):
    # The other configs list their layers' types.
    original = tiny_model(family, **SMALL if family in FAMILY_OPTIONS else {})
    export(["--model", original, "--to_mcore", "--output_dir", tmp_path / "mcore"])
    flags = {"mcore_model": str(tmp_path / "mcore"), "lr": 0.0, "train_iters": 1, "save_safetensors": False}
    run(resumable("sft", tmp_path / "mcore", dataset("sft", 20), tmp_path / "run", **flags | layout))
    assert not list(tmp_path.rglob("*.safetensors"))
    export(["--mcore_model", tmp_path / "run", "--to_hf", "true"])
    assert_identical(hf_tensors(tmp_path / "run/checkpoint-1-hf"), hf_tensors(original))


@pytest.mark.parametrize("rope_key", ["rope_parameters", "rope_scaling"])
def test_rope_dtype_template_and_generation_config_survive(model, tmp_path, rope_key):
    source = tmp_path / "model"
    shutil.copytree(model, source)
    save_file({k: v.bfloat16() for k, v in hf_tensors(model).items()}, source / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    del config["rope_parameters"]
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    config |= {rope_key: rope | {"original_max_position_embeddings": 32}, "dtype": "bfloat16"}
    (config if rope_key == "rope_scaling" else config[rope_key])["rope_theta"] = 5000.0
    (source / "config.json").write_text(json.dumps(config))
    GenerationConfig(eos_token_id=[0, 2], do_sample=True, temperature=0.3).save_pretrained(source)

    outputs = export(
        ["--model", source, "--to_mcore", "true", "--test_convert_precision", "true"],
        ["--mcore_model", f"{source}-mcore", "--to_hf", "--output_dir", tmp_path / "back", "--test_convert_precision"],
    )
    assert all("Megatron and transformers differ by" in output for output in outputs)
    back = AutoModelForCausalLM.from_pretrained(tmp_path / "back")
    assert (back.dtype, back.config.max_position_embeddings) == (torch.bfloat16, 512)
    assert (back.generation_config.eos_token_id, back.generation_config.temperature) == ([0, 2], 0.3)
    assert torch.equal(logits(back), logits(source))
    templates = [AutoTokenizer.from_pretrained(folder).chat_template for folder in (tmp_path / "back", source)]
    assert templates[0] and templates[0] == templates[1]


@pytest.mark.medium
def test_lora_on_a_tied_head_merges_as_peft_runs_it(model, dataset, tmp_path):
    from peft import PeftModel

    flags = {"tuner_type": "lora", "target_modules": ["all-linear", "lm_head"], "lr": 1e-2, "merge_lora": True}
    adapter = run(resumable("sft", model, dataset("sft", 20), tmp_path, train_iters=3, tp=2, **flags)) / "checkpoint-3"
    export(
        ["--adapters", adapter, "--merge_lora", "true", "--output_dir", tmp_path / "merged"],
        ["--adapters", adapter, "--to_mcore"],
        ["--mcore_adapter", f"{adapter}-mcore", "--to_hf", "--merge_lora", "false", "--output_dir", tmp_path / "peft"],
        ["--adapters", adapter, "--to_mcore", "--merge_lora", "--output_dir", tmp_path / "shards"],
        ["--mcore_model", tmp_path / "shards", "--to_hf"],
    )
    assert_identical(hf_tensors(tmp_path / "peft"), hf_tensors(adapter))
    for other in ("checkpoint-3-merged", "shards-hf"):
        assert_identical(hf_tensors(tmp_path / other), hf_tensors(tmp_path / "merged"))
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    expected = logits(PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model), str(adapter)))
    assert not merged.config.tie_word_embeddings
    assert (expected - logits(model)).abs().max() > 0.1
    torch.testing.assert_close(logits(merged), expected, rtol=1e-4, atol=1e-4)


@slow
def test_a_reward_adapter_exports_with_its_head(model, dataset, tmp_path):
    folder = run(resumable("rm", model, dataset("rm", 20), tmp_path, train_iters=2, tuner_type="lora", merge_lora=True))
    export(
        ["--adapters", folder, "--to_hf", "--test_convert_precision"],
        ["--adapters", folder, "--to_mcore", "--test_convert_precision"],
    )
    assert_identical(hf_tensors(folder / "checkpoint-2-hf"), hf_tensors(folder / "checkpoint-2-merged"))


def test_a_checkpoint_loads_in_transformers_as_it_is(unbroken):
    loaded, report = AutoModelForCausalLM.from_pretrained(unbroken / "checkpoint-6", output_loading_info=True)
    assert not any(report.values())
    assert torch.equal(loaded.model.norm.weight, hf_tensors(unbroken / "checkpoint-6")["model.norm.weight"])


def test_exist_ok_replaces_the_model_and_keeps_other_files(model, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    (tmp_path / "model.safetensors.index.json").write_text("{}")
    words = ["--model", model, "--to_hf", "--output_dir", tmp_path]
    assert main(["export", *map(str, words)]) == 2
    export([*words, "--exist_ok", "true"])
    assert_identical(hf_tensors(tmp_path), hf_tensors(model))
    assert (tmp_path / "README.md").read_text() == "mine" and not (tmp_path / "model.safetensors.index.json").exists()


@pytest.mark.parametrize("change", ["missing", "unmapped"])
def test_a_missing_or_unmapped_tensor_is_an_error_and_nothing_is_written(model, tmp_path, change):
    source, tensors = shutil.copytree(model, tmp_path / "model"), hf_tensors(model)
    name = "model.norm.weight" if change == "missing" else "model.extra.weight"
    tensors.pop(name) if change == "missing" else tensors.update({name: torch.zeros(2)})
    save_file(tensors, source / "model.safetensors")
    ((status, output),) = run_ranks(1, export_on_rank, [["--model", source, "--to_mcore"]])[0]
    assert status == 2 and name in output and names(tmp_path) == ["model"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--model M", "one of --to_hf true and --to_mcore true"),
        ("--model M --to_hf --to_mcore", "one of --to_hf true and --to_mcore true"),
        ("--to_hf true", "nothing to export"),
        ("--model M --to_hf maybe", "invalid boolean value: 'maybe'"),
        ("--model M --to_hg true", "Did you mean --to_hf?"),
        ("--model M --merge_lora true", "needs an adapter"),
        ("--model M --to_hf --output_dir M --exist_ok", "is a source"),
    ],
)
def test_a_wrong_command_exits_2_with_one_message(model, capsys, words, message):
    assert main(["export", *(str(model) if word == "M" else word for word in words.split())]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_reward_model_without_a_classifier_in_transformers_cannot_be_compared(tiny_model, dataset, tmp_path):
    trained = run(resumable("rm", tiny_model("granite"), dataset("rm"), tmp_path / "run", train_iters=2))
    command = ["--model", str(trained / "checkpoint-2"), "--to_mcore", "true", "--output_dir", str(tmp_path / "out")]
    ((status, output),) = run_ranks(1, export_on_rank, [[*command, "--test_convert_precision", "true"]])[0]
    assert status == 2 and "no classifier of the type granite" in output
    assert not (tmp_path / "out").exists()

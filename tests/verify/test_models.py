"""`megatron verify` on each kind of model, and `megatron models`."""

import pytest
import torch
import torch.distributed as dist

from swift_megatron.cli.main import main
from swift_megatron.verify.survey_table import END, START
from tests.models.files.support import republished, stored
from tests.support.models import FAMILY_FILES
from tests.support.ranks import run_ranks
from tests.support.shrunken import save_shrunken
from tests.support.training import make_config
from tests.verify.support import assert_agrees, run_verify

slow = pytest.mark.slow
SMALL = {"global_batch_size": 2, "micro_batch_size": 2}
LORA = {"tuner_type": "lora"}


@slow
@pytest.mark.parametrize("family", FAMILY_FILES)
def test_a_cut_family_agrees(family, tiny_model, dataset):
    from swift_megatron.models.families import read_spec

    model = tiny_model(family)
    losses = {"moe_aux_loss_coeff": 0.1, "moe_z_loss_coeff": 0.01} if read_spec(model, "--model").experts else {}
    assert_agrees(run_verify(make_config("dpo", model, dataset("dpo"), **SMALL, **losses), steps=1, layers=3))


@slow
@pytest.mark.parametrize(
    ("model_type", "task", "layers", "flags"),
    [
        ("gemma3", "sft", 2, {}),
        ("gemma3", "rm", None, LORA),
        ("qwen3_5_moe", "dpo", None, LORA),
        ("gpt2", "sft", 2, {"pp": 2}),
        ("bloom", "rm", None, LORA),
        ("olmoe", "dpo", 3, {}),
        ("lfm2", "grpo", None, {"global_batch_size": 4}),
    ],
)
def test_wrappers_and_hosted_types_agree(model_type, task, layers, flags, dataset, tmp_path):
    model = save_shrunken(tmp_path, model_type, **{"resid_pdrop": 0.3} if model_type == "gpt2" else {})
    assert_agrees(run_verify(make_config(task, model, dataset(task), **SMALL | flags), layers=layers))


def _models_on_rank(words):
    status = main(["models", *map(str, words)])
    # The command ends the process group, and `run_ranks` closes with a barrier.
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return status


def survey(folder, *words):
    """The exit status, and the types in each row of the table."""
    page = folder / "models.md"
    page.write_text(f"Before\n{START}\nold\n{END}\nAfter\n")
    (status,) = run_ranks(1, _models_on_rank, [*words, "--write", page])
    text = page.read_text()
    assert text.startswith(f"Before\n{START}\nOf ") and text.endswith(f"|\n{END}\nAfter\n") and "old" not in text
    rows = [line.strip("| ").split(" | ") for line in text.splitlines() if line.endswith("` |")][1:]
    return status, {name.strip("`"): outcome for outcome, names in rows for name in names.split(", ")}


@slow
def test_the_survey_says_which_way_each_type_runs(tmp_path):
    status, outcomes = survey(tmp_path, "llama", "gemma3", "gpt2", "bloom", "mamba", "musicge?")
    assert status == 0 and outcomes["llama"] == outcomes["gemma3"] == "First-class"
    assert outcomes["gpt2"].endswith("shared prefixes") and outcomes["bloom"].endswith("one row at a time")
    assert outcomes["mamba"].startswith("Hosted") and outcomes["musicgen"].startswith("Refused: ")


@slow
def test_the_survey_exits_1_for_a_wrong_type(tmp_path):
    plugin = tmp_path / "family.py"
    plugin.write_text("import swift_megatron as sm\nsm.register_model_family('granite', sm.ModelFamily())\n")
    status, outcomes = survey(tmp_path, "granite", "--external_plugins", plugin)
    assert status == 1 and outcomes["granite"].startswith("Wrong: log-probs differ")


def test_a_page_without_marks_is_refused_before_anything_is_tried(tmp_path, capsys):
    (tmp_path / "page.md").write_text("No marks")
    assert main(["models", "--write", str(tmp_path / "page.md")]) == 2
    assert START in capsys.readouterr().err


@slow
def test_an_unknown_type_is_refused(capsys):
    assert main(["models", "lama"]) == 2
    assert "lama is no causal-LM type" in capsys.readouterr().err


@slow
def test_transformers_dequantises_fp8_weights_itself(tiny_model, dataset, tmp_path):
    torch.manual_seed(0)
    tensors = stored(tiny_model("qwen3_moe"))
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[f"{name}_scale_inv"] = 1e-2 * (1 + torch.rand([size // 8 for size in tensors[name].shape]))
        tensors[name] = (64 * tensors[name]).to(torch.float8_e4m3fn)
    quantisation = {"quant_method": "fp8", "weight_block_size": [8, 8]}
    model = republished(tiny_model("qwen3_moe"), tmp_path / "fp8", tensors, quantization_config=quantisation)
    assert_agrees(run_verify(make_config("sft", model, dataset("sft"), **SMALL), steps=1, layers=3))


@slow
def test_transformers_dequantises_mxfp4_weights_itself(tiny_model, dataset, tmp_path):
    torch.manual_seed(0)
    plain = tiny_model("gpt_oss", intermediate_size=64)
    tensors = stored(plain)
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
    model = republished(plain, tmp_path / "mxfp4", tensors, quantization_config={"quant_method": "mxfp4"})
    assert_agrees(run_verify(make_config("sft", model, dataset("sft"), **SMALL), steps=1))

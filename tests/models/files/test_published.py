"""Each published form gives the tensors that transformers loads from it, and is written back as it came."""

import json
import os
import pickle
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from swift_megatron.errors import ModelError
from swift_megatron.models.files import locate
from swift_megatron.models.files.conversions import Stacked
from swift_megatron.models.files.rope_scaling import RopeScaling
from swift_megatron.models.source import ModelSource
from tests.checkpoint.support import assert_identical
from tests.models.files.support import loaded, republished, save_wrapper, stored, written_back
from tests.models.support import changed

slow = pytest.mark.slow


def find(folder):
    return ModelSource.find(str(folder), "--model")


class OneTensor:
    def __init__(self, tensor):
        self.tensor, self.elements_read = tensor, 0

    def read(self, name, block):
        self.elements_read += self.tensor[block].numel()
        return self.tensor[block]


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.booleans(), st.booleans(), st.integers(0, 3), st.integers(1, 3), st.integers(0, 4))
def test_a_block_of_a_stacked_expert_is_read_without_the_rest(interleaved, transposed, row, rows, column):
    parts = [range(0, 12, 2), range(1, 12, 2)] if interleaved else [range(6), range(6, 12)]
    views = {f"{expert}.{at}": (expert, part, range(5)) for expert in range(3) for at, part in enumerate(parts)}
    tensors = dict(zip(views, torch.arange(180.0).view(6, 6, 5), strict=True))
    stack = Stacked("all", (3, 12, 5), views)
    stack = stack.transpose("all") if transposed else stack
    ((_, whole),) = stack.write(tensors.values())
    assert whole.shape == ((3, 5, 12) if transposed else (3, 12, 5))
    files, block = OneTensor(whole), (slice(row, row + rows), slice(column, 5))
    assert torch.equal(stack.read(files, "1.1", block), tensors["1.1"][block])
    assert files.elements_read <= (1 + interleaved) * tensors["1.1"][block].numel()


@slow
@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe"])
def test_fused_experts_are_the_single_ones(family, tiny_model, tmp_path):
    single = tiny_model(family)
    fused = republished(single, tmp_path / "fused", AutoModelForCausalLM.from_pretrained(single).state_dict())
    assert "model.layers.0.mlp.experts.gate_up_proj" in stored(fused)
    assert_identical(loaded(find(fused)), stored(single))
    assert_identical(written_back(find(fused)), stored(fused))


@slow
def test_experts_that_are_stored_transposed_are_saved_so(tiny_model, tmp_path):
    """As Qwen3-VL's are."""
    plain = save_wrapper(tmp_path / "plain", "qwen3_vl_moe", tiny_model, text={"moe_intermediate_size": 12})
    tensors = stored(plain)
    stacks = {name: tensor for name, tensor in tensors.items() if ".experts." in name}
    other = republished(plain, tmp_path / "other", tensors | {name: tensor.mT for name, tensor in stacks.items()})
    assert stacks
    assert_identical(loaded(find(other)), loaded(find(plain)))
    for folder in (plain, other):
        assert_identical(written_back(find(folder)), stored(folder))


@slow
@pytest.mark.parametrize("family", ["olmoe", "gpt_neox"])
def test_a_hosted_type_gets_what_transformers_converts_and_renames(family, tiny_model):
    folder = tiny_model(family, **{"num_experts": 12, "num_experts_per_tok": 2} if family == "olmoe" else {})
    source, expected = find(folder), AutoModelForCausalLM.from_pretrained(folder).state_dict()
    assert source.architecture.hosting
    assert_identical(loaded(source), expected)
    assert_identical(written_back(source), stored(folder))


@slow
def test_gpt2_lacks_its_prefix_and_holds_old_buffers(tiny_model, tmp_path):
    tensors = stored(tiny_model("gpt2"))
    bare = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    bare["h.0.attn.bias"] = torch.ones(1, 1, 8, 8, dtype=torch.bool).tril()
    source = find(
        republished(tiny_model("gpt2"), tmp_path / "old", bare | {"h.0.attn.masked_bias": torch.tensor(-1e4)})
    )
    linear = {name: tensor.T for name, tensor in tensors.items() if ".c_" in name and tensor.dim() == 2}
    assert_identical(loaded(source), tensors | linear)
    assert_identical(written_back(source), bare)


@slow
@pytest.mark.parametrize(
    ("name", "keys"), [("mtp.fc.weight", {}), ("model.layers.4.eh_proj.weight", {"num_nextn_predict_layers": 1})]
)
def test_multi_token_prediction_is_carried_in_its_own_dtype(name, keys, tiny_model, tmp_path):
    tensors = stored(tiny_model("qwen2")) | {name: torch.randn(3, 5).bfloat16()}
    source = find(republished(tiny_model("qwen2"), tmp_path / "model", tensors, **keys))
    shutil.rmtree(tmp_path / "model")
    assert_identical(dict(source.form.untrained_tensors(torch.float32)), {name: tensors[name]})


@slow
def test_untrained_tensors_that_were_written_over_are_not_saved(tiny_model, tmp_path):
    folder = republished(tiny_model(), tmp_path / "model", stored(tiny_model()) | {"mtp.norm.weight": torch.ones(4)})
    source = find(folder)
    with (folder / "model.safetensors").open("r+b") as file:
        file.truncate(100)
    with pytest.raises(ModelError, match="model.safetensors was overwritten"):
        list(source.form.untrained_tensors(torch.float32))


@slow
@pytest.mark.parametrize("name", ["vision_tower.extra.weight", "language_model.model.layers.0.mlp.up_proj.bias"])
def test_an_unknown_tensor_beside_a_tower_is_an_error(name, tiny_model, tmp_path):
    folder = save_wrapper(tmp_path / "plain", "gemma3", tiny_model)
    with pytest.raises(ModelError, match=f"holds the tensor {name}, which this model has no place for"):
        find(republished(folder, tmp_path / "extra", stored(folder) | {name: torch.ones(48)}))


def as_pickle(model, folder, content, **options):
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(content, folder / "pytorch_model.bin", **options)
    return folder


@pytest.mark.parametrize("archive", [True, False])
def test_a_bin_file_loads_in_either_of_torchs_formats(archive, tiny_model, tmp_path):
    tensors = stored(tiny_model())
    tied = tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}
    source = find(as_pickle(tiny_model(), tmp_path / "model", tied, _use_new_zipfile_serialization=archive))
    assert source.architecture.tied
    assert_identical(loaded(source), tied)


def test_sharded_bin_files_come_from_the_hub_only_without_safetensors(tiny_model, tmp_path, monkeypatch):
    tensors, asked = stored(tiny_model()), []
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    files = {name: f"pytorch_model-0000{index % 2 + 1}-of-00002.bin" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        torch.save({name: tensors[name] for name in files if files[name] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(str({"weight_map": files}).replace("'", '"'))
    monkeypatch.setattr(
        locate, "snapshot_download", lambda _, allow_patterns, **__: asked.extend(allow_patterns) or folder
    )
    find("owner/model")
    assert "pytorch_model*.bin" not in asked
    (folder / "model.safetensors").unlink()
    assert_identical(loaded(find("owner/model")), tensors)
    assert "pytorch_model*.bin" in asked


def test_every_file_that_an_index_lists_is_downloaded(tiny_model, tmp_path, monkeypatch):
    folder, asked = shutil.copytree(tiny_model(), tmp_path / "model"), []
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"mtp.fc.weight": "mtp.safetensors"}}')
    monkeypatch.setattr(
        locate, "snapshot_download", lambda _, allow_patterns, **__: asked.extend(allow_patterns) or folder
    )
    locate.find_model("owner/model", "--model")
    assert "mtp.safetensors" in asked


@slow
def test_qwen2_5_vl_has_its_text_keys_at_the_top(tiny_model, tmp_path):
    nested = save_wrapper(tmp_path / "nested", "qwen2_5_vl", tiny_model)
    keys = json.loads((nested / "config.json").read_text())["text_config"]
    del keys["model_type"], keys["rope_parameters"]
    keys |= {"rope_theta": 100.0, "rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]}}
    flat = changed(nested, tmp_path / "flat", drop=["text_config"], **keys)
    assert find(flat).architecture.layers == find(nested).architecture.layers
    assert_identical(loaded(find(flat)), loaded(find(nested)))
    scaled = ModelSource.find(str(flat), "--model", scaling=RopeScaling("yarn", 1024))
    assert scaled.architecture.hf_config.rope_parameters.items() >= {"rope_theta": 100.0, "factor": 2.0}.items()
    assert scaled.description.json("config.json")["rope_scaling"]["mrope_section"] == [2, 1, 1]


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_code_in_a_bin_file_never_runs(tiny_model, tmp_path):
    payload = Payload(tmp_path / "ran")
    with pytest.raises(ModelError, match="pytorch_model.bin is damaged, or holds objects"):
        find(as_pickle(tiny_model(), tmp_path / "model", stored(tiny_model()) | {"extra": payload}))
    assert not payload.path.exists()
    pickle.loads(pickle.dumps(payload))
    assert payload.path.exists()

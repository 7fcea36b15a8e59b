"""Adapters as PEFT saves them, with DoRA, patterns and stacked experts: its loss and gradients, and the way back."""

import dataclasses
import json
import re
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file, save_file

from swift_megatron.check.parameters import ModelParameters
from swift_megatron.engine.pipeline import evaluating
from swift_megatron.errors import ConfigError, ModelError
from swift_megatron.models.lora.adapter import REFUSED_OPTIONS
from swift_megatron.models.lora.dora import DoraFactors
from swift_megatron.models.lora.peft_names import file_name
from swift_megatron.parallel.layout import Layout
from swift_megatron.rollout.engines.built_in.sampler import BuiltInSampler
from swift_megatron.tasks.setup import Setup
from swift_megatron.training.resume import Origin
from tests.checkpoint import support as checkpoints
from tests.checkpoint.test_export import export, logits
from tests.families.test_hosted import TYPES
from tests.models import oracle
from tests.models.support import changed, reference_on_rank, run, run_on_rank
from tests.models.test_lora import assert_saved_as_trained, lora_config, peft_gradients
from tests.rollout.built_in.oracle import REQUESTS, WARM, assert_follows_training
from tests.support.models import save_tiny_model
from tests.support.ranks import run_ranks
from tests.support.training import assert_same_tensors, make_config, ranks_needed, start_trainer
from tests.verify.support import assert_agrees, run_verify

slow = pytest.mark.slow
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
LINEARS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
PATTERNS = {"rank_pattern": {"k_proj": 2, r"layers\.[12]\.mlp\..*": 5}, "alpha_pattern": {r"0\.self_attn.o_proj": 11}}
DORA = {"target_modules": [*LINEARS, "lm_head"], "use_dora": True, **PATTERNS}
EXPERTS = {
    "target_modules": ["q_proj"],
    "target_parameters": [*STACKS, "gate.weight"],
    "rank_pattern": {"2.mlp.experts.gate_up_proj": 2, "gate.weight": 1},
    "alpha_pattern": {"experts.down_proj": 7},
}
OVERLAP = {"overlap_grad_reduce": True, "overlap_param_gather": True}
CASES = {
    "dora-sp-pp": ("qwen2", DORA | {"bias": "all"}, {"tp": 2, "sp": True, "pp": 2}),
    "dora": ("llama", DORA | {"use_rslora": True}, {"recompute_granularity": "full"}),
    "dora-tp-cp": ("qwen2", DORA, {"tp": 2, "cp": 2, **OVERLAP}),
    "dora-fused": ("phi3", {"target_modules": "all-linear", "use_dora": True}, {"tp": 2}),
    "dora-beside-experts": ("qwen3_moe", {"target_modules": ["v_proj", "o_proj"], "use_dora": True}, {}),
    "experts-ep": ("qwen3_moe", EXPERTS, {"ep": 2, **OVERLAP}),
    "experts-etp": ("mixtral", EXPERTS | {"use_rslora": True}, {"etp": 2}),
    "experts-all-linear": ("qwen2_moe", {"target_modules": LINEARS}, {}),
    "experts-transposed": ("gpt_oss", {"target_modules": ["o_proj"], "target_parameters": STACKS}, {"ep": 2}),
    "experts-gate-up-alone": ("qwen3_moe", {"target_modules": [], "target_parameters": STACKS[:1]}, {}),
}


def save_from_peft(model, options, folder):
    torch.manual_seed(0)
    theirs = get_peft_model(oracle.load(model), LoraConfig(r=3, lora_alpha=5, **options))
    with torch.no_grad():
        for weight in filter(lambda each: each.requires_grad, theirs.parameters()):
            weight.add_(0.05 * torch.randn_like(weight))
    theirs.save_pretrained(folder)
    return theirs


def stored_gradients(theirs):
    """Under the names of PEFT's file."""
    gradients = {
        name: torch.zeros_like(each) if each.grad is None else each.grad for name, each in theirs.named_parameters()
    }
    stored = get_peft_model_state_dict(theirs, gradients, save_embedding_layers=False)
    return {name: each for name, each in stored.items() if not name.endswith("base_layer.weight")}


def as_stored(source, tensors):
    """Ours, stacked as in an adapter's file."""
    named = {file_name(name, source.lora_targets.adapted, source.architecture): each for name, each in tensors.items()}
    conversions = {id(each): each for each in map(source.adapter_conversions(), named)}.values()
    stored = (pair for each in conversions for pair in each.write(named[name] for name in each.names))
    return {name.replace("block_sparse_moe", "mlp"): each for name, each in stored}


def assert_trains_as_in_peft(case, tiny_model, dataset, folder, cuda=False):
    family, options, flags = case
    theirs = save_from_peft(tiny_model(family), options, folder / "theirs")
    config = lora_config(tiny_model(family), dataset, train_iters=2, adapters=[str(folder / "theirs")], **flags)
    source, result = Setup.prepare(config, ranks_needed(config)).source, run(config, folder, cuda=cuda)
    loss = -oracle.logprobs(theirs, result.steps[0]).mean()
    loss.backward()
    assert result.trace.lines[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    expected = stored_gradients(theirs)
    assert_same_tensors(as_stored(source, result.trace.gradients[0]), expected)
    assert_saved_as_trained(tiny_model(family), folder, result)

    again = Setup.prepare(config.replace(adapters=[str(folder / "adapter")]), ranks_needed(config)).source
    for name, spec in source.lora_targets.factors.items():
        assert again.lora_targets.factors[name] == pytest.approx(spec)
    (counted,) = ModelParameters(source).chunks(Layout(), 0)
    assert sum(each.elements for each in counted if each.trained) == sum(each.numel() for each in expected.values())


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=pytest.mark.medium if case in ("dora", "experts-ep") else slow) for case in CASES]
)
def test_an_adapter_trains_with_pefts_gradients_and_loads_there_again(case, tiny_model, dataset, tmp_path):
    assert_trains_as_in_peft(CASES[case], tiny_model, dataset, tmp_path)


@slow
@pytest.mark.parametrize(("family", "flags"), [("gpt2", {}), ("phi", {"tp": 2, "pp": 2})], ids=str)
def test_dora_on_a_hosted_model(family, flags, dataset, tmp_path):
    model = save_tiny_model(tmp_path / "base", family, **TYPES[family][0])
    options = {"target_modules": "all-linear", "use_dora": True}
    assert_trains_as_in_peft((family, options, flags), lambda _: model, dataset, tmp_path)


@slow
@pytest.mark.gpu
@pytest.mark.parametrize("case", ["dora", "experts-all-linear"])
def test_an_adapter_trains_with_pefts_gradients_on_cuda(case, tiny_model, dataset, tmp_path):
    assert_trains_as_in_peft(CASES[case], tiny_model, dataset, tmp_path, cuda=True)


def thinned(inputs, p=0.5, training=True, inplace=False):
    """A dropout whose mask depends on the values alone, so that PEFT and any layout drop the same ones."""
    return inputs * (inputs > 0) / (1 - p) if training and p else inputs


def run_thinned(config, folder):
    original, F.dropout = F.dropout, thinned
    try:
        return run_on_rank(config, folder)
    finally:
        F.dropout = original


@slow
@pytest.mark.parametrize("layout", [{"tp": 2}, {"tp": 2, "sp": True}], ids=str)
def test_a_new_dora_with_dropout_follows_peft(layout, tiny_model, dataset, tmp_path, monkeypatch):
    model, flags = tiny_model("qwen2"), {"target_modules": [*LINEARS, "lm_head"], "use_dora": True, "lora_dropout": 0.2}
    result = run_ranks(2, run_thinned, lora_config(model, dataset, **flags, **layout), tmp_path)[0]
    oracle.assert_gives(oracle.load(model), result.steps[0], result.before)
    monkeypatch.setattr(F, "dropout", thinned)
    for actual, expected in zip(result.trace.gradients, peft_gradients(model, flags, result), strict=True):
        assert_same_tensors(actual, {name.replace("vector.weight", "vector"): each for name, each in expected.items()})
    assert_saved_as_trained(model, tmp_path, result)


@slow
def test_a_new_dora_in_bf16_starts_as_its_reference_which_stays(tiny_model, dataset):
    flags = {"tuner_type": "lora", "use_dora": True, "torch_dtype": "bfloat16", "lr": 1e-2}
    config = make_config("dpo", tiny_model(), dataset("dpo"), **flags)
    trace, samples, reference, policy, copies = run_ranks(1, reference_on_rank, config)[0]
    assert trace.lines[0]["loss"] == pytest.approx(np.log(2), abs=1e-6)
    assert not copies and abs(policy - reference).max() > 0.1


@slow
@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", {"target_modules": ["all-linear", "lm_head"], "tp": 2, "sp": True}),
        ("deepseek_v3", {"target_modules": ["kv_b_proj", "kv_a_proj_with_mqa", "o_proj"]}),
    ],
    ids=str,
)
def test_the_sampler_follows_dora(family, flags, tiny_model, dataset):
    config = lora_config(tiny_model(family), dataset, use_dora=True, lr=0.02, **flags)
    assert_follows_training(config, [REQUESTS])


@slow
@pytest.mark.gpu
def test_kept_graphs_follow_dora(tiny_model, dataset):
    config = lora_config(tiny_model(), dataset, use_dora=True, lr=0.02)
    first, *later = assert_follows_training(config, [REQUESTS], cuda=True)
    assert first and not any(later)


def norms_taken_in_sampling(config):
    model = start_trainer(config).policy.model
    with evaluating(model.chunks), mock.patch.object(DoraFactors, "_norms", autospec=True) as norms:
        norms.side_effect = lambda factors: factors.magnitude.detach()
        BuiltInSampler(model, 5).generate(REQUESTS, WARM)
    return norms.call_count, len(model.lora_factors), any(each.holds_gain for each in model.lora_factors)


@pytest.mark.medium
def test_a_rollout_takes_each_of_doras_norms_once(tiny_model, dataset):
    calls, modules, held = run_ranks(1, norms_taken_in_sampling, lora_config(tiny_model(), dataset, use_dora=True))[0]
    assert calls == modules > 0 and not held


@slow
@pytest.mark.parametrize("case", ["dora", "experts-ep"])
def test_export_merges_an_adapter_and_keeps_it_through_shards(case, tiny_model, tmp_path):
    family, options, _ = CASES[case]
    model, adapter = tiny_model(family), tmp_path / "theirs"
    expected = logits(save_from_peft(model, options, adapter))
    base = ["--model", model]
    export(
        [*base, "--adapters", adapter, "--merge_lora", "true", "--output_dir", tmp_path / "merged"],
        [*base, "--adapters", adapter, "--to_mcore", "--output_dir", tmp_path / "shards"],
        [
            *base,
            "--mcore_adapter",
            tmp_path / "shards",
            "--to_hf",
            "--merge_lora",
            "false",
            "--output_dir",
            tmp_path / "back",
        ],
    )
    back = PeftModel.from_pretrained(oracle.load(model), str(tmp_path / "back"))
    for actual in (logits(tmp_path / "merged"), logits(back)):
        assert_same_tensors({"logits": actual}, {"logits": expected})
    assert (logits(model) - expected).norm() > 0.01 * expected.norm()


@slow
@pytest.mark.parametrize("case", ["dora", "experts-ep"])
def test_verify_agrees(case, tiny_model, dataset, tmp_path):
    family, options, _ = CASES[case]
    save_from_peft(tiny_model(family), options, tmp_path)
    assert_agrees(run_verify(make_config("dpo", tiny_model(family), dataset("dpo"), adapters=[str(tmp_path)])))


def as_an_earlier_release():
    prepare = Setup.prepare
    Setup.prepare = lambda config, world, **rest: prepare(config, world, **rest | {"gate_up_apart": True})
    describe = Origin._describe
    Origin._describe = lambda self: {key: value for key, value in describe(self).items() if key != "shares_a"}


@slow
@pytest.mark.parametrize(
    ("case", "release"), [("dora", None), ("experts-ep", None), ("experts-ep", as_an_earlier_release)]
)
def test_a_run_resumes_exactly(case, release, tiny_model, dataset, tmp_path):
    family, options, _ = CASES[case]
    save_from_peft(tiny_model(family), options, tmp_path / "theirs")

    def config(name):
        flags = {"tuner_type": "lora", "adapters": [str(tmp_path / "theirs")], "train_iters": 3}
        return checkpoints.resumable("sft", tiny_model(family), dataset("sft"), tmp_path / name, **flags)

    whole = checkpoints.run(config("whole"), prepare=release)
    checkpoints.run(config("parts"), stop_after=1, prepare=release)
    checkpoints.run(config("parts"), stop_after=2)
    parts = checkpoints.run(config("parts"))
    assert_same_tensors(*(load_file(each / "checkpoint-3/adapter_model.safetensors") for each in (parts, whole)), 0)


@slow
def test_the_shards_of_a_checkpoint_open_as_the_same_adapter(tiny_model, dataset, tmp_path):
    model = tiny_model("qwen3_moe")
    save_from_peft(model, EXPERTS, tmp_path / "theirs")
    flags = {"adapters": [str(tmp_path / "theirs")], "train_iters": 2, "save_safetensors": False}
    config = checkpoints.resumable("sft", model, dataset("sft"), tmp_path / "run", **flags)
    saved = checkpoints.run(config) / "checkpoint-2"
    first, second = (Setup.prepare(each, 1).source for each in (config, config.replace(adapters=[str(saved)])))
    assert first.lora_targets.shares_a and second.lora_targets == first.lora_targets


@slow
def test_our_own_stacked_adapter_opens_with_gate_and_up_apart(tiny_model, dataset, tmp_path):
    model = tiny_model("gpt_oss")
    result = run(lora_config(model, dataset, train_iters=2, use_rslora=True), tmp_path)
    assert_saved_as_trained(model, tmp_path, result)
    keys = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (keys["rank_pattern"], keys["alpha_pattern"]) == ({STACKS[0]: 8}, {STACKS[0]: 32})
    again = run(lora_config(model, dataset, train_iters=1, adapters=[str(tmp_path / "adapter")]))
    assert_same_tensors(again.trace.initial, result.trace.weights, 0)
    np.testing.assert_allclose(again.before, result.after, rtol=0, atol=2e-5)


def single_experts(model, folder, rank_pattern, **keys):
    """An adapter from before transformers stacked its experts. Returns each weight's update."""
    torch.manual_seed(0)
    tensors, updates = {}, {}
    for name, weight in load_file(model / "model.safetensors").items():
        if ".experts." in name:
            module = name.removesuffix(".weight")
            rank = next((rank for key, rank in rank_pattern.items() if re.search(f"{key}$", module)), 2)
            a, b = 0.1 * torch.randn(rank, weight.shape[1]), 0.1 * torch.randn(len(weight), rank)
            tensors |= {f"base_model.model.{module}.lora_A.weight": a, f"base_model.model.{module}.lora_B.weight": b}
            updates[name] = 4 / rank * b @ a
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    keys |= {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "rank_pattern": rank_pattern}
    (folder / "adapter_config.json").write_text(json.dumps(keys))
    return updates


@slow
def test_single_experts_with_ranks_of_their_own_load_and_are_saved_for_todays_peft(tiny_model, dataset, tmp_path):
    model, folder = tiny_model("mixtral"), tmp_path / "theirs"
    updates = single_experts(model, folder, {r"layers\.1\..*": 3, "w2": 1})
    result = run(lora_config(model, dataset, train_iters=2, adapters=[str(folder)]), tmp_path)
    merged = {name: each + updates.get(name, 0) for name, each in load_file(model / "model.safetensors").items()}
    save_file(merged, changed(model, tmp_path / "merged") / "model.safetensors")
    oracle.assert_gives(oracle.load(tmp_path / "merged"), result.steps[0], result.before)
    assert_saved_as_trained(model, tmp_path, result)


def test_what_peft_could_not_hold_for_experts_is_refused(tiny_model, dataset, tmp_path):
    model = tiny_model("mixtral")
    single_experts(model, tmp_path / "uneven", {r"experts\.1\.w2": 3})
    with pytest.raises(ModelError, match=r"experts.0.w2 and .*experts.1.w2 different ranks"):
        Setup.prepare(lora_config(model, dataset, adapters=[str(tmp_path / "uneven")]), 1)
    with pytest.raises(ConfigError, match="--use_dora would adapt .*experts.*--target_modules"):
        Setup.prepare(lora_config(model, dataset, use_dora=True), 1)


def test_every_field_of_pefts_config_is_read_refused_or_without_effect():
    read = "peft_type r lora_alpha lora_dropout bias use_rslora use_dora rank_pattern alpha_pattern target_parameters"
    read += " init_lora_weights task_type base_model_name_or_path"
    shown_by_tensors = (
        "target_modules exclude_modules modules_to_save layers_to_transform layers_pattern fan_in_fan_out"
    )
    for_refused_or_initial = "loftq_config eva_config corda_config astra_config lora_ga_config qalora_group_size"
    for_peft_alone = "auto_mapping peft_version revision inference_mode runtime_config megatron_config megatron_core"
    known = {*REFUSED_OPTIONS, *f"{read} {shown_by_tensors} {for_refused_or_initial} {for_peft_alone}".split()}
    assert {field.name for field in dataclasses.fields(LoraConfig)} <= known

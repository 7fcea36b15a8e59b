"""LoRA against PEFT: the same gradients, and adapters that load in both directions."""

import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load_file

from tests.models import oracle
from tests.models.support import run
from tests.support.training import assert_same_tensors, make_config

slow = pytest.mark.slow
PREFIX = "base_model.model."
LR = 1e-2
ENDS = ["embed_tokens", "lm_head"]
MLP = ["gate_proj", "up_proj", "down_proj"]


def lora_config(model, dataset, **flags):
    defaults = {"tuner_type": "lora", "lora_rank": 4, "lora_alpha": 8, "lr": LR, "micro_batch_size": 4}
    return make_config("sft", model, dataset("sft"), **defaults | flags)


def our_name(name):
    name = name.replace(".modules_to_save", "").replace(".default", "").replace(".base_layer", "")
    return name if ".lora_" in name else name.removeprefix(PREFIX)


def peft_gradients(folder, options, result):
    """Each step's, from our initial factors."""
    model = get_peft_model(oracle.load(folder), LoraConfig(r=4, lora_alpha=8, **options))
    factors = {name: tensor for name, tensor in result.trace.initial.items() if ".lora_" in name}
    set_peft_model_state_dict(model, get_peft_model_state_dict(model) | factors)
    trained = {our_name(name): weight for name, weight in model.named_parameters() if weight.requires_grad}
    groups = [{"params": [each], "weight_decay": 0.1 * (each.dim() > 1)} for each in trained.values()]
    optimizer = torch.optim.AdamW(groups, lr=LR, betas=(0.9, 0.95), eps=1e-4)
    for samples in result.steps:
        optimizer.zero_grad()
        (-oracle.logprobs(model, samples).mean()).backward()
        yield {name: weight.grad.clone() for name, weight in trained.items()}
        torch.nn.utils.clip_grad_norm_(trained.values(), 1.0)
        optimizer.step()


def assert_saved_as_trained(model, folder, result):
    assert abs(result.after - result.before).max() > 0.05
    oracle.assert_gives(
        PeftModel.from_pretrained(oracle.load(model), folder / "adapter"), result.steps[0], result.after
    )
    oracle.assert_gives(oracle.load(folder / "model"), result.steps[0], result.after)


DENSE = {
    "all-linear": ("llama", {"recompute_granularity": "full"}, {"target_modules": "all-linear"}),
    "bias-rslora-tp": (
        "qwen2",
        {"target_modules": ["q_proj", "v_proj", "linear_fc2"], "lora_bias": "all", "use_rslora": True, "tp": 2},
        {"target_modules": ["q_proj", "v_proj", "down_proj"], "bias": "all", "use_rslora": True},
    ),
    "tied-head-sp": (
        "llama",
        {"target_modules": ["lm_head", "o_proj", "up_proj"], "modules_to_save": ["norm"], "tp": 2, "sp": True},
        {"target_modules": ["lm_head", "o_proj", "up_proj"], "modules_to_save": ["model.norm"]},
    ),
    "gemma-sp": ("gemma3_text", {"tp": 2, "sp": True}, {"target_modules": "all-linear"}),
    "tied-head-tp": ("llama", {"target_modules": ["lm_head"], "tp": 2}, {"target_modules": ["lm_head"]}),
    "both-ends-pp": (
        "qwen3",
        {"modules_to_save": ["word_embeddings", "output_layer"], "pp": 2, "recompute_granularity": "full"},
        {"target_modules": "all-linear", "modules_to_save": ENDS},
    ),
    "one-end-and-a-linear": (
        "llama",
        {"target_modules": ["linear_fc1", "linear_fc2"], "modules_to_save": ["embed_tokens", "o_proj"]},
        {"target_modules": MLP, "modules_to_save": ["embed_tokens", "o_proj"]},
    ),
    "frozen-first-stage": (
        "llama",
        {"target_regex": r"decoder\.layers\.3\..*linear_qkv", "pp": 2},
        {"target_modules": r".*\.3\.self_attn\.[qkv]_proj"},
    ),
    "frozen-last-stage": (
        "mistral",
        {"target_regex": r".*\.0\.mlp\..*_proj", "pp": 2, "vpp": 2, "use_distributed_optimizer": False},
        {"target_modules": r".*\.0\.mlp\..*_proj"},
    ),
    "frozen-stage-overlap": (
        "llama",
        {"target_regex": r".*\.1\..*o_proj", "pp": 2, "overlap_grad_reduce": True, "overlap_param_gather": True},
        {"target_modules": r".*\.1\..*o_proj"},
    ),
}


def assert_matches_peft(case, tiny_model, dataset, folder, cuda=False):
    family, flags, options = DENSE[case]
    result = run(lora_config(tiny_model(family), dataset, **flags), folder, cuda=cuda)
    trace = result.trace
    for actual, expected in zip(trace.gradients, peft_gradients(tiny_model(family), options, result), strict=True):
        assert_same_tensors(actual, expected)
    changed = {name for name, tensor in trace.weights.items() if not torch.equal(tensor, trace.initial[name])}
    assert changed == trace.gradients[0].keys()
    assert_saved_as_trained(tiny_model(family), folder, result)


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=() if case == "all-linear" else slow) for case in DENSE],
)
def test_three_steps_match_peft_and_the_adapter_loads_there(case, tiny_model, dataset, tmp_path):
    assert_matches_peft(case, tiny_model, dataset, tmp_path)


@slow
@pytest.mark.gpu
def test_three_steps_match_peft_on_cuda(tiny_model, dataset, tmp_path):
    assert_matches_peft("all-linear", tiny_model, dataset, tmp_path, cuda=True)


EVERYTHING = {"target_modules": ["all-linear", "all-router"]}


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen2_moe", {**EVERYTHING, "use_rslora": True, "lora_dropout": 0.1}),
        pytest.param("mixtral", {**EVERYTHING, "etp": 2}, marks=slow),
        pytest.param("qwen3_moe", {**EVERYTHING, "tp": 2, "sp": True, "ep": 2}, marks=slow),
        pytest.param("qwen3_moe", {"target_modules": ["q_proj", "down_proj"]}, marks=slow),
        pytest.param("qwen2_moe", {"target_regex": r".*shared_expert\..*"}, marks=slow),
        pytest.param("qwen2_moe", {"target_regex": r".*\.2\.mlp\.(experts.*|gate)"}, marks=slow),
        pytest.param("mixtral", {"target_regex": r".*\.1\.block.*w\d", "modules_to_save": ["router"]}, marks=slow),
    ],
)
@pytest.mark.medium
def test_an_adapter_of_experts_loads_in_peft_and_here_with_exact_gradients(
    family, flags, tiny_model, dataset, tmp_path
):
    model = tiny_model(family)
    result = run(lora_config(model, dataset, train_iters=2, **flags), tmp_path)
    assert_saved_as_trained(model, tmp_path, result)

    # PEFT would train a stacked expert's B in full, so the oracle is the chain rule through the merged model.
    layout = {name: size for name, size in flags.items() if name in ("tp", "sp", "ep", "etp")}
    again = run(lora_config(model, dataset, train_iters=1, adapters=[str(tmp_path / "adapter")], **layout))
    merged = oracle.load(tmp_path / "model")
    (-oracle.logprobs(merged, again.steps[0]).mean()).backward()
    whole, factors, expected = oracle.gradients(merged), result.trace.weights, {}
    scale = 8 / 4**0.5 if flags.get("use_rslora") else 8 / 4
    for name in result.trace.gradients[0]:
        if name.endswith("lora_A.weight"):
            partner, grad = name.replace("lora_A", "lora_B"), whole[name.removeprefix(PREFIX).replace(".lora_A", "")]
            expected |= {name: scale * factors[partner].t() @ grad, partner: scale * grad @ factors[name].t()}
        elif not name.startswith(PREFIX):
            expected[name] = whole[name]
    assert_same_tensors(again.trace.gradients[0], expected)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2", {"target_modules": ["k_proj", *MLP], "layers_to_transform": [1, 2], "bias": "all"}),
        pytest.param("llama", {"target_modules": ["lm_head", "q_proj"], "use_rslora": True}, marks=slow),
        pytest.param("qwen3", {"target_modules": "all-linear", "modules_to_save": ENDS}, marks=slow),
        pytest.param("mixtral", {"target_modules": ["q_proj", "o_proj"]}, marks=slow),
    ],
)
def test_an_adapter_from_peft_loads_whatever_the_flags_say(family, options, tiny_model, dataset, tmp_path):
    torch.manual_seed(0)
    theirs = get_peft_model(oracle.load(tiny_model(family)), LoraConfig(r=3, lora_alpha=5, **options))
    with torch.no_grad():
        for weight in filter(lambda each: each.requires_grad, theirs.parameters()):
            weight.add_(0.05 * torch.randn_like(weight))
    theirs.save_pretrained(tmp_path / "theirs")
    config = lora_config(tiny_model(family), dataset, train_iters=1, adapters=[str(tmp_path / "theirs")], lora_rank=16)
    result = run(config, tmp_path)
    oracle.assert_gives(theirs, result.steps[0], result.before)
    assert_saved_as_trained(tiny_model(family), tmp_path, result)


def test_fp32_adapters_train_beside_bf16_weights(tiny_model, dataset, tmp_path):
    flags = {"torch_dtype": "bfloat16", "lora_dtype": "float32", "modules_to_save": ["norm"], "lora_dropout": 0.1}
    result = run(lora_config(tiny_model(), dataset, train_iters=2, **flags), tmp_path)
    saved = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    assert {(".lora_" in name, tensor.dtype) for name, tensor in saved.items()} == {
        (True, torch.float32),
        (False, torch.bfloat16),
    }
    assert result.after.mean() > result.before.mean()
    config = json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())
    assert config["target_modules"] == sorted([*MLP, "q_proj", "k_proj", "v_proj", "o_proj"])
    assert config["lora_dropout"] == 0.1


@pytest.mark.parametrize(
    "layout", [{}, pytest.param({"tp": 2}, marks=slow), pytest.param({"tp": 2, "sp": True}, marks=slow)], ids=str
)
def test_recompute_repeats_the_dropout_of_the_first_pass(layout, tiny_model, dataset):
    def gradients(**flags):
        config = lora_config(tiny_model(), dataset, train_iters=2, micro_batch_size=8, **layout, **flags)
        return run(config).trace.gradients[-1]

    dropped = gradients(lora_dropout=0.3)
    assert_same_tensors(gradients(lora_dropout=0.3, recompute_granularity="full"), dropped, 1e-6)
    with pytest.raises(AssertionError):
        assert_same_tensors(gradients(), dropped, 0.1)


def test_initial_factors_follow_the_seed_and_fill_pefts_range(tiny_model, dataset):
    first, second = (run(lora_config(tiny_model(), dataset, train_iters=1, seed=seed)).trace.initial for seed in (1, 2))
    factors = [name for name in first if name.endswith("lora_A.weight")]
    assert len({float(each[name][0, 0]) for each in (first, second) for name in factors}) == 2 * 7 * 4
    assert all(0.9 < first[name].abs().max() * first[name].shape[1] ** 0.5 <= 1 for name in factors)

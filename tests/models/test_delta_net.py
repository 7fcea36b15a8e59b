"""What the families with gated delta nets need beyond the checks that every family gets."""

import dataclasses

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from swift_megatron.check.plan import Plan
from swift_megatron.errors import ConfigError
from swift_megatron.models.activations import Activations
from swift_megatron.models.families import FAMILIES
from swift_megatron.models.layers.attention import ForwardPass
from swift_megatron.models.options import UnsupportedOption
from swift_megatron.models.weights.mapping import modules
from swift_megatron.ops.attention import PackedAttention
from swift_megatron.ops.packing import Segment, lay_out
from swift_megatron.parallel.layout import Layout
from swift_megatron.rollout.engines.built_in.state_cache import StateCache
from swift_megatron.types import Completion, Sample
from tests.check.measure import held_on_rank
from tests.families import checks
from tests.models import oracle
from tests.models.support import changed, run_on_rank
from tests.ops.recurrent import fla_stand_in
from tests.rollout.built_in.built_in_ranks import generate_on_rank, load_model
from tests.rollout.built_in.oracle import REQUESTS, WARM
from tests.support.ranks import run_ranks
from tests.support.training import make_config

slow = pytest.mark.slow


@slow
@pytest.mark.parametrize("model_type", ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"])
def test_at_published_sizes_the_parameters_are_as_many_as_in_transformers(model_type):
    config = AutoConfig.for_model(model_type, num_hidden_layers=4)
    with torch.device("meta"):
        expected = AutoModelForCausalLM.from_config(config).num_parameters()
    assert (
        sum(np.prod(shape) for each in modules(FAMILIES[model_type](config)) for shape in each.tensors.values())
        == expected
    )


@pytest.mark.parametrize(
    "keys", [{"hidden_act": "gelu"}, {"linear_num_value_heads": 24}, {"layer_types": ["linear_attention"] * 4}], ids=str
)
def test_what_cannot_be_obeyed_is_named(keys):
    with pytest.raises(UnsupportedOption, match=next(iter(keys))):
        FAMILIES["qwen3_5_text"](AutoConfig.for_model("qwen3_5_text", num_hidden_layers=4, **keys))


def test_tp_must_divide_the_key_heads():
    spec = FAMILIES["qwen3_5_text"](AutoConfig.for_model("qwen3_5_text", linear_num_key_heads=2))
    with pytest.raises(ConfigError, match="2 linear-attention key heads. Use 1, 2"):
        spec.check_layout(Layout(4, tp=4))


@slow
@pytest.mark.parametrize(
    "flags",
    [
        {"pp": 2, "vpp": 2, "dp": 2, "overlap_grad_reduce": True, "overlap_param_gather": True},
        {"tp": 2, "sp": True, "cp": 2, "cp_comm_type": "a2a"},
    ],
    ids=str,
)
def test_more_layouts_equal_transformers(tiny_model, dataset, tmp_path, flags):
    checks.assert_equals_transformers(tiny_model("qwen3_5_text"), dataset, tmp_path, **flags)


def sizes_on_rank(config):
    """What a run holds; the bytes that one delta net saves for each token; and those of one text's states."""
    [held], model, tokens = held_on_rank([config]), load_model(config), 256
    layer = model.chunks[0].decoder.layers[0].self_attention.requires_grad_()
    forward_pass = ForwardPass(PackedAttention(lay_out([Segment(tokens)]), model.topology.device), {})
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        hidden = torch.randn(tokens, 1, model.architecture.hidden_size, dtype=model.dtype, requires_grad=True)
        _graph = layer(hidden, forward_pass)
    for parameter in layer.parameters():
        saved.pop(parameter.untyped_storage().data_ptr(), None)
    return held, sum(saved.values()) / tokens, StateCache(model, 1).nbytes


@slow
def test_check_plans_what_a_run_holds_saves_and_caches(tiny_model, dataset):
    folder = tiny_model("qwen3_5_text", linear_key_head_dim=128, linear_value_head_dim=128, linear_num_key_heads=2)
    config = make_config("sft", folder, dataset("sft"), tp=2, torch_dtype="bfloat16")
    (held, saved, cached), _ = run_ranks(2, sizes_on_rank, config)
    plan = Plan.of(config, 2, on_gpu=False)
    [planned], source = plan.memory.stages(config, plan.layout), plan.memory.models.policy
    assert all(getattr(planned, key) == held[key] for key in ("weights", "gradients", "optimizer"))
    block, settings = source.architecture.layers[0].self_attention, Activations(source, config, plan.layout, 2, False)
    assert 2 * block.saved_activations(settings._settings) == pytest.approx(saved, rel=0.1)
    assert 3 * block.state().nbytes(2, 2) == cached


def train_and_sample_with_the_kernel(config):
    with fla_stand_in.installed() as kernel:
        result = run_on_rank(config)
        in_training = kernel.call_count
        [groups] = generate_on_rank(config, [(REQUESTS, dataclasses.replace(WARM, temperature=1.0, eos_ids=(3,)), 5)])
    assert 0 < in_training < kernel.call_count
    return result, groups


@slow
@pytest.mark.gpu
def test_a_bfloat16_checkpoint_with_some_float32_tensors_trains_and_samples_on_cuda(tiny_model, dataset, tmp_path):
    folder = changed(tiny_model("qwen3_5_text"), tmp_path / "m", dtype="bfloat16")
    tensors = load_file(folder / "model.safetensors")
    rounded = {name: each.bfloat16() for name, each in tensors.items() if not name.endswith(("A_log", "n.norm.weight"))}
    save_file(tensors | rounded, folder / "model.safetensors", {"format": "pt"})
    config = make_config("dpo", folder, dataset("dpo"), torch_dtype="bfloat16", train_iters=1, micro_batch_size=4)
    [(result, groups)] = run_ranks(1, train_and_sample_with_the_kernel, config, cuda=True)
    assert np.isfinite(result.after).all() and np.abs(result.after - result.before).max() > 0.01
    pairs = [(request, each) for request, group in zip(REQUESTS, groups, strict=True) for each in group]
    sampled = [
        Sample(0, request.prompt, (Completion(each.tokens, np.ones(len(each.tokens))),)) for request, each in pairs
    ]
    # A head's output can be tiny before its norm, so single tokens stray far in bfloat16, in transformers too.
    exact, half = oracle.load(folder).requires_grad_(False), oracle.load(folder).requires_grad_(False).bfloat16()
    for samples, ours in (result.steps[0], result.before), (sampled, np.concatenate([e.logprobs for _, e in pairs])):
        expected, theirs = (oracle.logprobs(model, samples).numpy() for model in (exact, half))
        assert np.abs(ours - expected).mean() < 1.5 * np.abs(theirs - expected).mean()

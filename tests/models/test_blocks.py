"""Everything follows from a family's blocks, layer by layer, whatever tensors they hold."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from swift_megatron.check.plan import Plan
from swift_megatron.models.families import FAMILIES
from tests.check.measure import held_on_rank
from tests.checkpoint import support as checkpoints
from tests.models import oracle, unusual_family
from tests.models.support import run_on_rank
from tests.models.unusual_family import EXTRA_SHAPES, OTHER_SIZES, extra_arithmetic, register, with_family
from tests.rollout.built_in.built_in_ranks import generate_on_rank
from tests.rollout.built_in.oracle import JOBS, REQUESTS
from tests.support.ranks import run_ranks
from tests.support.training import assert_same_tensors, make_config, ranks_needed

slow = pytest.mark.slow
SHIFT = "model.norm.shift"


@pytest.fixture
def unusual(tiny_model, tmp_path):
    """The model's folder, and the same model made of transformers' modules."""
    source = tiny_model(num_hidden_layers=2, tie_word_embeddings=False)
    model, folder = oracle.load(source), shutil.copytree(source, tmp_path / "source")
    model.model.layers[1] = oracle.load(tiny_model(num_hidden_layers=2, **OTHER_SIZES)).model.layers[1]
    other = oracle.load(tiny_model(num_hidden_layers=2, **OTHER_SIZES)).model.rotary_emb

    def own_angles(_, inputs, options):
        return inputs, options | {"position_embeddings": other(inputs[0], options["position_ids"])}

    model.model.layers[1].register_forward_pre_hook(own_angles, with_kwargs=True)
    norm, generator = model.model.norm, torch.Generator().manual_seed(0)
    factor, kernel, shift = (torch.rand(shape, generator=generator) for shape in EXTRA_SHAPES.values())
    norm.factor, norm.kernel, norm.shift = nn.Parameter(factor), nn.Parameter(kernel), nn.Buffer(shift)
    norm.register_forward_hook(lambda module, _, normed: extra_arithmetic(normed, module))
    save_file(model.state_dict(), folder / "model.safetensors", {"format": "pt"})
    return folder, model


@pytest.mark.parametrize(
    ("layout", "cuda"),
    [
        ({}, False),
        pytest.param({"tp": 2, "pp": 2}, False, marks=slow),
        pytest.param({}, True, marks=[slow, pytest.mark.gpu]),
    ],
    ids=str,
)
def test_every_tensor_is_loaded_trained_and_saved(layout, cuda, unusual, dataset, tmp_path):
    folder, expected = unusual
    config = make_config("sft", folder, dataset("sft"), train_iters=1, micro_batch_size=4, **layout)
    result = run_ranks(ranks_needed(config), with_family, run_on_rank, config, tmp_path, cuda=cuda)[0]
    oracle.assert_gives(expected, result.steps[0], result.before)
    (-oracle.logprobs(expected, result.steps[0]).mean()).backward()
    assert_same_tensors(result.trace.gradients[0], oracle.gradients(expected))
    saved = checkpoints.hf_tensors(tmp_path / "model")
    assert torch.equal(saved[SHIFT], expected.model.norm.shift)
    expected.load_state_dict(saved)
    oracle.assert_gives(expected, result.steps[0], result.after)


@slow
def test_a_checkpoint_holds_buffers_and_optimizer_state_of_any_shape(unusual, dataset, tmp_path):
    folder, expected = unusual
    whole, broken = (checkpoints.resumable("sft", folder, dataset("sft"), tmp_path / name) for name in "ab")
    checkpoints.run(whole, dp=2, prepare=register)
    for stop_after in (2, None):
        checkpoints.run(broken, stop_after, dp=2, prepare=register)
    checkpoints.assert_same_checkpoint(tmp_path / "b/checkpoint-6", tmp_path / "a/checkpoint-6")
    stored = checkpoints.stored_tensors(tmp_path / "b/checkpoint-6")
    assert torch.equal(stored[f"policy/weights/{SHIFT}"], expected.model.norm.shift)
    assert all(stored[f"policy/exp_avg_sq/model.norm.{name}"].min() > 0 for name in ("factor", "kernel"))


@slow
@pytest.mark.parametrize(("tp", "cuda"), [(2, False), pytest.param(1, True, marks=pytest.mark.gpu)])
@torch.no_grad()
def test_each_layer_has_a_kv_cache_of_its_own_shape(tp, cuda, unusual):
    folder, expected = unusual
    config = make_config("sft", folder, "unused", tp=tp)
    [groups] = run_ranks(tp, with_family, generate_on_rank, config, JOBS[:1], cuda=cuda)[0]
    for request, group in zip(REQUESTS, groups, strict=True):
        for completion in group:
            ids, start = torch.tensor(np.concatenate([request.prompt, completion.tokens])).long(), len(request.prompt)
            logprobs = (expected(ids[None]).logits[0, start - 1 : -1] / JOBS[0][1].temperature).log_softmax(-1)
            np.testing.assert_allclose(completion.logprobs, logprobs.gather(1, ids[start:, None])[:, 0], atol=1e-4)


@slow
def test_check_plans_the_state_that_a_run_holds(unusual, dataset, monkeypatch):
    monkeypatch.setitem(FAMILIES, "llama", unusual_family.describe)
    config = make_config("sft", unusual[0], dataset("sft"), tp=2)
    plan = Plan.of(config, 2, on_gpu=False)
    [real], _ = run_ranks(2, with_family, held_on_rank, [config])
    [planned] = plan.memory.stages(config, plan.layout)
    assert (planned.gradients, planned.optimizer) == (real["gradients"], real["optimizer"])


def test_describing_a_model_loads_no_torch(tiny_model):
    script = """
import json, sys, types
from swift_megatron.models.families import describe
spec = describe(types.SimpleNamespace(**json.load(open(sys.argv[1]))))
assert list(spec.weights()) and spec.layer_flops and spec.layers[0].cache() and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, tiny_model("mixtral") / "config.json"], check=True)

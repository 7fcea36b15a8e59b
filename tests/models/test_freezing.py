"""Freezing by name or ratio: which tensors it picks, and transformers' gradients for the rest."""

import math
import re

import pytest
import torch

from swift_megatron.check.parameters import ModelParameters
from swift_megatron.errors import ConfigError
from swift_megatron.models.files.tensor_files import TensorFiles
from swift_megatron.parallel.collectives import gather_objects
from swift_megatron.parallel.layout import Layout
from swift_megatron.tasks.setup import Setup
from tests.checkpoint import support as checkpoints
from tests.models import oracle
from tests.models.support import reference_on_rank, run
from tests.support.ranks import run_ranks
from tests.support.training import assert_same_tensors, make_config, ranks_needed, start_trainer

slow = pytest.mark.slow
LOWER = {"freeze_parameters": ["embedding", "decoder.layers.0.", "model.layers.1.", "model.layers.2."]}


@pytest.fixture
def source(tiny_model, dataset, monkeypatch):
    monkeypatch.setattr(TensorFiles, "read", lambda *args: pytest.fail("a weight was read"))
    return lambda family, world=1, **flags: (
        Setup.prepare(make_config("sft", tiny_model(family), dataset("sft"), **flags), world).source
    )


@pytest.mark.parametrize(
    ("family", "flags", "frozen"),
    [
        ("llama", {"freeze_parameters": ["model.layers.1", "decoder.final_layernorm"]}, r"layers\.1|model\.norm"),
        ("llama", {"freeze_parameters": ["output_layer"]}, "embed_tokens"),
        ("llama", {"freeze_parameters_regex": r"\.mlp\."}, r"\.mlp\."),
        ("llama", {"freeze_parameters": ["decoder.layers.2.mlp"]}, r"2\.(mlp|post_attention)"),
        ("llama", {"freeze_parameters_regex": "linear_qkv.layer_norm_weight"}, "input_layernorm"),
        ("llama", {"freeze_parameters_ratio": 1, "trainable_parameters": ["lm_head"]}, "^(?!.*embed_tokens)"),
        ("llama", {"freeze_parameters_regex": "layers", "trainable_parameters_regex": r"\.3\."}, r"layers\.[012]"),
        ("mixtral", {"freeze_parameters_regex": "router"}, r"moe\.gate"),
        ("mixtral", {"freeze_parameters_regex": r"experts\.linear_fc2\.weight\d"}, r"\.w2\."),
    ],
)
def test_names_of_either_kind_pick_tensors(family, flags, frozen, source):
    found = source(family, **flags)
    assert found.frozen & found.files.shapes.keys() == {name for name in found.files.shapes if re.search(frozen, name)}


def test_a_ratio_is_of_the_whole_model_and_check_counts_it(source):
    found = source("llama", freeze_parameters_ratio=0.7)
    assert source("llama", 4, tp=2, pp=2, freeze_parameters_ratio=0.7).frozen == found.frozen
    sizes = {name: math.prod(shape) for name, shape in found.files.shapes.items()}
    frozen = sum(sizes[name] for name in found.frozen & sizes.keys())
    (listed,) = ModelParameters(found).chunks(Layout(), 0)
    assert frozen == sum(each.elements for each in listed if not each.trained)
    assert [each.trained for each in listed] == sorted(each.trained for each in listed)
    assert frozen <= 0.7 * sum(sizes.values()) < frozen + next(each.elements for each in listed if each.trained)


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("llama", {"freeze_parameters": ["layers.0"]}, "layers.0 matches no.*model.layers.*decoder.layers"),
        ("llama", {"freeze_parameters_ratio": 1, "trainable_parameters_regex": "router"}, "router matches no"),
        ("llama", {"freeze_parameters_regex": "q_proj"}, "freezes .*q_proj.weight but not .*k_proj"),
        ("mixtral", {"freeze_parameters_regex": r"experts\.1\."}, r"experts.1.w1.weight but not .*experts.0"),
        ("llama", {"freeze_parameters_ratio": 1}, "leaves nothing to train"),
        ("llama", {"freeze_parameters_ratio": 0.001}, "freezes nothing.*embed_tokens"),
        ("llama", {"trainable_parameters_regex": "("}, "not a regular expression"),
    ],
)
def test_flags_that_cannot_apply_are_refused(family, flags, message, source):
    with pytest.raises(ConfigError, match=message):
        source(family, **flags)


BIASES = {"freeze_parameters_ratio": 1, "trainable_parameters_regex": r"bias|layers\.3\.mlp"}
EXPERTS = {"freeze_parameters_regex": r"embed|layers\.[01]\.|router|2.*experts"}
OVERLAP = {"overlap_grad_reduce": True, "overlap_param_gather": True}
FULL = {"recompute_granularity": "full"}
CASES = {
    "frozen-stage": ("llama", {**LOWER, "pp": 2}),
    "recompute": ("llama", {**LOWER, **FULL, "recompute_method": "uniform", "recompute_num_layers": 2}),
    "recompute-pp": ("llama", {**LOWER, **FULL, "pp": 2}),
    "interleaved": ("llama", {**LOWER, **OVERLAP, "pp": 2, "vpp": 2, "micro_batch_size": 2}),
    "biases-sp": ("qwen2", {**BIASES, "tp": 2, "sp": True}),
    "tied-ends-alone": ("llama", {"freeze_parameters": ["decoder"], "pp": 2}),
    "ratio": ("qwen3", {"freeze_parameters_ratio": 0.6, "tp": 2, "pp": 2}),
    "experts": ("qwen3_moe", {**EXPERTS, "ep": 2, "pp": 2}),
}


def assert_matches_transformers(case, tiny_model, dataset, folder, cuda=False):
    family, flags = CASES[case]
    config = make_config("sft", tiny_model(family), dataset("sft"), train_iters=2, **flags)
    frozen, result = Setup.prepare(config, ranks_needed(config)).source.frozen, run(config, folder, cuda=cuda)
    model, trace = oracle.load(tiny_model(family)), result.trace
    (-oracle.logprobs(model, result.steps[0]).mean()).backward()
    expected = {name: each for name, each in oracle.gradients(model).items() if name not in frozen}
    assert_same_tensors(trace.gradients[0], expected)
    assert {name for name, each in trace.weights.items() if not each.equal(trace.initial[name])} == expected.keys()
    oracle.assert_gives(oracle.load(folder / "model"), result.steps[0], result.after)


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=pytest.mark.medium if case == "frozen-stage" else slow) for case in CASES]
)
def test_the_rest_has_transformers_gradients_and_the_saved_model_is_whole(case, tiny_model, dataset, tmp_path):
    assert_matches_transformers(case, tiny_model, dataset, tmp_path)


@slow
@pytest.mark.gpu
def test_freezing_on_cuda(tiny_model, dataset, tmp_path):
    assert_matches_transformers("recompute", tiny_model, dataset, tmp_path, cuda=True)


def work_on_rank(config):
    """For each rank: the layers whose output got a gradient, and those that ran again, in one step."""
    trainer, reached, runs = start_trainer(config), set(), {}

    def watch(layer):
        def note(module, args, output):
            runs[layer.layer_number - 1] = runs.get(layer.layer_number - 1, 0) + 1
            if output[0].requires_grad:
                output[0].register_hook(lambda _: reached.add(layer.layer_number - 1))

        layer.self_attention.register_forward_hook(note)

    for layer in trainer.policy.model.chunks[0].decoder.layers:
        watch(layer)
    trainer.train_step()
    buffered = {shard.name for shard in trainer.policy.model.shards if "main_grad" in vars(shard.parameter)}
    assert not buffered & trainer.setup.source.frozen
    return gather_objects((reached, {layer for layer, count in runs.items() if count > 1}))


@slow
@pytest.mark.parametrize("flags", [{"pp": 2}, FULL], ids=str)
def test_backward_stops_at_the_first_trained_layer(flags, tiny_model, dataset):
    config = make_config("sft", tiny_model(), dataset("sft"), micro_batch_size=8, **LOWER, **flags)
    ranks = run_ranks(ranks_needed(config), work_on_rank, config)[0]
    reached, again = (set().union(*each) for each in zip(*ranks, strict=True))
    assert reached == {3}
    assert again == ({3} if flags == FULL else set())


@slow
def test_the_reference_shares_the_frozen_tensors_and_stays_as_it_was(tiny_model, dataset):
    config = make_config("dpo", tiny_model(), dataset("dpo"), pp=2, reference_pass="inline", **LOWER)
    _, samples, reference, policy, copies = run_ranks(2, reference_on_rank, config)[1]
    oracle.assert_gives(oracle.load(tiny_model()), samples, reference)
    assert abs(policy - reference).max() > 1e-3
    assert copies and all(re.search(r"layers\.3\.|model\.norm", name) for name in copies)


@slow
def test_a_run_resumes_exactly_and_only_with_the_same_tensors_frozen(tiny_model, dataset, tmp_path):
    def config(name, **flags):
        return checkpoints.resumable("sft", tiny_model(), dataset("sft"), tmp_path / name, train_iters=3, **flags)

    whole = checkpoints.run(config("whole", **LOWER))
    checkpoints.run(config("parts", **LOWER), stop_after=1)
    (error,) = checkpoints.errors_of(config("parts", freeze_parameters=["embedding"]))
    assert "cannot resume with embedding: its optimizer state" in error
    parts = checkpoints.run(config("parts", **LOWER))
    ours, expected = (oracle.load(each / "checkpoint-3").state_dict() for each in (parts, whole))
    assert all(torch.equal(ours[name], expected[name]) for name in expected)

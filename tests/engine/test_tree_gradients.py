"""A prefix tree trains as its separate sequences do in transformers, in float64."""

import functools

import pytest
import torch

from tests.engine.forks import random_groups, separate_sequences, train_on
from tests.families.oracle import gradients
from tests.models import oracle
from tests.support.models import save_tiny_model
from tests.support.ranks import run_ranks
from tests.support.training import assert_same_run, assert_same_tensors, make_config, start_trainer, train

# Turns are longer than the windows here, and the system prompt is longer than a chunk of the delta rule.
SAMPLES = random_groups(3, longest_turn=14, system=35)
MODELS = {
    "dense": ("qwen3", {}),
    "windowed": ("mistral", {"sliding_window": 5}),
    "sinks": ("gpt_oss", {}),
    "moe": ("qwen3_moe", {}),
    "latent": ("deepseek_v3", {}),
    "recurrent": ("qwen3_5_text", {}),
    "hosted": ("gemma2", {"head_dim": 8, "sliding_window": 5, "attn_logit_softcapping": 2.0}),
    "hosted_convolution": ("lfm2", {"full_attn_idxs": [1, 3], "block_multiple_of": 16}),
    "hosted_rows": ("bloom", {}),
}
LAYOUTS = {"one": {}, "tp2_pp2": {"tp": 2, "sp": True, "pp": 2}, "cp2": {"cp": 2}}
OTHERS = {
    "dense-unshared": ("dense", {"share_prompts": False}),
    "dense-cut": ("dense", {"micro_batch_size": 2}),
    "dense-tp2_vpp2": ("dense", {"tp": 2, "pp": 2, "vpp": 2, "recompute_granularity": "full"}),
    "windowed-a2a": ("windowed", {"cp": 2, "cp_comm_type": "a2a"}),
    "moe-ep2": ("moe", {"ep": 2, "micro_batch_size": 4}),
    "hosted_convolution-pp2": ("hosted_convolution", {"pp": 2}),
    "hosted_rows-one": ("hosted_rows", {}),
    "hosted-one": ("hosted", {}),
    "hosted-tp2_pp2": ("hosted", {"tp": 2, "pp": 2}),
}
FIRST_CLASS = [kind for kind in MODELS if not kind.startswith("hosted")]
CASES = {f"{kind}-{name}": (kind, flags) for kind in FIRST_CLASS for name, flags in LAYOUTS.items()} | OTHERS
MEDIUM = ("dense-one", "recurrent-one", "dense-cp2")


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @functools.cache
    def build(kind):
        family, options = MODELS[kind]
        return save_tiny_model(tmp_path_factory.mktemp(kind), family, **options)

    return build


def trained(model, dataset, samples, cuda=False, **flags):
    flags = {"micro_batch_size": 8, "train_iters": 1, "moe_aux_loss_coeff": 0.0} | flags
    config = make_config("sft", model, dataset("sft"), **flags)
    return train(config, prepare=functools.partial(train_on, samples), cuda=cuda)


@functools.cache
def in_float64(folder):
    model = oracle.load(folder, torch.float64)
    loss = -oracle.logprobs(model, separate_sequences(SAMPLES)).mean()
    loss.backward()
    return loss.item(), model


def assert_equals_float64(folder, dataset, **flags):
    trace = trained(folder, dataset, SAMPLES, **flags)
    loss, model = in_float64(folder)
    assert trace.lines[0]["loss"] == pytest.approx(loss, rel=1e-5)
    assert_same_tensors(trace.gradients[0], gradients(model, trace.gradients[0]))


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=pytest.mark.medium if case in MEDIUM else pytest.mark.slow) for case in CASES]
)
def test_a_tree_has_the_gradients_of_its_separate_sequences(case, model_of, dataset):
    kind, flags = CASES[case]
    assert_equals_float64(model_of(kind), dataset, **flags)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("case", ["dense-one", "dense-cp2", "sinks-one", "recurrent-one"])
def test_a_tree_has_them_on_cuda(case, model_of, dataset):
    kind, flags = CASES[case]
    assert_equals_float64(model_of(kind), dataset, cuda=True, **flags)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "layout"), [("qwen3_moe", {"cp": 2}), ("deepseek_v3", {"tp": 2, "sp": True})])
def test_router_losses_count_each_fork_as_a_sequence(family, layout, tiny_model, dataset):
    losses = {"moe_aux_loss_coeff": 1.0, "moe_z_loss_coeff": 0.1}
    tree = trained(tiny_model(family), dataset, SAMPLES, **losses, **layout)
    assert {"load_balancing_loss", "z_loss"} <= tree.lines[0].keys()
    separate = trained(tiny_model(family), dataset, separate_sequences(SAMPLES), share_prompts=False, **losses)
    assert_same_run(tree, separate)


def tokens_saved(config):
    trainer = start_trainer(config)
    train_on(SAMPLES, trainer)
    trainer.train_step()
    trainer.train_step()
    return trainer.pipeline.tokens_saved


@pytest.mark.slow
def test_the_tokens_saved_are_one_steps_repeated_prefixes_counted_on_one_rank(model_of, dataset):
    read = [ids[:-1].tolist() for ids, _ in oracle.sequences(SAMPLES)]
    prefixes = [tuple(ids[: at + 1]) for ids in read for at in range(len(ids))]
    config = make_config("sft", model_of("dense"), dataset("sft"), micro_batch_size=8, cp=2)
    assert sorted(run_ranks(2, tokens_saved, config)) == [0, len(prefixes) - len(set(prefixes))]

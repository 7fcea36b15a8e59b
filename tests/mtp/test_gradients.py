"""Each depth's loss and every gradient, on prefix trees, against separate sequences in float64."""

import functools

import pytest

from tests.engine.forks import random_groups, train_on
from tests.models.files.support import stored
from tests.mtp.oracle import WithMtp
from tests.support.training import assert_same_run, assert_same_tensors, make_config, train

# Some sequences have one or two tokens, and some forks part at the first or the second.
SAMPLES = random_groups(3, size=3, longest_turn=8, system=3)
SCALE = 0.7
TP2 = {"tp": 2, "sp": True}
OVERLAPPED = {"overlap_grad_reduce": True, "overlap_param_gather": True}
CASES = {
    "deepseek_v3": ("deepseek_v3", {}),
    "qwen3_5-tp2_pp2": ("qwen3_5_text", TP2 | {"pp": 2}),
    "qwen3_5-tp2_pp2_cp2": ("qwen3_5_text", TP2 | {"pp": 2, "cp": 2}),
    "qwen3_5-tp2_whole_sequences": ("qwen3_5_text", {"tp": 2, "sp": False, "share_prompts": False}),
    "qwen3_5-vpp2_recomputed": ("qwen3_5_text", {"pp": 2, "vpp": 2, "recompute_granularity": "full"}),
    "qwen3_5-listed_stages": ("qwen3_5_text", {"pp": 2, "pipeline_model_parallel_layout": "E|ttt|t|mmL"}),
    "qwen3_5-own_stage": ("qwen3_5_text", {"pp": 2, "pipeline_model_parallel_layout": "Et*4|mmL"}),
    "qwen3_5-alone": ("qwen3_5_text", {"pp": 2, "freeze_parameters_ratio": 1.0, "trainable_parameters": ["mtp"]}),
    "qwen3_5-detached": ("qwen3_5_text", {"mtp_decoder_input_detach": True, "recompute_granularity": "selective"}),
    "qwen3_5-shared": ("qwen3_5_text", OVERLAPPED | {"dp": 2, "mtp_shared_weights": True, "mtp_num_layers": 3}),
    "qwen3_5_moe-ep2": ("qwen3_5_moe_text", OVERLAPPED | {"ep": 2, "mtp_shared_weights": True}),
    "qwen3_next-cp2": ("qwen3_next", {"cp": 2, "mtp_num_layers": 1}),
    "glm4_moe-a2a": ("glm4_moe", {"cp": 2, "cp_comm_type": "a2a"}),
    "glm4_moe_lite-tp2_ep2": ("glm4_moe_lite", TP2 | {"ep": 2}),
}
MEDIUM = ("deepseek_v3", "qwen3_5-tp2_pp2")


def trained(folder, dataset, dp=1, cuda=False, **flags):
    flags = {"micro_batch_size": 2, "train_iters": 1, "mtp_loss_scaling_factor": SCALE} | flags
    config = make_config("sft", folder, dataset("sft"), **flags)
    return train(config, dp, prepare=functools.partial(train_on, SAMPLES), cuda=cuda)


def assert_equals_float64(tiny_model, published, dataset, family, flags, **options):
    flags = {"mtp_num_layers": 2} | flags
    depths = flags["mtp_num_layers"]
    count = 1 if flags.get("mtp_shared_weights") else depths
    folder = published(family, count, **options)
    trace = trained(folder, dataset, **flags)
    model = WithMtp(tiny_model(family, **options), count).load(stored(folder))
    main, *further = model.losses(SAMPLES, depths, flags.get("mtp_decoder_input_detach"))
    (main + SCALE * sum(further) / depths).backward()
    expected = {"loss": main.item()} | {f"mtp_{depth}_loss": each.item() for depth, each in enumerate(further, 1)}
    assert {key: value for key, value in trace.lines[0].items() if "loss" in key} == pytest.approx(expected, rel=1e-5)
    prefix = "mtp" if "trainable_parameters" in flags else ""
    gradients = {name: each for name, each in model.gradients().items() if name.startswith(prefix)}
    assert_same_tensors(trace.gradients[0], gradients)


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=pytest.mark.medium if case in MEDIUM else pytest.mark.slow) for case in CASES]
)
def test_losses_and_gradients_equal_the_formula(tiny_model, published, dataset, case):
    assert_equals_float64(tiny_model, published, dataset, *CASES[case])


@pytest.mark.slow
def test_a_tied_embedding_gets_every_gradient_across_stages(tiny_model, published, dataset):
    assert_equals_float64(tiny_model, published, dataset, "qwen3_5_text", {"pp": 2}, tie_word_embeddings=True)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5_text"])
def test_cuda_gives_the_formula(tiny_model, published, dataset, family):
    assert_equals_float64(tiny_model, published, dataset, family, {"cuda": True})


@pytest.mark.slow
def test_new_layers_and_their_router_losses_are_the_same_in_another_layout(tiny_model, dataset):
    flags = {"mtp_num_layers": 2, "moe_aux_loss_coeff": 0.1, "moe_z_loss_coeff": 0.01, "train_iters": 2}
    one = trained(tiny_model("glm4_moe"), dataset, share_prompts=False, **flags)
    assert_same_run(trained(tiny_model("glm4_moe"), dataset, cp=2, ep=2, **TP2, **flags), one)
    assert (one.initial["model.layers.5.enorm.weight"] == 1).all()
    assert not one.initial["model.layers.5.mlp.gate.e_score_correction_bias"].any()
    assert one.initial["model.layers.5.eh_proj.weight"].std() == pytest.approx(0.1, rel=0.1)

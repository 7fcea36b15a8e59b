"""Every family against transformers: log-probs, gradients, and the saved model."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from swift_megatron.errors import DataError
from swift_megatron.tasks.setup import Setup
from tests.models import oracle
from tests.models.support import changed, run
from tests.support.models import FAMILY_OPTIONS, write_rows
from tests.support.tokenizer import tiny_tokenizer
from tests.support.training import assert_same_tensors, make_config

slow = pytest.mark.slow
# The rows are longer than the original context, so every band of frequencies is in play.
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
YARN = {"factor": 32.0, "original_max_position_embeddings": 16}
WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 2}
GEMMA_ON_THE_HUB = {
    "final_logit_softcapping": None,
    "rope_theta": 300.0,
    "rope_local_base_freq": 20.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "sliding_window_pattern": 3,
}


def assert_matches_transformers(model, dataset, folder, cuda=False, **flags):
    result = run(make_config("sft", model, dataset, train_iters=1, **flags), folder, cuda=cuda)
    expected = oracle.load(model)
    oracle.assert_gives(expected, result.steps[0], result.before)
    loss = -oracle.logprobs(expected, result.steps[0]).mean()
    loss.backward()
    assert result.trace.lines[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_same_tensors(result.trace.gradients[0], oracle.gradients(expected))
    assert abs(result.after - result.before).max() > 0.01
    oracle.assert_gives(oracle.load(folder / "model"), result.steps[0], result.after)
    return result


@pytest.mark.parametrize("family", FAMILY_OPTIONS)
def test_family_matches_transformers_and_saves_what_it_trained(family, tiny_model, dataset, tmp_path):
    assert_matches_transformers(tiny_model(family), dataset("sft"), tmp_path, micro_batch_size=4)


@slow
@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILY_OPTIONS)
def test_family_matches_transformers_on_cuda(family, tiny_model, dataset, tmp_path):
    assert_matches_transformers(tiny_model(family), dataset("sft"), tmp_path, cuda=True, micro_batch_size=4)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}, "rms_norm_eps": 1e-2}),
        ("llama", {"rope_scaling": {"rope_type": "llama3", **LLAMA3}, "rope_theta": 500.0}),
        ("qwen2", {"rope_scaling": {"type": "yarn", **YARN}, "rope_theta": 100.0, **WINDOW}),
        pytest.param("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}, "rope_theta": 100.0}, marks=slow),
        pytest.param("qwen3", {"rope_theta": 50.0, **WINDOW}, marks=slow),
        pytest.param("llama", {"rope_scaling": {"type": "dynamic", "factor": 4.0}, "rope_theta": 100.0}, marks=slow),
        pytest.param("llama", {"rope_scaling": {"type": "proportional"}, "partial_rotary_factor": 0.5}, marks=slow),
        pytest.param("phi3", {"partial_rotary_factor": 0.5, "embd_pdrop": 0.5}, marks=slow),
        pytest.param("gemma3_text", {"attn_logit_softcapping": 0.5}, marks=slow),
        pytest.param("llama", {"sliding_window": 5}, marks=slow),
        pytest.param("mistral", {"sliding_window": None}, marks=slow),
        pytest.param("mixtral", {"sliding_window": 5}, marks=slow),
        pytest.param("qwen2_moe", {"norm_topk_prob": True, **WINDOW}, marks=slow),
        pytest.param("qwen3_moe", {"norm_topk_prob": False, "num_experts_per_tok": 1, **WINDOW}, marks=slow),
        pytest.param("gemma3_text", GEMMA_ON_THE_HUB, marks=slow),
        pytest.param("gemma3_text", {"rope_scaling": {"rope_type": "yarn", **YARN}, "pad_token_id": 2}, marks=slow),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_config_keys_old_and_new_are_obeyed_and_survive_saving(family, keys, tiny_model, dataset, tmp_path):
    model = changed(tiny_model(family), tmp_path / "source", drop=("rope_parameters", "layer_types"), **keys)
    assert_matches_transformers(model, dataset("sft"), tmp_path, micro_batch_size=4)


@slow
@pytest.mark.parametrize(
    ("family", "keys"),
    [("llama", {"mlp_bias": True}), ("qwen3", {}), ("gemma3_text", {}), ("olmo3", {}), ("gemma4_text", {})],
)
def test_attention_and_mlp_biases(family, keys, tiny_model, dataset, tmp_path):
    model = tiny_model(family, attention_bias=True, **keys)
    assert_matches_transformers(model, dataset("sft"), tmp_path, micro_batch_size=4, recompute_granularity="selective")


@slow
def test_dense_layers_between_sparse_ones_and_no_qkv_bias(tiny_model, dataset, tmp_path):
    model = tiny_model("qwen2_moe", decoder_sparse_step=2, qkv_bias=False)
    assert_matches_transformers(model, dataset("sft"), tmp_path, micro_batch_size=4)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen2", {"tp": 2}),
        pytest.param("qwen3", {"tp": 2, "sp": True, "pp": 2}, marks=slow),
        pytest.param("mistral", {"cp": 2}, marks=slow),
        pytest.param("mixtral", {"ep": 2, "etp": 2}, marks=slow),
        pytest.param("qwen2_moe", {"tp": 2, "sp": True, "ep": 2}, marks=slow),
        pytest.param("gemma3_text", {"tp": 2, "sp": True}, marks=slow),
        pytest.param("gemma3_text", {"tp": 2, "recompute_granularity": "full"}, marks=slow),
        pytest.param("gemma3_text", {"pp": 2, "overlap_grad_reduce": True, "overlap_param_gather": True}, marks=slow),
        pytest.param("gemma3_text", {"cp": 2, "recompute_granularity": "selective"}, marks=slow),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_a_sharded_model_matches_and_is_saved_whole_without_padding(family, layout, tiny_model, dataset, tmp_path):
    model = tiny_model(family)
    assert_matches_transformers(model, dataset("sft"), tmp_path, micro_batch_size=2, **layout)
    saved, source = (load_file(folder / "model.safetensors") for folder in (tmp_path / "model", model))
    assert len(source["model.embed_tokens.weight"]) % 2
    assert {name: each.shape for name, each in saved.items()} == {name: each.shape for name, each in source.items()}


def test_saving_keeps_dtype_context_template_and_generation_config(tiny_model, dataset, tmp_path):
    model = changed(tiny_model(), tmp_path / "source", dtype="bfloat16", eos_token_id=[2, 0])
    generation = {"eos_token_id": [2, 0], "temperature": 0.6, "do_sample": True}
    (model / "generation_config.json").write_text(json.dumps(generation))
    run(make_config("sft", model, dataset("sft"), train_iters=1, torch_dtype=None, max_length=64, lr=0.0), tmp_path)
    saved = oracle.load(tmp_path / "model", dtype="auto")
    assert saved.dtype == torch.bfloat16
    assert (saved.config.max_position_embeddings, saved.config.eos_token_id) == (512, [2, 0])
    assert {key: getattr(saved.generation_config, key) for key in generation} == generation
    templates = {AutoTokenizer.from_pretrained(folder).chat_template for folder in (model, tmp_path / "model")}
    assert len(templates) == 1 and all(templates)
    torch.testing.assert_close(saved.state_dict(), oracle.load(model, torch.bfloat16).state_dict(), rtol=0, atol=0)


def test_a_model_that_claims_tied_ends_but_stores_two_is_saved_untied(tiny_model, dataset, tmp_path):
    model = changed(tiny_model("qwen2"), tmp_path / "source", tie_word_embeddings=True)
    result = run(make_config("sft", model, dataset("sft"), train_iters=1), tmp_path)
    oracle.assert_gives(oracle.load(tiny_model("qwen2")), result.steps[0], result.before)
    saved = oracle.load(tmp_path / "model")
    assert not saved.config.tie_word_embeddings
    oracle.assert_gives(saved, result.steps[0], result.after)


@slow
def test_a_tied_model_may_store_its_one_matrix_as_the_head(tiny_model, dataset, tmp_path):
    model = changed(tiny_model(), tmp_path / "source")
    tensors = load_file(model / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    result = run(make_config("sft", model, dataset("sft"), train_iters=1))
    oracle.assert_gives(oracle.load(tiny_model()), result.steps[0], result.before)


@slow
def test_added_tokens_start_at_the_mean_of_the_known_ones(tiny_model, dataset, tmp_path):
    model, added = tiny_model("qwen2"), [f"<new{index}>" for index in range(9)]
    result = run(make_config("sft", model, dataset("sft"), train_iters=1, tp=2, new_special_tokens=added), tmp_path)
    size = len(AutoTokenizer.from_pretrained(tmp_path / "model"))
    for name, known in load_file(model / "model.safetensors").items():
        if name in ("model.embed_tokens.weight", "lm_head.weight"):
            assert size > len(known)
            expected = torch.cat([known, known.mean(0).expand(size - len(known), -1)])
            torch.testing.assert_close(result.trace.initial[name], expected)
    oracle.assert_gives(oracle.load(tmp_path / "model"), result.steps[0], result.after)


@slow
def test_gemma_does_not_grow_for_the_image_token_that_ends_its_tokenizer(tiny_model, dataset, tmp_path):
    tokenizer = tiny_tokenizer()
    size = len(tokenizer)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image_soft_token>"]})
    model, wider = (changed(tiny_model("gemma3_text", vocab_size=n), tmp_path / str(n)) for n in (size, size + 8))
    for folder in (model, wider):
        tokenizer.save_pretrained(folder)
    assert_matches_transformers(model, dataset("sft"), tmp_path)
    assert oracle.load(tmp_path / "model").config.vocab_size == size

    grown = Setup.prepare(make_config("sft", model, dataset("sft"), new_special_tokens=["<new>"]), 1)
    assert grown.source.architecture.vocab_size == size + 2
    for policy, rows in ((model, size), (wider, size + 1)):
        setup = Setup.prepare(make_config("dpo", policy, dataset("dpo"), ref_model=str(model)), 1)
        assert setup.reference().architecture.vocab_size == rows
    image = write_rows(tmp_path / "rows.jsonl", [{"query": "<image_soft_token>", "response": "a"}])
    with pytest.raises(DataError, match="image's placeholder"):
        Setup.prepare(make_config("sft", model, image), 1)

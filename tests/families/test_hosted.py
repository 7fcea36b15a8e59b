"""Types without a family, against transformers and PEFT."""

import functools
import json
import shutil

import numpy as np
import pytest
from peft import PeftModel

from swift_megatron.errors import ConfigError, ModelError
from swift_megatron.models.families import read_spec
from swift_megatron.tasks.setup import Setup
from tests.checkpoint import support as checkpoints
from tests.checkpoint.readers import export_on_rank
from tests.families import checks, remote_code
from tests.families.oracle import dpo_loss
from tests.models import oracle
from tests.models.support import changed, run
from tests.rollout.built_in.built_in_ranks import generate
from tests.rollout.built_in.oracle import JOBS, assert_logprobs_match
from tests.support.models import save_tiny_model
from tests.support.ranks import run_ranks
from tests.support.training import assert_same_run, assert_same_tensors, make_config, train

pytestmark = pytest.mark.slow
NO_DROPOUT = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
# Each type's options, and the way that it must run.
TYPES = {
    "gpt2": (NO_DROPOUT | {"num_key_value_heads": 4}, "shared"),
    "gemma2": (
        {"head_dim": 8, "sliding_window": 5, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
        "shared",
    ),
    "cohere": ({"logit_scale": 0.7}, "shared"),
    "phi": ({}, "shared"),
    "exaone4": ({"sliding_window": 5, "sliding_window_pattern": 2}, "shared"),
    "olmoe": ({"num_experts": 4, "num_experts_per_tok": 2}, "shared"),
    "lfm2": ({"full_attn_idxs": [1, 3], "block_multiple_of": 16}, "shared"),
    "bloom": ({}, "rows"),
    "zamba2": (
        {"layers_block_type": ["mamba", "hybrid"] * 2, "num_key_value_heads": 4, "mamba_d_state": 8, "chunk_size": 8},
        "shared",
    ),
    "bert": ({"is_decoder": True, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}, "shared"),
}


@pytest.fixture(scope="module")
def hosted(tmp_path_factory):
    @functools.cache
    def build(name, **options):
        return save_tiny_model(tmp_path_factory.mktemp(name), name, **TYPES[name][0] | options)

    return build


def cases(*listed):
    return [pytest.param(name, flags, id="-".join([name, *flags])) for name, flags in listed]


@pytest.mark.parametrize("name", TYPES)
def test_a_type_runs_its_way_and_equals_transformers(name, hosted, dataset, tmp_path):
    assert read_spec(hosted(name), "--model").hosting.mode == TYPES[name][1]
    checks.assert_equals_transformers(hosted(name), dataset, tmp_path, micro_batch_size=4)


@pytest.mark.parametrize(
    ("name", "flags"),
    cases(
        ("gpt2", {"pp": 2, "dp": 2}),
        ("gemma2", {"tp": 2, "pp": 2, "reference_pass": "inline"}),
        ("phi", {"tp": 2, "recompute_granularity": "full"}),
        ("exaone4", {"tp": 2}),
        ("lfm2", {"pp": 2, "vpp": 2, "recompute_granularity": "full"}),
        ("bloom", {"pp": 2}),
        ("bert", {"pp": 2}),
    ),
)
def test_a_layout_equals_transformers(name, flags, hosted, dataset, tmp_path):
    checks.assert_equals_transformers(hosted(name), dataset, tmp_path, **flags)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "flags"),
    cases(("gemma2", {"pp": 2}), ("lfm2", {"recompute_granularity": "full"}), ("bloom", {}), ("phi", {"tp": 2})),
)
def test_the_cuda_branch_equals_transformers(name, flags, hosted, dataset, tmp_path):
    checks.assert_equals_transformers(hosted(name), dataset, tmp_path, cuda=True, **flags)


@pytest.mark.parametrize(
    ("name", "flags"), cases(("gpt2", {"pp": 2}), ("phi", {"tp": 2}), ("lfm2", {}), ("olmoe", {}), ("bert", {}))
)
def test_an_adapter_loads_in_peft(name, flags, hosted, dataset, tmp_path):
    checks.assert_adapter_loads_in_peft(hosted(name), dataset, tmp_path, **flags)


@pytest.mark.parametrize("name", ["zamba2", "dots1", "phi"])
def test_peft_adapts_the_same_modules_and_not_the_head(name, dataset, tmp_path):
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1, "first_k_dense_replace": 1}
    options = TYPES[name][0] if name in TYPES else experts | {"moe_intermediate_size": 16}
    model = save_tiny_model(tmp_path / "source", name, **options)
    config = make_config("sft", model, dataset("sft"), train_iters=1, tuner_type="lora", lora_dropout=0.05, lr=1e-2)
    result = run(config, tmp_path)
    adapted = PeftModel.from_pretrained(oracle.load(model), tmp_path / "adapter")
    oracle.assert_gives(adapted, result.steps[0], result.after)
    factors = {each.replace(".default", "") for each, _ in adapted.named_parameters() if ".lora_" in each}
    assert factors == result.trace.gradients[0].keys()
    assert not any("lm_head" in each for each in factors)


def test_recompute_drops_what_the_first_pass_dropped(hosted, dataset):
    model, lora = hosted("phi", resid_pdrop=0.1), {"tuner_type": "lora", "lora_dropout": 0.3, "tp": 2}
    make = functools.partial(make_config, "sft", model, dataset("sft"), **lora)
    assert_same_run(train(make(recompute_granularity="full")), train(make(recompute_granularity="none")))


def test_dropout_acts_in_sft_and_not_in_dpo(hosted, dataset, tmp_path):
    model = hosted("gpt2", resid_pdrop=0.3)
    checks.assert_equals_transformers(model, dataset, tmp_path)
    result = run(make_config("sft", model, dataset("sft"), train_iters=1))
    assert abs(result.trace.lines[0]["loss"] + result.before.mean()) > 1e-3


@pytest.mark.parametrize("name", ["bloom", "lfm2"])
def test_a_run_resumes(name, hosted, dataset, tmp_path):
    checks.assert_resumes(hosted(name), dataset, tmp_path, torch_dtype="bfloat16")


@pytest.mark.parametrize(("name", "flags"), cases(("gpt2", {}), ("gemma2", {"tp": 2, "pp": 2})))
def test_the_kv_cache_serves_a_type_that_only_attends(name, flags, hosted):
    assert read_spec(hosted(name), "--model").hosting.caches_keys
    for (requests, params, _), groups in zip(JOBS, generate(hosted(name), JOBS, **flags), strict=True):
        assert_logprobs_match(hosted(name), requests, params, groups)


def test_new_tokens_grow_both_ends(hosted, dataset, tmp_path):
    added = [f"<new{index}>" for index in range(9)]
    result = run(
        make_config("sft", hosted("cohere"), dataset("sft"), train_iters=1, new_special_tokens=added), tmp_path
    )
    oracle.assert_gives(oracle.load(tmp_path / "model"), result.steps[0], result.after)


@pytest.mark.parametrize(
    ("name", "task", "flags", "message"),
    [
        ("gpt2", "sft", {"cp": 2}, "--context_parallel_size above 1 needs a first-class family"),
        ("phi", "sft", {"tp": 2, "sp": True}, "--sequence_parallel true needs a first-class family"),
        ("olmoe", "sft", {"ep": 2}, "--expert_model_parallel_size above 1 needs a first-class family"),
        ("olmoe", "sft", {"moe_aux_loss_coeff": 0.1}, "--moe_aux_loss_coeff needs a first-class family"),
        ("gpt2", "sft", {"tp": 2}, "has no plan for splitting"),
        ("bert", "rm", {}, "cannot be a reward model"),
        ("phi", "sft", {"new_special_tokens": [f"<{index}>" for index in range(9)]}, "lm_head.bias cannot grow"),
        ("gpt2", "sft", {"max_length": 513}, "has only 512 positions"),
        ("gpt2", "grpo", {"max_length": 510, "max_completion_length": 3}, "has only 512 positions"),
        ("bert", "sft", {"tuner_type": "lora", "modules_to_save": ["lm_head"]}, "shares a tensor"),
    ],
)
def test_what_hosting_cannot_do_is_refused(name, task, flags, message, hosted, dataset):
    with pytest.raises(ConfigError, match=message):
        Setup.prepare(make_config(task, hosted(name), dataset(task), **flags), 2)


@pytest.mark.parametrize(
    ("name", "options", "length"),
    [
        ("gpt2", {"max_position_embeddings": 700}, 700),
        ("roberta", {"is_decoder": True, "pad_token_id": 1}, 510),
        ("mpt", {"max_seq_len": 600}, 600),
        ("cohere", {}, None),
    ],
)
def test_a_table_of_positions_bounds_the_default_length(name, options, length, tmp_path):
    spec = read_spec(save_tiny_model(tmp_path, name, **options), "--model")
    assert spec.hosting.table_length == length
    assert spec.max_length(None, 10) == (length - 10 if length else 512)


def test_a_dynamic_rope_follows_each_sequences_own_length(dataset, tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 50.0}
    model = save_tiny_model(tmp_path, "cohere", max_position_embeddings=100, rope_parameters=rope)
    rows = [
        {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b0c" * count}]}
        for count in range(20, 100, 10)
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = {"train_iters": 1, "global_batch_size": 8, "max_length": 400, "pp": 2}
    result = run(make_config("sft", model, tmp_path / "rows.jsonl", **flags))
    assert sum(len(ids) > 100 for ids, _ in oracle.sequences(result.steps[0])) > 3
    # transformers' rope remembers its longest input, so each row gets a new model.
    expected = [
        oracle.load(model)(ids[None]).logits[0, :-1].detach().log_softmax(-1).gather(1, ids[1:, None])[scored, 0]
        for ids, scored in oracle.sequences(result.steps[0])
    ]
    np.testing.assert_allclose(result.before, np.concatenate(expected), atol=1e-4)
    with pytest.raises(ConfigError, match="a sampler cannot know"):
        Setup.prepare(make_config("grpo", model, dataset("grpo"), max_length=200), 1)


def test_a_merged_adapter_is_right_where_layers_share_weights(hosted, dataset, tmp_path):
    config = make_config("sft", hosted("zamba2"), dataset("sft"), train_iters=1, tuner_type="lora", lr=1e-2)
    result = run(config, tmp_path)
    oracle.assert_gives(oracle.load(tmp_path / "model"), result.steps[0], result.after)


def test_rope_scaling_leaves_a_reward_model_as_it_is(tiny_model):
    config = make_config("grpo", tiny_model(), "rows.jsonl", rope_scaling="yarn", max_model_len=2048)
    scaled, plain = (Setup.find_source(config, str(tiny_model()), flag) for flag in ("--model", "--reward_model"))
    assert (scaled.architecture.max_positions, plain.architecture.max_positions) == (2048, 512)


def test_an_encoder_is_refused_as_not_causal(hosted):
    with pytest.raises(ModelError, match="it is not causal"):
        read_spec(hosted("bert", is_decoder=False), "--model")


def test_a_folders_own_code_that_cannot_share_prompts_runs_in_plain_packs(tiny_model, dataset, tmp_path):
    classes = {"AutoConfig": "remote_code.ShiftedConfig", "AutoModelForCausalLM": "remote_code.ShiftedForCausalLM"}
    model = changed(tiny_model(), tmp_path / "source", model_type="shifted", auto_map=classes)
    shutil.copy(remote_code.__file__, model)
    with pytest.raises(ModelError, match="--trust_remote_code true"):
        read_spec(model, "--model")
    assert read_spec(model, "--model", trust_remote_code=True).hosting.mode == "packs"

    config = make_config("dpo", model, dataset("dpo"), train_iters=1, micro_batch_size=2, trust_remote_code=True)
    result = run(config, tmp_path)
    before, after = (remote_code.ShiftedForCausalLM.from_pretrained(each) for each in (model, tmp_path / "model"))
    oracle.assert_gives(before, result.steps[0], result.before)
    oracle.assert_gives(after, result.steps[0], result.after)
    dpo_loss(before, result.steps[0]).backward()
    assert_same_tensors(result.trace.gradients[0], oracle.gradients(before))
    assert (tmp_path / "model/remote_code.py").exists()


@pytest.mark.parametrize("name", ["gemma2", "bloom"])
def test_ppo_on_two_stages_equals_one_rank(name, hosted, dataset):
    make = functools.partial(make_config, "ppo", hosted(name), dataset("ppo"), train_iters=2)
    assert_same_run(train(make(pp=2)), train(make()))


def test_a_reward_model_scores_as_transformers_classifier_does(hosted, dataset, tmp_path):
    trained = checkpoints.run(checkpoints.resumable("rm", hosted("gemma2"), dataset("rm"), tmp_path, train_iters=2))
    command = ["--model", trained / "checkpoint-2", "--to_mcore", "true", "--test_convert_precision", "true"]
    ((status, output),) = run_ranks(1, export_on_rank, [command])[0]
    assert status == 0 and "Megatron and transformers differ by" in output

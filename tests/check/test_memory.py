import itertools
import json
import subprocess
import sys

import pytest
import torch
import transformers

from swift_megatron.check.parameters import Parameter
from swift_megatron.check.plan import Plan
from swift_megatron.check.state import item_size, trained_state
from swift_megatron.config import TrainConfig, parse_train_args
from swift_megatron.cpu.attention import Tile, TiledAttention
from swift_megatron.errors import UserError
from swift_megatron.models.activations import Activations
from swift_megatron.models.blocks.base import ActivationSettings
from swift_megatron.parallel.layout import Layout
from tests.check.measure import held_on_rank
from tests.check.support import SHALLOW, config_folder, plan_of
from tests.support.models import write_rows
from tests.support.ranks import run_ranks
from tests.support.training import make_config

LORA, BF16 = {"tuner_type": "lora", "lora_rank": 3}, {"torch_dtype": "bfloat16"}
EPOCHS = {"num_train_epochs": 3}
SMALL_MOMENTS = {"use_precision_aware_optimizer": True, "exp_avg_dtype": "bf16", "main_grads_dtype": "bf16"}
TWO_RANKS = [
    ("dpo", "qwen3", {"pp": 2, **BF16, **EPOCHS}),
    ("kto", "qwen2", {"modules_to_save": ["embed_tokens"], "lora_bias": "all", **LORA}),
    ("sft", "qwen3_moe", {"optimizer": "muon", **BF16}),
    ("sft", "qwen2_moe", {"ep": 2, "packing": True, "packing_length": 64, **EPOCHS}),
]
FOUR_RANKS = [
    ("sft", "llama", {"pp": 2, "vpp": 2, "overlap_grad_reduce": True, **BF16}),
    ("sft", "qwen2", {"cp": 2, "new_special_tokens": [f"<t{n}>" for n in range(7)], **BF16, **SMALL_MOMENTS}),
    ("sft", "llama", {"tp": 2, "use_distributed_optimizer": False, "optimizer": "sgd", **BF16}),
    ("dpo", "llama", {"tp": 2, "target_modules": ["lm_head", "k_proj", "linear_fc1"], **LORA}),
    ("dpo", "qwen2", {"pp": 2, "lora_dtype": "float32", "lora_bias": "all", **LORA, **BF16}),
    ("dpo", "llama", {"pp": 2, "pipeline_model_parallel_layout": "E|t*4L", "sync_ref_model": True, **LORA}),
    ("dpo", "mistral", {"precompute_ref_log_probs": True}),
    ("orpo", "qwen3_moe", {"tp": 2, "sp": True, "ep": 2, "etp": 2, **BF16}),
    ("simpo", "qwen2_moe", {"ep": 2, "target_modules": ["all-linear", "all-router"], **LORA}),
    ("cpo", "mixtral", {"pp": 2, "decoder_first_pipeline_num_layers": 1}),
    ("dpo", "gemma3_text", {"tp": 2, "sp": True, "pp": 2, **BF16}),
    ("dpo", "deepseek_v3", {"tp": 2, "sp": True, "ep": 2, **LORA, **BF16}),
    ("sft", "gpt_oss", {"ep": 2, "etp": 2, **BF16}),
    ("sft", "qwen2", {"tp": 2, "optimizer": "dist_muon", "modules_to_save": ["lm_head"], **LORA}),
    ("rm", "llama", {"tp": 2, "pp": 2, **LORA}),
    ("grpo", "llama", {"beta": 0.0, "num_iterations": 2, "steps_per_generation": 2, **EPOCHS}),
    ("ppo", "llama", {"pp": 2, **BF16, **EPOCHS}),
    ("ppo", "qwen3", {"tp": 2, "reward_model": True, **LORA}),
]


@pytest.mark.parametrize(("world", "cases"), [(2, TWO_RANKS), pytest.param(4, FOUR_RANKS, marks=pytest.mark.slow)])
@pytest.mark.medium
def test_bytes_and_steps_equal_those_of_real_runs(world, cases, tiny_model, dataset, tmp_path):
    def reward_model():
        transformers.AutoTokenizer.from_pretrained(tiny_model()).save_pretrained(tmp_path)
        classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tiny_model(), num_labels=1)
        classifier.save_pretrained(tmp_path)
        return {"reward_model": [str(tmp_path)]}

    configs = [
        make_config(
            task, tiny_model(family), dataset(task, 21), **flags | (reward_model() if "reward_model" in flags else {})
        )
        for task, family, flags in cases
    ]
    for case, config, *ranks in zip(cases, configs, *run_ranks(world, held_on_rank, configs), strict=True):
        plan = Plan.of(config, world, on_gpu=False)
        for stage, memory in enumerate(plan.memory.stages(config, plan.layout)):
            real = {key: max(rank[key] for rank in ranks if rank["stage"] == stage) for key in ranks[0]}
            planned = vars(memory) | {"stage": stage, "steps": plan.steps}
            assert {key: planned[key] for key in real} == real, case


def test_offloading_moves_the_moments_and_leaves_the_master_weights():
    config = TrainConfig(task="sft", model="m", optimizer_cpu_offload=True, optimizer_offload_fraction=0.75)
    state = trained_state([[Parameter("w", 1024, True)]], config, Layout(2), 0, "bfloat16", on_gpu=True)
    assert (state.optimizer.tolist(), state.offloaded.tolist()) == ([512 * (4 + 2)] * 2, [512 * 6] * 2)


def test_a_pack_is_sized_as_a_pack_whether_or_not_prompts_are_shared(tiny_model, dataset):
    for share in (True, False):
        config = make_config("sft", tiny_model(), dataset("sft"), packing=True, packing_length=200, share_prompts=share)
        plan = Plan.of(config, 1, on_gpu=False)
        assert plan.memory.workload.load(config, plan.layout).largest == 200


@pytest.mark.slow
def test_the_peak_is_within_15_percent_of_a_real_run(tiny_model, tmp_path):
    """Activations are about half of this peak, so the process's own size cannot carry the estimate."""
    sizes = {"hidden_size": 128, "intermediate_size": 1024, "num_hidden_layers": 24}
    # Rows that start alike would share their tokens.
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": f"{index}bcdefgh" * 60} for index in range(4)])
    flags = ["--model", str(tiny_model(**sizes)), "--dataset", str(rows), "--output_dir", str(tmp_path / "run")]
    flags += ["--micro_batch_size=4", "--global_batch_size=4", "--train_iters=2"]
    flags += ["--add_version=false", "--save_strategy=no"]
    subprocess.run([sys.executable, "-m", "swift_megatron", "pt", *flags], check=True, capture_output=True)
    measured = json.loads((tmp_path / "run/logging.jsonl").read_text().splitlines()[-1])["memory(GiB)"]
    config = parse_train_args("pt", flags).config
    memory = Plan.of(config, 1, on_gpu=False).memory.stage(config, Layout(), 0)
    print(measured, memory.peak / 2**30, memory)
    assert memory.activations > 0.4 * memory.peak
    assert memory.peak / 2**30 == pytest.approx(measured, rel=0.15)


def _activations(flags, keys, folder, *, on_gpu):
    plan = plan_of(f"sft {flags}", config_folder(keys, folder), 1)
    itemsize = item_size(plan.memory.dtype)
    estimate = Activations(plan.memory.models.policy, plan.config, plan.layout, itemsize, on_gpu)
    return estimate.working_bytes(0, plan.memory.workload.load(plan.config, plan.layout))


@pytest.mark.parametrize(
    ("flags", "tied", "tables"),
    [
        ("", False, 0),
        ("--use_precision_aware_optimizer true --main_grads_dtype bf16", False, 1),
        ("--overlap_grad_reduce true", False, 1),
        ("--overlap_grad_reduce true", True, 2),
        ("--overlap_grad_reduce true --tuner_type lora", True, 0),
    ],
)
def test_a_gradient_of_the_embeddings_size_counts_where_autograd_makes_one(flags, tied, tables, tmp_path):
    working = _activations(f"--max_length 8 {flags}", SHALLOW | {"tie_word_embeddings": tied}, tmp_path, on_gpu=True)
    assert working / (151936 * 5120 * 2) == pytest.approx(tables, abs=0.01)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_attentions_backward_pass_takes_what_is_planned_for_it(dtype):
    """The peak of the real kernel's allocations, in which half precision takes more than fp32."""
    tokens, span = 512, 16
    query, key, value = (torch.randn(tokens, heads, 32, dtype=dtype) for heads in (8, 2, 2))
    attention = TiledAttention(
        [Tile(slice(at, at + span), slice(at, at + span), True) for at in range(0, 512, span)], 1
    )
    saved = query, key, value, *attention.forward(query, key, value)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        attention.backward(torch.ones_like(query), saved)
    events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    peak = max(itertools.accumulate(each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())))
    settings = ActivationSettings(1, 1, 1, 1, 0, False, False, True, dtype.itemsize)
    assert tokens * dtype.itemsize * settings.attention_backward(256, 64) == pytest.approx(peak, rel=0.1)


def test_completions_in_one_micro_batch_read_their_prompt_once(tmp_path):
    def tokens(flags):
        command = "rlhf --rlhf_type grpo --reward_funcs format --max_length 100 --max_completion_length 10"
        plan = plan_of(
            f"{command} --num_generations 4 --global_batch_size 24 {flags}", config_folder(SHALLOW, tmp_path), 1
        )
        return plan.memory.workload.load(plan.config, plan.layout).largest

    assert [tokens(f"--micro_batch_size {size}") for size in (1, 2, 3, 4, 8)] == [110, 120, 230, 140, 280]
    assert tokens("--micro_batch_size 4 --share_prompts false") == 440


def test_an_evaluation_by_generation_counts_its_cache_or_its_engine(tmp_path):
    def stage(flags):
        command = "sft --max_length 1000 --split_dataset_ratio 0.1 --predict_with_generate true --reward_funcs format"
        plan = plan_of(f"{command} --max_completion_length 1000 {flags}", config_folder(SHALLOW, tmp_path), 1)
        return plan.memory.stages(plan.config, plan.layout)[0]

    # Sequences, tokens, layers, keys and values, their width, and bytes. CUDA graphs round a prompt's length up.
    assert stage("--sampler_max_sequences 512").activations >= 512 * 2000 * 4 * 2 * 1024 * 2
    with_vllm = stage("--use_vllm true")
    assert with_vllm.vllm.weights == with_vllm.weights and with_vllm.activations < 4 * 2**30


def test_the_usual_row_of_a_mix_follows_its_weights(tiny_model, tmp_path):
    short, long = (write_rows(tmp_path / f"{n}.jsonl", [{"text": "1" * (n - 1)}] * 10) for n in (10, 110))
    plan = plan_of(f"pt --dataset {short} {long} --interleave_prob 0.9 0.1 --micro_batch_size 2", tiny_model(), 1)
    assert plan.memory.workload.load(plan.config, plan.layout).largest == pytest.approx(110 + 20, abs=2)


def test_an_evaluations_reward_that_lacks_its_column_is_refused(tiny_model, dataset, tmp_path):
    """An undesirable completion is no solution."""
    held_out = write_rows(tmp_path / "val.jsonl", [{"prompt": "q", "completion": "a", "label": False}])
    rows = f"--dataset {dataset('kto')} --val_dataset {held_out} --predict_with_generate true"
    command = f"rlhf --rlhf_type kto {rows} --max_completion_length 8 --reward_funcs"
    assert plan_of(f"{command} format", tiny_model(), 1).memory.workload.validation[0] == 1
    with pytest.raises(UserError, match="`solution` column"):
        plan_of(f"{command} accuracy", tiny_model(), 1)

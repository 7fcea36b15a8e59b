import fnmatch
import json
import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swift_megatron.config import TrainConfig, compat, parse_train_args
from swift_megatron.config import unused as idle
from swift_megatron.config.command_line.arguments import read_arguments
from swift_megatron.errors import ConfigError

BASE = "--model org/owl --dataset a.jsonl"
GRPO = "--rlhf_type grpo --reward_funcs accuracy"


def parse(line, base=BASE):
    command, *flags = shlex.split(line)
    return parse_train_args(command, [*shlex.split(base), *flags])


# The flags that three or more of ms-swift's example scripts use.
COMMON = """
    --model org/owl --dataset a.jsonl#500 b.jsonl --bf16 true --torch_dtype bfloat16 --attention_backend flash
    --cross_entropy_loss_fusion true --task_type causal_lm --fp8_format e4m3 --fp8_recipe blockwise
    --fp8_param_gather true --moe_grouped_gemm true --moe_permute_fusion true --moe_shared_expert_overlap true
    --moe_aux_loss_coeff 1e-3 --moe_expert_capacity_factor 2 --split_dataset_ratio 0.01 --max_length 2048
    --padding_free true --dataloader_num_workers 8 --dataset_num_proc 8 --load_from_cache_file true
    --system 'Be brief.' --loss_scale ignore_empty_think --enable_thinking false --model_name owl Owl
    --model_author birds --micro_batch_size 2 --global_batch_size 16 --num_train_epochs 1 --train_iters 100 --lr 1e-4
    --min_lr 1e-5 --lr_warmup_fraction 0.05 --eval_steps 200 --use_precision_aware_optimizer true
    --tensor_model_parallel_size 2 --expert_model_parallel_size 4 --pipeline_model_parallel_size 2
    --context_parallel_size 2 --expert_tensor_parallel_size 1 --sequence_parallel true --recompute_granularity full
    --recompute_method uniform --recompute_num_layers 1 --optimizer_cpu_offload true --optimizer_offload_fraction 0.5
    --output_dir out --save_steps 200 --save_safetensors true --no_save_optim --no_save_rng True --finetune
    --logging_steps 1 --report_to tensorboard wandb --tuner_type lora --lora_rank 8 --lora_alpha 32
    --target_modules all-linear --modules_to_save word_embeddings output_layer --merge_lora false --print_config true
"""
BY_TASK = {
    "pt": "pt --packing true",
    "sft": "sft --packing true",
    "dpo": "rlhf --rlhf_type dpo --packing true --beta 0.1 --loss_type sigmoid --rpo_alpha 0.1",
    "kto": "rlhf --rlhf_type kto --packing true --beta 0.1 --loss_type kto",
    "rm": "rlhf --rlhf_type rm --packing true",
    "grpo": """
        rlhf --rlhf_type grpo --beta 0.00 --loss_type grpo --num_generations 8 --max_completion_length 1024
        --steps_per_generation 2 --temperature 1.0 --top_p 0.9 --top_k 0 --reward_funcs accuracy format
        --external_plugins plugin.py --epsilon 3e-4 --epsilon_high 4e-4 --importance_sampling_level sequence
        --dynamic_sample false --overlong_filter true --log_completions true --use_vllm true --vllm_mode colocate
        --vllm_gpu_memory_utilization 0.3 --vllm_max_model_len 4096 --vllm_tensor_parallel_size 4 --sleep_level 2
        --offload_model true --offload_optimizer true --offload_bridge false
    """,
}
OLD_SPELLINGS = {
    "--output_dir": "--save",
    "--save_steps": "--save_interval",
    "--eval_steps": "--eval_interval",
    "--logging_steps": "--log_interval",
    "--dataloader_num_workers": "--num_workers",
    "--num_train_epochs": "--max_epochs",
    "--tuner_type": "--train_type",
    "--attention_backend flash": "--use_flash_attn true --load_safetensors true --no_gradient_accumulation_fusion true",
}


@pytest.mark.parametrize("task", BY_TASK)
def test_the_common_ms_swift_flags_give_one_config_in_both_spellings(task):
    old = COMMON
    for today, before in OLD_SPELLINGS.items():
        old = old.replace(today, before)
    new, translated = parse(BY_TASK[task], COMMON), parse(BY_TASK[task], old)
    assert new.config.model_dump() == translated.config.model_dump()
    assert (new.config.task, new.config.output_dir, new.config.no_save_optim) == (task, "out", True)
    typed = [word[2:] for word in shlex.split(old + BY_TASK[task]) if word.startswith("--")]
    assert [resolution.flag for resolution in translated.resolutions] == typed


@pytest.mark.parametrize(
    ("line", "field", "value"),
    [
        ("sft --lr=3e-4", "lr", 3e-4),
        ("sft --micro-batch-size 2", "micro_batch_size", 2),
        ("sft --packing", "packing", True),
        ("sft --add_version False", "add_version", False),
        ("sft --enable_thinking", "enable_thinking", True),
        ("sft --max_length None", "max_length", None),
        ("sft --system None", "system", "None"),
        ("sft --system '--be brief'", "system", "--be brief"),
        ("sft --report_to none", "report_to", []),
        ("""sft --columns '{"q": "query"}'""", "columns", {"q": "query"}),
        ("sft --loss_scale hermes", "loss_scale", "hermes"),
        (f"rlhf {GRPO} --reward_weights -1e-3", "reward_weights", [-1e-3]),
        ("rlhf", "task", "dpo"),
        ("rlhf --rlhf_type rm --task_type seq_cls --num_labels 1", "task", "rm"),
        ("rlhf --rlhf_type myloss --external_plugins my.py --beta 0.3", "beta", 0.3),
    ],
)
def test_honoured_flags_leave_no_note(line, field, value):
    parsed = parse(line)
    assert (getattr(parsed.config, field), parsed.notes) == (value, [])


@pytest.mark.parametrize(
    ("line", "expected", "note"),
    [
        ("sft --fp16", {"torch_dtype": "float16"}, "--fp16: translated: --torch_dtype float16"),
        ("sft --torch_dtype auto", {"torch_dtype": None}, "--torch_dtype: translated"),
        ("sft --distributed_timeout_minutes 2", {"ddp_timeout": 120}, "translated: --ddp_timeout 120"),
        ("sft --use_hf false", {}, "Hugging Face"),
        ("sft --load ckpt", {"mcore_model": "ckpt", "finetune": False}, "resumes"),
        ("sft --load ckpt --finetune", {"finetune": True}, "--load: translated: --mcore_model ckpt."),
        ("sft --adapters a --tuner_type full", {"tuner_type": "lora"}, "an adapter is given"),
        ("sft --sequence_parallel", {"sequence_parallel": False}, "--tensor_model_parallel_size is 1"),
        ("sft --train_iters 5 --num_train_epochs 2", {"train_iters": None}, "--num_train_epochs wins"),
        ("sft --lr 1 --lr 2", {"lr": 2}, "only the last counts"),
        ("sft --lora_rank 4 --lora_alpha 8", {}, "--lora_rank, --lora_alpha: no effect: --tuner_type is full"),
        ("sft --moe_expert_capacity_factor 2", {}, "no token is ever dropped"),
        ("sft --mtp_num_layers 0", {}, "--mtp_num_layers: no effect"),
        ("sft --moe_router_dtype fp32", {}, "--moe_router_dtype: no effect"),
        ("sft --moe_router_dtype fp64 --ignore_args_error", {}, "--moe_router_dtype: ignored"),
        ("sft --cp_comm_type a2a", {}, "--context_parallel_size is 1"),
        ("sft --context_parallel_size 2 --cp_comm_type p2p", {"cp_comm_type": "all_gather"}, "translated"),
        ("sft --context_parallel_size 2 --cp_comm_type ring", {}, "any value but a2a means all_gather"),
        ("sft --owl 1 --ignore_args_error", {}, "--owl: ignored"),
        ("rlhf --loss_type hinge --label_smoothing 0.1", {}, "--label_smoothing: no effect: --loss_type hinge"),
        (f"rlhf {GRPO} --sleep_level 1", {}, "--use_vllm is off"),
        (f"rlhf {GRPO} --beta 0 --ref_model x", {}, "no reference is loaded"),
        ("rlhf --rlhf_type ppo --reward_model rm --cliprange 0.1", {"epsilon": 0.1}, "translated: --epsilon 0.1"),
    ],
)
def test_a_flag_not_honoured_as_written_gets_one_line(line, expected, note):
    parsed = parse(line)
    assert {name: getattr(parsed.config, name) for name in expected} == expected
    assert len(parsed.notes) == 1 and note in parsed.notes[0]


def test_a_hub_token_is_refused_without_being_shown():
    with pytest.raises(ConfigError, match="^--hub_token is refused.*HF_TOKEN") as error:
        parse("sft --hub_token hf_secret")
    assert "hf_secret" not in str(error.value)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sft --max_lenght 5", "Did you mean --max_length?"),
        ("rlhf --num_generations 4 --rlhf_typ grpo", "Did you mean --rlhf_type?"),
        ("rlhf --rlhf_type grop --num_generations 4", "Did you mean grpo?"),
        ("sft --learning_rate 1", "The nearest here is --lr."),
        ("sft --temperature 0.9", "--temperature does not apply to `megatron sft`"),
        ("rlhf --cliprange 0.2", "--cliprange does not apply to `megatron rlhf --rlhf_type dpo`"),
        ("sft --rlhf_type dpo", "Use `megatron rlhf --rlhf_type dpo`"),
        ("rlhf --rlhf_type sft", "Use `megatron sft`"),
        ("rlhf --rlhf_type dpo --teacher_model x", "it is a flag of grpo, gkd"),
        ("sft --task_type embedding", "--task_type embedding is refused"),
        ("sft --task_type generative_reranker", "--task_type generative_reranker is refused"),
        ("sft --task_type causal_lm --num_labels 2", "--num_labels describes a classifier"),
        ("sft --num_labels 2 --enable_dft_loss true", "cannot work with --task_type seq_cls"),
        ("rlhf --rlhf_type rm --num_labels 2", "--num_labels does not apply"),
        ("sft --optimizer muon --muon_scalar_optimizer lion", "Use adam"),
        ("sft --optimizer muon --optimizer_cpu_offload true", "cannot work with --optimizer muon"),
        ("sft --optimizer dist_muon --use_precision_aware_optimizer true", "cannot work with --optimizer dist_muon"),
        ("sft --optimizer muon --muon_min_lr 0.1", "--muon_min_lr 0.1 is above --lr"),
        ("sft --optimizer muon --min_lr 1e-6 --muon_lr 1e-7", "--min_lr 1e-06 is above --muon_lr"),
        (f"rlhf {GRPO} --in_flight_updates", "--in_flight_updates needs --async_generate"),
        (f"rlhf {GRPO} --loss_type real --global_batch_size 4 --steps_per_generation 2", "must hold whole groups"),
        (f"rlhf {GRPO} --loss_type real --importance_sampling_level sequence", "cannot work with --loss_type real"),
        ("sft --bf16 --fp16", "--bf16 and --fp16"),
        ("sft --save a --output_dir b", "--save and --output_dir"),
        ("sft --lr", "--lr needs a value"),
        ("sft --system Be brief", "Quote"),
        ("sft --lr fast", "--lr fast is not valid"),
        ("sft --packing maybe", "--packing maybe is not valid"),
        ("sft --num_workers many", "--num_workers many is not valid"),
        ("sft --columns {q:query}", "JSON object"),
        ("sft --dataset", "--dataset is missing"),
    ],
)
def test_a_bad_command_gets_one_message_that_names_the_cause(line, message):
    with pytest.raises(ConfigError) as refusal:
        parse(line)
    assert message in str(refusal.value)


def test_a_yaml_file_keeps_text_literal_and_the_command_line_overrides_it(tmp_path):
    path = tmp_path / "run.yaml"
    lines = [
        "ENV: {NPROC_PER_NODE: 2, NCCL_DEBUG: off}",
        "rlhf_type: grpo",
        "model: org/owl",
        "dataset: a.jsonl",
        "reward_funcs: [accuracy, format]",
        "lr: 1e-5",
        "seed: 1",
        "save_strategy: no",
        "system: 007",
        "max_length: null",
        "columns: {no: query}",
        "vllm_engine_kwargs: {swap_space: 4}",
    ]
    path.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    parsed = parse_train_args("rlhf", [str(path), "--seed", "2"])
    config = parsed.config
    assert (config.task, config.dataset, config.reward_funcs) == ("grpo", ["a.jsonl"], ["accuracy", "format"])
    assert (config.lr, config.seed, config.save_strategy, config.system) == (1e-5, 2, "no", "007")
    assert (config.max_length, config.columns, config.vllm_engine_kwargs) == (None, {"no": "query"}, {"swap_space": 4})
    assert read_arguments([str(path)]).env == {"NPROC_PER_NODE": "2", "NCCL_DEBUG": "off"}


@pytest.mark.parametrize("task", BY_TASK)
def test_a_runs_args_json_repeats_the_run(tmp_path, task):
    config = parse(BY_TASK[task], COMMON).config
    path = tmp_path / "args.json"
    path.write_text(config.model_dump_json())
    assert parse_train_args(BY_TASK[task].split()[0], [str(path)]).config.model_dump() == config.model_dump()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("absent.yaml", None, "No such file"),
        ("broken.yaml", b"lr: [1\nseed: 2", "line 2"),
        ("broken.json", b'{"lr":\n', "line 2"),
        ("list.json", b"[1]", "must map flag names"),
        ("empty.yaml", b"", "must map flag names"),
        ("wide.yaml", "lr: 1".encode("utf-16"), "utf-8"),
        ("env.yaml", b"ENV: [A]", "ENV in"),
        ("alias.yaml", b"seed: &a 1\ndata_seed: *a", "aliases"),
        pytest.param("deep.json", b"[" * 100_000, "recursion", id="deep"),
        pytest.param("data.json", b" " * 2_000_000, "over 1 MiB", id="large"),
    ],
)
def test_a_bad_file_of_flags_is_named(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ConfigError) as refusal:
        parse_train_args("sft", [str(tmp_path / name)])
    assert name in str(refusal.value) and message in str(refusal.value)


def test_the_tables_agree_with_the_fields():
    fields = TrainConfig.model_fields
    accepted = [name for group in compat.ACCEPTED for name in group.flags]
    unsupported = [name for feature in compat.UNSUPPORTED + compat.SKIPPABLE for name in feature.flags]
    names = [*fields, *accepted, *unsupported, *compat.RENAMED, *compat.TRL_NAMES]
    assert len(names) == len(set(names))
    assert {*compat.RENAMED.values(), *compat.TRL_NAMES.values(), *compat.RESPELLED} <= {*fields, *accepted}
    config = parse(f"rlhf {GRPO}").config
    patterns = [pattern for _, listed, _ in idle.rules(config) for pattern in listed.split()]
    assert [pattern for pattern in patterns if not fnmatch.filter(fields, pattern)] == []


FLAGS = [*TrainConfig.model_fields, *compat.RENAMED, "bf16", "use_hf", "rlhf_type", "distributed_timeout_minutes"]
WORDS = ["0", "1", "2", "16", "-1", "0.5", "nan", "true", "false", "none", "", "full", "lora", "{}", "[", "é", "9" * 30]


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(["sft", "pt", "rlhf", "rlhf --rlhf_type kto", f"rlhf {GRPO}"]),
    st.dictionaries(st.sampled_from(FLAGS), st.lists(st.sampled_from(WORDS), max_size=2), max_size=2),
)
def test_any_command_is_refused_plainly_or_accounts_for_every_flag(command, flags):
    line = " ".join([command, *(shlex.join([f"--{name}", *words]) for name, words in flags.items())])
    try:
        parsed = parse(line)
    except ConfigError as refusal:
        assert "--" in str(refusal)
        return
    assert flags.keys() <= {resolution.flag for resolution in parsed.resolutions}
    assert TrainConfig(**json.loads(parsed.config.model_dump_json())).model_dump() == parsed.config.model_dump()

"""Commands that combine flags as ms-swift's Megatron examples do, in the spellings of 3.12 and of 4.x."""

import shlex

import pytest

from swift_megatron.cli.main import main

OLD = "--load_safetensors true --save out --max_epochs 2 --save_interval 50 --log_interval 2 --num_workers 2"
NEW = "--output_dir out --num_train_epochs 2 --save_steps 50 --logging_steps 2 --dataloader_num_workers 2"
USUAL = "--model org/model --dataset 'org/rows#300' --finetune --no_save_optim --no_save_rng --attention_backend flash"

LORA = "--tuner_type lora --lora_rank 4"
RECOMPUTE = "--recompute_granularity full --recompute_method uniform --recompute_num_layers 1"
TP = "--tensor_model_parallel_size 2 --sequence_parallel true"
EXPERTS = "--expert_model_parallel_size 2 --moe_grouped_gemm true --moe_permute_fusion true --moe_aux_loss_coeff 1e-4"
FP8 = "--fp8_format e4m3 --fp8_recipe blockwise --fp8_param_gather true"
COLOCATED = "--use_vllm true --vllm_mode colocate --vllm_max_model_len 900 --sleep_level 1 --max_completion_length 99"
SERVED = "--use_vllm true --vllm_mode server --vllm_server_host sampler --vllm_server_port 8001"
OFFLOADED = "--offload_model true --offload_optimizer true --offload_bridge false"
GRPO, GKD = "rlhf --rlhf_type grpo", "rlhf --rlhf_type gkd"

# Each command, and the flags that must be honoured in it.
COMMANDS = {
    f"sft {TP} {RECOMPUTE} --optimizer dist_muon": "optimizer",
    f"sft {TP} {EXPERTS} {LORA} --target_modules linear_qkv --packing true --mtp_num_layers 1": "mtp_num_layers",
    f"sft {FP8} {LORA} {RECOMPUTE} --mtp_num_layers 1 --freeze_llm false --freeze_vit true": "fp8_format",
    f"sft {EXPERTS} {LORA} --target_modules all-linear all-router --packing true --task_type seq_cls --num_labels 3": (
        "task_type num_labels packing"
    ),
    f"sft {LORA} --add_non_thinking_prefix true --loss_scale ignore_empty_think": "loss_scale",
    "sft --mlp_chunks_for_training 2 --recompute_granularity selective --recompute_modules core_attn": "",
    "sft --pipeline_model_parallel_size 2 --pipeline_model_parallel_layout 'Et|tL'": "pipeline_model_parallel_layout",
    f"{GRPO} {SERVED} --reward_funcs accuracy --loss_type real --beta 0.01 --micro_batch_size 8": "loss_type",
    f"{GRPO} {COLOCATED} {OFFLOADED} {LORA} --teacher_model org/large --num_generations 1 --steps_per_generation 2 "
    "--beta 0 --top_k 0 --freeze_vit false": "teacher_model num_generations",
    f"{GRPO} {COLOCATED} --teacher_model org/large --offload_teacher_model true --advantage_estimator grpo": (
        "teacher_model offload_teacher_model"
    ),
    f"{GKD} {COLOCATED} {TP} {LORA} --pipeline_model_parallel_size 2 --context_parallel_size 2 --seq_kd false "
    "--teacher_model org/large --offload_teacher_model true --lmbda 1 --beta 1": "teacher_model lmbda beta",
    f"{GKD} {COLOCATED} --teacher_model org/large --lmbda 1 --multi_turn_scheduler math_tip_trick --max_turns 3 "
    "--loss_scale last_round --truncation_strategy delete --remove_unused_columns false": "multi_turn_scheduler",
    f"{GKD} {COLOCATED} --lmbda 1.0 --temperature 1.1 --sft_alpha 0": "temperature",
    f"{GKD} {SERVED} --teacher_model_server http://teacher:8002 --gkd_logits_topk 16 --lmbda 1": (
        "teacher_model_server gkd_logits_topk"
    ),
    f"{GKD} {LORA} --teacher_model_server http://teacher:8002 --gkd_logits_topk 16 --lmbda 0": "teacher_model_server",
}


def print_config(command):
    return main(shlex.split(f"{command} {USUAL} --print_config true"))


@pytest.mark.parametrize("spelling", [OLD, NEW], ids=["3.12", "4.x"])
@pytest.mark.parametrize("command", COMMANDS, ids=range(len(COMMANDS)))
def test_the_command_passes_and_what_it_is_about_is_honoured(command, spelling, capsys):
    assert print_config(f"{command} {spelling}") == 0
    outcomes = dict(line.split(None, 1) for line in capsys.readouterr().out.splitlines() if line.startswith("  --"))
    for flag in COMMANDS[command].split():
        assert outcomes[f"--{flag}"] == "honoured"
    for flag in outcomes.keys() & {"--remove_unused_columns", "--mlp_chunks_for_training"}:
        assert outcomes[flag].startswith("no effect: ")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("sft --task_type embedding", "embedding"),
        ("sft --task_type generative_reranker", "reranker"),
        (f"{GRPO} {SERVED}", "If `swift rollout` ran a gym environment"),
    ],
)
def test_what_stays_refused_says_why(command, message, capsys):
    assert print_config(command) == 2
    assert message in capsys.readouterr().err

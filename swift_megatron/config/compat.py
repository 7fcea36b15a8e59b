"""What becomes of the flags of ms-swift and TRL that are not fields of the config."""

from dataclasses import dataclass

RENAMED = {
    "save": "output_dir",
    "save_interval": "save_steps",
    "eval_interval": "eval_steps",
    "log_interval": "logging_steps",
    "max_epochs": "num_train_epochs",
    "train_type": "tuner_type",
    "num_workers": "dataloader_num_workers",
    "load": "mcore_model",
    "adapter_load": "mcore_adapter",
    "mcore_adapters": "mcore_adapter",
    "ref_load": "mcore_ref_model",
    "ref_adapter_load": "mcore_ref_adapter",
    "num_virtual_stages_per_pipeline_rank": "virtual_pipeline_model_parallel_size",
    "distributed_backend": "ddp_backend",
    "cliprange": "epsilon",
    "calculate_kl": "calculate_KL",
}

# For each flag, other spellings of its values.
RESPELLED = {
    "torch_dtype": {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "auto": "none"},
    "tuner_type": {"lora_llm": "lora"},
    "scale_rewards": {"true": "group", "false": "none"},
}


@dataclass(frozen=True)
class Accepted:
    """Flags that change no result here, each with the type of its value. `note` completes "no effect: "."""

    note: str
    flags: dict[str, type]


def _switches(*names: str) -> dict[str, type]:
    return dict.fromkeys(names, bool)


ACCEPTED = (
    Accepted(
        "the attention kernel is chosen for the device",
        {"attention_backend": str, "use_flash_attn": bool, "attn_impl": str},
    ),
    Accepted(
        "the loss is always fused with the output projection",
        {"cross_entropy_loss_fusion": bool, "cross_entropy_fusion_impl": str},
    ),
    Accepted(
        "MoE kernels are chosen for the device",
        _switches("moe_grouped_gemm", "moe_permute_fusion", "moe_shared_expert_overlap", "moe_enable_deepep")
        | {"moe_token_dispatcher_type": str},
    ),
    Accepted(
        "fused kernels are chosen for the device",
        _switches(
            *("gradient_accumulation_fusion", "no_gradient_accumulation_fusion", "masked_softmax_fusion"),
            *("no_masked_softmax_fusion", "bias_dropout_fusion", "no_bias_dropout_fusion", "bias_activation_fusion"),
            *("no_bias_swiglu_fusion", "apply_rope_fusion", "no_rope_fusion", "tp_comm_overlap"),
        ),
    ),
    Accepted(
        "no token is ever dropped, since dropping would make results depend on the layout",
        {"moe_expert_capacity_factor": float, "moe_pad_expert_input_to_capacity": bool, "moe_token_drop_policy": str},
    ),
    Accepted(
        "rows are tokenised before training, so there are no loader processes",
        {"dataloader_num_workers": int, "dataloader_prefetch_factor": int}
        | _switches("dataloader_pin_memory", "dataloader_persistent_workers", "lazy_tokenize"),
    ),
    Accepted(
        "micro-batches are always packed, without padding",
        _switches("padding_free", "mlp_padding_free", "group_by_length"),
    ),
    Accepted("a loss is always averaged over the whole step", _switches("calculate_per_token_loss")),
    Accepted("Hugging Face weights are read directly", _switches("load_safetensors", "use_cpu_initialization")),
    Accepted("random state follows from the seed and the step", _switches("no_save_rng", "no_load_rng")),
    Accepted("the backend is NCCL on GPUs and Gloo on CPUs", {"ddp_backend": str}),
    Accepted("garbage collection is left to Python", {"manual_gc": bool, "manual_gc_steps": int}),
    Accepted(
        "the trainer stays on the device while sampling; --sleep_level and --optimizer_cpu_offload save memory",
        _switches("offload_model", "offload_optimizer", "offload_bridge"),
    ),
    Accepted("vLLM receives the merged weights", _switches("vllm_enable_lora")),
    Accepted("weights are kept and gathered in the training dtype", _switches("fp8_param_gather")),
    Accepted(
        "the model's own config and chat template decide",
        {"model_type": str, "template": str, "agent_template": str},
    ),
)


@dataclass(frozen=True)
class Unsupported:
    """A feature that is missing. Each flag maps to the values, in lower case, that leave the feature off."""

    reason: str
    flags: dict[str, tuple[str, ...]]


_OFF = ("false", "0")
_UNSET = ("none",)
NO_DISTILLATION = "distillation is not supported. Generate answers with the teacher and train on them with sft"

UNSUPPORTED = (
    Unsupported(
        NO_DISTILLATION,
        {"teacher_model": _UNSET, "teacher_model_server": _UNSET, "lmbda": ("0.5",), "offload_teacher_model": _OFF}
        | {"seq_kd": _OFF},
    ),
    Unsupported(
        "master weights are always fp32. Save memory with --exp_avg_dtype bf16 --exp_avg_sq_dtype bf16",
        {"main_params_dtype": ("fp32",)},
    ),
    Unsupported(
        "multi-token prediction is not supported. Leave it out to train the next-token head alone",
        {"mtp_num_layers": ("none", "0"), "mtp_loss_scaling_factor": ("0.1",)},
    ),
    Unsupported(
        "classification, embedding and reranker heads are not supported. --rlhf_type rm trains a scalar head",
        {"task_type": ("causal_lm",), "num_labels": _UNSET, "problem_type": _UNSET},
    ),
    Unsupported(
        "rollouts have one turn. Put the earlier turns in the prompt and score the last with --reward_funcs",
        {"multi_turn_scheduler": _UNSET, "max_turns": ("none", "1"), "gym_env": _UNSET, "use_gym_env": _OFF},
    ),
    Unsupported(
        "routing is not replayed. --rollout_importance_sampling_mode corrects for a sampler that differs",
        {"router_replay_mode": ("disabled",)},
    ),
    Unsupported(
        "sampling does not overlap training. --steps_per_generation samples less often", {"async_generate": _OFF}
    ),
    Unsupported("the reference stays fixed. Start a new run from a checkpoint to move it", {"sync_ref_model": _OFF}),
    Unsupported(
        "the real and fipo losses are not supported. The nearest are --loss_type sapo and dapo",
        {"real_tau": ("0.5",), "fipo_*": ()},
    ),
    Unsupported("Muon is not supported. Use --optimizer adam", {"muon_*": ()}),
    Unsupported(
        "only text models are supported",
        {"freeze_llm": _OFF, "freeze_vit": ("true", "1"), "freeze_aligner": ("true", "1"), "max_pixels": _UNSET},
    ),
    Unsupported(
        "single modules cannot be frozen. Use --tuner_type lora, with --modules_to_save for those to train in full",
        {"freeze_parameters": _UNSET, "freeze_parameters_ratio": ("0", "0.0"), "trainable_parameters": _UNSET},
    ),
    Unsupported(
        "the SFT loss is plain cross-entropy. A message's own loss_scale key weights a turn",
        {"enable_dft_loss": _OFF, "enable_channel_loss": _OFF},
    ),
    Unsupported(
        "stages are set by their sizes. Use --decoder_first_pipeline_num_layers and --decoder_last_pipeline_num_layers",
        {"pipeline_model_parallel_layout": _UNSET},
    ),
    Unsupported(
        "selective recompute covers norms and SwiGLU. --recompute_granularity full saves more",
        {"recompute_modules": ("core_attn",)},
    ),
    Unsupported(
        "the model's own config decides. Edit config.json in a copy of the model's folder",
        {"rope_scaling": _UNSET, "max_position_embeddings": _UNSET},
    ),
    Unsupported(
        "ms-swift's exported caches cannot be read. Use --dataset with --load_from_cache_file true",
        {"cached_dataset": _UNSET, "cached_val_dataset": _UNSET},
    ),
)

UNSUPPORTED_VALUES = {
    ("rlhf_type", "gkd"): NO_DISTILLATION,
    ("optimizer", "muon"): "Muon is not supported. Use adam",
    ("optimizer", "dist_muon"): "Muon is not supported. Use adam",
}

# TRL's names are refused with a pointer, not translated: its defaults and its batch arithmetic differ.
TRL_NAMES = {
    "model_name_or_path": "model",
    "dataset_name": "dataset",
    "dtype": "torch_dtype",
    "learning_rate": "lr",
    "lr_scheduler_type": "lr_decay_style",
    "warmup_steps": "lr_warmup_iters",
    "warmup_ratio": "lr_warmup_fraction",
    "max_steps": "train_iters",
    "max_grad_norm": "clip_grad",
    "adam_epsilon": "adam_eps",
    "per_device_train_batch_size": "micro_batch_size",
    "gradient_accumulation_steps": "global_batch_size",
    "gradient_checkpointing": "recompute_granularity",
    "use_peft": "tuner_type",
    "lora_r": "lora_rank",
    "lora_target_modules": "target_modules",
    "reward_model_name_or_path": "reward_model",
}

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
    "muon_fp32_matmul_prec": {"low": "medium"},
    "cp_comm_type": {"p2p": "all_gather", "a2a+p2p": "all_gather", "allgather": "all_gather"},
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
            *("optimizer_cuda_graph", "attention_softmax_in_fp32", "apply_query_key_layer_scaling"),
        ),
    ),
    Accepted(
        "the exchanges between ranks have a fixed schedule",
        _switches(
            *("overlap_p2p_comm", "batch_p2p_comm", "align_param_gather", "align_grad_reduce", "nccl_comm_warmup"),
            "overlap_param_gather_with_optimizer_step",
        )
        | {"cp_partition_mode": str, "microbatch_group_size_per_vp_stage": int},
    ),
    Accepted(
        "checkpoints have one format, which loads in any layout",
        _switches(
            *("use_persistent_ckpt_worker", "dist_ckpt_save_pre_mcore_014", "dist_ckpt_optim_fully_reshardable"),
            "distrib_optim_fully_reshardable_mem_efficient",
        )
        | {"max_shard_size": str},
    ),
    Accepted("--main_grads_dtype decides, and is fp32 by default", _switches("accumulate_allreduce_grads_in_fp32")),
    Accepted(
        "no token is ever dropped, since dropping would make results depend on the layout",
        {"moe_expert_capacity_factor": float, "moe_pad_expert_input_to_capacity": bool, "moe_token_drop_policy": str},
    ),
    Accepted(
        "rows are tokenised before training, so there are no loader processes",
        {"dataloader_num_workers": int, "dataloader_prefetch_factor": int, "dataloader_multiprocessing_context": str}
        | _switches("dataloader_pin_memory", "dataloader_persistent_workers", "lazy_tokenize"),
    ),
    Accepted(
        "micro-batches are always packed, without padding",
        _switches("padding_free", "mlp_padding_free", "group_by_length"),
    ),
    Accepted("a loss is always averaged over the whole step", _switches("calculate_per_token_loss")),
    Accepted(
        "Hugging Face weights are read directly",
        _switches("load_safetensors", "use_cpu_initialization", "perform_initialization", "check_model")
        | {"bridge_backend": str},
    ),
    Accepted(
        "random state follows from the seed and the step", _switches("no_save_rng", "no_load_rng", "te_rng_tracker")
    ),
    Accepted("the backend is NCCL on GPUs and Gloo on CPUs", {"ddp_backend": str}),
    Accepted(
        "garbage collection is left to Python", {"manual_gc": bool, "manual_gc_steps": int, "manual_gc_eval": bool}
    ),
    Accepted(
        "weights are exported a bucket at a time, so no copy of the model needs offloading",
        _switches("offload_bridge"),
    ),
    Accepted(
        "vLLM receives the merged weights, a bucket at a time", {"vllm_enable_lora": bool, "move_model_batches": int}
    ),
    Accepted("weights are kept and gathered in the training dtype", _switches("fp8_param_gather")),
    Accepted(
        "the model's own config and chat template decide",
        {"model_type": str, "teacher_model_type": str, "template": str, "agent_template": str},
    ),
    Accepted("the chat template decides how an answer without reasoning begins", _switches("add_non_thinking_prefix")),
    Accepted(
        "an MLP takes a micro-batch whole; --recompute_granularity full saves its activations",
        {"mlp_chunks_for_training": int},
    ),
    Accepted("rewards and schedulers always get every column", _switches("remove_unused_columns")),
    Accepted("schedulers run beside the trainer and always get the row", _switches("vllm_server_pass_dataset")),
)


@dataclass(frozen=True)
class Unsupported:
    """A feature that is missing. Each flag maps to the values, in lower case, that leave the feature off."""

    reason: str
    flags: dict[str, tuple[str, ...]]


_OFF = ("false", "0")
_ON = ("true", "1")
_UNSET = ("none",)

# Flags that were once unsupported. These values were accepted with every task then, so they still are.
ACCEPTED_BY_EVERY_TASK = {
    **dict.fromkeys(("freeze_parameters", "freeze_parameters_regex"), _UNSET),
    **dict.fromkeys(("trainable_parameters", "trainable_parameters_regex"), _UNSET),
    **dict.fromkeys(("vllm_limit_mm_per_prompt", "vllm_mm_processor_cache_gb"), _UNSET),
    "multi_turn_scheduler": _UNSET,
    "task_type": ("causal_lm",),
    "num_labels": _UNSET,
    "problem_type": _UNSET,
    "enable_dft_loss": _OFF,
    "enable_channel_loss": _OFF,
    "max_turns": (*_UNSET, "1"),
    "gym_env": _UNSET,
    "use_gym_env": _OFF,
    "completion_length_limit_scope": ("per_round", "total"),
    "async_generate": _OFF,
    "sync_ref_model": _OFF,
    "ref_model_sync_steps": ("512",),
    "ref_model_mixup_alpha": ("0.6",),
    "real_tau": ("0.5",),
    "router_replay_mode": ("disabled",),
    "mtp_num_layers": (*_UNSET, "0"),
    "mtp_loss_scaling_factor": ("0.1",),
    "mtp_decoder_input_detach": _OFF,
    "mtp_shared_weights": _OFF,
    "teacher_model": _UNSET,
    "teacher_model_server": _UNSET,
    "lmbda": ("0.5",),
    "offload_teacher_model": _OFF,
    "seq_kd": _OFF,
    "gkd_logits_topk": _UNSET,
    "sft_alpha": ("0", "0.0"),
}
_NO_HEADS = "embedding and reranker training is not supported. --task_type seq_cls trains a classifier"
_SELECTIVE = "selective recompute covers norms and gated activations. --recompute_granularity full saves more"

UNSUPPORTED = (
    Unsupported(
        "master weights are always fp32. Save memory with --exp_avg_dtype bf16 --exp_avg_sq_dtype bf16",
        {"main_params_dtype": ("fp32",)},
    ),
    Unsupported(
        _SELECTIVE,
        {"recompute_modules": ("core_attn",)},
    ),
    Unsupported(
        "the model's own config decides. To stretch its positions, use --rope_scaling with --max_model_len",
        {"max_position_embeddings": _UNSET},
    ),
    Unsupported(
        "ms-swift's exported caches cannot be read. Use --dataset with --load_from_cache_file true",
        {"cached_dataset": _UNSET, "cached_val_dataset": _UNSET},
    ),
)

# Refused likewise, unless --ignore_args_error skips them.
SKIPPABLE = (
    Unsupported(_NO_HEADS, {"mrl_dims": _UNSET}),
    Unsupported(
        "ms-swift 4 removed it. Rewrite the history in a --multi_turn_scheduler",
        {"context_manager": _UNSET, "multi_turn_func": _UNSET},
    ),
    Unsupported(
        "a tower is loaded only where images can come. Leave it out",
        {"language_model_only": _OFF},
    ),
    Unsupported(
        "the tower uses torch's own attention and recompute. Leave it out",
        {"vit_attn_impl": (*_UNSET, "sdpa"), "vit_gradient_checkpointing_kwargs": _UNSET},
    ),
    Unsupported(_SELECTIVE, {"moe_layer_recompute": _OFF}),
    Unsupported("routers always compute in fp32. Leave it out", {"moe_router_dtype": ("fp32",)}),
    Unsupported(
        "experts are balanced over each sequence. Set the weight of that loss with --moe_aux_loss_coeff",
        {"moe_router_load_balancing_type": ("seq_aux_loss",)},
    ),
    Unsupported(
        "warm-up starts from 0, and there is no WSD schedule. Use --lr_warmup_iters and --lr_decay_style",
        {"lr_warmup_init": ("0", "0.0"), "lr_wsd_decay_style": ("exponential",), "lr_wsd_decay_iters": _UNSET},
    ),
    Unsupported(
        "weight decay is constant, and spares norms. Use --weight_decay",
        {"weight_decay_incr_style": ("constant",), "start_weight_decay": _UNSET, "end_weight_decay": _UNSET}
        | {"apply_wd_to_qk_layernorm": _OFF},
    ),
    Unsupported(
        "FSDP is not supported. --use_distributed_optimizer shards the optimizer, and TP and PP the weights",
        {"use_megatron_fsdp": _OFF, "strict_fsdp_dtensor_load": _ON}
        | {"data_parallel_sharding_strategy": ("optim_grads_params",)},
    ),
    Unsupported("FP4 is not supported. The nearest is --fp8_format", {"fp4_*": ()}),
    Unsupported(
        "all ranks share one order of rows and one set of weights. --max_tokens_per_microbatch evens out their work",
        {"data_sharding": _OFF, "data_parallel_random_init": _OFF, "sequence_packing_scheduler": _UNSET},
    ),
    Unsupported(
        "it belongs to a model family that is not supported. Leave it out",
        {"dsa_*": (), "apply_dsa_kernel_fusion": _OFF, "csa_dense_mode": _OFF, "use_fused_mhc": _OFF}
        | {"mhc_recompute_layer_num": _UNSET, "engram_tokenizer_map": _UNSET, "linear_decoupled_in_proj": _OFF}
        | {"save_missing_weights": _OFF},
    ),
    Unsupported(
        "ms-swift's hooks are not supported. Register a reward or a trainer in --external_plugins",
        {"callbacks": _UNSET, "reward_model_plugin": _UNSET, "megatron_extra_kwargs": _UNSET},
    ),
    Unsupported(
        "ranks start through NPROC_PER_NODE and NNODES, or torchrun. Leave it out",
        {"use_ray": _OFF, "local_rank": _UNSET, "skip_megatron_init": _OFF},
    ),
    Unsupported("a run's flags are saved and shown. Set HF_TOKEN in the environment", {"hub_token": _UNSET}),
    Unsupported(
        "a run's folder stands for its newest checkpoint, and a command names all its flags. Leave it out",
        {"create_checkpoint_symlink": _OFF, "load_args": _OFF},
    ),
    Unsupported(
        "this setting is fixed. Leave it out",
        {"vllm_server_group_port": _UNSET, "vllm_disable_cascade_attn": _OFF}
        | {"wandb_log_unique_prompts": ("none", *_OFF), "tensorboard_queue_size": ("50",)},
    ),
)

# What ms-swift's commands may say of a reward model, and is always so.
REWARD_HEAD = {"task_type": ["seq_cls"], "num_labels": ["1"], "problem_type": ["regression"]}

# The parser reads these itself.
SPECIAL = ("rlhf_type", "bf16", "fp16", "distributed_timeout_minutes", "use_hf", "help")

UNSUPPORTED_VALUES = {
    **{("task_type", name): _NO_HEADS for name in ("embedding", "reranker", "generative_reranker")},
    ("muon_scalar_optimizer", "lion"): "Lion is not supported. Use adam",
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
    "eval_strategy": "eval_steps",
    "evaluation_strategy": "eval_steps",
    "per_device_eval_batch_size": "micro_batch_size",
    "logging_strategy": "logging_steps",
    "logging_dir": "tensorboard_dir",
    "run_name": "wandb_exp_name",
    "optim": "optimizer",
    "save_only_model": "no_save_optim",
    "max_seq_length": "max_length",
    "max_prompt_length": "max_length",
    "max_new_tokens": "max_completion_length",
    "generation_max_length": "max_completion_length",
    "dataset_text_field": "columns",
    "assistant_only_loss": "loss_scale",
    "completion_only_loss": "loss_scale",
    "mask_truncated_completions": "overlong_filter",
    "max_concurrent_rollouts": "max_concurrent_episodes",
    "rollout_func": "agent",
    "lora_modules_to_save": "modules_to_save",
}

_SHARDING = "Here --use_distributed_optimizer shards the optimizer, and TP and PP the weights"
_UPLOAD = "Upload a checkpoint's folder with `hf upload`"
# For those that have no near flag here.
TRL_ADVICE = {
    "load_best_model_at_end": "Here --metric_for_best_model keeps the best checkpoint and names it at the end",
    "overwrite_output_dir": "A run is never overwritten here; --add_version true gives each its own folder",
    "use_liger_kernel": "Leave it out: the loss is always fused with the output projection",
    "do_train": "Leave it out: the command always trains",
    "do_eval": "Here --val_dataset or --split_dataset_ratio turns evaluation on",
    "use_cpu": 'Here CUDA_VISIBLE_DEVICES="" keeps a run on the CPU',
    "load_in_4bit": "Quantised training is not supported; --tuner_type lora saves the most memory",
    "load_in_8bit": "Quantised training is not supported; --tuner_type lora saves the most memory",
    "deepspeed": _SHARDING,
    "fsdp": _SHARDING,
    "push_to_hub": _UPLOAD,
    "hub_model_id": _UPLOAD,
}

"""Flags for saving, the schedule, the optimizer, the layout and logging."""

from pathlib import PurePath
from typing import Literal

from swift_megatron.config.fields import FlagGroup, derived, flag

MomentDtype = Literal["fp32", "bf16"]


class CheckpointFlags(FlagGroup):
    title = "Checkpoints"

    output_dir: str = derived(
        lambda c: f"megatron_output/{PurePath(c['model']).name.strip('<>')}",
        "megatron_output/<model>",
        "Folder for logs and checkpoints.",
        min_length=1,
    )
    add_version: bool = flag(True, "Put each run in its own v<N>-<date>-<time> subfolder.")
    save_strategy: Literal["steps", "epoch", "no"] = flag("steps", "When to save. The last step is saved unless no.")
    save_steps: int = flag(500, "Steps between checkpoints.", ge=1)
    save_total_limit: int | None = flag(None, "Checkpoints to keep; unset keeps all.", ge=1)
    metric_for_best_model: str | None = flag(None, "Evaluation metric whose best checkpoint is always kept.")
    greater_is_better: bool | None = flag(None, "Whether that metric should rise; unset infers it from the name.")
    early_stop_interval: int | None = flag(
        None, "Stop after this many evaluations with no gain in that metric, by default the reward or the loss.", ge=1
    )
    save_safetensors: bool = flag(True, "Write Hugging Face weights into each checkpoint.")
    merge_lora: bool = derived(
        lambda c: c["save_safetensors"] and c["tuner_type"] == "lora",
        "--save_safetensors",
        "With LoRA, also write the merged model to checkpoint-<step>-merged.",
    )
    async_save: bool = flag(False, "Write checkpoints while training goes on.")
    no_save_optim: bool = flag(False, "Leave the optimizer out of checkpoints.")
    resume_from_checkpoint: str | None = flag(
        None, "Checkpoint folder to go on from, or auto for the newest in --output_dir, if there is one."
    )
    finetune: bool = flag(True, "Take only weights from --mcore_model or --mcore_adapter; false resumes that run.")
    no_load_optim: bool = flag(False, "Resume with a fresh optimizer.")


class ScheduleFlags(FlagGroup):
    title = "Batches and schedule"

    micro_batch_size: int = flag(
        1, "Rows in one forward pass of one data-parallel rank. For multi-turn episodes it scales a token budget.", ge=1
    )
    global_batch_size: int = flag(16, "Rows in one optimizer step; completions for grpo, ppo and gkd.", ge=1)
    max_tokens_per_microbatch: int | None = flag(
        None, "Fill micro-batches up to this many tokens instead of by --micro_batch_size.", ge=2
    )
    share_prompts: bool = flag(
        True, "Compute once each prefix that sequences share: a system prompt, a prompt, an episode's history."
    )
    train_iters: int | None = flag(None, "Optimizer steps, over as many epochs as they need.", ge=1)
    num_train_epochs: int | None = derived(
        lambda c: None if c["train_iters"] else 1,
        "1 without --train_iters",
        "Passes over the data; wins over --train_iters.",
        ge=1,
    )
    lr: float = derived(
        lambda c: 1e-4 if c["tuner_type"] == "lora" else 1e-5, "1e-5; 1e-4 with LoRA", "Peak learning rate.", ge=0
    )
    min_lr: float = flag(0.0, "Learning rate at the end of the decay.", ge=0)
    lr_decay_style: Literal["constant", "linear", "cosine", "inverse-square-root"] = flag(
        "cosine", "Shape of the decay."
    )
    lr_decay_iters: int | None = flag(None, "Step at which the decay ends; unset means the last.", ge=1)
    lr_warmup_fraction: float | None = flag(None, "Share of the steps spent warming up.", ge=0, lt=1)
    lr_warmup_iters: int = flag(0, "Steps spent warming up.", ge=0)
    eval_steps: int = derived(lambda c: c["save_steps"], "--save_steps", "Steps between evaluations.", ge=1)
    eval_on_start: bool = flag(False, "Also evaluate before the first step, and log it as step 0.")
    eval_iters: int = flag(-1, "Batches in an evaluation; -1 takes every row and 0 none.", ge=-1)


class OptimizerFlags(FlagGroup):
    title = "Optimizer"

    optimizer: Literal["adam", "sgd", "muon", "dist_muon"] = flag(
        "adam", "AdamW, SGD with momentum, or Muon for matrices with AdamW for the rest. dist_muon is the same as muon."
    )
    weight_decay: float = flag(0.1, "Weight decay; biases and norms get none.", ge=0)
    clip_grad: float = flag(1.0, "Largest gradient norm; 0 turns clipping off.", ge=0)
    adam_beta1: float = flag(0.9, "Decay of Adam's first moment.", ge=0, lt=1)
    adam_beta2: float = flag(0.95, "Decay of Adam's second moment.", ge=0, lt=1)
    adam_eps: float = flag(1e-8, "Added to Adam's denominator.", gt=0)
    sgd_momentum: float = flag(0.9, "Momentum of SGD.", ge=0, lt=1)
    use_distributed_optimizer: bool = flag(True, "Shard the optimizer state over the data-parallel ranks.")
    use_precision_aware_optimizer: bool = flag(False, "Allow optimizer state below fp32; see the three dtypes below.")
    main_grads_dtype: Literal["fp32", "bf16"] = flag("fp32", "Precision of the accumulated gradients.")
    exp_avg_dtype: MomentDtype = flag("fp32", "Precision of Adam's first moment.")
    exp_avg_sq_dtype: MomentDtype = flag("fp32", "Precision of Adam's second moment.")
    optimizer_cpu_offload: bool = flag(False, "On a GPU, keep Adam's moments in host memory between steps.")
    optimizer_offload_fraction: float = flag(1.0, "Share of the moments that is offloaded.", gt=0, le=1)

    @property
    def uses_muon(self) -> bool:
        return self.optimizer in ("muon", "dist_muon")


class MuonFlags(FlagGroup):
    title = "Muon"

    muon_lr: float | None = flag(None, "Peak learning rate of the matrices; unset means --lr.", ge=0)
    muon_min_lr: float | None = flag(None, "Their learning rate at the end of the decay; unset means --min_lr.", ge=0)
    muon_momentum: float = flag(0.9, "Decay of the gradients' moving average.", ge=0, lt=1)
    muon_use_nesterov: bool = flag(False, "Use Nesterov's momentum.")
    muon_split_qkv: bool = flag(True, "Orthogonalise the query, key and value projections apart.")
    muon_scale_mode: Literal["spectral", "unit_rms_norm", "shape_scaling"] = flag(
        "spectral", "How a matrix's shape scales its update."
    )
    muon_extra_scale_factor: float = flag(1.0, "A further factor on the update, but not on weight decay.", gt=0)
    muon_coefficient_type: Literal["simple", "quintic", "polar_express", "cans", "aol", "deepseekv4"] = flag(
        "quintic", "The polynomials of the Newton-Schulz iteration."
    )
    muon_num_ns_steps: int = flag(5, "Steps of that iteration.", ge=1)
    muon_fp32_matmul_prec: Literal["medium", "high", "highest"] = flag(
        "medium", "Its precision: bf16, TF32 on a GPU, or fp32."
    )
    muon_tp_mode: Literal["duplicated", "blockwise", "distributed"] = flag(
        "duplicated", "Every value means duplicated: a matrix is orthogonalised whole, however TP splits it."
    )
    muon_scalar_optimizer: Literal["adam"] = flag("adam", "The optimizer of everything but the matrices.")


class LayoutFlags(FlagGroup):
    title = "Parallelism and memory"

    tensor_model_parallel_size: int = flag(1, "Ranks that split each layer (TP).", ge=1)
    sequence_parallel: bool = flag(False, "Split activations between layers over the TP ranks; off at TP 1.")
    pipeline_model_parallel_size: int = flag(1, "Pipeline stages (PP).", ge=1)
    virtual_pipeline_model_parallel_size: int | None = flag(None, "Interleaved model chunks on each stage.", ge=1)
    decoder_first_pipeline_num_layers: int | None = flag(None, "Layers on the first stage.", ge=1)
    decoder_last_pipeline_num_layers: int | None = flag(None, "Layers on the last stage.", ge=1)
    pipeline_model_parallel_layout: str | None = flag(
        None, "Every stage's parts in Megatron's notation, such as 'Et*3|t*4|t*4|tL'. It also sets the virtual stages."
    )
    account_for_embedding_in_pipeline_split: bool = flag(False, "Count the embedding as a layer of the first stage.")
    account_for_loss_in_pipeline_split: bool = flag(False, "Count the head and loss as a layer of the last stage.")
    context_parallel_size: int = flag(1, "Ranks that split each sequence (CP).", ge=1)
    cp_comm_type: str = flag(
        "all_gather", "How CP ranks attend: all_gather fetches the others' keys, and a2a trades tokens for heads."
    )
    expert_model_parallel_size: int = flag(1, "Ranks that share out the experts (EP).", ge=1)
    expert_tensor_parallel_size: int = flag(1, "Ranks that split each expert.", ge=1)
    overlap_grad_reduce: bool = flag(False, "Reduce gradients during the backward pass.")
    overlap_param_gather: bool = flag(False, "Gather updated weights during the forward pass.")
    recompute_granularity: Literal["selective", "full", "none"] = flag(
        "selective", "What backward recomputes: norms and gated activations, whole layers, or none."
    )
    recompute_method: Literal["uniform", "block"] | None = derived(
        lambda c: "uniform" if c["recompute_granularity"] == "full" else None,
        "uniform with full recompute",
        "Recompute every layer, in groups (uniform), or only the first layers of each stage (block).",
    )
    recompute_num_layers: int | None = derived(
        lambda c: 1 if c["recompute_granularity"] == "full" else None,
        "1 with full recompute",
        "Layers in a group (uniform), or recomputed on each stage (block).",
        ge=1,
    )


class LoggingFlags(FlagGroup):
    title = "Logging"

    logging_steps: int = flag(5, "Steps between log lines.", ge=1)
    report_to: list[Literal["tensorboard", "wandb", "swanlab"]] = flag(
        ["tensorboard"], "Dashboards to write to, or none. logging.jsonl is always written."
    )
    tensorboard_dir: str | None = flag(None, "Folder for TensorBoard; unset means runs/ in the run's folder.")
    wandb_project: str = flag("megatron-swift", "Weights & Biases project.")
    wandb_exp_name: str | None = flag(None, "Weights & Biases run name.")
    swanlab_project: str = flag("megatron-swift", "SwanLab project.")
    swanlab_exp_name: str | None = flag(None, "SwanLab experiment name.")
    profile: bool = flag(False, "Write a torch profiler trace into the run's folder.")

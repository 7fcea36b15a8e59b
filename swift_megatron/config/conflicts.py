"""Combinations of flags that cannot work, whatever the model."""

import re
from collections.abc import Iterator

from swift_megatron.config.dataset_names import dataset_names
from swift_megatron.config.groups import Flags
from swift_megatron.config.tasks import BUILT_IN, TASKS, TaskSpec, unknown_task_message
from swift_megatron.config.wording import did_you_mean, unknown_metric_message

LOSS_SCALES = ("default", "last_round", "all")
LOSS_SCALE_MODIFIERS = ("ignore_empty_think", "hermes", "react", "trailing_newline")
STATE_DTYPES = ("main_grads_dtype", "exp_avg_dtype", "exp_avg_sq_dtype")


def conflicts(config: Flags) -> Iterator[str]:
    """A message for each combination that cannot work. A later check may rely on the earlier ones passing."""
    for check in (_model, _data, _schedule, _optimizer, _layout, _classification, _objective, _reference):
        yield from check(config)
    yield from _generation(config)
    if config.task_spec.online:
        for check in (_rollout, _episodes, _vllm, _asynchronous, _distillation):
            yield from check(config)
    elif config.predict_with_generate:
        yield from _vllm(config)


def missing_inputs(c: Flags) -> Iterator[str]:
    """The conflicts that a model, a dataset or a reward would mend. `train` may add those to a finished config."""
    if not c.model:
        yield "--model is missing. Give a Hugging Face model folder or hub id."
    if c.interleave_prob and c.dataset and len(c.interleave_prob) != len(c.dataset):
        yield (
            f"--interleave_prob has {len(c.interleave_prob)} weight(s), but --dataset has {len(c.dataset)} "
            "dataset(s). Give one weight for each, in the same order."
        )
    if c.streaming and c.split_dataset_ratio and not c.val_dataset:
        yield "--split_dataset_ratio cannot hold rows out of a --streaming dataset. Use --val_dataset."
    if c.watched_metric and not (c.eval_iters and (c.val_dataset or c.split_dataset_ratio)):
        flag = "early_stop_interval" if c.early_stop_interval else "metric_for_best_model"
        yield f"--{flag} needs --val_dataset or --split_dataset_ratio, and an --eval_iters other than 0."
    if c.task_spec.online or c.predict_with_generate:
        yield from _rewards(c)
    if c.names_teacher and not c.task_spec.distils:
        yield from _teacher_without_rewards(c)
    metric = (c.metric_for_best_model or "").removeprefix("eval_")
    rewarded = c.reward_funcs or c.reward_model or c.plays_episodes or c.external_plugins
    if c.predict_with_generate and not rewarded and (metric == "reward" or metric.startswith("pass@")):
        yield f"--metric_for_best_model {c.metric_for_best_model} needs --reward_funcs or --reward_model."


def _model(c: Flags) -> Iterator[str]:
    if c.task not in TASKS and not c.external_plugins:
        yield unknown_task_message(c.task)
    if c.fp8_format and c.transformer_impl != "transformer_engine":
        yield "--fp8_format cannot work with --transformer_impl local. Use --transformer_impl transformer_engine."
    if c.mtp_num_layers and c.task_spec.scalar_head:
        yield "--mtp_num_layers needs a head that predicts tokens, and this task trains one that scores. Remove it."
    if c.adapters and c.mcore_adapter:
        yield "--adapters and --mcore_adapter both name the starting adapter. Keep one."
    for name in ("target_regex", "freeze_parameters_regex", "trainable_parameters_regex"):
        try:
            re.compile(getattr(c, name) or "")
        except (re.error, OverflowError, RecursionError) as error:
            yield f"--{name} {getattr(c, name)} is not a regular expression: {error}."
    if not c.finetune and c.resume_from_checkpoint not in (None, "auto") and (c.mcore_model or c.mcore_adapter):
        yield "--finetune false and --resume_from_checkpoint each name a run to resume. Keep one."


def _data(c: Flags) -> Iterator[str]:
    parts = c.loss_scale.split("+")
    bases = [part for part in parts if part not in LOSS_SCALE_MODIFIERS]
    if len(bases) > 1 or not set(bases) <= set(LOSS_SCALES):
        yield (
            f"--loss_scale {c.loss_scale} is not supported. Choose one of {', '.join(LOSS_SCALES)}, optionally with "
            f"+{', +'.join(LOSS_SCALE_MODIFIERS)}; a message's own loss_scale key weights a single turn."
        )
    if c.truncation_strategy == "split" and c.task_spec.sample_kind != "text":
        yield "--truncation_strategy split would part completions from their prompts. Use it with `megatron pt` only."
    if c.packing and c.task_spec.online:
        yield (
            f"--packing cannot work with --rlhf_type {c.task}, whose lengths are known only after sampling. "
            "Use --max_tokens_per_microbatch."
        )
    if c.packing and c.packing_length and c.max_length and c.packing_length < c.max_length:
        yield (
            f"--packing_length {c.packing_length} cannot hold a row of --max_length {c.max_length}. "
            "Raise the first or lower the second."
        )
    if c.interleave_prob and not any(c.interleave_prob):
        yield "--interleave_prob gives every dataset the weight 0, so no row would be trained. Raise one."
    if 0 in c.interleave_prob and c.stopping_strategy != "first_exhausted":
        yield (
            f"--stopping_strategy {c.stopping_strategy} waits for every dataset to run out, which one with "
            "--interleave_prob 0 never does. Remove that dataset, or use first_exhausted."
        )
    if c.streaming and not c.train_iters:
        yield "--streaming needs --train_iters, because a stream's length is unknown."
    if c.streaming and c.save_strategy == "epoch":
        yield "--save_strategy epoch needs an epoch's length, which --streaming lacks. Use steps."


def _schedule(c: Flags) -> Iterator[str]:
    if c.min_lr > c.lr:
        yield f"--min_lr {c.min_lr:g} is above --lr {c.lr:g}. Lower --min_lr."
    if c.lr_warmup_fraction and c.lr_warmup_iters:
        yield "--lr_warmup_fraction and --lr_warmup_iters both set the warm-up. Keep one."
    if c.lr_decay_iters is not None and c.lr_warmup_iters >= c.lr_decay_iters:
        yield f"--lr_warmup_iters {c.lr_warmup_iters} must be below --lr_decay_iters {c.lr_decay_iters}."
    # A plugin may put its own trainer, with its own metrics, in a built-in task's place.
    # Channels take their names from the rows.
    known = None if c.external_plugins or c.enable_channel_loss or c.predict_with_generate else c.task_spec.eval_metrics
    known = known and (*known, *(f"mtp_{depth + 1}_loss" for depth in range(c.mtp_num_layers or 0)))
    known = known and (*known, *(f"{name}_{key}" for name in dataset_names(c.val_dataset) for key in known))
    # Without validation data the datasets' names are not known yet; see `missing_inputs`.
    known = known if c.val_dataset or c.split_dataset_ratio else None
    if c.metric_for_best_model and known and c.metric_for_best_model.removeprefix("eval_") not in known:
        yield unknown_metric_message(c.metric_for_best_model, known)


def _optimizer(c: Flags) -> Iterator[str]:
    for name in STATE_DTYPES:
        if getattr(c, name) != "fp32" and not c.use_precision_aware_optimizer:
            yield f"--{name} {getattr(c, name)} needs --use_precision_aware_optimizer true."
    for name in ("use_precision_aware_optimizer", "optimizer_cpu_offload"):
        if getattr(c, name) and c.optimizer != "adam":
            yield f"--{name} cannot work with --optimizer {c.optimizer}. Use adam."
    for name in ("use_precision_aware_optimizer", "overlap_param_gather"):
        if getattr(c, name) and not c.use_distributed_optimizer:
            yield f"--{name} needs --use_distributed_optimizer true."
    if c.uses_muon:
        lowest = "min_lr" if c.muon_min_lr is None else "muon_min_lr"
        peak = "lr" if c.muon_lr is None else "muon_lr"
        if getattr(c, lowest) > getattr(c, peak):
            yield f"--{lowest} {getattr(c, lowest):g} is above --{peak} {getattr(c, peak):g}. Lower --{lowest}."
    if c.overlap_param_gather and not c.overlap_grad_reduce:
        yield "--overlap_param_gather needs --overlap_grad_reduce true."


def _layout(c: Flags) -> Iterator[str]:
    for name in (
        "virtual_pipeline_model_parallel_size",
        "decoder_first_pipeline_num_layers",
        "decoder_last_pipeline_num_layers",
    ):
        if getattr(c, name) and c.pipeline_model_parallel_size == 1:
            yield f"--{name} {getattr(c, name)} needs a --pipeline_model_parallel_size above 1."
    ways = (
        ("pipeline_model_parallel_layout",),
        ("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"),
        ("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"),
    )
    given = [named[0] for way in ways if (named := [name for name in way if getattr(c, name)])]
    if len(given) > 1:
        yield f"--{given[0]} and --{given[1]} both say where the pipeline is cut. Keep one."
    if c.recompute_method and c.recompute_granularity == "selective":
        yield (
            f"--recompute_method {c.recompute_method} cannot work with --recompute_granularity selective. "
            "Use --recompute_granularity full or drop the method."
        )


def _classification(c: Flags) -> Iterator[str]:
    if c.task_type != "seq_cls":
        for name in ("num_labels", "problem_type"):
            if getattr(c, name):
                yield f"--{name} describes a classifier. Use --task_type seq_cls, or remove it."
        return
    if TASKS.get(c.task) is not BUILT_IN["sft"]:
        yield f"--task_type seq_cls has its own trainer, and a plugin registers another as {c.task}. Keep one."
    for name in ("enable_dft_loss", "enable_channel_loss"):
        if getattr(c, name):
            yield f"--{name} is for a language model's tokens, and cannot work with --task_type seq_cls. Remove it."


def _objective(c: Flags) -> Iterator[str]:
    task = c.task_spec.base_task
    if known := c.task_spec.loss_types:
        for name in c.loss_type:
            if name not in known:
                yield (
                    f"--loss_type {name} is not a loss of --rlhf_type {c.task}.{did_you_mean(name, known)} "
                    f"Choose from {', '.join(known)}."
                )
        if not c.loss_type or (len(c.loss_type) > 1 and task != "dpo"):
            yield f"--rlhf_type {c.task} takes one --loss_type, not {len(c.loss_type)}."
    if len(c.loss_weights) != len(c.loss_type):
        yield f"--loss_weights has {len(c.loss_weights)} values for {len(c.loss_type)} of --loss_type. Give one each."
    if c.beta == 0 and task in ("dpo", "kto", "simpo", "cpo"):
        yield f"--beta 0 leaves --rlhf_type {c.task} no preference to learn. Give a positive value, such as 0.1."
    for name in ("nca_pair", "bco_pair", "sppo_hard", "aot", "aot_unpaired", "apo_zero", "apo_down"):
        if name in c.loss_type and c.f_divergence_type != "reverse_kl":
            yield (
                f"--f_divergence_type {c.f_divergence_type} cannot work with --loss_type {name}, which is defined on "
                "the plain log-ratios. Use reverse_kl, or a loss such as sigmoid."
            )
    if "exo_pair" in c.loss_type and c.label_smoothing == 0:
        yield "--loss_type exo_pair takes the logarithm of --label_smoothing. Set it above 0, such as 1e-3."
    if task == "kto" and c.calculate_KL and c.global_batch_size == 1:
        yield (
            "--calculate_KL pairs each prompt with another row's completion, and --global_batch_size 1 has no other "
            "row. Raise --global_batch_size or pass --calculate_KL false."
        )


def _reference(c: Flags) -> Iterator[str]:
    if c.ref_adapters and c.mcore_ref_adapter:
        yield "--ref_adapters and --mcore_ref_adapter both name the reference's adapter. Keep one."
    for name in ("ref_model", "ref_adapters", "mcore_ref_model", "mcore_ref_adapter", "precompute_ref_log_probs"):
        if c.reference_free and getattr(c, name):
            yield f"--reference_free uses no reference, so --{name} cannot apply. Drop one of them."
    if c.sync_ref_model and "reference" in c.roles:
        yield from _moving_reference(c)
    if c.reference_pass != "inline":
        return
    if c.task_spec.online:
        yield f"--reference_pass inline cannot work with --rlhf_type {c.task}; only dpo and kto have it. Use sweep."
    if c.precompute_ref_log_probs:
        yield "--precompute_ref_log_probs frees the model that --reference_pass inline runs. Drop one of them."
    for name in ("aot", "aot_unpaired"):
        if name in c.loss_type:
            yield (
                f"--loss_type {name} sorts the whole step's pairs, which --reference_pass inline has not scored "
                "when the backward pass starts. Use sweep."
            )


def _moving_reference(c: Flags) -> Iterator[str]:
    """Log-probs that are kept must not outlive the reference that gave them."""
    if c.precompute_ref_log_probs:
        yield "--precompute_ref_log_probs scores the data once, and --sync_ref_model changes the scorer. Drop one."
    if c.task_spec.online and c.ref_model_sync_steps % (steps := c.steps_per_rollout):
        yield (
            f"--ref_model_sync_steps {c.ref_model_sync_steps} would move the reference in the middle of a rollout, "
            f"which is scored once for its {steps} steps. Use a multiple of {steps}, such as "
            f"{-(-c.ref_model_sync_steps // steps) * steps}."
        )


def cannot_generate(spec: TaskSpec) -> str | None:
    if spec.scalar_head:
        return "its model gives scores, and cannot generate text"
    return "its rows are plain text, with no prompt to generate from" if spec.sample_kind == "text" else None


def _generation(c: Flags) -> Iterator[str]:
    if c.predict_with_generate and (cause := cannot_generate(c.task_spec)):
        yield f"--predict_with_generate cannot work with this task: {cause}. Remove it."
    if c.task_spec.online and not c.temperature:
        yield "--temperature 0 leaves no distribution to train. For a greedy evaluation, use --eval_temperature 0."
    count = c.num_generations_eval
    if not c.eval_temperature and count > 1:
        yield (
            f"--num_generations_eval {count} would repeat one greedy completion {count} times. Raise "
            "--eval_temperature above 0, or take one completion."
        )
    wanted = re.search(r"(?:^|_)pass@([1-9]\d*)$", c.metric_for_best_model or "")
    # A plugin may log a key of that name itself.
    if wanted and int(wanted[1]) not in (1, count) and not c.external_plugins:
        yield f"--metric_for_best_model {c.metric_for_best_model} needs --num_generations_eval {wanted[1]}."


def _rollout(c: Flags) -> Iterator[str]:
    if not {"critic", "teacher"} & {*c.roles} and c.num_generations == 1:
        yield f"--rlhf_type {c.task} compares the completions of a prompt, so --num_generations must be at least 2."
    if c.generation_batch_size % c.global_batch_size:
        yield (
            f"--generation_batch_size {c.generation_batch_size} must be a multiple of "
            f"--global_batch_size {c.global_batch_size}."
        )
    if c.generation_batch_size != c.global_batch_size * c.steps_per_generation:
        yield (
            f"--generation_batch_size {c.generation_batch_size} is not --global_batch_size {c.global_batch_size} "
            f"times --steps_per_generation {c.steps_per_generation}. Give only one of the first and the last."
        )
    if c.generation_batch_size % c.num_generations:
        yield (
            f"A rollout's {c.generation_batch_size} completions (--generation_batch_size, or --global_batch_size "
            f"times --steps_per_generation) must be a multiple of --num_generations {c.num_generations}."
        )
    if "real" in c.loss_type and c.global_batch_size % c.num_generations:
        yield (
            f"--loss_type real has one loss for each group, so a step must hold whole groups. Make "
            f"--global_batch_size {c.global_batch_size} a multiple of --num_generations {c.num_generations}."
        )
    if "real" in c.loss_type and c.importance_sampling_level != "token":
        yield (
            f"--importance_sampling_level {c.importance_sampling_level} cannot work with --loss_type real, which has "
            "no ratio and already scores whole completions. Drop it."
        )


def _episodes(c: Flags) -> Iterator[str]:
    styles = [
        flag
        for flag, given in (
            ("--tools" if c.tools else "--environment_factory", c.tools or c.environment_factory),
            ("--gym_env" if c.gym_env else "--multi_turn_scheduler", c.multi_turn_scheduler),
            ("--agent", c.agent),
        )
        if given
    ]
    if not styles:
        return
    if len(styles) > 1:
        yield f"{' and '.join(styles)} are different ways to play an episode, and a run has one. Keep one."
    if (rounds := c.max_tool_calling_iterations) is not None and c.max_turns != rounds + 1:
        yield (
            f"--max_tool_calling_iterations {rounds} means --max_turns {rounds + 1}, not --max_turns {c.max_turns}. "
            "Keep one."
        )
    if "last_round" in c.loss_scale.split("+") and not c.multi_turn_scheduler:
        yield (
            f"--loss_scale {c.loss_scale} cannot work with {styles[0]}: an episode trains every sampled token alike. "
            "Use default; a --multi_turn_scheduler also takes last_round, and may mask turns itself."
        )


def _rewards(c: Flags) -> Iterator[str]:
    sources = len(c.reward_funcs) + len(c.reward_model)
    if c.task_spec.online and not sources and not c.plays_episodes and "teacher" not in c.roles:
        served = " If `swift rollout` ran a gym environment, move its flags here." * (c.vllm_mode == "server")
        yield f"--rlhf_type {c.task} needs a reward. Give --reward_funcs, --reward_model or both.{served}"
    # Only the player knows how many rewards it adds.
    if len(c.reward_weights) < sources or (len(c.reward_weights) > sources and not c.plays_episodes):
        yield (
            f"--reward_weights has {len(c.reward_weights)} values for {sources} rewards. "
            "Give one for each of --reward_funcs, then one for each --reward_model."
        )
    if "soft_overlong" in c.reward_funcs and not 0 < (c.soft_cache_length or 0) <= c.soft_max_length:
        yield f"--reward_funcs soft_overlong needs a --soft_cache_length of at most {c.soft_max_length}."


def _asynchronous(c: Flags) -> Iterator[str]:
    has_servers = c.use_vllm and c.vllm_mode == "server"
    if c.in_flight_updates and not (c.async_generate and c.max_staleness and has_servers):
        yield (
            "--in_flight_updates needs --async_generate true, a --max_staleness of at least 1, and "
            "--use_vllm true --vllm_mode server."
        )
    if c.async_generate and c.plays_episodes and c.use_vllm and not has_servers:
        yield (
            "--async_generate cannot play multi-turn episodes on a colocated vLLM, which holds one version of the "
            "weights and stands still during a step. Use --vllm_mode server, or the built-in sampler."
        )


def _distillation(c: Flags) -> Iterator[str]:
    if c.teacher_model_revision and not c.teacher_model:
        yield "--teacher_model_revision needs a --teacher_model on the hub."
    if c.teacher_servers and c.teacher_model:
        yield "--teacher_model and --teacher_model_server both name the teacher. Keep one."
    if not c.task_spec.distils:
        yield from _teacher_in_grpo(c) if c.names_teacher else ()
        return
    if c.teacher_model_server and not c.gkd_logits_topk:
        yield "--teacher_model_server returns only its likeliest tokens. Say how many, as in --gkd_logits_topk 20."
    if c.beta > 1:
        yield f"--beta {c.beta:g} is the teacher's share of a mixture in --rlhf_type {c.task}. Give 0 to 1."
    if c.gkd_logits_topk == 1:
        yield "--gkd_logits_topk 1 leaves both models one token of probability 1, and so no loss. Give at least 2."
    if c.seq_kd and c.lmbda < 1 and not c.teacher_model:
        yield "--seq_kd has the teacher write answers, which needs a --teacher_model."
    if c.seq_kd and c.lmbda < 1 and c.plays_episodes:
        yield "--seq_kd has the teacher write single turns, and cannot play episodes. Remove it, or use --lmbda 1."
    if c.plays_episodes and not c.lmbda:
        yield "With --lmbda 0 the student never samples, so no episode would be played. Raise --lmbda."
    for name in ("num_generations", *["num_generations_eval"] * (not c.predict_with_generate)):
        if c.reads_dataset_answers and getattr(c, name) > 1:
            yield f"--{name} {getattr(c, name)} would repeat each of the dataset's answers. Use 1, or --lmbda 1."


def _teacher_in_grpo(c: Flags) -> Iterator[str]:
    by_sign = {
        "--loss_type real": "real" in c.loss_type,
        "--off_policy_sequence_mask_delta": c.off_policy_sequence_mask_delta is not None,
    }
    for flag in (flag for flag, given in by_sign.items() if given):
        yield f"{flag} needs one advantage for a whole completion, and a teacher gives each token its own. Drop it."


def _teacher_without_rewards(c: Flags) -> Iterator[str]:
    if c.num_generations > 1 and (c.reward_funcs or c.reward_model or c.plays_episodes):
        return
    by_rewards = {
        "--dynamic_sample": c.dynamic_sample,
        "--kl_in_reward": c.kl_in_reward and c.beta,
        "--teacher_kl_coef 0": not c.teacher_kl_coef,
    }
    for flag in (flag for flag, given in by_rewards.items() if given):
        yield f"{flag} needs rewards to compare in a group. Drop it, or give a reward and a --num_generations above 1."


def _vllm(c: Flags) -> Iterator[str]:
    if c.use_vllm and c.vllm_mode == "colocate" and c.router_replay_mode == "R3" and not c.vllm_enable_prefix_caching:
        yield (
            "--router_replay_mode R3 needs the routed experts, which vLLM returns only with prefix caching. "
            "Pass --vllm_enable_prefix_caching true."
        )
    if not c.use_vllm or c.vllm_mode != "server":
        return
    if bool(c.vllm_server_base_url) == bool(c.vllm_server_host):
        yield "--vllm_mode server needs either --vllm_server_base_url or --vllm_server_host."
    if not all(0 < port < 65536 for port in c.vllm_server_port):
        yield "--vllm_server_port must be between 1 and 65535."
    if c.vllm_server_host and len(c.vllm_server_port) not in (1, len(c.vllm_server_host)):
        yield "--vllm_server_port takes one port, or one for each --vllm_server_host."

"""Flags that other flags leave with nothing to do."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from swift_megatron.config.tasks import BUILT_IN, REWARDED
from swift_megatron.config.train_config import TrainConfig, needs_generation

# Whether the rule holds, the flags that it then leaves unused (patterns, separated by spaces), and why.
Rule = tuple[object, str, str]

_SMOOTHED_LOSSES = {"sigmoid", "robust", "exo_pair", "aot", "aot_unpaired"}
_BUILT_IN_POLICY_LOSSES = frozenset(BUILT_IN["grpo"].loss_types)
_LORA = "lora_* use_rslora use_dora target_* modules_to_save merge_lora"
_ADAPTER = "lora_rank lora_alpha lora_dropout lora_bias lora_full_vit use_rslora use_dora target_* modules_to_save"
_REFERENCE = "ref_model ref_adapters mcore_ref_* reference_pass sync_ref_model ref_model_*"
_COLOCATED = "vllm_gpu_* vllm_max_* vllm_tensor_* vllm_enable_* vllm_enforce_* vllm_engine_* vllm_*mm_* sleep_level"
_EPISODES = (
    "max_turns max_tool_calling_iterations completion_length_limit_scope tool_timeout episode_timeout "
    "max_observation_length allowed_local_media_path max_*_episodes"
)
_SAMPLING = "max_completion_length top_p top_k repetition_penalty sampler_max_sequences stop_words"
_OFFLOAD = "offload_model offload_optimizer"


def unused_reason(name: str, config: TrainConfig) -> str | None:
    """Why a flag changes nothing in this run, or None when it does. Only its plugin knows that of a plugin's flag."""
    for holds, patterns, reason in rules(config) if name in TrainConfig.model_fields else ():
        if holds and any(fnmatchcase(name, pattern) for pattern in patterns.split()):
            return reason
    return (
        "--predict_with_generate is off"
        if name in TrainConfig.model_fields and needs_generation(name, config)
        else None
    )


def rules(config: TrainConfig) -> list[Rule]:
    return [
        *_common(config),
        *_objective(config),
        *_online(config),
        *_sampling(config),
        *_episodes(config),
        *_distillation(config),
    ]


def _common(c: TrainConfig) -> Iterator[Rule]:
    resumes = c.resume_from_checkpoint or not c.finetune
    yield c.tuner_type == "full", _LORA, "--tuner_type is full"
    yield c.tuner_type == "lora", "freeze_parameters* trainable_parameters*", "--tuner_type is lora"
    freezes = c.freeze_parameters or c.freeze_parameters_regex or c.freeze_parameters_ratio or c.freeze_llm
    unfrozen = "nothing is frozen, unless it is a vision tower; --freeze_parameters_ratio 1 freezes all the rest"
    yield not freezes, "trainable_parameters*", unfrozen
    # These can pick tensors of a frozen part.
    by_name = any((c.adapters, c.mcore_adapter, c.target_regex, c.modules_to_save, c.lora_full_vit))
    by_name |= any((c.trainable_parameters, c.trainable_parameters_regex))
    yield c.freeze_vit and not by_name, "vit_*", "--freeze_vit is true"
    yield c.freeze_aligner and not by_name, "aligner_lr", "--freeze_aligner is true"
    yield c.tuner_type == "lora" and c.lora_full_vit, "freeze_vit freeze_aligner", "--lora_full_vit trains both"
    yield c.adapters, _ADAPTER, "the config of --adapters decides"
    yield c.target_regex, "target_modules", "--target_regex replaces it"
    yield not c.mtp_num_layers, "mtp_*", "no multi-token-prediction layer is trained"
    yield not c.fp8_format, "fp8_*", "--fp8_format is not set"
    yield c.fp8_recipe != "delayed", "fp8_amax_*", "--fp8_recipe is not delayed"
    yield c.val_dataset, "split_dataset_ratio", "--val_dataset is given"
    yield (
        not (c.val_dataset or c.split_dataset_ratio),
        "eval_* num_generations_eval predict_with_generate",
        "there is no validation data",
    )
    yield c.pipeline_model_parallel_size == 1, "account_for_*", "--pipeline_model_parallel_size is 1"
    yield c.context_parallel_size == 1, "cp_comm_type", "--context_parallel_size is 1"
    yield c.cp_comm_type not in ("all_gather", "a2a"), "cp_comm_type", "any value but a2a means all_gather"
    yield c.task_type == "seq_cls", "loss_scale split_answers", "a classifier has one loss for a whole row"
    yield not c.interleave_prob, "stopping_strategy", "--interleave_prob is not set"
    streams_on = c.streaming and not c.stopping_strategy.endswith("without_replacement")
    yield streams_on, "stopping_strategy", "a --streaming mix has no epochs: a dataset that runs out starts again"
    yield not c.packing, "packing_length", "--packing is off"
    yield not c.use_chat_template, "enable_thinking preserve_thinking", "--use_chat_template is off"
    yield c.max_tokens_per_microbatch, "micro_batch_size", "--max_tokens_per_microbatch sizes the micro-batches"
    yield c.lr_decay_style == "constant", "lr_decay_iters", "--lr_decay_style is constant"
    yield c.optimizer == "sgd", "adam_*", "--optimizer is not adam"
    yield c.optimizer != "adam", "exp_avg_*", "--optimizer is not adam"
    yield not c.uses_muon, "muon_*", "--optimizer is not muon"
    yield c.optimizer != "sgd", "sgd_momentum", "--optimizer is not sgd"
    yield not c.optimizer_cpu_offload, "optimizer_offload_fraction", "--optimizer_cpu_offload is off"
    yield (
        c.save_strategy == "no",
        "save_total_limit save_safetensors async_save no_save_* merge_lora",
        "nothing is saved",
    )
    yield c.save_strategy != "steps", "save_steps", f"--save_strategy is {c.save_strategy}"
    yield not c.watched_metric, "greater_is_better", "--metric_for_best_model is not set"
    yield not resumes, "no_load_*", "the run does not resume"
    yield not (c.finetune or c.mcore_model or c.mcore_adapter), "finetune", "no --mcore_model names a run to resume"
    yield not c.use_vllm or c.vllm_mode == "server", _OFFLOAD, "only a colocated vLLM needs the trainer's memory"
    for dashboard in ("tensorboard", "wandb", "swanlab"):
        yield dashboard not in c.report_to, f"{dashboard}_*", f"--report_to does not list {dashboard}"


def _objective(c: TrainConfig) -> Iterator[Rule]:
    unsmoothed = c.task_spec.base_task == "dpo" and not _SMOOTHED_LOSSES & set(c.loss_type)
    yield unsmoothed, "label_smoothing", f"--loss_type {' '.join(c.loss_type)} is not smoothed"
    yield "discopop" not in c.loss_type, "discopop_tau", "--loss_type is not discopop"
    yield c.f_divergence_type != "alpha_divergence", "f_alpha_*", "--f_divergence_type is not alpha_divergence"
    yield not c.sync_ref_model, "ref_model_*", "--sync_ref_model is off"
    yield c.reference_free, "reference_pass sync_ref_model ref_model_*", "--reference_free uses no reference"
    yield "reference" not in c.task_spec.roles, f"{_REFERENCE} precompute_*", "this trainer has no reference"


def _online(c: TrainConfig) -> Iterator[Rule]:
    if not c.task_spec.online:
        return
    yield "reference" not in c.roles, _REFERENCE, "the KL term has weight 0, so no reference is loaded"
    yield not c.beta, "kl_in_reward", "--beta is 0"
    registered = c.loss_type and c.loss_type[0] not in _BUILT_IN_POLICY_LOSSES
    yield registered, "epsilon epsilon_high delta tau_*", "unless this --loss_type reads it from inputs.config"
    yield "sapo" not in c.loss_type, "tau_*", "--loss_type is not sapo"
    yield "sapo" in c.loss_type, "epsilon epsilon_high delta", "--loss_type sapo does not clip"
    yield "real" not in c.loss_type, "real_tau", "--loss_type is not real"
    yield "real" in c.loss_type, "epsilon epsilon_high delta", "--loss_type real does not clip"
    only_signs = "real" in c.loss_type and c.scale_rewards != "gdpo"
    yield only_signs, "scale_rewards advantage_estimator", "--loss_type real reads only the signs of the advantages"
    yield "fipo" not in c.loss_type, "fipo_*", "--loss_type is not fipo"
    unmoved = c.steps_per_generation * c.num_iterations == 1
    yield unmoved, "fipo_*", "a rollout feeds one update, so every weight is 1 and the loss is that of dapo"
    yield not c.fipo_clip_range, "fipo_clip_high_only", "there is no --fipo_clip_range"
    yield "cispo" in c.loss_type, "delta", "--loss_type cispo is capped by --epsilon_high"
    yield not c.async_generate, "max_staleness", "--async_generate is off"
    yield not c.dynamic_sample, "max_resample_times", "--dynamic_sample is off"
    yield not c.rollout_importance_sampling_mode, "rollout_*_threshold", "--rollout_importance_sampling_mode is not set"
    passes = c.num_ppo_epochs if "critic" in c.roles else c.num_iterations
    one_update = c.router_replay_mode == "R2" and c.steps_per_generation * passes == 1
    yield one_update, "router_replay_mode", "a rollout feeds one update, whose routers are still the old policy's"


def _sampling(c: TrainConfig) -> Iterator[Rule]:
    if not (c.task_spec.online or c.predict_with_generate):
        return
    yield not c.eval_iters, "predict_with_generate", "--eval_iters is 0"
    yield c.task_spec.base_task in REWARDED, "predict_with_generate", "this task always evaluates by generation"
    own = not c.task_spec.online and c.eval_temperature != c.temperature
    yield own, "temperature", "--eval_temperature replaces it"
    yield not (c.task_spec.online or c.eval_temperature), "top_p top_k", "the evaluation is greedy"
    given = c.task_spec.distils and c.lmbda < 1 and not c.predict_with_generate
    yield given, "eval_temperature", "the student answers in an evaluation only with --predict_with_generate true"
    yield not c.reward_funcs, "reward_timeout", "there are no --reward_funcs"
    for reward, flags in (
        ("cosine", "cosine_*"),
        ("repetition", "repetition_n_grams repetition_max_penalty"),
        ("soft_overlong", "soft_*"),
    ):
        # A plugin's reward class receives the whole config and may read these.
        yield reward not in c.reward_funcs and not c.external_plugins, flags, f"--reward_funcs does not list {reward}"
    yield not c.use_vllm, "vllm_* sleep_level", "--use_vllm is off, so the built-in sampler runs"
    yield c.use_vllm, "sampler_max_sequences", "--use_vllm is on"
    yield c.vllm_mode == "server", _COLOCATED, "--vllm_mode is server; give engine settings to `vllm serve`"
    yield c.vllm_mode == "colocate", "vllm_server_*", "--vllm_mode is colocate"
    yield c.vllm_server_base_url, "vllm_server_port", "--vllm_server_base_url has the port"


def _distillation(c: TrainConfig) -> Iterator[Rule]:
    yield not c.teacher_model, "offload_teacher_model", "there is no --teacher_model"
    yield not c.names_teacher, "teacher_kl_coef", "there is no teacher"
    yield not c.teacher_model_server, "teacher_server_timeout", "there is no --teacher_model_server"
    yield len(c.teacher_servers) < 2, "teacher_tag_key", "--teacher_model_server does not list several servers"
    alone = c.names_teacher and not c.task_spec.distils and c.num_generations == 1
    yield alone, "reward_funcs reward_model reward_weights", "with --num_generations 1 a reward is only logged"
    if not c.task_spec.distils:
        return
    yield c.lmbda == 1, "seq_kd sft_alpha", "with --lmbda 1 the student samples every answer"
    yield not c.uses_sampler, "use_vllm vllm_* sleep_level", "with --lmbda 0 the student never samples"
    yield not (c.uses_sampler or c.seq_kd), _SAMPLING, "with --lmbda 0 the dataset gives every answer"


def _episodes(c: TrainConfig) -> Iterator[Rule]:
    if not c.task_spec.online:
        return
    single_turn = "without --tools, --environment_factory, --multi_turn_scheduler or --agent an episode has one turn"
    yield not c.plays_episodes, _EPISODES, single_turn
    yield not c.multi_turn_scheduler, "gym_env", "--use_gym_env is off, and there is no --multi_turn_scheduler"
    yield c.agent, "tool_timeout", "an --agent runs its own tools; --episode_timeout limits it"
    alike = not c.plays_episodes or (c.loss_scale != "default" and "last_round" not in c.loss_scale.split("+"))
    yield alike and not c.reads_dataset_answers, "loss_scale", "every sampled token is trained alike"

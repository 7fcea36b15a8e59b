"""The command line of `megatron eval`. Imports no torch."""

import json
from dataclasses import dataclass
from pathlib import Path

from swift_megatron.checkpoint.run_folder import ARGS_FILE
from swift_megatron.config import TrainConfig
from swift_megatron.config.command_line.arguments import Arguments, Words, read_arguments
from swift_megatron.config.fields import FlagGroup, flag
from swift_megatron.config.groups.episodes import EpisodeFlags
from swift_megatron.config.groups.online import RewardFlags
from swift_megatron.config.tasks import task_spec
from swift_megatron.config.train_config import applies
from swift_megatron.errors import ConfigError, ModelError
from swift_megatron.inference.flags import (
    MODEL_SECTIONS,
    CommandFlags,
    as_words,
    find_trained,
    resolve,
    take_group,
    training_flags,
    with_inherited,
)
from swift_megatron.inference.trained_model import TrainedModel
from swift_megatron.utils.run_names import checkpoints_in

_PLAYERS = {"tools", "environment_factory", "gym_env", "use_gym_env", "multi_turn_scheduler", "agent"}
_REWARDS = {"reward_funcs", "reward_model", *_PLAYERS}
_VLLM_CHOICES = {"use_vllm", "vllm_server_base_url", "vllm_server_host"}
# What else decides an evaluation's numbers, in a run whose objective is kept.
_OBJECTIVE = training_flags(
    "beta loss_type loss_weights label_smoothing simpo_gamma cpo_alpha center_rewards_coefficient calculate_KL "
    "mtp_* enable_*_loss task_type num_labels problem_type"
)
# A run's layout and processes are not the evaluation's, and its checkpoints say how its weights are to be read.
_NOT_REPEATED = {*MODEL_SECTIONS["Parallelism"], "model", "adapters", "lora_dtype", "output_dir", "add_version"}


class EvalFlags(FlagGroup):
    """Flags of training, in words for an evaluation."""

    title = "Evaluation"

    val_dataset: list[str] = flag(
        [], "Files, folders or hub ids, each as name[:subset][#rows]. Each gets its own keys."
    )
    dataset: list[str] = flag([], "Training data, of which only the rows that --split_dataset_ratio holds out count.")
    predict_with_generate: bool = flag(False, "Sample and save completions even without a reward.")
    num_generations_eval: int = flag(1, "Completions for each prompt: the k of eval_pass@k.")
    temperature: float = flag(0.9, "Divides the logits; 0 is greedy. --eval_temperature is the same.")
    global_batch_size: int = flag(16, "Rows or completions in each of --eval_iters batches.")
    eval_iters: int = flag(-1, "Batches of each dataset to evaluate; -1 takes every row.")
    seed: int = flag(42, "Seed for sampling.")
    output_dir: str | None = flag(None, "Folder for the results; unset means one in megatron_output/eval.")


EVAL_FLAGS = CommandFlags(
    "eval",
    {
        EvalFlags.title: EvalFlags.model_fields | training_flags("add_version external_plugins"),
        **MODEL_SECTIONS,
        "Data": training_flags(
            "split_dataset_ratio columns max_length truncation_strategy loss_scale split_answers model_name "
            "model_author max_pixels model_kwargs fetch_image_urls data_seed dataset_shuffle strict dataset_num_proc "
            "load_from_cache_file micro_batch_size max_tokens_per_microbatch share_prompts"
        ),
        "Sampling": training_flags(
            "max_completion_length top_p top_k repetition_penalty stop_words sampler_max_sequences"
        ),
        RewardFlags.title: RewardFlags.model_fields,
        EpisodeFlags.title: EpisodeFlags.model_fields,
        "vLLM": training_flags("use_vllm vllm_* sleep_level offload_model"),
    },
    spellings={"eval_temperature": "temperature", "max_new_tokens": "max_completion_length"},
    without_effect={"merge_lora": "an adapter runs beside its base model; `megatron export` merges the two"},
    advice={
        "eval_dataset": "There are no built-in benchmarks. Give rows as --val_dataset, with --reward_funcs",
        "load_data_args": f"To repeat a run's evaluation, give its {ARGS_FILE} first",
        "infer_backend": "--use_vllm true samples with vLLM",
        "result_path": "The results go into --output_dir",
        "*ref_*": "It loads no reference model",
    },
)


@dataclass(frozen=True)
class EvalCommand:
    """`config` is that of a run whose evaluation is the one to make.

    Attributes:
        measures_loss, generates: The two parts of an evaluation, of which it has at least one.
    """

    config: TrainConfig
    trained: TrainedModel
    measures_loss: bool
    generates: bool
    notes: list[str]

    @classmethod
    def parse(cls, argv: list[str], arguments: Arguments) -> "EvalCommand":
        """`arguments` are those of `argv`."""
        notes: list[str] = []
        if run := _stored_run(argv):
            arguments = read_arguments(argv[1:])
        flags, left_out = EVAL_FLAGS.checked(arguments, has_plugins=bool(run and run.external_plugins))
        take_group(EvalFlags, dict(flags))
        trained = find_trained(flags) if flags.keys() & {"model", "adapters"} or not run else _of_run(run, argv[0])
        other_rows = "val_dataset" in flags
        if run:
            flags = _repeated(run, trained, flags, notes)
        generates = _generates(flags)
        # Other rows may have no answers, which only an online task does without.
        task = _task(None if generates and other_rows else run, trained, flags, generates)
        if not generates:
            trained.flags.pop("stop_words", None)
        if run and run.task_spec.roles and not run.task_spec.online:
            instead = "" if generates else f", so eval_loss is that of {task}"
            notes.append(f"The loss of {run.task} needs a reference model and is not computed{instead}.")
        if run:
            kept = _OBJECTIVE if task == run.task and not run.task_spec.online else ()
            own = _changed(run, [*kept, *(name for name in run.model_extra or () if applies(name, task))])
            flags = own | flags
        flags, inherited = with_inherited(flags, trained, task)
        flags = _for_task(task, flags, trained, generates, notes)
        # GRPO insists on a reward. Completions can be sampled and saved without one.
        unrewarded = task == "grpo" and not flags.keys() & _REWARDS
        parsed = resolve(task, flags | ({"reward_funcs": ["format"]} if unrewarded else {}))
        config = parsed.config.replace(reward_funcs=[]) if unrewarded else parsed.config
        _check(config, trained)
        spec = config.task_spec
        notes = [*inherited, *left_out, *notes, *parsed.flag_notes]
        return cls(config, trained, not (spec.online or spec.roles), generates, notes)


def _stored_run(argv: list[str]) -> TrainConfig | None:
    """The config in a run's args.json, if that comes first."""
    if not (argv and argv[0].endswith(".json") and not argv[0].startswith("--")):
        return None
    stored = json.loads(Path(argv[0]).read_text(encoding="utf-8-sig"))
    return TrainConfig.model_validate(stored) if "task" in stored else None


def _of_run(run: TrainConfig, file: str) -> TrainedModel:
    """Its newest checkpoint. The folder of an earlier evaluation has none, and names the model that it read."""
    for _, checkpoint in checkpoints_in(Path(file).parent):
        return TrainedModel.find(str(checkpoint), None)
    if run.train_iters != 1 or run.save_strategy != "no" or run.lr:
        raise ConfigError(f"{Path(file).parent} holds no checkpoint. Say what to evaluate with --model.")
    return TrainedModel.find(run.model, next(iter(run.adapters), None))


def _changed(run: TrainConfig, names: list[str]) -> Words:
    values = {name: getattr(run, name) for name in names if not run.is_default(name)}
    return {name: ["none"] if value is None else as_words(value) for name, value in values.items()}


def _repeated(run: TrainConfig, trained: TrainedModel, typed: Words, notes: list[str]) -> Words:
    """The run's flags that shape an evaluation, under those of the command."""
    flags = _changed(run, [name for name, _ in run if name in EVAL_FLAGS and name not in _NOT_REPEATED])
    if run.task_spec.online or run.predict_with_generate:
        flags |= {"predict_with_generate": ["true"], "temperature": as_words(run.eval_temperature)}
        if float(typed.get("temperature", flags["temperature"])[0]):
            flags["num_generations_eval"] = as_words(run.num_generations_eval)
        else:
            flags.pop("num_generations_eval", None)
    # The place of a validation file among all stored files seeds its `#N`. Otherwise no training row is needed.
    draws_rows = run.dataset_shuffle and not run.streaming and any("#" in name for name in run.val_dataset)
    unwanted = ["dataset", "split_dataset_ratio"] * bool("val_dataset" in typed or run.val_dataset and not draws_rows)
    unwanted += ["val_dataset"] * ("dataset" in typed) + ["reward_weights"] * bool(typed.keys() & _REWARDS)
    unwanted += ["eval_iters"] * (run.eval_iters == 0) + ["torch_dtype"] * bool(typed.keys() & {"bf16", "fp16"})
    unwanted += ["loss_scale"] * run.task_spec.online
    if run.use_vllm and run.vllm_mode == "server" and not typed.keys() & _VLLM_CHOICES:
        # The run may still be sampling from it.
        unwanted += EVAL_FLAGS.sections["vLLM"]
        notes.append("The run's vLLM server is left alone. --use_vllm true samples there, and replaces its weights.")
    if trained.task:
        # A checkpoint has them applied.
        unwanted += ["rope_scaling", "max_model_len", "chat_template"]
    return {name: words for name, words in flags.items() if name not in unwanted} | typed


def _generates(flags: Words) -> bool:
    switch = take_group(EvalFlags, {name: flags[name] for name in flags.keys() & {"predict_with_generate"}})
    return switch.predict_with_generate if switch.model_fields_set else bool(flags.keys() & _REWARDS)


def _task(run: TrainConfig | None, trained: TrainedModel, flags: Words, generates: bool) -> str:
    """The task whose rows, flags and evaluation fit. Of an online task only the rollouts are used."""
    if trained.scorer:
        if generates:
            raise ModelError(f"{trained.name} is a reward model or a classifier, and samples nothing to reward.")
        return "rm" if trained.scorer == "rm" else "sft"
    spec = run.task_spec if run else None
    offline = run.task if run and spec and not (spec.online or spec.scalar_head) else None
    if generates:
        has_prompts = offline and task_spec(offline).sample_kind != "text"
        return offline if offline and has_prompts and not flags.keys() & _PLAYERS else "grpo"
    if offline and not task_spec(offline).roles:
        return offline
    return "pt" if trained.task == "pt" else "sft"


def _for_task(task: str, flags: Words, trained: TrainedModel, generates: bool, notes: list[str]) -> Words:
    """In the training command's terms."""
    flags = dict(flags)
    flags.pop("predict_with_generate", None)
    sampling = {"temperature", "num_generations_eval", *EVAL_FLAGS.sections["Sampling"], *EVAL_FLAGS.sections["vLLM"]}
    sampling |= {*RewardFlags.model_fields, *EpisodeFlags.model_fields}
    idle = [name for name in flags if name in sampling and not generates]
    idle += [name for name in ("split_answers", "loss_scale") if name in flags and task == "grpo"]
    if idle:
        reason = (
            "no loss is computed" if generates else "nothing is sampled without a reward or --predict_with_generate"
        )
        notes.append(f"{', '.join(f'--{name}' for name in idle)}: no effect: {reason}.")
    flags = {name: words for name, words in flags.items() if name not in idle}
    if "temperature" in flags:
        flags["eval_temperature"] = flags.pop("temperature")
    # No step is ever taken. These also mark the results' args.json as that of an evaluation.
    flags |= {"train_iters": ["1"], "lr": ["0"], "save_strategy": ["no"], "report_to": ["none"]}
    if task == "grpo":
        # Groups of this size fit any --global_batch_size.
        flags |= {"beta": ["0"], "num_generations": ["2"], "steps_per_generation": ["2"]}
        flags.setdefault("num_generations_eval", ["1"])
    elif generates:
        flags["predict_with_generate"] = ["true"]
    if trained.scorer == "seq_cls":
        flags["task_type"] = ["seq_cls"]
    return {"output_dir": [f"megatron_output/eval/{_short_name(trained)}"]} | flags


def _short_name(trained: TrainedModel) -> str:
    return Path(trained.name).resolve().name


def _check(config: TrainConfig, trained: TrainedModel) -> None:
    if not (config.val_dataset or (config.dataset and config.split_dataset_ratio)):
        raise ConfigError(
            "There are no rows to evaluate. Give them as --val_dataset, or repeat a run's own evaluation with "
            f"`megatron eval <run>/{ARGS_FILE}`."
        )
    if not config.eval_iters:
        raise ConfigError("--eval_iters 0 leaves no row to evaluate. Remove it.")
    output = Path(config.output_dir).expanduser().resolve()
    for folder in (Path(name).resolve() for name in (trained.model, trained.adapter) if name and Path(name).is_dir()):
        read = folder.parent if (folder.parent / ARGS_FILE).exists() else folder
        if output.is_relative_to(read):
            raise ConfigError(
                f"--output_dir {config.output_dir} lies in {read}, which an evaluation only reads. Give another folder."
            )

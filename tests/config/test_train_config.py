import ast
import inspect
import json
import re
import textwrap
from pathlib import Path

import pytest
from pydantic import ValidationError

import swift_megatron
from swift_megatron.config import TrainConfig
from swift_megatron.config.command_line.help import markdown
from swift_megatron.config.train_config import require_inputs
from swift_megatron.errors import ConfigError

PACKAGE = Path(swift_megatron.__file__).parent


def make(task="sft", **flags):
    rewards = {"reward_funcs": ["accuracy"]} if task in ("grpo", "ppo") else {}
    return TrainConfig(**{"task": task, "model": "org/owl", "dataset": ["a.jsonl"], **rewards, **flags})


@pytest.mark.parametrize(
    ("task", "given", "expected"),
    [
        ("sft", {}, {"lr": 1e-5, "loss_scale": "default", "num_train_epochs": 1, "output_dir": "megatron_output/owl"}),
        ("pt", {"train_iters": 3}, {"loss_scale": "all", "num_train_epochs": None, "train_iters": 3}),
        ("sft", {"train_iters": 3, "num_train_epochs": 2}, {"train_iters": None, "num_train_epochs": 2}),
        ("sft", {"train_iters": 3, "num_train_epochs": 2, "streaming": True}, {"num_train_epochs": None}),
        ("sft", {"adapters": ["x"]}, {"tuner_type": "lora", "lr": 1e-4, "merge_lora": True}),
        ("sft", {"tuner_type": "lora", "save_safetensors": False}, {"merge_lora": False}),
        ("sft", {"sequence_parallel": True, "save_steps": 7}, {"sequence_parallel": False, "eval_steps": 7}),
        ("sft", {"sequence_parallel": True, "tensor_model_parallel_size": 2}, {"sequence_parallel": True}),
        ("sft", {"fp8_format": "e4m3"}, {"transformer_impl": "transformer_engine"}),
        ("sft", {"recompute_granularity": "full"}, {"recompute_method": "uniform", "recompute_num_layers": 1}),
        ("dpo", {}, {"beta": 0.1, "loss_type": ["sigmoid"], "loss_scale": "last_round"}),
        ("dpo", {"loss_type": ["sigmoid", "sft"]}, {"loss_weights": [1.0, 1.0]}),
        ("kto", {}, {"loss_type": ["kto"], "calculate_KL": True}),
        ("kto", {"loss_type": ["apo_zero_unpaired"], "global_batch_size": 1}, {"calculate_KL": False}),
        ("kto", {"loss_type": ["apo_zero_unpaired"], "calculate_KL": True}, {"calculate_KL": True}),
        ("simpo", {}, {"beta": 2.0}),
        ("grpo", {"epsilon": 0.1}, {"beta": 0.04, "epsilon_high": 0.1, "truncation_strategy": "left"}),
        ("grpo", {"steps_per_generation": 4}, {"generation_batch_size": 64, "num_generations_eval": 8}),
        ("grpo", {"generation_batch_size": 48}, {"steps_per_generation": 3}),
        ("grpo", {"reward_model": ["rm"]}, {"reward_weights": [1.0, 1.0]}),
        ("grpo", {"vllm_server_host": ["127.0.0.1"]}, {"vllm_mode": "server", "use_vllm": False}),
        ("ppo", {"lr": 3e-6}, {"num_generations": 1, "critic_lr": 3e-6}),
    ],
)
def test_defaults_follow_the_task_and_survive_json(task, given, expected):
    config = make(task, **given)
    assert {name: getattr(config, name) for name in expected} == expected
    assert TrainConfig(**json.loads(json.dumps(config.model_dump()))).model_dump() == config.model_dump()


@pytest.mark.parametrize(
    ("task", "flags", "named"),
    [
        ("sft", {"lr": float("nan")}, "--lr finite"),
        ("grpo", {"reward_weights": [float("inf")]}, "--reward_weights finite"),
        ("sft", {"micro_batch_size": 0}, "--micro_batch_size"),
        ("sft", {"model": None}, "--model"),
        ("sft", {"beta": 0.3}, "--beta sft"),
        ("sft", {"loss_scale": "default+all"}, "--loss_scale"),
        ("sft", {"target_regex": "("}, "--target_regex"),
        ("sft", {"truncation_strategy": "split"}, "--truncation_strategy pt"),
        ("sft", {"streaming": True}, "--streaming --train_iters"),
        ("sft", {"streaming": True, "train_iters": 3, "save_strategy": "epoch"}, "--streaming --save_strategy"),
        ("sft", {"streaming": True, "train_iters": 3, "split_dataset_ratio": 0.1}, "--streaming --split_dataset_ratio"),
        ("sft", {"min_lr": 1.0}, "--min_lr --lr"),
        ("sft", {"lr_warmup_fraction": 0.1, "lr_warmup_iters": 2}, "--lr_warmup_fraction --lr_warmup_iters"),
        ("sft", {"metric_for_best_model": "loss"}, "--metric_for_best_model --val_dataset"),
        ("sft", {"fp8_format": "e4m3", "transformer_impl": "local"}, "--fp8_format --transformer_impl"),
        ("sft", {"exp_avg_dtype": "bf16"}, "--exp_avg_dtype --use_precision_aware_optimizer"),
        ("sft", {"virtual_pipeline_model_parallel_size": 2}, "--virtual_pipeline --pipeline_model_parallel_size"),
        ("sft", {"overlap_param_gather": True}, "--overlap_param_gather --overlap_grad_reduce"),
        (
            "sft",
            {"overlap_param_gather": True, "overlap_grad_reduce": True, "use_distributed_optimizer": False},
            "--overlap_param_gather --use_distributed_optimizer",
        ),
        ("sft", {"recompute_method": "block"}, "--recompute_method --recompute_granularity"),
        ("dpo", {"loss_type": ["sigmod"]}, "--loss_type sigmoid?"),
        ("dpo", {"loss_weights": [1, 2]}, "--loss_weights --loss_type"),
        ("dpo", {"loss_type": ["exo_pair"]}, "exo_pair --label_smoothing"),
        ("dpo", {"loss_type": ["aot"], "reference_pass": "inline"}, "--loss_type --reference_pass"),
        ("dpo", {"precompute_ref_log_probs": True, "reference_pass": "inline"}, "--precompute --reference_pass"),
        ("dpo", {"reference_free": True, "ref_model": "x"}, "--reference_free --ref_model"),
        ("rm", {"reference_pass": "inline"}, "--reference_pass --rlhf_type"),
        ("kto", {"global_batch_size": 1}, "--calculate_KL --global_batch_size"),
        ("kto", {"loss_type": ["kto", "apo_zero_unpaired"]}, "--loss_type"),
        ("grpo", {"reference_pass": "inline"}, "--reference_pass --rlhf_type"),
        ("grpo", {"num_generations": 1}, "--num_generations"),
        ("grpo", {"num_generations": 5}, "--num_generations --generation_batch_size"),
        ("grpo", {"generation_batch_size": 24}, "--generation_batch_size --global_batch_size"),
        ("grpo", {"generation_batch_size": 32, "steps_per_generation": 4}, "--generation_batch_size --steps_per"),
        ("grpo", {"reward_weights": [1, 2]}, "--reward_weights --reward_funcs"),
        ("grpo", {"reward_funcs": ["soft_overlong"]}, "--soft_cache_length"),
        ("grpo", {"use_vllm": True, "vllm_mode": "server"}, "--vllm_mode --vllm_server_host"),
        ("ppo", {"reward_funcs": []}, "--reward_funcs --reward_model"),
        ("ppo", {"packing": True}, "--packing --rlhf_type"),
        ("ktoo", {}, "--rlhf_type kto?"),
    ],
)
def test_what_cannot_work_is_refused_naming_the_flags(task, flags, named):
    with pytest.raises(ConfigError) as refusal:
        require_inputs(make(task, **flags))
    assert [word for word in named.split() if word not in str(refusal.value)] == []


def test_a_config_cannot_be_changed_in_place():
    with pytest.raises(ValidationError):
        make().lr = 1.0


def test_replace_works_defaults_out_again_and_revalidates():
    config = make("grpo", generation_batch_size=32, num_train_epochs=2, epsilon_high=0.3)
    changed = config.replace(tuner_type="lora", train_iters=3, epsilon=0.1, steps_per_generation=4)
    assert (changed.lr, changed.train_iters, changed.num_train_epochs) == (1e-4, 3, None)
    assert (changed.epsilon_high, changed.generation_batch_size) == (0.3, 64)
    assert config.replace(global_batch_size=8).steps_per_generation == 4
    with pytest.raises(ConfigError, match="--num_generations"):
        config.replace(num_generations=7)


def test_a_task_that_is_not_registered_yet_needs_a_plugin_and_reads_as_dpo():
    assert make("myloss", external_plugins=["my.py"], label_smoothing=0.1).beta == 0.1
    with pytest.raises(ConfigError, match="--external_plugins"):
        make("myloss")


def test_the_flag_reference_is_current():
    page = (PACKAGE.parent / "docs/flags.md").read_text(encoding="utf-8")
    assert page == markdown(), "run: python -m swift_megatron.config.command_line.help > docs/flags.md"


def test_every_declared_flag_is_read():
    """A read is `<...config>.flag` or `args.flag` outside config/, where checking a flag would count as using it."""
    read = {"ignore_args_error"}  # Its whole job is done while parsing.
    read.add("max_tool_calling_iterations")  # So is this one's, which only sets --max_turns.
    read |= {"muon_tp_mode", "muon_scalar_optimizer"}  # Parsing translates or refuses every value but one.
    paths = [path for path in PACKAGE.rglob("*.py") if PACKAGE / "config" not in path.parents]
    # These check nothing: they tell the trainers and the chat template what the flags call for.
    readers = TrainConfig.roles.fget, TrainConfig.steps_per_rollout.fget, TrainConfig.template_switches.fget
    readers += (TrainConfig.evaluates_by_generation.fget, TrainConfig.watched_metric.fget)
    for source in [
        *(textwrap.dedent(inspect.getsource(each)).replace("self", "config") for each in readers),
        *(path.read_text(encoding="utf-8") for path in paths),
    ]:
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
                owner = getattr(node.value, "id", None) or getattr(node.value, "attr", "")
                if re.fullmatch("_?(train_)?(config|args|flags)", owner):
                    read.add(node.attr)
    unread = sorted(TrainConfig.model_fields.keys() - read)
    assert not unread, f"declared but read by nothing: {' '.join(unread)}"

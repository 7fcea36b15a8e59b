"""Wrote `tests/fixtures/released`. It runs inside the first release, and never under today's code:

git archive 3ce9ed3 --prefix released/ | tar -x -C /tmp
cp -r tests/released /tmp/released/tests && cd /tmp/released && PYTHONPATH=. python -m tests.released.store
"""

import json
import os
import shutil
import tempfile
import typing
from pathlib import Path

from swift_megatron import TrainConfig
from swift_megatron.config import compat
from swift_megatron.config.groups.objectives import LOSS_TYPES
from swift_megatron.config.train_config import applies
from swift_megatron.errors import ConfigError
from tests.released import cases, program
from tests.released.flags import resolved
from tests.support.ranks import run_ranks

_SAMPLES = {bool: ["true", "false"], int: ["2", "32"], float: ["0.25", "1.5"], str: ["x"], type(None): ["none"]}
_NAMED_VALUES = {
    "loss_type": [*dict.fromkeys(name for names in LOSS_TYPES.values() for name in names), "sigmoid sft"],
    "loss_scale": ["default", "last_round", "all", "default+ignore_empty_think", "default+hermes", "default+react"],
    "target_modules": ["all-linear", "all-router", "linear_qkv linear_proj"],
    "reward_funcs": ["accuracy format cosine repetition"],
    "report_to": ["none"],
    "repetition_max_penalty": ["-0.5"],
    "resume_from_checkpoint": ["auto"],
    "vllm_server_base_url": ["http://localhost:8000"],
    "columns": ['{"a":"prompt"}'],
    "vllm_engine_kwargs": ['{"a":1}'],
}
# What a flag may need beside it, tried in order.
_COMPANIONS = (
    *("", "--train_iters 4", "--tuner_type lora", "--val_dataset x", "--use_precision_aware_optimizer true"),
    *("--pipeline_model_parallel_size 2", "--recompute_granularity full", "--overlap_grad_reduce true"),
    *("--label_smoothing 0.1", "--use_vllm true --vllm_server_host x", "--lr 2", "--fp8_format e4m3"),
    *("--max_length 64", "--mcore_model x", "--global_batch_size 32", "--loss_type apo_zero_unpaired"),
)


def _values(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    nested = [value for argument in typing.get_args(annotation) for value in _values(argument)]
    return _SAMPLES.get(annotation, nested)


def _spellings():
    """Each flag and value to try."""
    types = {name: field.annotation for name, field in TrainConfig.model_fields.items() if name != "task"}
    types |= {name: kind for accepted in compat.ACCEPTED for name, kind in accepted.flags.items()}
    types |= {"bf16": bool, "fp16": bool, "use_hf": bool, "distributed_timeout_minutes": int}
    values = {
        name: [*_values(kind), *_NAMED_VALUES.get(name, ()), *compat.RESPELLED.get(name, ())]
        for name, kind in types.items()
    }
    values |= {old: values[new] for old, new in compat.RENAMED.items()}
    values |= {name: off for each in compat.UNSUPPORTED + compat.SKIPPABLE for name, off in each.flags.items()}
    values |= {"task_type": ["causal_lm", "seq_cls"], "num_labels": ["none", "1"], "metric_for_best_model": ["loss"]}
    return [(name, value) for name, options in values.items() for value in dict.fromkeys(options)]


def _accepted(task, name, value):
    for companion in _COMPANIONS:
        if not companion.startswith(f"--{name} "):
            arguments = f"--{name} {value} {companion}".strip()
            try:
                return arguments, resolved(task, arguments)
            except ConfigError:
                continue
    return None, {}


def store_flags():
    defaults = {
        task: {name: value for name, value in resolved(task, "").items() if applies(name, task)} for task in cases.TASKS
    }
    _write_lines("defaults.jsonl", defaults.values())
    tasks, tried, taken = {}, set(), set()
    for name, value in _spellings():
        tried.add(name)
        for task in cases.TASKS:
            arguments, config = _accepted(task, name, value)
            if arguments:
                taken.add(name)
                changes = {key: config[key] for key, default in defaults[task].items() if config[key] != default}
                tasks.setdefault((arguments, json.dumps(changes)), []).append(task)
    assert tried == taken, tried - taken
    lines = [{"arguments": key[0], "tasks": " ".join(each), "sets": json.loads(key[1])} for key, each in tasks.items()]
    _write_lines("flags.jsonl", lines)


def store_runs(folder):
    logs = cases.logs_of(cases.PROGRAM | cases.BUILT_IN, folder)
    for name, case in cases.MID_ROLLOUT.items():
        flags = cases.flags_of(case, folder, f"whole-{name}") | {"save_steps": cases.SAVED_STEP}
        run_ranks(1, program.main, [flags])
        saved = f"checkpoint-{cases.SAVED_STEP}"
        shutil.copytree(Path(flags["output_dir"], saved), cases.STORED / name / saved)
        logs[f"resumed-{name}"], last = cases.resume(name, folder / name)
        (weights,) = last.glob("*model.safetensors")
        shutil.copy(weights, cases.STORED / name)
    _write_lines("logs.jsonl", [{"case": name, "log": line} for name, lines in logs.items() for line in lines])


def _write_lines(name, lines):
    (cases.STORED / name).write_text("".join(json.dumps(line) + "\n" for line in lines))


if __name__ == "__main__":
    cases.STORED.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SWIFT_MEGATRON_CACHE"] = f"{scratch}/cache"
        store_runs(Path(scratch))
    store_flags()

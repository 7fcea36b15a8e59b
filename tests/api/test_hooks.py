"""Hooks as a user first writes them, and what their mistakes are told."""

import json
import math
import subprocess
import sys

import pytest

import swift_megatron as sm
from swift_megatron.errors import ConfigError
from tests.support.ranks import run_ranks
from tests.support.training import make_config

pytestmark = pytest.mark.slow

PERPLEXITY = """
import torch
from swift_megatron import MegatronSFTTrainer, register_trainer

class Perplexity(MegatronSFTTrainer):
    def custom_log(self, values):
        return super().custom_log(values) | {"perplexity": torch.tensor(values["loss"]).exp()}

register_trainer("perplexity", Perplexity)
"""


def test_custom_log_sees_only_lines_with_metrics_and_its_plugin_loads_quietly(tiny_model, dataset, tmp_path):
    (tmp_path / "plugin.py").write_text(PERPLEXITY)
    flags = f"--rlhf_type perplexity --external_plugins {tmp_path}/plugin.py --model {tiny_model()} --train_iters 2"
    flags += f" --dataset {dataset('sft')} --val_dataset {dataset('sft', 2, 1)} --eval_on_start --save_strategy no"
    flags += f" --output_dir {tmp_path}/run --add_version false --report_to none"
    command = [sys.executable, "-m", "swift_megatron", "rlhf", *flags.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0 and "UserWarning" not in done.stderr, done.stderr

    lines = list(map(json.loads, (tmp_path / "run/logging.jsonl").read_text().splitlines()))
    for line, prefixes in zip(lines, [["eval_"], [""], ["", "eval_"]], strict=True):
        expected = {f"{prefix}perplexity": math.exp(line[f"{prefix}loss"]) for prefix in prefixes}
        assert {key: line[key] for key in line if "perplexity" in key} == pytest.approx(expected, rel=1e-5)


def a_mean(self, values, *others):
    return values.mean()


def nothing(self, values):
    values["mine"] = 1.0


def scored_by_reference(self, step_batch):
    return self.with_reference(step_batch)


def refusal(base, hook, function, rows, model, flags):
    sm.register_trainer("mine", type("Mine", (getattr(sm, base),), {hook: function}))
    with pytest.raises(ConfigError) as error:
        sm.train(make_config("mine", model, rows, save_strategy="no", **flags))
    return str(error.value)


@pytest.mark.parametrize(
    ("base", "rows", "hook", "function", "flags", "message"),
    [
        ("MegatronSFTTrainer", "sft", "token_loss", a_mean, {}, "Mine.token_loss returned the shape []"),
        ("MegatronKTOTrainer", "kto", "completion_loss", a_mean, {}, "Mine.completion_loss returned the shape []"),
        ("MegatronRewardTrainer", "dpo", "score_loss", a_mean, {}, "Mine.score_loss returned the shape []"),
        ("MegatronSFTTrainer", "sft", "custom_log", nothing, {}, "Mine.custom_log must return a dict"),
        ("MegatronDPOTrainer", "dpo", "prepare_step", scored_by_reference, {"reference_free": True}, "Mine reads a"),
    ],
)
def test_a_faulty_hook_is_named(base, rows, hook, function, flags, message, tiny_model, dataset, tmp_path):
    flags = flags | {"output_dir": str(tmp_path)}
    assert message in run_ranks(1, refusal, base, hook, function, dataset(rows), tiny_model(), flags)[0]


@pytest.mark.parametrize("base", ["MegatronKTOTrainer", "MegatronGRPOTrainer", "MegatronPPOTrainer"])
def test_only_a_trainer_of_pairs_may_do_without_its_reference(base):
    with pytest.raises(ConfigError, match="needs_reference"):
        sm.register_trainer("mine", type("Mine", (getattr(sm, base),), {"needs_reference": False}))

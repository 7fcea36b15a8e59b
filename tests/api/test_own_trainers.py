"""A subclass of any trainer is a task, with its base's rows and flags."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import swift_megatron as sm
from swift_megatron.config import parse_train_args
from swift_megatron.config.tasks import BUILT_IN
from swift_megatron.config.train_config import with_plugins
from swift_megatron.errors import ConfigError
from tests.api.test_api import answer_logprobs
from tests.support.models import make_rows
from tests.support.training import assert_same_run, assert_same_tensors, make_config, train

PLUGIN = str(Path(__file__).with_name("own_trainers.py"))
OWN = {"external_plugins": [PLUGIN], "train_iters": 1}
ANY = {"model": "m", "dataset": ["d"]}


@pytest.mark.parametrize("base", [name for name in BUILT_IN if name != "pt"])
def test_a_subclass_has_its_bases_rows_flags_and_models(base):
    flags = ANY | {"external_plugins": [PLUGIN]} | ({"reward_funcs": ["format"]} if base in ("grpo", "ppo") else {})
    own, built_in = sm.TrainConfig(task=f"own_{base}", **flags), sm.TrainConfig(task=base, **flags)
    assert own.model_dump(exclude={"task", "own_scale"}) == built_in.model_dump(exclude={"task"})
    assert own.roles == built_in.roles
    for name in ("sample_kind", "online", "scalar_head"):
        assert getattr(own.task_spec, name) == getattr(built_in.task_spec, name)
    foreign = "simpo_gamma" if base == "kto" else "desirable_weight"
    with pytest.raises(ConfigError, match=f"--{foreign} does not apply to .*own_{base}"):
        own.replace(**{foreign: 3})


def test_a_trainer_without_a_reference_loads_none_and_says_so():
    sm.register_trainer("free", type("Free", (sm.MegatronDPOTrainer,), {"needs_reference": False}))
    parsed = parse_train_args("rlhf", ["--rlhf_type", "free", "--model", "m", "--dataset", "d", "--ref_model", "r"])
    assert parsed.config.roles == ()
    assert parsed.notes == ["--ref_model: no effect: this trainer has no reference."]


def test_under_a_built_in_name_a_trainer_keeps_that_tasks_flags():
    sm.register_trainer("simpo", type("Mine", (sm.MegatronDPOTrainer,), {}))
    config = sm.TrainConfig(task="simpo", simpo_gamma=0.3, **ANY)
    assert (config.beta, config.roles, config.task_spec.trainer.__name__) == (2.0, (), "Mine")
    sm.register_trainer("pt", type("Mine", (sm.MegatronSFTTrainer,), {}))
    assert sm.TrainConfig(task="pt", **ANY).task_spec.sample_kind == "text"
    with pytest.raises(ConfigError, match="cannot replace dpo"):
        sm.register_trainer("dpo", sm.MegatronGRPOTrainer)


def test_a_task_may_be_registered_after_its_config_is_made(tmp_path):
    (tmp_path / "empty.py").touch()
    config = sm.TrainConfig(task="late", external_plugins=[tmp_path / "empty.py"], **ANY)
    sm.register_trainer("late", sm.MegatronSimPOTrainer)
    assert with_plugins(config).beta == 2.0


@pytest.mark.parametrize(
    "trainer, message", [(int, "subclass"), (print, "subclass"), ("BaseMegatronTrainer", "must define loss_func")]
)
def test_what_cannot_train_is_refused(trainer, message):
    with pytest.raises(ConfigError, match=message):
        sm.register_trainer("mine", getattr(sm, trainer) if isinstance(trainer, str) else trainer)


def assert_follows(trace, model, losses):
    loss = torch.cat(losses).mean()
    loss.backward()
    assert trace.lines[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert_same_tensors(trace.gradients[0], {name: parameter.grad for name, parameter in model.named_parameters()})


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).double()


@pytest.mark.slow
@pytest.mark.parametrize("task, layout", [("own_sft", {"tp": 2, "cp": 2}), ("own_base", {"pp": 2})])
def test_a_supervised_loss_follows_its_formula(task, layout, tiny_model, dataset):
    trace, model = train(make_config(task, tiny_model(), dataset("sft"), **OWN, **layout)), load(tiny_model())
    logprobs = [answer_logprobs(model, row["prompt"], row["completion"]) for row in make_rows("sft")[:8]]
    assert_follows(trace, model, [each.square() for each in logprobs])
    if task == "own_sft":
        assert trace.lines[0]["own/probability"] == pytest.approx(torch.cat(logprobs).exp().mean().item(), rel=1e-4)


@pytest.mark.slow
def test_a_loss_against_the_reference_follows_its_formula(tiny_model, dataset):
    trace = train(make_config("own_rlhf", tiny_model(), dataset("dpo"), ref_model=str(tiny_model(seed=1)), pp=2, **OWN))
    policy, reference = load(tiny_model()), load(tiny_model(seed=1)).requires_grad_(False)
    sides = [(row["prompt"], row[side]) for row in make_rows("dpo")[:8] for side in ("chosen", "rejected")]
    gaps = [answer_logprobs(policy, *side) - answer_logprobs(reference, *side) for side in sides]
    assert_follows(trace, policy, [gap.square() for gap in gaps])


@pytest.mark.slow
@pytest.mark.parametrize("task, base", [("own_kto", "kto"), ("own_rm", "rm"), ("own_doubled", "sft")])
def test_a_doubled_loss_doubles_the_gradients(task, base, tiny_model, dataset):
    flags = {} if base == "sft" else {"own_scale": 2}
    own = train(make_config(task, tiny_model(), dataset(base), **OWN, **flags))
    plain = train(make_config(base, tiny_model(), dataset(base), train_iters=1))
    assert_same_tensors(own.gradients[0], {name: 2 * tensor for name, tensor in plain.gradients[0].items()})


@pytest.mark.slow
def test_a_ppo_subclass_trains_as_ppo(tiny_model, dataset):
    plain = make_config("ppo", tiny_model(), dataset("ppo"), train_iters=1)
    own = plain.replace(task="own_ppo", external_plugins=[*plain.external_plugins, PLUGIN])
    assert_same_run(train(own), train(plain))


@pytest.mark.slow
def test_the_command_runs_a_plugins_task_on_two_ranks_and_its_args_repeat_it(tiny_model, dataset, tmp_path):
    def megatron(*words):
        command = ["env", "NPROC_PER_NODE=2", sys.executable, "-m", "swift_megatron", "rlhf", *map(str, words)]
        return subprocess.run(command, capture_output=True, text=True, timeout=300)

    flags = [
        "--rlhf_type",
        "own_kto",
        "--external_plugins",
        PLUGIN,
        "--model",
        tiny_model(),
        "--dataset",
        dataset("kto"),
    ]
    flags += ["--train_iters", 1, "--global_batch_size", 4, "--add_version", "false", "--output_dir", tmp_path]
    mistake = megatron(*flags, "--own_scale", "big")
    assert mistake.returncode == 2 and "--own_scale big is not valid" in mistake.stderr
    assert "Traceback" not in mistake.stderr
    done = megatron(*flags, "--own_scale", 3)
    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "logging.jsonl").read_text().splitlines()[0])["loss"] == pytest.approx(1.5, abs=1e-2)
    shown = megatron(tmp_path / "args.json", "--print_config", "true")
    assert ["own_scale", "3.0"] in [line.split() for line in shown.stdout.splitlines()]

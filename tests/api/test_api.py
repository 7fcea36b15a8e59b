import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import swift_megatron
from swift_megatron.errors import ConfigError
from tests.api.scripts import train_registered_family, train_with_registered_reward
from tests.support.models import FAMILY_OPTIONS, make_rows, save_tiny_model
from tests.support.ranks import run_ranks
from tests.support.tokenizer import tiny_tokenizer
from tests.support.training import assert_same_tensors, make_config, train

EXAMPLE = str(Path(__file__).parents[2] / "examples/custom_objective/length_margin.py")


def answer_logprobs(model, prompt, answer):
    """Up to the answer's end token; the template's newline behind it is not trained."""
    tokenizer = tiny_tokenizer()
    start = len(tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"])
    ids = torch.tensor(tokenizer.apply_chat_template(prompt + answer)["input_ids"][:-1])
    return model(ids[None]).logits[0, start - 1 : -1].log_softmax(-1).gather(1, ids[start:, None])[:, 0]


def first_line(folder):
    return json.loads((folder / "logging.jsonl").read_text().splitlines()[0])


def test_importing_the_package_and_its_light_names_loads_no_torch():
    names = "TrainConfig, ModelFamily, register_flag, register_model_family, register_trainer, train"
    script = f"import sys, swift_megatron; assert 'pydantic' not in sys.modules; from swift_megatron import {names}"
    subprocess.run([sys.executable, "-c", script + "; assert 'torch' not in sys.modules"], check=True)


def test_the_public_names_are_all_there_is():
    assert set(swift_megatron.__all__) < set(dir(swift_megatron))
    assert all(callable(getattr(swift_megatron, name)) for name in swift_megatron.__all__)
    with pytest.raises(ImportError):
        from swift_megatron import Learner  # noqa: F401


def test_the_example_objective_follows_its_formula(tiny_model, dataset):
    flags = {"external_plugins": [EXAMPLE], "ref_model": str(tiny_model(seed=1)), "train_iters": 1, "beta": 0.3}
    trace = train(make_config("length_margin", tiny_model(), dataset("dpo"), **flags))
    policy, reference = (transformers.AutoModelForCausalLM.from_pretrained(tiny_model(seed=n)).double() for n in (0, 1))
    losses = []
    for row in make_rows("dpo")[:8]:
        scores = []
        for side in ("chosen", "rejected"):
            own, fixed = (answer_logprobs(model, row["prompt"], row[side]) for model in (policy, reference))
            scores.append(0.3 * (own - fixed.detach()).sum() - 0.02 * len(own))
        losses.append(torch.log1p(torch.exp(scores[1] - scores[0])))
    loss = torch.stack(losses).mean()
    loss.backward()
    assert trace.lines[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert_same_tensors(trace.gradients[0], {name: parameter.grad for name, parameter in policy.named_parameters()})


@pytest.mark.slow
def test_verify_covers_a_registered_objective(tiny_model, dataset):
    from tests.verify.support import assert_agrees, run_verify

    assert_agrees(
        run_verify(make_config("length_margin", tiny_model(), dataset("dpo"), pp=2, external_plugins=[EXAMPLE]))
    )


def test_train_uses_a_registered_reward(tiny_model, dataset, tmp_path):
    flags = {"reward_funcs": ["prompt_length"], "external_plugins": [], "train_iters": 1, "save_strategy": "no"}
    config = make_config("grpo", tiny_model(), dataset("grpo"), output_dir=str(tmp_path), add_version=True, **flags)
    (folder,) = run_ranks(1, train_with_registered_reward, config)
    assert folder.parent == tmp_path
    assert first_line(folder)["reward"] == sum(len(row["prompt"][0]["content"]) for row in make_rows("grpo")[:2]) / 2


@pytest.mark.medium
def test_a_registered_family_trains_as_transformers_computes_it(dataset, tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILY_OPTIONS, "ministral", {"sliding_window": 5, "head_dim": 8})
    model = save_tiny_model(tmp_path / "model", "ministral")
    config = make_config("sft", model, dataset("sft"), output_dir=str(tmp_path / "run"), train_iters=1)
    (folder,) = run_ranks(1, train_registered_family, config)
    plain = transformers.AutoModelForCausalLM.from_pretrained(model)
    logprobs = [answer_logprobs(plain, row["prompt"], row["completion"]) for row in make_rows("sft")[:8]]
    assert first_line(folder)["loss"] == pytest.approx(-torch.cat(logprobs).mean().item(), rel=1e-4)
    assert type(transformers.AutoModelForCausalLM.from_pretrained(folder / "checkpoint-1")) is type(plain)


def test_train_refuses_to_ignore_a_request_for_ranks(monkeypatch):
    monkeypatch.setenv("NPROC_PER_NODE", "2")
    with pytest.raises(ConfigError, match="torchrun"):
        swift_megatron.train(swift_megatron.TrainConfig(task="sft", model="m"))

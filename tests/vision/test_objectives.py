"""Each objective on rows with images, against its formula on transformers' model in float64."""

import dataclasses
import io
import json
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from swift_megatron.errors import ModelError
from swift_megatron.tasks.setup import Setup
from swift_megatron.training.run import run_training
from tests.support.episodes import Scenario, comparable
from tests.support.ranks import run_ranks
from tests.support.scripted_sampler import call_text
from tests.support.training import TOLERANCE, assert_same_run, assert_same_tensors, make_config, start_trainer, train
from tests.trainers.online import oracle, runs
from tests.vision import plugin
from tests.vision.support import Oracle

ALL_PARTS = {"freeze_vit": False, "freeze_aligner": False}
SPLIT = {"tp": 2, "pp": 2, "sp": True}
slow = pytest.mark.slow


class Seeing:
    """transformers' model, called on our ids as the oracles call a text model."""

    def __init__(self, images, folder, scalar=False):
        self._oracle, self._images = Oracle(folder), images
        self._whole, self.score = self._oracle.model.double(), None
        if scalar:
            self.score = torch.nn.Linear(self._whole.lm_head.in_features, 1, bias=False).double()

    def __call__(self, ids):
        return self._whole(**self._inputs(ids))

    def model(self, ids):
        return self._whole.model(**self._inputs(ids))

    def named_parameters(self):
        named = {name.replace(".text_model", ""): each for name, each in self._whole.named_parameters()}
        if self.score:
            del named["lm_head.weight"]
            named["score.weight"] = self.score.weight
        return named.items()

    def gradients(self):
        return {name: each.grad for name, each in self.named_parameters()}

    def logits(self, prompt, tokens):
        return self(np.concatenate([prompt, tokens])[None]).logits[0, len(prompt) - 1 : -1]

    def likelihood(self, prompt, completion):
        logs = self.logits(prompt, completion.tokens).log_softmax(-1)
        return logs[range(len(logs)), completion.tokens] @ torch.tensor(completion.weights).double()

    def _inputs(self, ids):
        images = [each if isinstance(each.source, str) else _as_file(each) for each in self._images]
        inputs = self._oracle.inputs(np.asarray(ids[0], np.int32), images)
        return {name: each.double() if each.is_floating_point() else each for name, each in inputs.items()}


def _as_file(image):
    return dataclasses.replace(image, source=io.BytesIO(image.source))


def first_step(config):
    rows = Setup.prepare(config, 1).data.train
    samples = [rows[index] for index in range(config.global_batch_size)]
    assert {len(each.images) for each in samples} == {0, 1, 2}
    return samples, partial(Seeing, [image for each in samples for image in each.images])


def assert_first_step(trace, loss, model):
    loss.backward()
    assert trace.lines[0]["loss"] == pytest.approx(loss.item(), rel=TOLERANCE)
    assert_same_tensors(trace.gradients[0], model.gradients())


def images_of(rollouts):
    groups = [group for each in rollouts for group in each]
    return [image for group in groups for each in (group.prompt, *group.episodes) for image in each.images]


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param({}, marks=pytest.mark.medium),
        pytest.param({"reference_pass": "inline"}, marks=slow),
        pytest.param({"precompute_ref_log_probs": True}, marks=slow),
    ],
    ids=str,
)
def test_dpo(vision_model, image_dataset, flags):
    other = str(vision_model(seed=1))
    config = make_config(
        "dpo", vision_model(), image_dataset("dpo"), ref_model=other, train_iters=1, **ALL_PARTS | flags
    )
    samples, load = first_step(config)
    policy, reference = load(config.model), load(other)

    def reward(sample, completion):
        return config.beta * (
            policy.likelihood(sample.prompt, completion) - reference.likelihood(sample.prompt, completion)
        )

    margins = torch.stack([reward(each, each.completions[0]) - reward(each, each.completions[1]) for each in samples])
    assert_first_step(train(config), -F.logsigmoid(margins).mean(), policy)


@slow
def test_simpo(vision_model, image_dataset):
    config = make_config("simpo", vision_model(), image_dataset("dpo"), train_iters=1, cpo_alpha=0.0, **ALL_PARTS)
    samples, load = first_step(config)
    policy = load(config.model)
    means = [[policy.likelihood(row.prompt, each) / each.weights.sum() for each in row.completions] for row in samples]
    margins = torch.stack([config.beta * (chosen - rejected) - config.simpo_gamma for chosen, rejected in means])
    assert_first_step(train(config), -F.logsigmoid(margins).mean(), policy)


@slow
def test_kto_and_its_mismatched_pairs(vision_model, image_dataset):
    models = vision_model(), vision_model(seed=1)
    estimates = []
    # The estimate is held at 0 from below, so it takes both orders to be sure that one counts.
    for own, other in (models, models[::-1]):
        config = make_config("kto", own, image_dataset("kto"), ref_model=str(other), train_iters=1, **ALL_PARTS)
        samples, load = first_step(config)
        policy, reference = load(own), load(other)

        def ratios(lenders, samples=samples, policy=policy, reference=reference):
            pairs = [(row.prompt, lender.completions[0]) for row, lender in zip(samples, lenders, strict=True)]
            return torch.stack([policy.likelihood(*pair) - reference.likelihood(*pair) for pair in pairs])

        estimates.append(kl := ratios(samples[-1:] + samples[:-1]).mean().clamp(min=0).item())
        signs = torch.tensor([1.0 if each.label else -1.0 for each in samples])
        loss = (1 - torch.sigmoid(config.beta * signs * (ratios(samples) - kl))).mean()
        assert_first_step(train(config), loss, policy)
    assert max(estimates) > 0


def _mismatched(config):
    trainer = start_trainer(config)
    return trainer.reference_batch(trainer.next_step_batch()).samples


@slow
def test_kto_borrows_a_later_turns_image_whole_or_not_at_all(vision_model, tmp_path):
    from swift_megatron.types import locate_images
    from tests.support.models import write_rows
    from tests.vision.support import draw_image

    def row(question, seed):
        turns = [("user", question), ("assistant", "a"), ("user", "<image>"), ("assistant", "b")]
        return {"messages": [{"role": r, "content": c} for r, c in turns], "images": [draw_image(tmp_path, seed)]}

    long = {"messages": [{"role": "user", "content": "xy" * 20}, {"role": "assistant", "content": "c"}]}
    rows = [each | {"label": n % 2 == 0} for n, each in enumerate([row("q", 0), row("r", 3), long])]
    config = make_config(
        "kto", vision_model(), write_rows(tmp_path / "rows.jsonl", rows), global_batch_size=3, loss_scale="default"
    )
    longest = int(Setup.prepare(config, 1).data.train.lengths.max())
    samples = run_ranks(1, _mismatched, config.replace(max_length=longest + 20))[0]
    borrowed = [list(locate_images(each.completions[1].tokens, each.images)) for each in samples]
    assert [[len(places) == image.length for image, places in own] for own in borrowed] == [[], [True], []]


@slow
def test_a_reward_model(vision_model, image_dataset):
    config = make_config("rm", vision_model(), image_dataset("rm"), train_iters=1, **ALL_PARTS)
    (samples, load), trace = first_step(config), train(config)
    model = load(config.model, scalar=True)
    model.score.weight.data.copy_(trace.initial["score.weight"])

    def score(sample, completion):
        return model.score(model.model(np.concatenate([sample.prompt, completion.tokens])[None])[0][0, -1])

    margins = torch.cat([score(each, each.completions[0]) - score(each, each.completions[1]) for each in samples])
    assert_first_step(trace, -F.logsigmoid(margins).mean(), model)


@slow
@pytest.mark.parametrize("reworded", [False, True])
def test_gkd(vision_model, image_dataset, tmp_path, reworded):
    dataset, other = image_dataset("gkd"), str(vision_model(seed=1))
    if reworded:
        rows = (json.loads(line) | {"teacher_prompt": "A hint."} for line in dataset.read_text().splitlines())
        (dataset := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = {"teacher_model": other, "lmbda": 0.0, "beta": 0.0, "temperature": 1.0, "train_iters": 1}
    config = make_config("gkd", vision_model(), dataset, **ALL_PARTS | flags)
    samples, load = first_step(config)
    student, teacher = load(config.model), load(other)

    def divergences(sample):
        (answer,) = sample.completions
        ours = student.logits(sample.prompt, answer.tokens).log_softmax(-1)
        prompt = np.array(sample.columns["ids (teacher)"]) if reworded else sample.prompt
        assert (prompt < 0).sum() == (sample.prompt < 0).sum()
        theirs = teacher.logits(prompt, answer.tokens).log_softmax(-1).detach()
        return (theirs.exp() * (theirs - ours)).sum(-1)[answer.weights != 0]

    assert_first_step(train(config), torch.cat(list(map(divergences, samples))).mean(), student)


@slow
@pytest.mark.parametrize("task", ["gkd", "grpo"])
def test_a_teacher_that_cannot_read_the_same_image_tokens_is_refused(vision_model, image_dataset, tmp_path, task):
    import shutil

    teacher = shutil.copytree(vision_model(), tmp_path / "teacher")
    settings = json.loads((teacher / "preprocessor_config.json").read_text()) | {"size": {"longest_edge": 16}}
    (teacher / "preprocessor_config.json").write_text(json.dumps(settings))
    config = make_config(task, vision_model(), image_dataset(task), teacher_model=str(teacher))
    runs.assert_refused_before_weights_load(config, ModelError, "gives an image other tokens")


@slow
@pytest.mark.parametrize(
    ("task", "flags"),
    [
        ("dpo", {}),
        ("kto", {"reference_pass": "inline"}),
        ("rm", {}),
        ("gkd", {}),
        ("gkd", {"seq_kd": True}),
        ("grpo", {}),
    ],
    ids=str,
)
def test_a_split_layout_equals_one_rank(vision_model, image_dataset, task, flags):
    other = {"rm": {}, "gkd": {"teacher_model": str(vision_model(seed=1))}}
    other |= {"grpo": other["gkd"]}
    flags = ALL_PARTS | flags | other.get(task, {"ref_model": str(vision_model(seed=1))}) | {"train_iters": 2}
    config = partial(make_config, task, vision_model(), image_dataset(task), **flags)
    assert_same_run(comparable(train(config(**SPLIT))), comparable(train(config())))


@pytest.mark.parametrize(
    ("task", "layout"),
    [
        pytest.param("grpo", {}, marks=pytest.mark.medium),
        pytest.param("grpo", {"cp": 2}, marks=slow),
        pytest.param("ppo", {}, marks=slow),
        pytest.param("ppo", SPLIT, marks=slow),
    ],
    ids=str,
)
def test_grpo_and_ppo(vision_model, image_dataset, monkeypatch, task, layout):
    flags = {"ref_model": str(vision_model(seed=1)), "train_iters": 2, "log_entropy": task == "ppo"}
    config = runs.online_config(
        task, vision_model(), image_dataset(task), **runs.PLAIN_SGD | ALL_PARTS | flags | layout
    )
    run = runs.run(config, prepare=None)
    monkeypatch.setattr(oracle, "load", partial(Seeing, images_of(run.rollouts)))
    formula, passes = (oracle.PPO, config.num_ppo_epochs) if task == "ppo" else (oracle.GRPO, 1)
    runs.assert_matches(run.trace, *formula(config).train(run.rollouts, passes))


@slow
def test_replaying_the_samplers_experts_in_fp32_changes_no_gradient(vision_model, image_dataset):
    config = partial(
        make_config, "grpo", vision_model("qwen3_vl_moe"), image_dataset("grpo"), train_iters=1, **ALL_PARTS
    )
    assert_same_tensors(train(config(router_replay_mode="R3")).gradients[0], train(config()).gradients[0])


def _scores(config):
    source = start_trainer(config).rollouts
    rows = [source.setup.data.train[index] for index in range(3)]
    return (
        rows,
        source.rewards.from_models(rows, ["ab"] * 3),
        [source.reward_models[0].sample(row, "ab") for row in rows],
    )


@slow
def test_a_reward_model_that_can_see_gets_the_images_and_any_other_the_text(
    vision_model, image_dataset, tiny_model, tmp_path
):
    from transformers import AutoTokenizer

    for name, model, rows in (("seeing", vision_model(), (1, 0)), ("blind", tiny_model(), (0,))):
        config = make_config("rm", model, image_dataset("rm", rows), train_iters=1, output_dir=str(tmp_path / name))
        run_ranks(1, run_training, config)
    seeing, blind = (str(tmp_path / name / "checkpoint-1") for name in ("seeing", "blind"))
    config = make_config("grpo", vision_model(), image_dataset("grpo"), reward_model=[seeing, blind])
    rows, scores, samples = run_ranks(1, _scores, config)[0]
    weights = {name.replace(".text_model", ""): each for name, each in load_file(f"{seeing}/model.safetensors").items()}
    model = Seeing([image for each in samples for image in each.images], vision_model(), scalar=True)
    for name, parameter in model.named_parameters():
        parameter.data.copy_(weights[name])
    for row, own, sample in zip(rows, scores, samples, strict=True):
        answer = AutoTokenizer.from_pretrained(seeing).encode("ab<|im_end|>\n", add_special_tokens=False)
        ids = np.concatenate([row.prompt, answer])
        assert sample.images == row.images
        assert own[0] == pytest.approx(model.score(model.model(ids[None])[0][0, -1]).item(), abs=1e-4)
        content = row.columns["messages"][0]["content"]
        text = content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
        chat = [{"role": "user", "content": text}, {"role": "assistant", "content": "ab"}]
        ids = AutoTokenizer.from_pretrained(blind).apply_chat_template(chat, return_tensors="pt")["input_ids"]
        assert own[1] == pytest.approx(oracle.load(blind, scalar=True)(ids).logits.item(), abs=1e-4)


def looks_twice(prompt, rng):
    return call_text("look", at=int(rng.integers(3))) if prompt.count("Here.") < 2 else "ab" * int(rng.integers(1, 4))


EPISODES = {"external_plugins": [plugin.__file__], "tools": ["look"], "reward_funcs": ["brightness", "low_share"]}


@slow
@pytest.mark.parametrize("layout", [{}, SPLIT], ids=str)
def test_episodes_with_a_tools_images(vision_model, image_dataset, monkeypatch, layout):
    images = []

    class Remembering(Scenario):
        def run(self, *arguments, **flags):
            run = super().run(*arguments, **flags)
            images.extend(images_of(run.rollouts))
            return run

    monkeypatch.setattr(oracle, "load", partial(Seeing, images))
    model = vision_model(num_hidden_layers=2, max_position_embeddings=4096)
    run = Remembering(model, image_dataset("grpo"), looks_twice, **EPISODES | ALL_PARTS).assert_equals_float64(**layout)
    assert all(each.images and not each.forks and len(each.transcript.turns) == 3 for each in run.episodes)


def _scripted_run(config):
    from swift_megatron.rollout import synchronous
    from tests.support.scripted_sampler import ScriptedSampler

    synchronous.create_sampler = lambda setup, *_: ScriptedSampler(setup.tokenizer, looks_twice)
    run_training(config)


@slow
@pytest.mark.parametrize("flags", [{"num_iterations": 2}, {"async_generate": True}], ids=str)
def test_a_run_resumes_exactly_with_a_tools_images(vision_model, image_dataset, tmp_path, monkeypatch, flags):
    model = vision_model(num_hidden_layers=2, max_position_embeddings=4096)
    config = Scenario(model, image_dataset("grpo"), None, train_iters=3, **EPISODES | ALL_PARTS | flags).config()
    monkeypatch.setattr(runs, "run_training", _scripted_run)
    runs.assert_resumes_exactly(config, tmp_path)
    assert any('"bytes"' in each.read_text() for each in (tmp_path / "whole/checkpoint-1").rglob("*.json"))

"""`--task_type seq_cls`, against transformers' classifiers."""

import json
import random

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from swift_megatron.errors import ConfigError, ModelError
from swift_megatron.tasks.setup import Setup
from tests.checkpoint.support import SMALL, assert_same_checkpoint, log, resumable, run
from tests.support.ranks import run_ranks
from tests.support.tokenizer import tiny_tokenizer
from tests.support.training import assert_same_run, assert_same_tensors, train
from tests.trainers.offline.probes import evaluation_before_training
from tests.trainers.offline.runs import config_for, on_ranks, rows_file, train_each
from tests.verify.support import assert_agrees, run_verify

SINGLE, MULTI, REGRESSION = KINDS = "single_label_classification", "multi_label_classification", "regression"
NAMES = {0: "bad", 1: "fair", 2: "good"}
medium, slow = pytest.mark.medium, pytest.mark.slow


def labelled_rows(kind, count=24):
    """Texts and chats in turn. The first two texts are equal and one token long, so a pack may share them whole."""
    rng = random.Random(0)
    labels = {
        SINGLE: lambda: rng.randrange(3),
        MULTI: lambda: rng.sample(range(3), rng.randrange(3)),
        REGRESSION: lambda: [rng.gauss(0, 1) for _ in range(3)],
    }
    texts = ["a", "a", *("".join(rng.choices("abcdefgh0123", k=rng.randint(2, 20))) for _ in range(count - 2))]
    return [
        ({"messages": [{"role": "user", "content": text}]} if index % 3 == 2 else {"text": text})
        | {"label": labels[kind]()}
        for index, text in enumerate(texts)
    ]


def configure(kind, model, folder, **flags):
    flags = {"num_labels": 3, "problem_type": kind, "micro_batch_size": 4, "output_dir": str(folder / "run")} | flags
    held_out = [str(rows_file(folder, labelled_rows(kind, 3)))]
    return config_for("sft", model, labelled_rows(kind), folder, task_type="seq_cls", val_dataset=held_out, **flags)


def through_transformers(model, tokenizer, rows, kind):
    """The loss of one padded batch, by transformers' own formula, and the line that we should log for it."""
    texts = [
        row.get("text") or tokenizer.apply_chat_template(row["messages"], add_generation_prompt=True, tokenize=False)
        for row in rows
    ]
    labels = [row["label"] for row in rows]
    labels = torch.tensor([[float(at in each) for at in range(3)] for each in labels] if kind == MULTI else labels)
    output = model(**tokenizer(texts, padding=True, return_tensors="pt"), labels=labels)
    logits, line = output.logits.detach(), {"loss": output.loss.item()}
    if kind == REGRESSION:
        return output.loss, line | {"mae": (logits - labels).abs().mean().item()}
    right = logits.argmax(1) == labels if kind == SINGLE else (logits.sigmoid().round() == labels).all(1)
    return output.loss, line | {"acc": right.double().mean().item()}


def save_classifier(source, folder):
    torch.manual_seed(0)
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = "<|endoftext|>"
    options = {"id2label": NAMES, "problem_type": MULTI, "pad_token_id": tokenizer.pad_token_id}
    AutoModelForSequenceClassification.from_pretrained(source, **options).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def classifier(policy, tmp_path_factory):
    """One that transformers wrote."""
    return save_classifier(policy, tmp_path_factory.mktemp("classifier"))


@medium
def test_loss_metric_and_gradients_match_transformers(classifier, tmp_path):
    traces = train_each({kind: configure(kind, classifier, tmp_path, train_iters=1) for kind in KINDS})
    for kind, ours in traces.items():
        model = AutoModelForSequenceClassification.from_pretrained(classifier, problem_type=kind)
        loss, line = through_transformers(
            model, AutoTokenizer.from_pretrained(classifier), labelled_rows(kind)[:8], kind
        )
        loss.backward()
        assert {key: ours.lines[0][key] for key in line} == pytest.approx(line, rel=1e-5)
        assert_same_tensors(ours.gradients[0], {name: each.grad for name, each in model.named_parameters()})


@pytest.mark.parametrize(
    ("dp", "layout"),
    [
        pytest.param(1, {"cp": 2}, marks=medium),
        pytest.param(1, {"tp": 2, "sp": True, "pp": 2}, marks=slow),
        pytest.param(2, {"tp": 2}, marks=slow),
    ],
    ids=["cp2", "tp2-sp-pp2", "dp2-tp2"],
)
def test_every_layout_gives_the_numbers_of_one_rank(dp, layout, policy, tmp_path):
    """Under DP the three validation rows leave a rank with filler."""

    def configs(**flags):
        tuners = {SINGLE: "full", MULTI: "lora"}
        return {kind: configure(kind, policy, tmp_path, tuner_type=each, **flags) for kind, each in tuners.items()}

    expected = train_each(configs(micro_batch_size=8))
    for kind, trace in train_each(configs(micro_batch_size=2, **layout), dp).items():
        assert_same_run(trace, expected[kind])


@slow
def test_packed_rows_on_sharded_experts_give_the_numbers_of_one_rank(tiny_model, tmp_path):
    flags = {"packing": True, "max_length": 64, "global_batch_size": 2, "micro_batch_size": 1}
    flags |= {"tuner_type": "lora", "target_modules": ["all-linear", "all-router"], "moe_aux_loss_coeff": 1e-3}
    model = tiny_model("qwen2_moe", **SMALL)
    expected = train(configure(SINGLE, model, tmp_path, **flags))
    assert_same_run(train(configure(SINGLE, model, tmp_path, ep=2, **flags), dp=2), expected)


@pytest.mark.gpu
@slow
def test_the_cuda_branch_gives_the_numbers_of_the_cpu(policy, tmp_path):
    config = configure(SINGLE, policy, tmp_path)
    assert_same_run(train(config, cuda=True), train(config))


def assert_evaluates_as_logged(model, folder, line, kind):
    _, theirs = through_transformers(model, AutoTokenizer.from_pretrained(folder), labelled_rows(kind, 3), kind)
    assert {key: line[f"eval_{key}"] for key in theirs} == pytest.approx(theirs, rel=1e-5)


@medium
def test_a_checkpoint_loads_in_transformers_and_here_without_flags(policy, tmp_path):
    config = configure(MULTI, policy, tmp_path, lr=5e-3)
    saved, line = run(config) / "checkpoint-3", log(tmp_path / "run")[-1]
    assert_evaluates_as_logged(AutoModelForSequenceClassification.from_pretrained(saved), saved, line, MULTI)
    again = config.replace(model=str(saved), num_labels=None, problem_type=None, seed=7)
    assert on_ranks(evaluation_before_training, {"": again})[0][""]["loss"] == pytest.approx(line["eval_loss"])


def _export(adapter, output):
    from swift_megatron.checkpoint.convert import ExportInput, convert
    from swift_megatron.checkpoint.precision import output_differences
    from swift_megatron.config import TrainConfig
    from swift_megatron.parallel.layout import Layout
    from swift_megatron.parallel.topology import join_ranks

    base = json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"]
    config, topology = TrainConfig(task="sft", model=base), join_ranks(Layout(), 180)
    given = ExportInput.find(config, adapter)
    convert(given, topology, output, to_mcore=False, merge=True)
    return output_differences(given, ExportInput.find(config.replace(model=str(output)), None), topology)


@slow
def test_an_adapter_loads_in_peft_and_here_and_is_exported(policy, tmp_path):
    config = configure(MULTI, policy, tmp_path, lr=5e-3, tuner_type="lora", merge_lora=False)
    adapter, line = run(config) / "checkpoint-3", log(tmp_path / "run")[-1]
    options = {
        "num_labels": 3,
        "problem_type": MULTI,
        "pad_token_id": AutoTokenizer.from_pretrained(adapter).pad_token_id,
    }
    base = AutoModelForSequenceClassification.from_pretrained(policy, **options)
    assert_evaluates_as_logged(PeftModel.from_pretrained(base, adapter), adapter, line, MULTI)
    merged = tmp_path / "merged"
    (differences,) = run_ranks(1, _export, adapter, merged)
    assert differences.shape[1] == 3 and differences.max() < 1e-5
    assert_evaluates_as_logged(AutoModelForSequenceClassification.from_pretrained(merged), merged, line, MULTI)
    again = config.replace(adapters=[str(adapter)], num_labels=None, problem_type=None, seed=7)
    assert on_ranks(evaluation_before_training, {"": again})[0][""]["loss"] == pytest.approx(line["eval_loss"])


@slow
def test_a_hosted_classifier_keeps_its_names(tiny_model, tmp_path):
    source = save_classifier(tiny_model("starcoder2", **SMALL), tmp_path / "classifier")
    saved = run(configure(MULTI, source, tmp_path, num_labels=None, problem_type=None)) / "checkpoint-3"
    model = AutoModelForSequenceClassification.from_pretrained(saved)
    assert model.config.id2label == NAMES
    assert_evaluates_as_logged(model, saved, log(tmp_path / "run")[-1], MULTI)


@slow
@pytest.mark.parametrize("tuner_type", ["full", "lora"])
def test_a_run_resumes_exactly(tuner_type, tiny_model, tmp_path):
    model, rows = tiny_model(**SMALL), rows_file(tmp_path, labelled_rows(SINGLE))
    whole = run(resumable("sft", model, rows, tmp_path / "whole", num_labels=3, tuner_type=tuner_type))
    config = resumable("sft", model, rows, tmp_path / "broken", num_labels=3, tuner_type=tuner_type)
    run(config, stop_after=4)
    broken = run(config)
    assert_same_checkpoint(broken / "checkpoint-6", whole / "checkpoint-6")
    assert log(broken) == [pytest.approx(line, rel=1e-12) for line in log(whole)]


@slow
def test_verify_agrees(classifier, tmp_path):
    assert_agrees(run_verify(configure(REGRESSION, classifier, tmp_path, tp=2)))


def test_a_head_that_does_not_fit_is_refused_before_weights_load(classifier, policy, tmp_path):
    config = configure(SINGLE, classifier, tmp_path)
    language_model = {"task_type": "causal_lm", "num_labels": None, "problem_type": None}
    for changes, error, message in [
        ({"num_labels": 2}, ConfigError, "--num_labels 2 does not fit the head .* has 3"),
        ({"model": str(policy), "num_labels": None}, ConfigError, "needs --num_labels"),
        ({"model": str(policy), "num_labels": 1}, ConfigError, "nothing to choose with one label"),
        (language_model, ModelError, "is a reward model or a classifier"),
        (language_model | {"task": "rm"}, ModelError, "is a classifier with num_labels = 3"),
    ]:
        with pytest.raises(error, match=message):
            Setup.prepare(config.replace(**changes), 1)

"""Runs that start from a model or a tokenizer in memory."""

import json

import peft
import pytest
import torch
import torch.distributed as dist
from PIL import Image
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoProcessor,
    AutoTokenizer,
)

from swift_megatron import TrainConfig, train
from swift_megatron.cli import export
from swift_megatron.errors import SwiftMegatronError
from swift_megatron.models.files.loaded_model import added_code
from tests.api.scripts import bare, column, log_of, outcome
from tests.api.test_api import answer_logprobs
from tests.support.models import make_rows
from tests.support.ranks import run_ranks
from tests.support.tokenizer import tiny_tokenizer
from tests.support.training import assert_same_tensors
from tests.vision.support import draw_image, tiny_vision_model

ROWS = make_rows("sft")


def built(folder, seed=5):
    """It has other weights than the folder, and does not know of one."""
    torch.manual_seed(seed)
    config = AutoConfig.from_pretrained(folder)
    config.name_or_path = ""
    return AutoModelForCausalLM.from_config(config)


def weights(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def loss_of(model, rows):
    return -torch.cat([answer_logprobs(model, row["prompt"], row["completion"]) for row in rows]).mean()


def train_changed_model(config, folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.model.norm.weight.data *= 2
    model.model.layers[0].requires_grad_(False)
    parameters = list(model.parameters())
    lines = outcome(config, ROWS, model=model)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    return lines, weights(model)


@pytest.mark.medium
@pytest.mark.parametrize(
    ("family", "ranks", "flags"),
    [("llama", 1, {}), ("qwen3_moe", 2, {"tensor_model_parallel_size": 2, "sequence_parallel": True})],
)
def test_a_changed_model_ends_where_sgd_in_torch_takes_it(family, ranks, flags, tiny_model, tmp_path):
    sgd = {"optimizer": "sgd", "sgd_momentum": 0, "weight_decay": 0, "clip_grad": 0, "lr": 0.5, "train_iters": 2}
    config = bare("sft", "", tmp_path, **sgd, **flags)
    oracle, losses = AutoModelForCausalLM.from_pretrained(tiny_model(family)), []
    oracle.model.norm.weight.data *= 2
    oracle.model.layers[0].requires_grad_(False)
    optimizer = torch.optim.SGD(oracle.parameters(), lr=0.5)
    for rows in (ROWS[:8], ROWS[8:16]):
        optimizer.zero_grad()
        (loss := loss_of(oracle, rows)).backward()
        optimizer.step()
        losses.append(loss.item())
    for lines, trained in run_ranks(ranks, train_changed_model, config, tiny_model(family)):
        assert column(lines) == pytest.approx(losses, rel=1e-4)
        assert_same_tensors(trained, weights(oracle))
    assert not list(tmp_path.glob("*checkpoint*"))


def train_on_the_card(config, folder):
    model = AutoModelForCausalLM.from_pretrained(folder).to("cuda")
    run = train(config, ROWS, model=model)
    assert all(parameter.is_cuda for parameter in model.parameters())
    return run, {name: tensor.cpu() for name, tensor in model.state_dict().items()}


@pytest.mark.slow
@pytest.mark.gpu
def test_a_model_on_the_card_stays_there(tiny_model, tmp_path):
    config = bare("sft", "", tmp_path, save_strategy="steps", train_iters=1)
    for run, trained in run_ranks(2, train_on_the_card, config, tiny_model(), cuda=True):
        assert_equal(trained, weights(AutoModelForCausalLM.from_pretrained(run / "checkpoint-1")))


def resume_with_loaded_models(config, folder):
    rows, given = make_rows("dpo"), {"processing_class": tiny_tokenizer()}
    whole, model, other, fresh = built(folder), built(folder), built(folder, seed=6), built(folder)
    unbroken = outcome(config.replace(output_dir=config.output_dir + "-whole"), rows, model=whole, **given)
    outcome(config.replace(train_iters=1), rows, model=model, **given)
    config = config.replace(resume_from_checkpoint="auto")
    assert "the weights, config or starting adapter differ" in outcome(config, rows, model=other, **given)
    assert_equal(weights(other), weights(built(folder, seed=6)))
    # The reference must still be the model of step 0, though the object has been trained since.
    assert column(outcome(config, rows, model=model, **given)) == column(unbroken)
    assert_equal(weights(model), weights(whole))
    # Nothing is left to train.
    train(config, rows, model=fresh, **given)
    assert_equal(weights(fresh), weights(whole))


@pytest.mark.medium
def test_a_run_resumes_with_the_model_that_it_started_from_or_trained(tiny_model, tmp_path):
    run_ranks(1, resume_with_loaded_models, bare("dpo", "", tmp_path / "run", save_strategy="steps"), tiny_model())


def train_adapter(config, folder):
    model = built(folder)
    return train(config.replace(model=model), ROWS, processing_class=tiny_tokenizer()), model(
        torch.arange(9)[None]
    ).logits.detach()


@pytest.mark.medium
def test_an_adapter_finds_its_base_after_the_process_has_ended(tiny_model, tmp_path):
    flags = {"tuner_type": "lora", "target_modules": ["all-linear", "lm_head"], "merge_lora": False, "lr": 0.01}
    config = bare("sft", "", tmp_path / "run", save_strategy="steps", **flags)
    ((folder, logits),) = run_ranks(1, train_adapter, config, tiny_model())
    adapter, ids = folder / "checkpoint-3", torch.arange(9)[None]
    assert not torch.allclose(logits, built(tiny_model())(ids).logits, atol=1e-2)
    base = json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"]
    assert base == json.loads((folder / "args.json").read_text())["model"]
    adapted = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)
    run_ranks(1, export.main, ["--adapters", str(adapter), "--output_dir", str(tmp_path / "merged")])
    for model in (adapted, AutoModelForCausalLM.from_pretrained(tmp_path / "merged")):
        torch.testing.assert_close(model(ids).logits, logits, rtol=1e-4, atol=1e-4)


def train_with_objects_beside_a_name(config, reference):
    rows, tokenizer = make_rows("dpo"), AutoTokenizer.from_pretrained(config.model)
    named = train(config.replace(ref_model=reference), rows, processing_class=tokenizer)
    loaded = train(config.replace(ref_model=AutoModelForCausalLM.from_pretrained(reference)), rows)
    tokenizer.chat_template = "Hello. " + tokenizer.chat_template
    return (
        named,
        loaded,
        train(config.replace(ref_model=reference, save_strategy="steps"), rows, processing_class=tokenizer),
    )


@pytest.mark.medium
def test_a_reference_or_a_tokenizer_may_be_loaded_beside_a_named_model(tiny_model, tmp_path):
    config, before = (
        bare("dpo", tiny_model(), tmp_path, add_version=True, train_iters=1),
        {path: path.read_bytes() for path in tiny_model().iterdir()},
    )
    ((named, loaded, greeted),) = run_ranks(1, train_with_objects_beside_a_name, config, tiny_model(seed=1))
    assert json.loads((named / "args.json").read_text())["model"] == str(tiny_model())
    assert column(log_of(loaded)) == column(log_of(named)) != column(log_of(greeted))
    assert AutoTokenizer.from_pretrained(greeted / "checkpoint-1").chat_template.startswith("Hello. ")
    assert {path: path.read_bytes() for path in tiny_model().iterdir()} == before


def train_other_shapes(config, folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    rm = config.replace(task="rm")
    assert "AutoModelForSequenceClassification" in outcome(rm, make_rows("dpo"), model=model)
    scorer, rows = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1), len(model.lm_head.weight)
    tokens = [f"<new{index}>" for index in range(8)]
    runs = {model: train(config.replace(new_special_tokens=tokens), ROWS, model=model)}
    runs[scorer] = train(rm, make_rows("dpo"), model=scorer)
    assert model.config.vocab_size == len(model.lm_head.weight) > rows
    for each, run in runs.items():
        assert_equal(weights(each), weights(type(each).from_pretrained(run / "checkpoint-1")))


@pytest.mark.medium
def test_a_scoring_head_and_added_tokens_reach_the_model(tiny_model, tmp_path):
    config = bare("sft", "", tmp_path, add_version=True, train_iters=1, save_strategy="steps")
    run_ranks(1, train_other_shapes, config, tiny_model())


def train_on_images(config, folder, files):
    import datasets

    rows = [row | {"images": [str(file)]} for row, file in zip(ROWS, files, strict=False)]
    opened = [row | {"images": [Image.open(row["images"][0])]} for row in rows]
    model, processor = AutoModelForImageTextToText.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    config, named = config.replace(load_from_cache_file=True), {"model": folder}
    runs = [outcome(config, rows, **named), outcome(config, datasets.Dataset.from_list(opened), **named)]
    runs.append(outcome(config, opened, model=model, processing_class=processor))
    opened[0]["images"] = [opened[0]["images"][0].rotate(180)]
    return *runs, outcome(config, opened, **named)


@pytest.mark.medium
def test_pil_images_and_a_loaded_vision_model_train_as_their_files_do(tmp_path):
    folder, files = tiny_vision_model(tmp_path / "model"), [draw_image(tmp_path, seed) for seed in range(8)]
    config = bare("sft", "", tmp_path / "run", add_version=True, train_iters=1)
    ((from_files, table, loaded, turned),) = run_ranks(1, train_on_images, config, folder, files)
    assert column(from_files) == column(table) == column(loaded) != column(turned)


def train_unseeded(config, folder):
    return outcome(config, ROWS, model=built(folder, seed=dist.get_rank()), processing_class=tiny_tokenizer())


@pytest.mark.medium
def test_ranks_with_other_weights_are_refused(tiny_model, tmp_path):
    for refusal in run_ranks(2, train_unseeded, bare("sft", "", tmp_path), tiny_model()):
        assert "Rank 1 has other weights" in refusal


@pytest.mark.medium
def test_a_users_hooks_are_found_and_those_of_transformers_are_not(tiny_model):
    model = built(tiny_model())
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    model(torch.arange(4)[None], output_hidden_states=True)
    assert added_code(model) == []
    model.model.norm.weight.register_hook(torch.zeros_like)
    model.model.layers[0].register_forward_hook(lambda *_: None)
    model.lm_head.forward = lambda hidden: hidden
    assert added_code(model) == ["model.norm.weight", "model.layers.0", "lm_head"]


def with_other_layer(model):
    model.model.layers[1].mlp.act_fn = torch.nn.Tanh()
    return model


def with_fewer_layers(model):
    del model.model.layers[3]
    return model


def adapted(model):
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))


@pytest.mark.medium
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model, "Give train\\(\\) a processing_class"),
        (adapted, "PEFT model.*tuner_type='lora'"),
        (lambda model: adapted(model) and model, "get_peft_model has changed it"),
        (with_other_layer, "Tanh as model.layers.1.mlp.act_fn"),
        (with_fewer_layers, "nothing as model.layers.3"),
        (torch.nn.DataParallel, "without a wrapper"),
        (lambda model: model.to("meta"), "meta device"),
        (lambda model: type("Own", (type(model),), {"__module__": __name__})(model.config), "no class of transformers"),
        (lambda model: AutoModel.from_config(model.config), "has no head"),
    ],
)
def test_a_model_that_cannot_be_taken_over_is_refused_before_anything_is_written(
    change, message, tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setattr("swift_megatron.launch.script_tasks.become_rank", lambda: None)
    with pytest.raises(SwiftMegatronError, match=message):
        train(TrainConfig(task="sft", output_dir=tmp_path), ROWS, model=change(built(tiny_model())))
    assert not list(tmp_path.iterdir())

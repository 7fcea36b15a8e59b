"""Ids and pixels, against transformers' processor of each family under its real chat template."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from swift_megatron.errors import ConfigError
from swift_megatron.types import locate_images
from tests.data.support import assistant, summary, system, user
from tests.vision.data.processors import MODELS, combined_processor, ids_of, image, text, tokens_of
from tests.vision.support import draw_image

pytestmark = pytest.mark.medium
FAMILIES = ["qwen3_vl", "gemma3", "gemma4", "smolvlm"]


def processed(oracle, messages, prompt=False):
    listed = [
        turn | {"content": [text(said)] if isinstance(said := turn["content"], str) else said} for turn in messages
    ]
    # Idefics3's template shows no content that is a string.
    takes_strings = "is string" in oracle.chat_template
    rendered = oracle.apply_chat_template(messages if takes_strings else listed, add_generation_prompt=prompt)
    paths = [part["image"] for turn in listed for part in turn["content"] if part["type"] == "image"]
    pictures = [[Image.open(path) for path in paths]]
    return oracle(text=[rendered], images=pictures, add_special_tokens=False, return_tensors="pt")


@pytest.mark.parametrize("name", MODELS)
def test_ids_and_pixels_are_those_of_the_processor(name, prepare, folder_of, tmp_path):
    first, second = draw_image(tmp_path, 1), draw_image(tmp_path, 2)
    chat = [
        system("Be brief."),
        user([image(first), text(" What is it?\n")]),
        assistant("Noise."),
        user([text("And these:\n"), image(second), image(first), text("\nSay.")]),
    ]
    oracle = combined_processor(folder_of(name), name)
    data = prepare([{"messages": chat}], "prompt", model=name)
    sample, expected = data.train[0], processed(oracle, chat, prompt=True)
    assert ids_of(sample, prepare.processor) == expected["input_ids"][0].tolist()
    assert "leaves out" not in summary(data)
    pixels = [prepare.processor.pixels(each) for each, _ in locate_images(sample.prompt, sample.images)]
    for key in pixels[0]:
        joined = torch.cat([each[key] for each in pixels], dim=int(MODELS[name].model_type == "idefics3"))
        assert torch.equal(joined, expected[key]), key

    # What is trained goes on from that prompt, and is the two answers alone.
    prompt = sample.prompt
    samples = list(prepare([{"messages": [*chat, assistant("More.")]}], model=name).train)
    sequences = [pair for each in samples for pair in each.completions[0].sequences(each.prompt)]
    assert np.array_equal(sequences[-1][0][: len(prompt)], prompt)
    trained = np.concatenate([each.completions[0].tokens[each.completions[0].weights != 0] for each in samples])
    assert prepare.tokenizer.decode(trained, skip_special_tokens=True).replace(" ", "") == "Noise.More."

    # A reward model reads the whole chat.
    row = {"prompt": chat, "chosen": [assistant("Yes.")], "rejected": [assistant("No.")]}
    pair = prepare([row], "pair", model=name, task="rm").train[0]
    whole = processed(oracle, [*chat, assistant("No.")])["input_ids"][0].tolist()
    assert ids_of(pair, prepare.processor, 1) == whole


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_lengths_that_follow_from_a_size_are_the_processors(name, prepare, folder_of, tmp_path):
    rng = random.Random(0)
    sizes = [(1, 1), (150, 1), (16, 16), (17, 16), *((rng.randint(1, 150), rng.randint(1, 150)) for _ in range(25))]
    chats = [[user([image(draw_image(tmp_path, 0, size)), text("?")])] for size in sizes]
    data = prepare([{"messages": chat} for chat in chats], "prompt", model=name)
    oracle = combined_processor(folder_of(name), name)
    for chat, sample in zip(chats, data.train, strict=True):
        assert ids_of(sample, prepare.processor) == processed(oracle, chat, prompt=True)["input_ids"][0].tolist()


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "gemma3", "gemma4_v9", "smolvlm"])
def test_a_tool_may_answer_with_an_image(name, prepare, tmp_path):
    call = {"type": "function", "function": {"name": "look", "arguments": {}}}
    reply = {"role": "tool", "content": [text("Here:"), image(draw_image(tmp_path, 1))]}
    chat = [user([image(draw_image(tmp_path, 2)), text("Look")]), assistant("", tool_calls=[call]), reply]
    sample = prepare([{"messages": chat}], "prompt", model=name).train[0]
    found = [each.source for each, _ in locate_images(sample.prompt, sample.images)]
    assert found == [draw_image(tmp_path, 2), draw_image(tmp_path, 1)]
    decoded = prepare.tokenizer.decode(ids_of(sample, prepare.processor))
    assert "Here:" in decoded and "zq7f" not in decoded


@pytest.mark.parametrize("name", FAMILIES)
def test_text_that_spells_the_placeholder_stays_text(name, prepare, tmp_path):
    tokens = MODELS[name].tokens
    typed = f"<image> or {tokens['image_token']} or {tokens.get('boi_token', '')}"
    typed += "<|vision_start|><|image_pad|><|vision_end|>"
    rows = [
        {"messages": [user([text(typed), image(draw_image(tmp_path, 1))]), assistant(f"Write {typed}")]},
        {"messages": [user(typed), assistant(f"Write {typed}")]},
    ]
    for sample, count in zip(prepare(rows, model=name).train, (1, 0), strict=True):
        ids, answer = tokens_of(sample), sample.completions[0]
        assert prepare.processor.placeholder_id not in ids
        assert len(list(locate_images(ids, sample.images))) == count
        assert prepare.tokenizer.decode(ids[ids >= 0]).count(typed) == 2
        assert prepare.tokenizer.decode(answer.tokens).strip().startswith(f"Write {typed}") and answer.weights.all()


@pytest.mark.parametrize(
    ("name", "flags", "variables", "length"),
    [
        ("qwen3_vl", {}, {}, 64),
        ("qwen3_vl", {"max_pixels": 1024}, {}, 16),
        ("qwen3_vl", {"max_pixels": 100}, {}, 1),
        ("qwen3_vl", {}, {"MAX_PIXELS": "6400"}, 100),
        ("qwen3_vl", {}, {"MAX_PIXELS": "6400", "IMAGE_MAX_TOKEN_NUM": "9"}, 9),
        ("qwen3_vl", {"model_kwargs": {"max_pixels": 1024}}, {"MAX_PIXELS": "6400"}, 16),
        ("qwen3_vl", {}, {"MAX_PIXELS": "99999", "IMAGE_MIN_TOKEN_NUM": "400"}, 400),
        ("smolvlm", {}, {}, 40),
        ("smolvlm", {"max_pixels": 1024}, {}, 20),
        ("smolvlm", {"max_pixels": 256}, {}, 4),
        ("gemma4", {}, {}, 121),
        ("gemma4", {"max_pixels": 3000}, {}, 64),
    ],
)
def test_limits_hold_in_training_and_in_the_saved_processor(
    name, flags, variables, length, prepare, folder_of, tmp_path, monkeypatch
):
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    chat = [user([image(draw_image(tmp_path, 0, (128, 128))), text("?")])]
    sample = prepare([{"messages": chat}], "prompt", model=name, **flags).train[0]
    assert sample.images[0].length == length
    saved = shutil.copytree(folder_of(name), tmp_path / "saved")
    prepare.processor.save_limits(saved)
    expected = processed(combined_processor(saved, name), chat, prompt=True)
    assert ids_of(sample, prepare.processor) == expected["input_ids"][0].tolist()
    assert torch.equal(prepare.processor.pixels(sample.images[0])["pixel_values"], expected["pixel_values"])


@pytest.mark.parametrize("file", ["preprocessor_config.json", "processor_config.json"])
def test_older_and_newer_files_of_settings(file, prepare, folder_of, tmp_path):
    folder = shutil.copytree(folder_of("qwen2_5_vl"), tmp_path / "model")
    settings = {"patch_size": 4, "min_pixels": 64, "max_pixels": 1600, "processor_class": "Qwen2_5_VLProcessor"}
    (folder / file).write_text(json.dumps(settings if file.startswith("pre") else {"image_processor": settings}))
    chat = [user([image(draw_image(tmp_path, 0, (128, 128))), text("?")])]
    for most, length in ((None, 25), (1024, 16)):
        sample = prepare([{"messages": chat}], "prompt", model=folder, max_pixels=most).train[0]
        prepare.processor.save_limits(folder)
        expected = processed(combined_processor(folder, "qwen2_5_vl"), chat, prompt=True)["input_ids"][0].tolist()
        assert sample.images[0].length == length and ids_of(sample, prepare.processor) == expected


def test_limits_without_effect_are_named_and_bad_ones_refused(prepare, tmp_path, monkeypatch):
    rows = [{"query": "<image>?", "response": "A", "images": [draw_image(tmp_path, 0)]}]
    monkeypatch.setenv("VIDEO_MAX_PIXELS", "50176")
    monkeypatch.setenv("MAX_PIXELS", "lots")
    said = summary(prepare(rows, model="gemma3", max_pixels=100))
    assert all(f"{name} has no effect" in said for name in (" VIDEO_MAX_PIXELS", " MAX_PIXELS", "--max_pixels"))
    assert "--max_pixels has no effect" in summary(prepare([{"query": "Q", "response": "A"}], max_pixels=100))
    with pytest.raises(ConfigError, match="MAX_PIXELS=lots"):
        prepare(rows)
    with pytest.raises(ConfigError, match="--model_kwargs has 'dropout'"):
        prepare(rows, model_kwargs={"dropout": 0.1})


def test_the_processors_own_template_is_used_only_with_images(prepare, folder_of, tmp_path):
    folder = shutil.copytree(folder_of("qwen2_5_vl"), tmp_path / "model")
    own = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": own.replace("helpful", "seeing")}))
    row = {"query": "Q", "response": "A"}
    path = draw_image(tmp_path, 0)
    tool = {
        "type": "function",
        "function": {"name": "pull", "parameters": {"properties": {"image": {"type": "string"}}}},
    }
    asked = {"role": "user", "content": [{"type": "image", "image": path}]}
    chat = {"messages": [asked, {"role": "assistant", "content": "A"}]}
    for second, word in ((row | {"tools": [tool]}, "helpful"), (row | {"image": path}, "seeing"), (chat, "seeing")):
        rows = [row, second]
        sample = prepare(rows, model=folder).train[0]
        assert word in prepare.tokenizer.decode(sample.prompt) and word in prepare.tokenizer.chat_template

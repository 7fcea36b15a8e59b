import json
import re

import pytest
import torch
from transformers import AutoModelForImageTextToText

from swift_megatron.check.plan import Plan
from swift_megatron.cli.main import main
from swift_megatron.parallel.layout import Layout
from tests.support.training import make_config
from tests.vision import plugin
from tests.vision.support import draw_image, image_rows

pytestmark = pytest.mark.medium


@pytest.fixture(scope="module")
def model(vision_model):
    return vision_model(max_position_embeddings=4096)


def test_check_counts_and_shows_images(model, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    # Four tiles and the whole, of four tokens each.
    path, answer = draw_image(tmp_path, 0, (40, 40)), {"role": "assistant", "content": "Yes."}
    rows = [{"messages": [{"role": "user", "content": text}, answer]} for text in ("Hm?", "<image>An owl?")]
    rows[1]["images"] = [path]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    words = ["--model", str(model), "--dataset", str(tmp_path / "rows.jsonl"), "--output_dir", str(tmp_path / "run")]
    assert main(["check", "sft", *words, "--freeze_aligner", "false", "--global_batch_size", "2"]) == 0
    shown = " ".join(capsys.readouterr().out.split())

    whole = AutoModelForImageTextToText.from_pretrained(model)
    tower, aligner = (
        sum(p.numel() for p in each.parameters()) for each in (whole.model.vision_model, whole.model.connector)
    )
    assert f"{whole.num_parameters():,} parameters, {whole.num_parameters() - tower:,} trained" in shown
    assert f"vision tower has {tower:,}, none trained" in shown
    assert f"aligner has {aligner:,}, {aligner:,} trained" in shown
    assert "1 in 1 of the 2 rows" in shown and re.search(r"20 of those rows' \d+ tokens", shown)
    assert "First row with an image" in shown and f"{path}(20tokens)" in shown.replace(" ", "")
    assert shown.count("[4 image tokens]") == 5 and "Images in the tower" in shown


def test_the_towers_memory_follows_what_it_keeps(model, tmp_path):
    rows = image_rows(tmp_path, "sft")

    def images(**flags):
        config = make_config("sft", model, rows, pp=2, micro_batch_size=4, **flags)
        first, last = Plan.of(config, 2, on_gpu=True).memory.stages(config, Layout.of(config, 2))
        assert last.images == 0
        return first.images

    trained = {"freeze_vit": False}
    assert 0 < images() < images(freeze_aligner=False) < images(**trained)
    assert images(**trained) < images(**trained, vit_gradient_checkpointing=False)


def test_a_scripted_episode_shows_a_tools_image(model, image_dataset, tmp_path, capsys):
    words = f"rlhf --rlhf_type grpo --model {model} --dataset {image_dataset('grpo')} --output_dir {tmp_path}"
    words += f" --external_plugins {plugin.__file__} --tools look --reward_funcs brightness --max_completion_length 200"
    assert main(["check", *words.split(), "--max_length", "2000"]) == 0
    shown = " ".join(capsys.readouterr().out.split()).partition("Scripted episode")[2]
    assert "[4 image tokens]" in shown.partition(" context ")[2] and "1 tool call(s), 0 failed" in shown
    assert re.search(r"brightness \d\.\d", shown)

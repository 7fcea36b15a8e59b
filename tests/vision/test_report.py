import base64
import io
import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from swift_megatron.reporting.jsonl import append_records
from swift_megatron.reporting.thumbnails import thumbnail
from tests.reporting.test_report import HOSTILE, make_run, report, section

PICTURES = re.compile(r'<img alt="" src="data:image/jpeg;base64,([^"]*)">')


def opened(text):
    return Image.open(io.BytesIO(base64.b64decode(text)))


def test_only_a_rows_own_thumbnails_become_pictures(tmp_path):
    run, small = make_run(tmp_path / "run"), thumbnail(Image.new("RGB", (1000, 500), "red"))
    prompt = [{"role": "user", "content": [{"type": "image", "image": "x" * 99}, {"type": "text", "text": "An owl?"}]}]
    rows = [
        {"prompt": prompt, "images": [HOSTILE] * 9, "thumbnails": [small] * 9},
        {"images": ["a", "b", None, {}], "thumbnails": [f'{small}"><b>', "/9j/" + "A" * 10**5, None, 3]},
        {"images": "a", "thumbnails": [small], "messages": prompt},
    ]
    append_records(run / "completions.jsonl", [{"step": 1} | row for row in rows])
    page = report(tmp_path, run)
    assert PICTURES.findall(page) == [small] * 4 and page.count("<img") == 4 and opened(small).size == (128, 64)
    assert "5 more not shown" in page and page.count("[image]An owl?") == 2
    assert "<script" not in page and "<b>bold" not in page


@pytest.mark.medium
def test_a_report_shows_images_whose_files_have_gone(tmp_path):
    from swift_megatron import train
    from tests.support.ranks import run_ranks
    from tests.support.training import make_config
    from tests.vision.support import image_rows, tiny_vision_model

    model, dataset, run = tiny_vision_model(tmp_path / "model"), image_rows(tmp_path, "grpo", (1,)), tmp_path / "run"
    flags = {"train_iters": 1, "global_batch_size": 16, "save_strategy": "no", "log_completions": True}
    flags |= {"val_dataset": [str(dataset)], "eval_iters": 1, "num_generations_eval": 8}
    run_ranks(1, train, make_config("grpo", model, dataset, output_dir=str(run), **flags))
    given = [json.loads(line)["images"] for line in Path(dataset).read_text().splitlines()[:4]]
    rows = [json.loads(line) for line in (run / "completions.jsonl").read_text().splitlines()]
    assert [row["images"] for row in rows] == [own for own in given for _ in range(4)]
    shown = [row for row in rows if "thumbnails" in row]
    for row in shown:
        small, whole = (np.asarray(each, int) for each in (opened(row["thumbnails"][0]), Image.open(row["images"][0])))
        assert np.abs(small - whole).mean() < 10
    for path in tmp_path.glob("*.png"):
        path.unlink()
    assert len(shown) == 6
    page = report(tmp_path, run)
    assert sorted(PICTURES.findall(section(page, "completions"))) == sorted(row["thumbnails"][0] for row in shown)
    evaluated = [json.loads(line) for line in (run / "eval_completions.jsonl").read_text().splitlines()]
    pictures = [row["thumbnails"][0] for row in evaluated if "thumbnails" in row]
    assert len(pictures) == 2 and sorted(PICTURES.findall(section(page, "evaluation-samples"))) == sorted(pictures)

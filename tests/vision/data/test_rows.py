"""The forms of a row with images, what each task makes of it, bad rows, and the cache."""

import base64
import importlib.util
import json
import os
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import datasets
import numpy as np
import pytest
from PIL import Image

from swift_megatron.data import prepare as preparing
from swift_megatron.data.cache import spilled_images
from swift_megatron.data.cache.folders import cache_root
from swift_megatron.data.images import sources
from swift_megatron.data.io.sources import HubSplit, Source
from swift_megatron.errors import ConfigError, DataError, ModelError
from swift_megatron.types import BARE_IDS, TEACHER_IDS, Labels, as_teacher_reads, locate_images
from tests.data.support import assistant, summary, user
from tests.support.tokenizer import tiny_tokenizer
from tests.vision.data.processors import image, text, tokens_of
from tests.vision.support import draw_image

pytestmark = pytest.mark.medium
A = assistant("Noise")
TEXT_ROW = {"query": "Q", "response": "A"}


@pytest.fixture
def pictures(tmp_path):
    return [draw_image(tmp_path, seed, (24, 16)) for seed in range(3)]


def row_of(*images, **columns):
    return {"query": "<image>" * len(images) + "What?", "response": "Noise", "images": list(images)} | columns


def shown(sample, side=0):
    return [each.source for each, _ in locate_images(tokens_of(sample, side), sample.images)]


def test_every_form_of_a_row_gives_the_same_sample(prepare, pictures, tmp_path):
    path, what = pictures[0], text("What?")
    name, coded = Path(path).name, base64.b64encode(Path(path).read_bytes()).decode()
    url = f"data:image/png;base64,{coded}"
    sources = [path, name, f"./{name}", f".\\{name}", f" {name} ", f"file://{path}", coded, url]
    sources += [{"path": name, "bytes": None}, {"bytes": coded, "path": "gone.png"}]
    parts = [
        image(name),
        {"type": "image", "path": name},
        {"type": "image", "url": url},
        {"image": name},
        {"type": "image_url", "image_url": {"url": url, "detail": "low"}},
        {"type": "input_image", "image_url": url},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": coded}},
    ]
    rows = [
        *map(row_of, sources),
        *({"messages": [user([part, what]), A]} for part in parts),
        {"messages": [user("<image>What?"), A], "images": name},
        {"messages": [user("<image>What?"), A], "Images": json.dumps([name])},
        {"messages": [user("What?"), A], "image": name},
        {"messages": [user([image() | {"index": 0, "text": None}, what]), A], "images": [name]},
        {"messages": [user([image(name), what]), A], "images": [name]},
        {"prompt": [user("What?")], "completion": [A], "images": [name]},
        {
            "conversations": [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "Noise"}],
            "image": name,
        },
    ]
    data = prepare(rows, strict=True)
    assert data.has_images and len(data.train) == len(rows) and "not used" not in summary(data)
    assert len({tokens_of(sample).tobytes() for sample in data.train}) == 1
    (spilled,) = (tmp_path / "cache").glob("images-v1/*/*")
    assert {sample.images[0].source for sample in data.train} == {path, str(spilled)}


@pytest.mark.parametrize("cell", ["['{}', '{}']", "['{}' '{}']", '["{}", "{}"]'])
def test_a_table_may_list_images(cell, prepare, pictures, write):
    listed = cell.format(*pictures[:2]).replace('"', '""')
    table = write(f'query,response,images\n<image><image>?,A,"{listed}"\nQ,A,\nQ,A,[]\n,A,{pictures[2]}\n', "rows.csv")
    assert [shown(sample) for sample in prepare(table, strict=True).train] == [pictures[:2], [], [], pictures[2:]]


@pytest.mark.parametrize("way", ["parquet", "saved", "hub", "streamed hub"])
def test_images_of_the_datasets_library(way, prepare, pictures, tmp_path, monkeypatch):
    rows = [row_of(*({"bytes": Path(each).read_bytes()} for each in pictures[:count])) for count in (2, 0)]
    dataset = datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))
    path = tmp_path / ("rows.parquet" if way == "parquet" else "saved")
    dataset.to_parquet(path) if way == "parquet" else dataset.save_to_disk(path)
    if "hub" in way:
        split = HubSplit("owner/name", dataset if way == "hub" else dataset.to_iterable_dataset())
        monkeypatch.setattr(preparing, "resolve_source", lambda *_, **__: Source("owner/name", (split,)))
    first, second = prepare(path, "prompt", strict=True).train
    assert not second.images and first.columns["images"] == shown(first)
    for each, original in zip(first.images, pictures[:2], strict=True):
        assert np.array_equal(prepare.processor.picture(each), Image.open(original))


def test_a_relative_path_is_never_a_guess(prepare, pictures, tmp_path, monkeypatch):
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    name = Path(pictures[0]).name
    shutil.copy(pictures[1], name)
    shutil.copy(pictures[1], "only-here.png")
    assert shown(prepare([row_of("only-here.png")]).train[0]) == [str(here / "only-here.png")]
    with pytest.raises(DataError, match="fits two files; set ROOT_IMAGE_DIR"):
        prepare([row_of(name)])
    monkeypatch.setenv("ROOT_IMAGE_DIR", str(tmp_path))
    assert shown(prepare([row_of(name)]).train[0]) == pictures[:1]


def test_urls_are_fetched_only_on_request_and_within_limits(prepare, pictures, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(sources, "MAX_FETCHED_BYTES", 1 << 20)
    (tmp_path / "large.png").write_bytes(bytes(2 << 20))
    shutil.copy(pictures[0], tmp_path / "a é.png")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        rows = [row_of(f"http://127.0.0.1:{server.server_port}/{name}.png") for name in ("a é", "large", "gone")]
        try:
            with pytest.raises(DataError, match="line 1: an image is a URL.*--fetch_image_urls true"):
                prepare(rows)
            data = prepare(rows, fetch_image_urls=True)
        finally:
            server.shutdown()
    (sample,) = data.train
    assert Path(sample.images[0].source).read_bytes() == Path(pictures[0]).read_bytes()
    assert "more than 1 MiB (" in summary(data) and "404" in summary(data)
    with pytest.raises(ConfigError, match="Drop --streaming true"):
        prepare(rows, fetch_image_urls=True, streaming=True)


def test_a_pair_shares_its_image_and_other_images_share_nothing(prepare, pictures):
    rows = [row_of(each, rejected_response="No") for each in pictures[:2]]
    first, second = prepare(rows, "pair").train
    assert len(first.images) == 1 and (first.prompt < 0).sum() == first.images[0].length
    assert not np.intersect1d(first.prompt[first.prompt < 0], second.prompt).size


@pytest.mark.parametrize("model", ["qwen3_vl", "smolvlm"])
@pytest.mark.parametrize("rejected", [{}, {"rejected_response": "Other"}])
def test_rejected_images(model, rejected, prepare, pictures):
    rows = [row_of(pictures[0], pictures[1], rejected_images=[pictures[0], pictures[2]], **rejected)]
    (pair,) = prepare(rows, "pair", model=model, system="Be brief.").train
    labelled = prepare(rows, "labelled", model=model, system="Be brief.").train
    assert (pair.prompt < 0).sum() == pair.images[0].length
    for side, answer in enumerate(["Noise", rejected.get("rejected_response", "Noise")]):
        assert shown(pair, side) == shown(labelled[side]) == [pictures[0], pictures[side + 1]]
        assert np.array_equal(tokens_of(pair, side), tokens_of(labelled[side])) and labelled[side].label == (not side)
        scored = pair.completions[side].tokens[pair.completions[side].weights != 0]
        assert prepare.tokenizer.decode(scored, skip_special_tokens=True).strip() == answer
    with pytest.raises(DataError, match="and so are their images"):
        prepare([row_of(pictures[0], rejected_images=pictures[:1])], "pair")


@pytest.mark.parametrize("flags", [{"loss_scale": "all"}, {"use_chat_template": False, "loss_scale": "all"}])
def test_nothing_of_an_image_is_trained(flags, prepare, pictures):
    rows = [row_of(pictures[0], query="So <image>what?"), {"text": "<image>So what?Noise", "image": pictures[0]}]
    for sample in prepare(rows, model="smolvlm", **flags).train:
        (answer,) = sample.completions
        assert shown(sample) == pictures[:1] and (sample.prompt < 0).sum() in (0, sample.images[0].length)
        trained = prepare.tokenizer.decode(answer.tokens[answer.weights != 0])
        assert "o what?" in trained and "Noise" in trained and "image" not in trained and "row" not in trained


def test_a_classifier_reads_images(prepare, pictures):
    rows = [{"messages": [user("<image>?")], "images": pictures[:1], "label": 1}]
    rows.append({"text": "Good?", "image": pictures[1], "label": 0})
    labels = Labels(("no", "yes"), "single_label_classification")
    data = prepare(rows, labels=labels, task_type="seq_cls", num_labels=2)
    assert [shown(sample) for sample in data.train] == [pictures[:1], pictures[1:2]]


@pytest.mark.parametrize("wording", ["<image>Hint", "Hint"])
def test_a_teacher_reads_its_own_prompt_with_the_same_images(wording, prepare, pictures):
    rows = [row_of(pictures[0]), {"messages": [user([image(pictures[0]), text("What?")]), A]}]
    config = {"task": "gkd", "lmbda": 0.5, "teacher_model": "teacher"}
    expected = prepare([row_of(pictures[0], query="Hint")]).train[0].prompt
    for sample in prepare([row | {"teacher_prompt": wording} for row in rows], "prompt", **config).train:
        assert sample.columns[TEACHER_IDS] == expected.tolist() and BARE_IDS not in sample.columns
        assert shown(sample) == shown(as_teacher_reads(sample)) == pictures[:1]


def test_rewards_get_paths_in_place_of_bytes(prepare, pictures):
    row = {"query": "<image>What?", "picture": {"bytes": base64.b64encode(Path(pictures[0]).read_bytes()).decode()}}
    (sample,) = prepare([row], "prompt", columns={"picture": "image"}).train
    (path,) = shown(sample)
    messages = [user([image(path), text("What?")])]
    texts = dict.fromkeys(("query", "prompt"), "<image>What?")
    assert sample.columns == {"messages": messages, "images": [path], "image": path} | texts


@pytest.mark.parametrize("strategy", ["left", "right"])
@pytest.mark.parametrize("model", ["qwen3_vl", "smolvlm"])
def test_truncation_never_cuts_an_image(strategy, model, prepare, pictures):
    rows = [TEXT_ROW, row_of(pictures[0], query="Before <image> after", response="Long " * 3)]
    whole = prepare(rows, model=model).train[1]
    tokens = tokens_of(whole)
    first = int(np.isin(tokens, prepare.processor.frame_ids).argmax())
    shortest = len(tokens) - first if strategy == "left" else len(whole.prompt) + 1
    kept = prepare(rows, model=model, max_length=shortest, truncation_strategy=strategy).train[-1]
    assert shown(kept) == pictures[:1] and len(tokens_of(kept)) == shortest
    for length in (shortest - 1, shortest - 4):
        data = prepare(rows, model=model, max_length=length, truncation_strategy=strategy)
        assert len(data.train) == 1 and not data.has_images
        assert strategy == "right" or "would cut an image off" in summary(data)


def test_bad_rows_are_named(prepare, pictures, write, tmp_path):
    good, cut = pictures[0], write(Path(pictures[0]).read_bytes()[:-40], "cut.png")
    cases = [
        (row_of("gone.png"), "file is missing"),
        (row_of(str(tmp_path)), "file is missing"),
        (row_of("a\0.png"), "file is missing"),
        (row_of(cut), "broken or cut short"),
        (row_of("rows.jsonl"), "is not JPEG"),
        (row_of(7), "is not a path"),
        (row_of({"width": 3}), "neither `bytes` nor a `path`"),
        (row_of("data:image/png;base64,@"), "not valid base64"),
        (row_of(draw_image(tmp_path, 0, (300, 1))), "refuses an image's shape"),
        (row_of(good, good, query="<image>?"), "count of images.*2 for 1"),
        (row_of(good, query="<image><image>?"), "count of images.*1 for 2"),
        (row_of(query="<image>?"), "count of images.*0 for 1"),
        ({"messages": [user([image(), text("?")]), A]}, "count of images.*0 for 1"),
        ({"messages": [user("Draw"), assistant([image(good)])]}, "assistant turn holds an image"),
        (row_of(good, image=pictures[1]), "`images` and `image` differ"),
        (row_of(query="", images="[]"), "prompt is empty"),
        (row_of(good, response="<bbox>", objects={"bbox": [[1, 2, 3, 4]]}), "write the boxes into the text"),
        (row_of(videos=["a.mp4"]), "has video"),
        (row_of(query="<audio>?", audio="a.wav"), "has audio"),
        ({"messages": [user([{"type": "video", "video": "a.mp4"}]), A]}, "has video"),
        ({"messages": [user([{"type": "input_audio", "input_audio": {}}]), A]}, "has audio"),
    ]
    for row, cause in cases:
        with pytest.raises(DataError, match=f"rows.jsonl, line 2: .*{cause}"):
            prepare([TEXT_ROW, row], strict=True)


def test_images_need_a_model_that_sees_its_processor_and_pillow(prepare, pictures, folder_of, tmp_path, monkeypatch):
    rows = [TEXT_ROW, row_of(pictures[0])]
    tiny_tokenizer().save_pretrained(tmp_path / "text")
    with pytest.raises(DataError, match="line 2: the row has images, and the model reads none"):
        prepare(rows, model=tmp_path / "text", strict=True)
    with pytest.raises(DataError, match="no usable rows(.|\n)*--columns"):
        prepare(rows[1:], model=tmp_path / "text")
    mixed = prepare(rows, model=tmp_path / "text")
    assert len(mixed.train) == 1 and "the model reads none" in str(mixed.report.datasets[0].drop_lines())
    assert len(prepare(rows, model=tmp_path / "text", columns={"images": "_"}).train) == 2
    (shutil.copytree(folder_of("qwen3_vl"), tmp_path / "bare") / "preprocessor_config.json").unlink()
    with pytest.raises(ModelError, match="need the model's preprocessor_config.json"):
        prepare(rows, model=tmp_path / "bare")
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: None if name == "PIL" else find(name, *rest))
    assert not prepare(rows[:1]).has_images
    with pytest.raises(ConfigError, match=r"swift-megatron\[vision\]"):
        prepare(rows)


def test_the_cache_notices_files_that_change_appear_or_go(prepare, pictures, tmp_path, monkeypatch):
    builds, build = [], preparing.build_store
    monkeypatch.setattr(preparing, "build_store", lambda *given: builds.append(1) or build(*given))
    coded = base64.b64encode(Path(pictures[2]).read_bytes()).decode()
    cached = partial(prepare, [row_of(pictures[0]), row_of(coded), row_of("late.png")], load_from_cache_file=True)
    before = cached()
    again = cached()
    assert len(builds) == 1 and again.has_images and shown(again.train[0]) == pictures[:1]
    shutil.copy(pictures[1], pictures[0])
    with pytest.raises(DataError, match="has changed since the rows were prepared"):
        prepare.processor.pixels(before.train[0].images[0])
    assert cached().fingerprint != before.fingerprint
    shutil.copy(pictures[1], tmp_path / "late.png")
    assert len(cached().train) == 3
    os.remove(spilled := before.train[1].images[0].source)
    assert cached().train[1].images[0].source == spilled and os.path.exists(spilled)
    assert cached(max_pixels=256).train[0].images[0].length < before.train[0].images[0].length


def test_stored_images_are_cleared_once_no_run_and_no_prepared_data_has_them(prepare, pictures):
    def stored(index, **flags):
        coded = base64.b64encode(Path(pictures[index]).read_bytes()).decode()
        data = prepare([row_of(coded)], **flags)
        return Path(next(iter(data.live or data.train)).images[0].source)

    def end_run():
        return spilled_images._held.pop(cache_root().absolute())

    kept, streamed = stored(0, load_from_cache_file=True), stored(1, streaming=True)
    with end_run():
        prepare([TEXT_ROW])
        assert streamed.exists()
    end_run().close()
    prepare([TEXT_ROW])
    assert kept.exists() and not streamed.exists()


def test_another_scaling_of_the_pixels_gives_other_ids(prepare, pictures, folder_of, tmp_path):
    file = shutil.copytree(folder_of("qwen3_vl"), tmp_path / "model") / "preprocessor_config.json"
    before = prepare([row_of(pictures[0])], model=file.parent)
    file.write_text(json.dumps(json.loads(file.read_text()) | {"image_mean": [0.1, 0.2, 0.3]}))
    assert prepare([row_of(pictures[0])], model=file.parent).fingerprint != before.fingerprint


@pytest.mark.parametrize("kind", ["completion", "prompt"])
def test_the_fingerprint_goes_by_content_and_not_by_path(kind, prepare, pictures, tmp_path):
    moved = str(shutil.copy(pictures[0], tmp_path / "moved.png"))
    first, second, other = (prepare([row_of(path)], kind).fingerprint for path in (pictures[0], moved, pictures[1]))
    assert first == second != other


@pytest.mark.slow
def test_streaming_and_several_processes_give_the_same_samples(prepare, pictures):
    rows = [TEXT_ROW if index % 50 else row_of(Path(pictures[index % 3]).name) for index in range(620)]
    expected = [(tokens_of(sample).tolist(), shown(sample)) for sample in prepare(rows).train]
    streamed = prepare(rows, streaming=True)
    assert streamed.has_images
    for samples in (streamed.live, prepare(rows, dataset_num_proc=2).train):
        assert [(tokens_of(sample).tolist(), shown(sample)) for sample in samples] == expected
    with pytest.raises(DataError, match="line 257 has an image, but the tower is not loaded"):
        list(prepare([TEXT_ROW] * 256 + rows[:1], streaming=True).live)

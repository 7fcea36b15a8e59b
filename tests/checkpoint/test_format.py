"""What is on the disk: damage is named, no code runs, and version 1 stays readable."""

import io
import json
import math
import pickle
import shutil
import zlib
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from swift_megatron.checkpoint.changes import compare_flags
from swift_megatron.checkpoint.saved_run import find_saved_run
from swift_megatron.errors import CheckpointError, ModelError
from swift_megatron.models.files.locate import find_model
from swift_megatron.models.weights.flat_ranges import boxes
from tests.checkpoint.readers import read_with_megatron
from tests.checkpoint.support import assert_identical, assert_same_checkpoint, errors_of, hf_tensors, log, run
from tests.fixtures import checkpoint_v1
from tests.support.ranks import run_ranks
from tests.support.training import assert_same_tensors

SHARD = "megatron/__0_0.distcp"


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.integers(1, 5), max_size=4), st.data())
def test_a_flat_range_is_a_few_boxes_in_any_number_of_axes(shape, data):
    indices = torch.arange(math.prod(shape)).view(shape)
    start, stop = (data.draw(st.integers(0, indices.numel())) for _ in range(2))
    found = [
        indices[tuple(slice(at, at + size) for at, size in zip(*box, strict=True))].flatten().tolist()
        for box in boxes(start, stop, tuple(shape))
    ]
    assert len(found) <= max(1, 2 * len(shape) - 1) and sum(found, []) == list(range(start, stop))


@pytest.mark.parametrize("name", [SHARD, "megatron/index.json", "model.safetensors", "run_state.json", "manifest.json"])
@pytest.mark.parametrize("damage", ["missing", "truncated"])
def test_a_missing_or_truncated_file_is_named(sft, stopped, name, damage):
    shutil.rmtree(stopped / "checkpoint-2")
    path = stopped / "checkpoint-4" / name
    path.unlink() if damage == "missing" else path.write_bytes(path.read_bytes()[:-7])
    for choice in ("auto", str(stopped / "checkpoint-4")):
        with pytest.raises(CheckpointError, match=name):
            find_saved_run(sft(stopped, resume_from_checkpoint=choice))


def test_a_flipped_bit_is_named(sft, stopped):
    path = stopped / "checkpoint-4" / SHARD
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    assert f"exit 2: {path} has changed since it was written" in errors_of(sft(stopped))[0]


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def test_a_newer_format_is_refused_by_name_and_not_passed_over(sft, stopped):
    edit_json(stopped / "checkpoint-4/manifest.json", lambda manifest: manifest.update(version=2))
    with pytest.raises(CheckpointError, match="format version 2, and this release reads up to version 1"):
        find_saved_run(sft(stopped))


def test_another_programs_megatron_checkpoint_is_refused_with_the_remedy(sft, tmp_path):
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("1")
    with pytest.raises(ModelError, match="megatron export --to_hf true"):
        find_model(str(tmp_path), "--mcore_model")
    with pytest.raises(ModelError, match="megatron export --to_hf true"):
        find_saved_run(sft(tmp_path / "out", resume_from_checkpoint=str(tmp_path)))


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return Path.touch, (self.marker,)


def test_the_pickles_of_a_checkpoint_are_never_loaded(sft, stopped, unbroken, tmp_path):
    payload = pickle.dumps(Payload(tmp_path / "ran"))
    for name in (".metadata", "common.pt"):
        (stopped / "checkpoint-4/megatron" / name).write_bytes(payload)
    run(sft(stopped))
    assert_same_checkpoint(stopped / "checkpoint-6", unbroken / "checkpoint-6")
    assert not (tmp_path / "ran").exists()
    pickle.loads(payload)
    assert (tmp_path / "ran").exists()


def test_code_in_the_place_of_a_tensor_does_not_run(sft, stopped, tmp_path):
    folder, payload = stopped / "checkpoint-4", io.BytesIO()
    torch.save(Payload(tmp_path / "ran"), payload)
    start = (folder / SHARD).stat().st_size
    with (folder / SHARD).open("ab") as file:
        file.write(payload.getvalue())
    place = {"start": start, "length": len(payload.getvalue())}
    edit_json(
        folder / "megatron/index.json",
        lambda index: index["policy/weights/model.norm.weight"]["blocks"][0].update(place),
    )
    for name in (SHARD, "megatron/index.json"):
        entry = {name: {"bytes": (folder / name).stat().st_size, "crc32": zlib.crc32((folder / name).read_bytes())}}
        edit_json(folder / "manifest.json", lambda manifest, entry=entry: manifest["files"].update(entry))
    assert f"holds no tensor at byte {start}" in errors_of(sft(stopped))[0]
    assert not (tmp_path / "ran").exists()


def test_megatrons_own_loader_reads_the_shards(unbroken):
    (tensors,) = run_ranks(1, read_with_megatron, unbroken / "checkpoint-6/megatron")
    weights = {key.removeprefix("policy/weights/"): tensor for key, tensor in tensors.items() if "/weights/" in key}
    assert_identical(weights, hf_tensors(unbroken / "checkpoint-6"))


def test_a_checkpoint_of_format_version_1_resumes(tmp_path):
    """The stored files are a promise. If this fails, mend the code; never write them again."""
    folder = shutil.copytree(checkpoint_v1.FOLDER, tmp_path / "moved")
    resumed = run(checkpoint_v1.config(folder, folder / "run"))
    (line,) = [line for line in log(resumed) if line["step"] == checkpoint_v1.STEPS]
    expected = json.loads((folder / "expected/line.json").read_text())
    assert [line["loss"], line["grad_norm"]] == pytest.approx([expected["loss"], expected["grad_norm"]], rel=1e-4)
    assert_same_tensors(hf_tensors(resumed / f"checkpoint-{checkpoint_v1.STEPS}"), hf_tensors(folder / "expected"))


def test_resuming_it_notes_no_default_that_the_run_never_reads():
    config = checkpoint_v1.config(checkpoint_v1.FOLDER, checkpoint_v1.FOLDER / "run")
    notes = compare_flags(config, find_saved_run(config)[0])
    assert {note.split()[0] for note in notes} == {"--model", "--dataset"}

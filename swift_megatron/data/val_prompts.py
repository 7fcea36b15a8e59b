"""`--predict_with_generate`: the validation rows of a task that trains on answers, read once more as bare prompts."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from swift_megatron.config import TrainConfig
from swift_megatron.data.cache.folders import cached_folder
from swift_megatron.data.cache.image_files import image_files_are_unchanged, note_image_files
from swift_megatron.data.cache.store import SampleSet, SampleStore, StoreWriter, to_record
from swift_megatron.data.io.readers import place
from swift_megatron.data.io.sources import Source, resolve_source
from swift_megatron.data.prepare import PreparedData, cache_key
from swift_megatron.data.tokenize.encoder import RowEncoder
from swift_megatron.errors import DataError
from swift_megatron.types import Sample

_GOLD = "solution"
_LEFT_OUT = "left-out.json"
# A file's name and a line in it.
_Place = tuple[str, int]


def read_val_prompts(config: TrainConfig, tokenizer: Any, data: PreparedData) -> list[Sample]:
    """One for each row of the files that `data.val` holds, as GRPO would read it. `row` is its first in `data.val`."""
    assert data.val is not None
    firsts = _first_rows(data)
    if config.truncation_strategy != "left":
        # The end of a prompt is what the model answers.
        config = config.model_copy(update={"truncation_strategy": "delete"})
    encoder = RowEncoder(config, tokenizer, "prompt", data.max_length)
    held_out = bool(config.val_dataset)
    sources = [resolve_source(spec, validation=held_out) for spec in config.val_dataset or config.dataset]
    described = ["validation prompts", cache_key(config, tokenizer, encoder, [], sources), list(firsts.items())]
    with cached_folder(
        hashlib.sha256(json.dumps(described).encode()).hexdigest()[:32],
        partial(_build, encoder=encoder, sources=sources, firsts=firsts),
        keep=config.load_from_cache_file,
        is_current=image_files_are_unchanged,
    ) as folder:
        store = SampleStore(folder)
        left_out = json.loads((folder / _LEFT_OUT).read_text())
        stored = zip(store.index["line"].tolist(), SampleSet(store, np.arange(len(store.index))), strict=True)
        prompts = [replace(each, row=row, origin=data.val[row].origin) for row, each in stored]
    if left_out:
        data.report.warnings.append(f"{len(left_out):,} validation row(s) are not sampled, such as {left_out[0]}.")
    prompts.sort(key=lambda each: each.row)
    if config.task_spec.sample_kind == "labelled":
        prompts = _each_once(prompts, data)
    if any(_GOLD in each.columns for each in prompts):
        # Or a reward would lack the keyword in a batch of rows that have none.
        prompts = [replace(each, columns={_GOLD: None, **each.columns}) for each in prompts]
    return prompts


def _dataset_of(row: int, data: PreparedData) -> str | None:
    return next((name for name, rows in data.val_datasets.items() if row in rows), None)


def _first_rows(data: PreparedData) -> dict[_Place, list[int]]:
    """A row of a file may have become several samples, and may be in several datasets."""
    assert data.val is not None
    found: dict[_Place, dict[str | None, int]] = {}
    for row in range(len(data.val)):
        file, line = data.val.origin(row)
        found.setdefault((data.report.files[file], line), {}).setdefault(_dataset_of(row, data), row)
    return {where: list(rows.values()) for where, rows in found.items()}


def _build(folder: Path, encoder: RowEncoder, sources: Sequence[Source], firsts: dict[_Place, list[int]]) -> None:
    left_out = []
    with closing(StoreWriter(folder)) as writer:
        for file, line, raw in _records_at(set(firsts), sources, encoder):
            outcome = encoder.encode(raw, file)
            if outcome.image_files:
                note_image_files(folder, outcome.image_files, kept=outcome.has_images)
            if not outcome.samples:
                left_out.append(f"{place(file, line)}: {outcome.reason}")
            for sample in outcome.samples:
                for row in firsts[file, line]:
                    # The index has the validation row in the line's place.
                    writer.append(to_record(sample), 0, row)
    if len(left_out) == len(firsts):
        raise DataError(
            f"--predict_with_generate finds no prompt in any validation row. The first is {left_out[0]}. Give a "
            "--val_dataset with prompts, or remove the flag."
        )
    (folder / _LEFT_OUT).write_text(json.dumps(left_out))


def _records_at(wanted: set[_Place], sources: Sequence[Source], encoder: RowEncoder) -> Iterator[tuple[str, int, Any]]:
    for source in sources:
        for file, line, raw in source.records(encoder.renames):
            if (file, line) in wanted:
                wanted.remove((file, line))
                yield file, line, raw
            if not wanted:
                return


def _each_once(prompts: Sequence[Sample], data: PreparedData) -> list[Sample]:
    """Labelled rows repeat a prompt for each answer. The first that has a gold answer stands for them all."""
    kept: dict[tuple[str | None, bytes], Sample] = {}
    for each in prompts:
        first = kept.setdefault(key := (_dataset_of(each.row, data), each.prompt.tobytes()), each)
        if _GOLD in each.columns and _GOLD not in first.columns:
            kept[key] = replace(each, row=first.row)
    return list(kept.values())

"""Tokenises whole datasets into a store, in parallel, and chooses the training and validation rows."""

import itertools
import json
import multiprocessing
import os
import signal
import sys
import threading
import time
from array import array
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from swift_megatron.config import TrainConfig
from swift_megatron.data.cache.image_files import note_image_files
from swift_megatron.data.cache.store import Indices, SampleSet, SampleStore, StoreWriter, to_record
from swift_megatron.data.io.sources import Source
from swift_megatron.data.report import DataReport, DatasetReport
from swift_megatron.data.tokenize.encoder import Outcome, RowEncoder
from swift_megatron.errors import DataError

_CHUNK_ROWS = 256
_SECONDS_BETWEEN_LOG_LINES = 15
_Chunk = list[tuple[str, int, Any]]
_Encoded = list[tuple[str, int, Outcome, list[bytes]]]
_worker_encoder: RowEncoder


def build_store(
    folder: Path, config: TrainConfig, encoder: RowEncoder, train: Sequence[Source], val: Sequence[Source]
) -> None:
    report = DataReport()
    members: dict[str, list[Indices]] = {"train": [], "val": []}
    ratio = 0.0 if val else config.split_dataset_ratio
    stored = 0
    with closing(StoreWriter(folder)) as writer:
        for number, source in enumerate([*train, *val]):
            is_train = number < len(train)
            generator = np.random.default_rng([config.data_seed, number]) if config.dataset_shuffle else None
            counts = _write_source(writer, report, source, config, encoder, generator)
            trained, held_out = _choose_rows(source, report.datasets[-1], ratio if is_train else 0.0, generator)
            members["train" if is_train else "val"].append(own := stored + _samples_of(trained, counts))
            report.datasets[-1].samples = len(own)
            members["val"].append(stored + _samples_of(held_out, counts))
            stored += int(counts.sum())
    for name, parts in members.items():
        np.save(folder / f"{name}.npy", np.concatenate([np.zeros(0, np.int64), *parts]))
    (folder / "report.json").write_text(json.dumps(asdict(report)))


def open_store(folder: Path) -> tuple[SampleSet | None, SampleSet | None, DataReport]:
    """The training set, the validation set (None where empty) and the report."""
    store = SampleStore(folder)
    train, val = (SampleSet(store, np.load(folder / f"{name}.npy")) for name in ("train", "val"))
    report = TypeAdapter(DataReport).validate_python(json.loads((folder / "report.json").read_text()))
    return train or None, val or None, report


def _write_source(
    writer: StoreWriter,
    report: DataReport,
    source: Source,
    config: TrainConfig,
    encoder: RowEncoder,
    generator: np.random.Generator | None,
) -> Indices:
    """Returns how many samples each kept row gave."""
    records = source.records(encoder.renames)
    if source.size is not None and generator is None:
        records = itertools.islice(records, source.size)
    elif source.size is not None and generator:
        total = sum(1 for _ in source.records(encoder.renames))
        chosen = np.zeros(total, bool)
        chosen[generator.choice(total, min(total, source.size), replace=False)] = True
        records = itertools.compress(records, chosen)
    dataset = DatasetReport(source.name)
    report.datasets.append(dataset)
    counts = array("q")
    chunks = iter(lambda: list(itertools.islice(records, _CHUNK_ROWS)), [])
    with (
        closing(_encode_chunks(chunks, encoder, config.dataset_num_proc)) as encoded,
        closing(_with_progress(encoded, source.name)) as rows,
    ):
        for file, line, outcome, samples in rows:
            dataset.count(outcome, file, line, strict=config.strict)
            if outcome.image_files:
                note_image_files(writer.folder, outcome.image_files, kept=outcome.has_images)
            if samples:
                if report.files[-1:] != [file]:
                    report.files.append(file)
                counts.append(len(samples))
            for sample in samples:
                writer.append(sample, len(report.files) - 1, line)
    dataset.require_usable()
    return np.frombuffer(counts, np.int64)


def _choose_rows(
    source: Source, dataset: DatasetReport, ratio: float, generator: np.random.Generator | None
) -> tuple[Indices, Indices]:
    """Training and held-out rows, each in file order. Rows are held out before `name#N` repeats any."""
    order = np.arange(dataset.kept) if generator is None else generator.permutation(dataset.kept)
    # The margin keeps 0.29 x 100, which is 28.999... in floats, at 29.
    held = max(1, int(ratio * dataset.kept + 1e-9)) if ratio else 0
    if held >= dataset.kept:
        raise DataError(
            f"{source.name}: --split_dataset_ratio {ratio} leaves no row for training. Add rows or drop it."
        )
    trained, held_out = order[: dataset.kept - held], order[dataset.kept - held :]
    wanted = source.size - held if source.size is not None and source.size > dataset.read else len(trained)
    if wanted > 2**31:
        raise DataError(f"{source.name}#{source.size} repeats rows past the limit of 2**31. Train for more epochs.")
    copies, rest = divmod(wanted, len(trained))
    return np.concatenate([np.tile(np.sort(trained), copies), np.sort(trained[:rest])]), np.sort(held_out)


def _samples_of(rows: Indices, counts: Indices) -> Indices:
    """Indices of the samples of these rows. The two sides of a split pair thus stay in the same set."""
    firsts, chosen = (np.cumsum(counts) - counts)[rows], counts[rows]
    return np.repeat(firsts - (np.cumsum(chosen) - chosen), chosen) + np.arange(chosen.sum())


def _encode_chunks(chunks: Iterator[_Chunk], encoder: RowEncoder, processes: int) -> Generator[_Encoded, None, None]:
    """In order, with only a few chunks in flight. Small datasets never start a process."""
    processes = min(processes, os.cpu_count() or 1)
    for chunk in chunks if processes == 1 else itertools.islice(chunks, 2):
        yield _encode(encoder, chunk)
    if (following := next(chunks, None)) is None:
        return
    # Forked workers inherit the tokenizer; spawned ones would each spend seconds importing transformers.
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(processes, context, _start_worker, (encoder, os.getpid())) as pool:
        pending: deque[Future[_Encoded]] = deque()
        try:
            for chunk in itertools.chain([following], chunks):
                pending.append(pool.submit(_encode_in_worker, chunk))
                if len(pending) > 2 * processes:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        except BrokenProcessPool as error:
            raise DataError("A tokenising process was killed, perhaps for memory. Lower --dataset_num_proc.") from error


def _encode(encoder: RowEncoder, chunk: _Chunk) -> _Encoded:
    outcomes = ((file, line, encoder.encode(raw, file)) for file, line, raw in chunk)
    return [
        (file, line, replace(outcome, samples=()), [to_record(sample) for sample in outcome.samples])
        for file, line, outcome in outcomes
    ]


def _start_worker(encoder: RowEncoder, parent: int) -> None:
    global _worker_encoder
    _worker_encoder = encoder
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def exit_with_parent() -> None:
        # A worker inherits the cache's lock, so one that outlived a killed run would block the next run.
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def _encode_in_worker(chunk: _Chunk) -> _Encoded:
    return _encode(_worker_encoder, chunk)


def _with_progress(chunks: Iterable[_Encoded], name: str) -> Generator[Any, None, None]:
    """A live line on a terminal, an occasional one in a log."""
    console = Console(stderr=True)
    text = TextColumn("Tokenising {task.description}: {task.completed:,.0f} rows", markup=False)
    hidden = not console.is_terminal
    with Progress(
        text, BarColumn(), TimeElapsedColumn(), console=console, transient=True, auto_refresh=False, disable=hidden
    ) as progress:
        task = progress.add_task(name, total=None)
        rows, shown = 0, time.monotonic()
        for chunk in chunks:
            yield from chunk
            rows += len(chunk)
            if time.monotonic() - shown > (_SECONDS_BETWEEN_LOG_LINES if hidden else 0.1):
                shown = time.monotonic()
                progress.update(task, completed=rows, refresh=True)
                if hidden:
                    print(f"Tokenising {name}: {rows:,} rows", file=sys.stderr)

"""`--streaming`: training rows that are read and tokenised only as they are needed."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

from swift_megatron.config import TrainConfig
from swift_megatron.data.cache.store import sample_length
from swift_megatron.data.io.readers import place
from swift_megatron.data.io.sources import Source
from swift_megatron.data.mixing import EACH_ROW_ONCE, interleave
from swift_megatron.data.report import DatasetReport
from swift_megatron.data.tokenize.encoder import RowEncoder
from swift_megatron.data.tokenize.trained_format import TrainedFormat
from swift_megatron.errors import ConfigError, DataError, printable
from swift_megatron.types import Origin, Sample

PREVIEW_ROWS = 256
_log = logging.getLogger(__name__)


def require_within_budget(tokens: int, where: str, budget: int | None) -> None:
    if budget is not None and tokens > budget:
        raise ConfigError(
            f"{where} has {tokens} tokens, but a micro-batch holds {budget} and rows are never split. "
            f"Raise --max_tokens_per_microbatch to {tokens} or lower --max_length."
        )


class LiveSamples:
    """Each iteration is one epoch: the datasets one after another, or interleaved, in file order.

    A mix has no end, unless it serves each row once: a dataset that runs out starts again while the others go on.
    """

    def __init__(
        self, config: TrainConfig, encoder: RowEncoder, sources: Sequence[Source], trained: TrainedFormat
    ) -> None:
        self._config, self._encoder, self._sources = config, encoder, sources
        self._trained = trained
        self._reported: set[str] = set()
        self.expects_images = True

    def preview(self) -> tuple[list[Sample], list[DatasetReport]]:
        """The first samples of each dataset, which show a mistake before training starts."""
        samples: list[Sample] = []
        reports = [DatasetReport(source.name) for source in self._sources]
        for source, report in zip(self._sources, reports, strict=True):
            samples += itertools.islice(self._read(source, report, repeat=False), PREVIEW_ROWS)
            report.require_usable()
            self._reported.update(report.dropped, report.notes)
        return samples, reports

    def __iter__(self) -> Iterator[Sample]:
        weights = self._config.interleave_prob
        endless = bool(weights) and self._config.stopping_strategy != EACH_ROW_ONCE
        streams = [self._passes(source, endless=endless) for source in self._sources]
        samples = interleave(streams, weights) if weights else itertools.chain(*streams)
        return (replace(sample, row=row) for row, sample in enumerate(samples))

    def _passes(self, source: Source, *, endless: bool) -> Iterator[Sample]:
        for _ in itertools.count() if endless else range(1):
            report = DatasetReport(source.name)
            for sample in self._read(source, report, repeat=True):
                self._tell_news(report)
                yield sample
            self._tell_news(report)

    def _tell_news(self, report: DatasetReport) -> None:
        """What the summary, which saw only the first rows, could not say."""
        for reason in report.dropped.keys() - self._reported:
            _log.warning("Dropped %s", printable(report.dropped[reason].describe(reason)))
        for note in report.notes.keys() - self._reported:
            _log.warning("%s", printable(f"{report.name}: {note}"))
        self._reported.update(report.dropped, report.notes)

    def _read(self, source: Source, report: DatasetReport, *, repeat: bool) -> Iterator[Sample]:
        """`name#N` takes the first N rows, going round again if there are fewer."""
        while True:
            left = None if source.size is None else source.size - report.read
            for file, line, raw in itertools.islice(source.records(self._encoder.renames), left):
                outcome = self._encoder.encode(raw, file)
                if outcome.has_images and not self.expects_images:
                    raise DataError(
                        f"{place(file, line)} has an image, but the tower is not loaded, as none of the first "
                        f"{PREVIEW_ROWS} rows has one. Move a row with an image there, or drop --streaming true."
                    )
                report.count(outcome, file, line, strict=self._config.strict)
                self._trained.add(outcome.end_tokens, outcome.tools_as_text)
                if outcome.bad and report.read > 1000:
                    report.require_few_bad()
                for sample in outcome.samples:
                    budget = self._config.max_tokens_per_microbatch
                    require_within_budget(sample_length(sample), place(file, line), budget)
                    yield replace(sample, origin=Origin(source.name, file, line))
            report.require_usable()
            if not repeat or source.size is None or report.read >= source.size:
                return

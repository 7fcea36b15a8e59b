"""How many tokens a run's micro-batches would hold."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from swift_megatron.config import TrainConfig
from swift_megatron.data.cache.store import sample_length
from swift_megatron.data.prepare import PreparedData
from swift_megatron.models.activations import Load
from swift_megatron.parallel.layout import Layout
from swift_megatron.types import Sample

_SAMPLED_ROWS = 256


@dataclass(frozen=True)
class Workload:
    """Attributes:
    first_rows: The first training rows.
    lengths: Tokens in each training row; when streaming, in each of the first.
    """

    first_rows: list[Sample]
    lengths: NDArray[np.int64]
    max_length: int

    @classmethod
    def of(cls, data: PreparedData) -> "Workload":
        rows = list(itertools.islice(data.train or data.live or (), _SAMPLED_ROWS))
        lengths = data.train.lengths if data.train else np.array([sample_length(row) for row in rows])
        return cls(rows, lengths, data.max_length)

    def load(self, config: TrainConfig, layout: Layout) -> Load:
        """A large micro-batch has the longest row, with usual ones beside it."""
        longest, usual = float(self.lengths.max()), float(self.lengths.mean())
        added = 0.0
        if config.task_spec.online:
            added = config.max_completion_length
        elif not config.share_prompts:
            added = float(np.mean([len(row.prompt) * (len(row.completions) - 1) for row in self.first_rows]))
        if config.packing and not config.task_spec.online:
            pack = min(config.packing_length or self.max_length, float(self.lengths.sum()))
            longest, usual, added = pack, pack, added * pack / usual
        longest, usual = longest + added, usual + added
        rows = math.ceil(config.global_batch_size / layout.dp)
        if budget := config.max_tokens_per_microbatch:
            tokens = longest + (rows - 1) * usual
            count = math.ceil(tokens / budget)
            return Load(count, max(longest, min(budget, tokens)), tokens / count)
        size = config.micro_batch_size
        return Load(math.ceil(rows / size), longest + (size - 1) * usual, size * usual)

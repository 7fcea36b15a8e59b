"""What became of the rows, and when so many are bad that the run must stop."""

from dataclasses import dataclass, field

from swift_megatron.data.io.readers import place
from swift_megatron.data.tokenize.encoder import Outcome
from swift_megatron.errors import DataError

MAX_BAD_SHARE = 0.2
_FEW_BAD_ROWS = 4
_EXAMPLES = 5
# Of notes that differ only after their colon, such as those that name a column, this many are told apart.
_MOST_NAMES = 40
_MANY_DROPPED_SHARE = 0.2


@dataclass
class Drop:
    """Rows left out for one reason. `bad` rows are faulty; the others are left out by a flag or by the task."""

    bad: bool
    count: int = 0
    examples: list[str] = field(default_factory=list)

    def describe(self, reason: str) -> str:
        more = f"; and {self.count - len(self.examples):,} more" if self.count > len(self.examples) else ""
        return f"{_rows(self.count)}: {reason} ({'; '.join(self.examples)}{more})"


@dataclass
class DatasetReport:
    """Counts are of rows in the files, before any is split or repeated.

    Attributes:
        samples: What it adds to the training set, or a `--val_dataset` to the validation set.
    """

    name: str
    read: int = 0
    kept: int = 0
    formats: dict[str, int] = field(default_factory=dict)
    dropped: dict[str, Drop] = field(default_factory=dict)
    notes: dict[str, int] = field(default_factory=dict)
    end_tokens: list[str] = field(default_factory=list)
    tools_as_text: bool = False
    samples: int = 0

    def count(self, outcome: Outcome, file: str, line: int, *, strict: bool) -> None:
        self.read += 1
        if not outcome.reason:
            self.kept += 1
            self.formats[outcome.shape] = self.formats.get(outcome.shape, 0) + 1
            for note in dict.fromkeys(map(self._counted_as, outcome.notes)):
                self.notes[note] += 1
            self.end_tokens = sorted(outcome.end_tokens.union(self.end_tokens))
            self.tools_as_text |= outcome.tools_as_text
            return
        detail = f": {outcome.detail}" if outcome.detail else ""
        if outcome.remedy or (outcome.bad and strict):
            remedy = outcome.remedy or "Repair the row, or drop --strict true"
            raise DataError(f"{place(file, line)}: {outcome.reason}{detail}. {remedy}.")
        drop = self.dropped.setdefault(outcome.reason, Drop(outcome.bad))
        drop.count += 1
        if len(drop.examples) < _EXAMPLES:
            # The file is named once, and a detail only when it is new.
            named = any(example.startswith(f"{file}, ") for example in drop.examples)
            told = any(example.endswith(detail) for example in drop.examples)
            drop.examples.append(
                place(file, line).removeprefix(f"{file}, " if named else "") + ("" if told else detail)
            )
        # A dataset of the wrong kind need not be read to its end.
        if self.read == 1000 and self.bad == self.read:
            self.require_usable()

    def _counted_as(self, note: str) -> str:
        title, colon, _ = note.partition(": ")
        if note not in self.notes and colon and sum(known.startswith(title) for known in self.notes) >= _MOST_NAMES:
            note = f"{title}: others"
        self.notes.setdefault(note, 0)
        return note

    def note_lines(self) -> list[str]:
        """Names that share a title and a count share a line."""
        names: dict[tuple[str, int], list[str]] = {}
        for note, count in self.notes.items():
            title, _, name = note.partition(": ")
            names.setdefault((title, count), []).append(name)
        return [
            f"{title}{': ' * any(each)}{', '.join(each)} ({_rows(count)})" for (title, count), each in names.items()
        ]

    @property
    def bad(self) -> int:
        return sum(drop.count for drop in self.dropped.values() if drop.bad)

    def require_usable(self) -> None:
        if not self.read:
            raise DataError(f"{self.name}: the dataset has no rows.")
        if not self.kept:
            raise DataError("\n  ".join([f"{self.name}: no usable rows among {self.read:,} read.", *self.drop_lines()]))
        self.require_few_bad()

    def require_few_bad(self) -> None:
        if self.bad > max(_FEW_BAD_ROWS, MAX_BAD_SHARE * self.read):
            problem = (
                f"{self.bad:,} of {self.read:,} rows are bad, more than the {MAX_BAD_SHARE:.0%} that may be dropped"
            )
            raise DataError("\n  ".join([f"{self.name}: {problem}. Repair or remove them.", *self.drop_lines()]))

    def drop_lines(self) -> list[str]:
        by_count = sorted(self.dropped.items(), key=lambda item: -item[1].count)
        return [f"Dropped {drop.describe(reason)}" for reason, drop in by_count]

    def warnings(self) -> list[str]:
        lost = self.read - self.kept
        is_many = lost > _MANY_DROPPED_SHARE * self.read
        return [f"{self.name}: {lost / self.read:.0%} of the rows are dropped."] if is_many else []


@dataclass
class DataReport:
    """Lines hold users' text: print them without markup.

    Attributes:
        files: Every file that gave a sample.
        train_rows: None when streaming; then the other counts cover the rows read so far.
        val_names: The names in the log of the last of `datasets`, which are the `--val_dataset`s.
        mix: The lines about `--interleave_prob`.
    """

    datasets: list[DatasetReport] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    train_rows: int | None = None
    val_rows: int = 0
    desirable: int = 0
    undesirable: int = 0
    warnings: list[str] = field(default_factory=list)
    val_names: list[str] = field(default_factory=list)
    mix: list[str] = field(default_factory=list)

    def summary_lines(self) -> list[str]:
        lines = []
        for dataset in self.datasets:
            formats = ", ".join(
                name if len(dataset.formats) == 1 else f"{name}: {count:,}" for name, count in dataset.formats.items()
            )
            lines.append(f"{dataset.name}: kept {dataset.kept:,} of {_rows(dataset.read)} ({formats})")
            lines += [f"  {line}" for line in dataset.drop_lines() + dataset.note_lines()]
        train = "streamed, so only the first rows are counted" if self.train_rows is None else _rows(self.train_rows)
        lines.append(f"Training: {train}" + (f"; validation: {_rows(self.val_rows)}" if self.val_rows else ""))
        if self.val_names:
            named = zip(self.val_names, self.datasets[-len(self.val_names) :], strict=True)
            lines += [f"  eval_{name}_*: {_rows(dataset.samples)} of {dataset.name}" for name, dataset in named]
        lines += self.mix
        if self.desirable or self.undesirable:
            lines.append(f"Labels: {self.desirable:,} desirable, {self.undesirable:,} undesirable")
        return lines + [f"Warning: {warning}" for warning in self.warnings]


def _rows(count: int) -> str:
    return f"{count:,} row{'' if count == 1 else 's'}"


def imbalance_warning(
    desirable: int, undesirable: int, desirable_weight: float, undesirable_weight: float
) -> str | None:
    """KTO's paper advises a weighted ratio of desirable to undesirable rows between 1 and 4/3."""
    if desirable == undesirable or not desirable or not undesirable:
        return None
    even = undesirable_weight * undesirable / desirable
    if even <= desirable_weight <= 1.33 * even:
        return None
    return (
        f"The data has {desirable} desirable and {undesirable} undesirable rows. With --undesirable_weight "
        f"{undesirable_weight:g}, KTO works best with a --desirable_weight from {even:.2f} to {1.33 * even:.2f}."
    )

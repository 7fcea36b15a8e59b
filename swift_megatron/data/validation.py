"""Which validation rows an evaluation reads, and which dataset each is from."""

from dataclasses import dataclass

from swift_megatron.data.prepare import PreparedData


@dataclass(frozen=True)
class ValidationRows:
    """Indices into `PreparedData.val`, which are also the samples' `row`.

    Attributes:
        pooled: The first rows of all the datasets, one after another. `rows` starts with them.
        datasets: The first rows of each `--val_dataset`, if there are several.
    """

    pooled: range
    datasets: dict[str, range]

    @classmethod
    def of(cls, data: PreparedData, limit: int | None = None) -> "ValidationRows":
        """`limit` holds for the pooled rows, and for each dataset on its own."""
        datasets = {name: rows[:limit] for name, rows in data.val_datasets.items() if limit != 0}
        return cls(range(len(data.val or ()))[:limit], datasets)

    @property
    def rows(self) -> list[int]:
        return [row for rows in self.datasets.values() for row in rows] or list(self.pooled)

    def pooled_part(self, name: str) -> range:
        rows = self.datasets[name]
        return range(rows.start, min(rows.stop, self.pooled.stop))

    def warnings(self) -> list[str]:
        unread = [name for name in self.datasets if not self.pooled_part(name)]
        if not unread:
            return []
        return [
            f"With this --eval_iters, the pooled keys such as eval_loss cover only the first {len(self.pooled):,} "
            f"validation row(s), and none of {', '.join(unread)}. Each dataset's own keys cover its own first rows. "
            "To pool a sample of each, give each as name#N and drop --eval_iters."
        ]

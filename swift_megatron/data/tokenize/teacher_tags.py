"""The tag by which a row chooses one of several teacher servers."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from swift_megatron.config import TrainConfig
from swift_megatron.data.formats.columns import rename
from swift_megatron.data.io.sources import Source
from swift_megatron.data.tokenize.encoder import Outcome

# As in ms-swift, this column is the name of the row's dataset, unless the row says otherwise.
_DATASET = "dataset"


@dataclass(frozen=True)
class TeacherTags:
    column: str
    known: tuple[str, ...]

    @classmethod
    def of(cls, config: TrainConfig) -> "TeacherTags | None":
        """None unless there are several servers."""
        servers = config.teacher_servers
        return cls(config.teacher_tag_key, tuple(tag for each in servers for tag in each.tags)) if servers[1:] else None

    def naming_rows(self, source: Source) -> Source:
        return replace(source, name_column=_DATASET) if self.column == _DATASET else source

    def tagged(self, row: Outcome, raw: Mapping[str, Any], renames: Mapping[str, str]) -> Outcome:
        """An unknown tag stops the run, since dropping such rows could drop all that one teacher was meant for."""
        tag = rename(raw, renames).get(self.column)
        if tag is None or str(tag) not in self.known:
            return Outcome(
                reason=f"the row has no `{self.column}`"
                if tag is None
                else f"no teacher has the tag {str(tag)[:300]!r}",
                bad=True,
                remedy=f"--teacher_model_server has the tags {', '.join(self.known)}, and --teacher_tag_key reads them "
                f"from the column `{self.column}`. Change the row, or one of those flags",
            )
        samples = (replace(sample, columns={**sample.columns, self.column: tag}) for sample in row.samples)
        return replace(row, samples=tuple(samples))

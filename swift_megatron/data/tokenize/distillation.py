"""Rows for a run with a teacher: a prompt, perhaps with the dataset's answer and the teacher's own wording."""

from dataclasses import replace
from typing import Any

import numpy as np

from swift_megatron.config import TrainConfig
from swift_megatron.data.formats.media import SLOT, TAG
from swift_megatron.data.formats.rows import Row, RowParser
from swift_megatron.data.formats.turns import BadRow, parse_text
from swift_megatron.data.images.sources import Stamp
from swift_megatron.data.tokenize.encoder import Outcome, RowEncoder
from swift_megatron.data.tokenize.teacher_tags import TeacherTags
from swift_megatron.types import BARE_IDS, BARE_TEACHER_IDS, TEACHER_IDS, TEACHER_PROMPT, Sample, SampleKind


class DistillationEncoder(RowEncoder):
    """Where the run trains on the dataset's answers, a sample is that of SFT, with its bare prompt in the columns."""

    def __init__(self, config: TrainConfig, tokenizer: Any, kind: SampleKind, max_length: int) -> None:
        super().__init__(config, tokenizer, kind, max_length)
        self._reworded = _Reworded(config, tokenizer, kind, max_length)
        self._tags = TeacherTags.of(config)
        self._answers = None
        if config.reads_dataset_answers:
            self._answers = RowEncoder(config, tokenizer, "completion", max_length)
            self._reworded_answers = _Reworded(config, tokenizer, "completion", max_length)
            self.makes_trees = self._answers.makes_trees

    def _outcome(self, raw: Any, file: str | None, seen: dict[str, Stamp]) -> Outcome:
        bare = super()._outcome(raw, file, seen)
        if self._tags and bare.samples:
            bare = self._tags.tagged(bare, raw, self.renames)
        if not bare.samples:
            return bare
        try:
            reworded = self._is_reworded(raw)
        except BadRow as error:
            return Outcome(reason=error.reason, detail=error.detail, bad=True)
        if reworded:
            bare = _with_teacher_ids(bare, self._reworded.encode(raw, file))
        if not bare.samples or self._answers is None:
            return bare
        self._answers.tree_budget = self.tree_budget
        answered = self._answers.encode(raw, file)
        if answered.bad:
            return replace(answered, reason=f"{answered.reason} (only --lmbda 1 or --seq_kd true needs no answers)")
        if reworded and answered.samples:
            answered = _with_teacher_ids(answered, self._reworded_answers.encode(raw, file))
        # Plugins and teachers may read any column.
        notes = [note for note in answered.notes if not note.startswith("Columns not used")]
        return replace(
            answered,
            samples=tuple(_with_bare_prompt(each, bare.samples[0]) for each in answered.samples),
            notes=list(dict.fromkeys([*bare.notes, *notes])),
            end_tokens=answered.end_tokens | bare.end_tokens,
        )

    def _is_reworded(self, raw: Any) -> bool:
        if self.images and RowParser(raw, self.kind, self.renames).filled("teacher_images"):
            raise BadRow(
                "the teacher sees the student's images, so `teacher_images` is not supported; set it aside with "
                """--columns '{"teacher_images": "_"}'"""
            )
        given = self._reworded.teacher_prompt(raw) is not None
        if given and self.plays_episodes:
            raise BadRow(
                f"`{TEACHER_PROMPT}` cannot reword a multi-turn episode; set it aside with "
                f"""--columns '{{"{TEACHER_PROMPT}": "_"}}' and give a --teacher_model"""
            )
        if not given and not self._config.names_teacher:
            raise BadRow(f"the row has no `{TEACHER_PROMPT}`, so the student would copy itself; give a --teacher_model")
        return given


class _Reworded(RowEncoder):
    """Reads `teacher_prompt` in place of the last user turn, as ms-swift does."""

    def teacher_prompt(self, raw: Any) -> str | None:
        value = RowParser(raw, self.kind, self.renames).take(TEACHER_PROMPT)
        return None if value is None else parse_text(value, TEACHER_PROMPT)

    def _parse(self, raw: Any) -> Row:
        row = super()._parse(raw)
        last = max((index for index, turn in enumerate(row.prompt) if turn.role == "user"), default=None)
        if last is None:
            raise BadRow("the row has no user turn to replace")
        turn, text = row.prompt[last], self.teacher_prompt(raw) or ""
        # The turn keeps its images: at the new text's tags, or else before it.
        place = SLOT if turn.images else TAG
        if count := turn.content.count(place) if turn.images or any(row.image_columns.values()) else 0:
            text = text.replace(TAG, place) if TAG in text else place * count + text
        turn = replace(turn, content=text)
        return replace(row, prompt=(*row.prompt[:last], turn, *row.prompt[last + 1 :]))


def _with_teacher_ids(student: Outcome, teacher: Outcome) -> Outcome:
    if not teacher.samples:
        return replace(teacher, reason=f"with its `{TEACHER_PROMPT}`, {teacher.reason}")
    own, other = student.samples[0], teacher.samples[0]
    alike = all(
        np.array_equal(first.tokens, second.tokens) and not (first.forks or second.forks)
        for first, second in zip(own.completions, other.completions, strict=True)
    )
    if len(student.samples) > 1 or not alike:
        reason = f"`{TEACHER_PROMPT}` changes the trained tokens; use --loss_scale last_round, or raise --max_length"
        return Outcome(reason=reason, bad=True)
    return replace(student, samples=(replace(own, columns={**own.columns, TEACHER_IDS: other.prompt.tolist()}),))


def _with_bare_prompt(answered: Sample, bare: Sample) -> Sample:
    """The two prompts differ where earlier turns are trained, or where the template opens the answer."""
    columns = {**bare.columns, **answered.columns}
    if not np.array_equal(answered.prompt, bare.prompt):
        columns[BARE_IDS] = bare.prompt.tolist()
    if bare.columns.get(TEACHER_IDS) != columns.get(TEACHER_IDS):
        columns[BARE_TEACHER_IDS] = bare.columns[TEACHER_IDS]
    return replace(answered, columns=columns, images=tuple(dict.fromkeys(answered.images + bare.images)))

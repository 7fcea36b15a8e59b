"""Prints a plan. Users' text goes through `literal`, so it is never markup or an escape sequence."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from rich.table import Column, Table
from rich.text import Text

from swift_megatron.check.printer import Printer
from swift_megatron.reporting.terminal import literal
from swift_megatron.tasks.steps import prompts_per_rollout
from swift_megatron.types import TARGET, TEACHER_IDS, Tokens, as_teacher_reads

_BINS, _BAR_WIDTH = 8, 40
# Of a longer run of tokens, the sample shows this many from each end.
_SHOWN_TOKENS = 100
_SHOWN_IMAGES = 8


class Display(Printer):
    def model(self, notes: Sequence[str]) -> None:
        memory = self.plan.memory
        shape, (parameters, trained) = memory.models.policy.architecture, memory.parameters()
        if memory.models.policy.is_wrapper and not shape.vision:
            notes = ["Without images the vision tower is not loaded, trained or counted. It is saved as it is.", *notes]
        self._section(
            "Model",
            f"{memory.models.policy.name} ({shape.hf_config.model_type}, {shape.num_layers} layers, {memory.dtype})",
            *([f"Runs on {shape.hosting.summary}"] if shape.hosting else []),
            f"{parameters:,} parameters, {'all' if trained == parameters else f'{trained:,}'} trained",
            *(
                f"Of those, the {name} has {count:,}, {f'{own:,}' if own else 'none'} trained"
                for part, name in (("vit", "vision tower"), ("aligner", "aligner"))
                if shape.vision
                for count, own in [memory.parameters(part)]
            ),
            *(
                f"Teacher: {each.name} ({each.architecture.num_layers} layers)"
                for each in [memory.models.teacher]
                if each
            ),
            *(f"Note: {note}" for note in notes),
        )

    def data(self) -> None:
        self._section("Data", *self.plan.data.report.summary_lines(), *(f"Warning: {w}" for w in self.plan.warnings))
        lengths = self.plan.memory.workload.lengths
        low, high = int(lengths.min()), int(lengths.max())
        width = (high - low) // _BINS + 1
        counts = np.bincount((lengths - low) // width)
        table = Table.grid(Column(justify="right"), Column(justify="right"), Column(style="cyan"), padding=(0, 2))
        for index, count in enumerate(counts.tolist()):
            start, bar = low + index * width, -(-count * _BAR_WIDTH // int(counts.max()))
            table.add_row(f"{start:,}-{min(high, start + width - 1):,}", f"{count:,}", "#" * bar)
        summary = f"median {np.median(lengths):,.0f}, longest {high:,}, limit {self.plan.data.max_length:,}"
        self._section("Tokens in a row", f"{summary}; {lengths.sum():,} in {len(lengths):,} rows")
        self._indented(table)
        if self._sees:
            self._section("Images", *self._image_counts())

    def no_data(self) -> None:
        config = self.config
        self._section(
            "Data",
            "None was given, so no tokenizer was read, and the plan is for rows at --max_length.",
            *(["It takes the rows of --val_dataset to be as long, and does not read them."] * bool(config.val_dataset)),
            *(["It leaves out the embeddings of --new_special_tokens."] * bool(config.new_special_tokens)),
            *(["It counts no images, only the tower's parameters."] if self._sees else []),
            *(f"Warning: {warning}" for warning in self.plan.warnings),
        )

    @property
    def _sees(self) -> bool:
        return self.plan.memory.models.policy.architecture.vision is not None

    def _image_counts(self) -> Iterator[str]:
        workload = self.plan.memory.workload
        rows, lengths = workload.first_rows, [image.length for image in workload.images()]
        which = f"{'the' if len(rows) == len(workload.lengths) else 'the first'} {len(rows):,} rows"
        yield f"{len(lengths):,} in {sum(bool(row.images) for row in rows):,} of {which}"
        if lengths:
            yield f"Tokens in an image: median {np.median(lengths):,.0f}, most {max(lengths):,} (--max_pixels)"
            tokens = np.concatenate(
                [part for row in rows for part in (row.prompt, *(c.tokens for c in row.completions))]
            )
            yield f"{np.count_nonzero(tokens < 0):,} of those rows' {len(tokens):,} tokens are images'"
        if self.config.plays_episodes:
            yield "Images that come during an episode are not counted, here or in the memory."

    def sample(self) -> None:
        rows = self.plan.memory.workload.first_rows
        row = next((each for each in rows if each.images), rows[0])
        scalar = self.plan.memory.models.policy.architecture.head == "scalar"
        legend = "trained tokens are in <<...>>" if row.completions else "the sampled completion is trained"
        title = "First row" if row is rows[0] else "First row with an image"
        self._section(f"{title} ({'the score is read at the last token' if scalar else legend})")
        names = ["chosen", "rejected"] if len(row.completions) == 2 else ["completion"] * len(row.completions)
        if row.label is not None:
            names = ["desirable" if row.label else "undesirable"]
        table = Table.grid(Column(style="cyan", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
        for image in row.images[:_SHOWN_IMAGES]:
            table.add_row("image", literal(f"{image.name} ({image.length:,} tokens)"))
        table.add_row("prompt", literal(self._decoded(row.prompt)))
        if TEACHER_IDS in row.columns:
            table.add_row("teacher's", literal(self._decoded(as_teacher_reads(row).prompt)))
        if self.config.task_spec.sample_kind == "classified":
            table.add_row("label", literal(str(row.columns[TARGET])))
        for name, completion in zip(names, row.completions, strict=True):
            trained = (completion.weights != 0) & (not scalar)
            for at, (sequence, own) in enumerate(completion.sequences(row.prompt)):
                if at:
                    kept = len(sequence) - (own.stop - own.start)
                    table.add_row("fork", literal(f"A new sequence keeps the first {kept:,} tokens.", "yellow"))
                table.add_row(name, Text().join(self._marked(completion.tokens[own], trained[own])))
        self._indented(table)

    def steps(self) -> None:
        config, plan = self.config, self.plan
        if plan.steps is None:
            return
        online, counted = config.task_spec.online, "packs" if config.packing else "rows"
        lines = [f"{plan.steps:,} step(s) of {config.global_batch_size:,} {'completions' if online else counted}"]
        used = plan.steps * config.global_batch_size
        if online:
            prompts, reuse = prompts_per_rollout(config), config.steps_per_rollout
            lines.append(f"A rollout is {prompts} prompts x {config.num_generations}, used for {reuse} step(s)")
            used = -(-plan.steps // reuse) * prompts
        if plan.pack_groups_per_epoch:
            epochs = config.num_train_epochs or used / plan.pack_groups_per_epoch
            lines.append(f"{epochs:.3g} epoch(s) of {plan.pack_groups_per_epoch:,} {counted}")
        self._section("Steps", *lines)

    def _marked(self, tokens: Tokens, trained: np.ndarray) -> Iterator[Text]:
        start = 0
        for is_trained, run in itertools.groupby(trained.tolist()):
            text = self._decoded(tokens[start : (start := start + len(list(run)))])
            yield literal(f"<<{text}>>", "bold green") if is_trained else literal(text)

    def _decoded(self, tokens: Tokens) -> str:
        # A run of an image's ids counts as one.
        starts = np.flatnonzero((tokens >= 0) | np.append(True, tokens >= 0)[:-1])
        if len(starts) <= 2 * _SHOWN_TOKENS:
            return self._text(tokens)
        head, tail = starts[_SHOWN_TOKENS], starts[-_SHOWN_TOKENS]
        return f"{self._text(tokens[:head])} [... {tail - head:,} tokens ...] {self._text(tokens[tail:])}"

    def _text(self, tokens: Tokens) -> str:
        runs = ((is_image, list(run)) for is_image, run in itertools.groupby(tokens.tolist(), lambda token: token < 0))
        decode = self.plan.tokenizer.decode
        return "".join(f"[{len(run):,} image tokens]" if is_image else decode(run) for is_image, run in runs)

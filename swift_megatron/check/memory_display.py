"""Prints a plan's memory, and the layouts that fit."""

from collections.abc import Iterator, Sequence

from rich import box
from rich.table import Column, Table

from swift_megatron.check.colocated import GIB, colocates
from swift_megatron.check.fitting import Fit, Flags, savings
from swift_megatron.check.memory import StageMemory
from swift_megatron.check.printer import Printer
from swift_megatron.check.step_time import NODE_GPUS
from swift_megatron.config.wording import as_typed
from swift_megatron.parallel.layout import Layout


class MemoryDisplay(Printer):
    def stages(self, layout: Layout) -> None:
        memory = self.plan.memory
        stages = memory.stages(self.config, layout)
        # The ends of a pipeline differ most; the fullest stage may be neither.
        shown = sorted({0, layout.pp - 1, max(range(layout.pp), key=lambda at: stages[at].peak)})
        table = Table("GiB", *(Column(f"stage {at}", justify="right") for at in shown), box=None, pad_edge=False)
        columns = [_rows(stages[at]) for at in shown]
        for title in columns[0]:
            sizes = [column[title] for column in columns]
            if any(sizes) or title == "Reference":
                table.add_row(title, *(f"{size / GIB:,.2f}" for size in sizes), style="bold" if title == "Peak" else "")
        self._section(f"Memory of each rank: {layout.world} x {'GPU' if memory.on_gpu else 'CPU'}, {layout}")
        self._indented(table)
        self._lines(*self._basis(layout), *self._verdict(stages), *self._at_limit(layout))

    def fits(self, fits: Sequence[Fit], gpus: int) -> None:
        self._section(f"Layouts that fit {gpus} x {self._gpu_size} for {self._rows_meant}, the fastest first")
        if not fits:
            ways = ["more GPUs", *map(_as_typed, savings(self.config))]
            engine = " or another setting of vLLM" * colocates(self.config)
            self._lines(f"None, even with recompute{engine}. Use {', '.join(ways)} or a lower --max_length.")
            return
        self._lines(
            f"Step times are estimates for H100s in nodes of {NODE_GPUS}, and serve only to compare layouts."
            + " They leave out sampling." * self.config.task_spec.online
        )
        table = Table(
            Column("Layout", no_wrap=True),
            Column("Peak GiB", justify="right", no_wrap=True),
            Column("Estimated s", justify="right", no_wrap=True),
            *[Column("vLLM's sequences", justify="right", no_wrap=True)] * colocates(self.config),
            Column("Flags to change", overflow="fold"),
            box=box.SIMPLE_HEAD,
            pad_edge=False,
            show_edge=False,
        )
        for fit in fits:
            seconds = f"{fit.seconds:,.{0 if fit.seconds >= 100 else 1 if fit.seconds >= 10 else 2}f}"
            held = [f"{fit.vllm_sequences:,}"] if fit.vllm_sequences else []
            table.add_row(str(fit.layout), f"{fit.peak / GIB:,.1f}", seconds, *held, _as_typed(fit.flags) or "none")
        self._indented(table)

    @property
    def _gpu_size(self) -> str:
        return f"{(self.plan.memory.gpu_bytes or 0) / GIB:.4g} GiB"

    @property
    def _rows_meant(self) -> str:
        workload = self.plan.memory.workload
        if workload.is_limit:
            return "rows at the limit"
        return f"the longest of the first {len(workload.lengths):,} rows" if workload.streamed else "the longest row"

    def _basis(self, layout: Layout) -> Iterator[str]:
        config, workload = self.config, self.plan.memory.workload
        tokens = f"{workload.longest_row:,} tokens"
        if workload.is_limit:
            pair = " for each answer of a pair" * (workload.longest_row > workload.max_length)
            tokens = f"--max_length {workload.max_length}{pair}"
        sampled = f", with completions of {config.max_completion_length:,} tokens"
        yield (
            f"This is for {self._rows_meant} ({tokens}){sampled * config.student_samples}, in micro-batches of up to "
            f"{workload.load(config, layout).largest:,.0f} tokens."
        )
        if config.plays_episodes:
            total = config.completion_length_limit_scope == "total"
            limit = "--max_completion_length" if total else "--max_length"
            yield f"It is for episodes that grow to {workload.longest_sequence(config):,} tokens. {limit} lowers that."

    def _verdict(self, stages: Sequence[StageMemory]) -> Iterator[str]:
        memory, engines = self.plan.memory, [stage.vllm for stage in stages if stage.vllm]
        if not memory.gpu_bytes:
            if engines:
                yield "vLLM's cache is the least with which it starts. It takes more where there is room."
            return
        if not memory.fits(stages):
            cause = next((f": {each.shortage}" for each in engines if each.shortage), "")
            yield f"This does not fit in {self._gpu_size}{cause}."
            return
        yield f"This fits in {self._gpu_size}."
        if share := min((each.default_share or 0 for each in engines), default=0):
            cache = (share - engines[0].weights) / GIB
            yield f"vLLM's cache is the least with which it starts. It will take what is free, about {cache:.1f} GiB."
        if engines:
            held = min(each.sequences for each in engines)
            yield f"The engine has room for {held:,} sequence(s) of the longest length."

    def _at_limit(self, layout: Layout) -> Iterator[str]:
        workload, memory = self.plan.memory.workload, self.plan.memory.at_limit(self.config)
        if workload.is_limit:
            return
        stages = memory.stages(self.config, layout)
        whose = "--max_length" if self.config.max_length else "the model's own"
        verdict = f", which {'fits' if memory.fits(stages) else 'does not fit'}" if memory.gpu_bytes else ""
        yield (
            f"For rows at the limit of {workload.max_length:,} tokens ({whose}) the peak would be "
            f"{max(stage.peak for stage in stages) / GIB:,.2f} GiB{verdict}."
        )


def _rows(stage: StageMemory) -> dict[str, int]:
    rows = {
        "Weights": stage.weights,
        "Gradients": stage.gradients,
        "Optimizer": stage.optimizer,
        "Reference": stage.reference,
        "Teacher": stage.teacher,
        "Reward models": stage.reward_models,
        "Activations": stage.activations,
        "Images in the tower": stage.images,
        "Process": stage.process,
    }
    if vllm := stage.vllm:
        rows |= {"vLLM's weights": vllm.weights, "vLLM's cache": vllm.cache}
        rows |= {"While training": vllm.training, "While syncing": vllm.syncing, "While sampling": vllm.sampling}
    return rows | {"Peak": stage.peak, "Offloaded to the host": stage.offloaded + (vllm.offloaded if vllm else 0)}


def _as_typed(flags: Flags) -> str:
    return " ".join(f"no --{name}" if value is None else f"--{name} {as_typed(value)}" for name, value in flags.items())

"""What a run shows while it trains: a summary, then a progress bar, or plain lines when the output is a file.

A notebook gets both the bar and the lines.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from rich.console import Console
from rich.padding import Padding
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Column, Table
from rich.text import Text

from swift_megatron.config.dataset_names import split_key
from swift_megatron.errors import printable
from swift_megatron.reporting.clock import RunClock
from swift_megatron.reporting.formatting import format_duration, format_number

if TYPE_CHECKING:
    from swift_megatron.reporting.notebook import NotebookBar

_BAR_KEYS = ("loss", "reward")
_LINE_KEYS = (*_BAR_KEYS, "acc", "mae", "rewards/accuracies", "rewards/margins", "kl", "grad_norm", "learning_rate")


class Terminal:
    """The screen of one rank. No text that it is given is read as markup or as an escape sequence."""

    def __init__(self) -> None:
        self._console = Console()
        self._in_notebook = self._console.is_jupyter
        if self._in_notebook:
            # rich would make a block of HTML of each line.
            self._console = Console(force_jupyter=False, force_terminal=False, force_interactive=False)
        self._notebook_bar: NotebookBar | None = None
        self._clock = RunClock(0, 0)
        self._bar: Progress | None = None

    def summary(self, title: str, rows: Mapping[str, str], notes: Sequence[str]) -> None:
        self.say(title, "bold")
        if self._console.is_interactive:
            table = Table.grid(Column(style="cyan", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
            for name, value in rows.items():
                table.add_row(literal(name), literal(value))
            self._console.print(Padding(table, (0, 2), expand=False))
        else:
            width = max(map(len, rows), default=0)
            for name, value in rows.items():
                self.say(f"  {name:<{width}}  " + value.replace("\n", "\n" + " " * (width + 4)))
        for note in notes:
            self.say(f"  Note: {note}", "dim")

    def start(self, total_steps: int, first_step: int) -> None:
        self._clock = RunClock(total_steps, first_step)
        if self._in_notebook:
            from swift_megatron.reporting import notebook

            self._notebook_bar = notebook.NotebookBar(total_steps, first_step)
        elif self._console.is_interactive:
            self._bar = Progress(
                MofNCompleteColumn(),
                BarColumn(bar_width=30),
                TextColumn("{task.description}", markup=False),
                TextColumn("{task.fields[time]}", style="cyan", markup=False),
                console=self._console,
                refresh_per_second=2,
            )
            self._task = self._bar.add_task("", total=total_steps, completed=first_step, time="")
            self._bar.start()

    def advance(self, step: int) -> None:
        if self._bar is not None:
            self._bar.update(self._task, completed=step, time=self._time(step))
        if self._notebook_bar is not None:
            self._notebook_bar.update(step, self._time(step))

    def show(self, step: int, values: Mapping[str, float], datasets: Sequence[str] = ()) -> None:
        """Show the values of a log line. Each of the validation `datasets` gets a line of its own."""
        place = f"step {step}/{self._clock.total_steps}"
        keys = _LINE_KEYS if self._bar is None else _BAR_KEYS
        figures = [f"{key} {format_number(values[key])}" for key in keys if key in values]
        if "tokens_per_second" in values:
            figures.append(f"{values['tokens_per_second']:,.0f} tokens/s")
        if figures and self._bar is not None:
            self._bar.update(self._task, completed=step, description="  ".join(figures), time=self._time(step))
        elif figures:
            self.say("  ".join([place, *figures, self._time(step)]))
        if self._notebook_bar is not None:
            main_figures = "  ".join(f"{key} {format_number(values[key])}" for key in _BAR_KEYS if key in values)
            self._notebook_bar.update(step, self._time(step), main_figures)
        results: dict[str, list[str]] = {}
        for key in filter(lambda key: key.startswith("eval_"), values):
            dataset, _ = split_key(key.removeprefix("eval_"), datasets)
            results.setdefault(dataset, [place]).append(f"{key} {format_number(values[key])}")
        for line in results.values():
            self.say("  ".join(line), "green")

    def say(self, text: str, style: str = "") -> None:
        # Never wrapped, so that a path or a command can be copied and searched for.
        self._console.print(literal(text, style), soft_wrap=True)

    def warn(self, text: str) -> None:
        self.say(f"Warning: {text}", "yellow")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None
        if self._notebook_bar is not None:
            self._notebook_bar.close(self._time(self._clock.total_steps))
            self._notebook_bar = None

    def _time(self, step: int) -> str:
        if step >= self._clock.total_steps:
            return f"took {format_duration(self._clock.elapsed())}"
        return f"{format_duration(self._clock.remaining(step))} left"


def report_console() -> Console:
    """For tables, which in a file or a pipe need not squeeze into 80 columns."""
    console = Console()
    return console if console.is_terminal else Console(width=120)


def literal(text: str, style: str = "") -> Text:
    return Text(printable(text), style=style)

"""What a run writes down: `logging.jsonl`, the completions and the dashboards."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from swift_megatron.config import TrainConfig
from swift_megatron.errors import RunError
from swift_megatron.reporting.clock import RunClock
from swift_megatron.reporting.dashboards import dashboard_tag, open_dashboards
from swift_megatron.reporting.formatting import format_duration
from swift_megatron.reporting.jsonl import (
    COMPLETIONS_FILE,
    EVAL_COMPLETIONS_FILE,
    LOG_FILE,
    append_records,
    keep_through,
)
from swift_megatron.reporting.terminal import Terminal
from swift_megatron.utils.system import DISK_REMEDY, os_errors_as


class RunLog:
    """The logs in `folder`, written by one rank.

    Args:
        first_step: Steps already taken. Lines after it are dropped, since the run takes those steps again.
        line_owed: Whether `first_step` is still to be evaluated and logged. An earlier resume may have done that too.
    """

    def __init__(
        self, config: TrainConfig, folder: Path, *, total_steps: int, first_step: int = 0, line_owed: bool = False
    ) -> None:
        self._folder = folder
        self._writing = partial(os_errors_as, RunError, f"Could not write the logs in {folder}", DISK_REMEDY)
        with self._writing():
            folder.mkdir(parents=True, exist_ok=True)
            for name in (LOG_FILE, COMPLETIONS_FILE, EVAL_COMPLETIONS_FILE):
                if first_step:
                    keep_through(folder / name, first_step - (line_owed and name != COMPLETIONS_FILE))
                else:
                    (folder / name).unlink(missing_ok=True)
        self._dashboards = open_dashboards(config, folder, first_step)
        self._clock = RunClock(total_steps, first_step)

    def write(self, step: int, values: Mapping[str, float]) -> None:
        """Add the one line of `step`, with its training and `eval_` keys."""
        numbers = dict(values)
        if "step_time" in numbers:
            numbers["train_speed(s/it)"] = numbers["step_time"]
        line = {
            "step": step,
            **numbers,
            "iteration": f"{step}/{self._clock.total_steps}",
            "elapsed_time": format_duration(self._clock.elapsed()),
            "remaining_time": format_duration(self._clock.remaining(step)),
        }
        with self._writing():
            append_records(self._folder / LOG_FILE, [line])
        for name, dashboard in list(self._dashboards.items()):
            with self._dispensable(name):
                dashboard.log({dashboard_tag(key): value for key, value in numbers.items()}, step=step)

    def write_completions(self, step: int, rows: Sequence[Mapping[str, Any]], file: str = COMPLETIONS_FILE) -> None:
        """Add a line for each row: `prompt`, `completion`, `reward`, `advantage` and `rewards` by name."""
        with self._writing():
            append_records(self._folder / file, ({"step": step, **row} for row in rows))

    def close(self) -> None:
        while self._dashboards:
            name, dashboard = self._dashboards.popitem()
            with self._dispensable(name):
                dashboard.finish()

    @contextmanager
    def _dispensable(self, name: str) -> Iterator[None]:
        """A service that goes away must not take the run with it."""
        try:
            yield
        except Exception as error:
            self._dashboards.pop(name, None)
            Terminal().warn(f"{name} failed and gets no more values; {LOG_FILE} has them all. The cause: {error}")

"""`megatron eval` from start to end: check, meet the other ranks, load, evaluate, and write the results."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from rich.table import Table

from swift_megatron.checkpoint.run_folder import RunFolder
from swift_megatron.config import TrainConfig
from swift_megatron.config.dataset_names import dataset_names, split_key
from swift_megatron.config.train_config import with_plugins
from swift_megatron.errors import ConfigError, DataError, RunError
from swift_megatron.inference.eval_flags import EvalCommand
from swift_megatron.inference.loading import joined_ranks, load_frozen, prepare
from swift_megatron.parallel.collectives import from_main_rank
from swift_megatron.reporting.formatting import format_number
from swift_megatron.reporting.jsonl import EVAL_COMPLETIONS_FILE, LOG_FILE, append_records
from swift_megatron.reporting.terminal import Terminal, literal, report_console
from swift_megatron.tasks.setup import Setup
from swift_megatron.utils.system import DISK_REMEDY, os_errors_as

_FIRST_KEYS = ("reward", "pass@", "acc", "loss")


def run_evaluation(command: EvalCommand) -> Path:
    """Returns the folder of the results."""
    config = with_plugins(command.config)
    results = _results_folder(config)
    try:
        setup = prepare(config)
    except DataError as error:
        if command.generates or "no completion" not in str(error):
            raise
        raise DataError(f"{error}\nA loss needs answers. To sample from prompts, give --reward_funcs.") from None
    with joined_ranks(setup) as topology, contextlib.ExitStack() as lock:
        from swift_megatron.inference.evaluation import Evaluation

        evaluation = Evaluation(command, setup)
        evaluation.check()
        folder, _ = from_main_rank(lambda: lock.enter_context(results.claim(0)))
        model, warnings = load_frozen(setup, topology)
        if topology.is_main:
            rows = _summary(command, setup) | evaluation.summary() | {"Output": str(folder)}
            notes = [*command.notes, *warnings, *evaluation.validation.warnings()]
            Terminal().summary("swift_megatron: eval", rows, notes)
        values, completions = evaluation.run(model, folder)
        if topology.is_main:
            step = {"step": command.trained.step}
            with os_errors_as(RunError, f"Could not write the results in {folder}", DISK_REMEDY):
                if completions:
                    append_records(folder / EVAL_COMPLETIONS_FILE, (step | row for row in completions))
                append_records(folder / LOG_FILE, [step | {f"eval_{key}": value for key, value in values.items()}])
            report_console().print(_table(values, dataset_names(config.val_dataset)))
            Terminal().say(f"Wrote {folder / LOG_FILE}" + f" and {EVAL_COMPLETIONS_FILE}" * bool(completions))
    # Only the main rank has the rows.
    rewards = completions[0].get("rewards") if completions else None
    if rewards and "reward" not in values:
        raise RunError(
            "No reward scored any completion, so there is no eval_reward or pass rate. Check the columns that "
            f"{' and '.join(rewards)} reads."
        )
    return folder


def _results_folder(config: TrainConfig) -> RunFolder:
    output = Path(config.output_dir).expanduser()
    if not config.add_version and any(output.glob(LOG_FILE)):
        raise ConfigError(f"--output_dir {output} already holds results. Give another, or --add_version true.")
    return RunFolder.choose(config, None)


def _summary(command: EvalCommand, setup: Setup) -> dict[str, str]:
    trained, architecture = command.trained, setup.source.architecture
    return {
        "Model": f"{trained.model} ({architecture.hf_config.model_type}, {setup.dtype_name})",
        **({"Adapter": trained.adapter} if trained.adapter else {}),
        "Layout": str(setup.layout),
        "Data": "\n".join(line for line in setup.data.report.summary_lines() if not line.startswith("Training:")),
    }


def _table(values: Mapping[str, float], names: list[str]) -> Table:
    """A row for each key, and a column for each dataset beside the pooled one."""
    cells: dict[str, dict[str, float]] = {}
    for full_key, value in values.items():
        name, key = split_key(full_key, names)
        cells.setdefault(key, {})[name] = value

    def rank(key: str) -> tuple[int, str]:
        kind = key.rstrip("0123456789")
        return _FIRST_KEYS.index(kind) if kind in _FIRST_KEYS else len(_FIRST_KEYS), key

    table = Table(box=None, show_header=bool(names), padding=(0, 0, 0, 2))
    table.add_column(style="cyan", overflow="fold")
    for name in ("all", *names):
        table.add_column(literal(name), justify="right", overflow="fold")
    for key in sorted(cells, key=rank):
        figures = (format_number(cells[key][name]) if name in cells[key] else "" for name in ("", *names))
        table.add_row(literal(f"eval_{key}"), *figures)
    return table

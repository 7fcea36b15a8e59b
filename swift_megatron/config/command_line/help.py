"""The flags as text, for `--help` and for docs/flags.md. Running this module prints that page."""

import textwrap
import typing
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from pydantic.fields import FieldInfo

from swift_megatron.config import compat
from swift_megatron.config.fields import declaration
from swift_megatron.config.groups import GROUPS
from swift_megatron.config.plugin_flags import PLUGIN_FLAGS
from swift_megatron.config.tasks import ALL_TASKS, RLHF, task_spec
from swift_megatron.config.wording import as_typed

Sections = dict[str, dict[str, FieldInfo]]

_BUILT_IN_SECTIONS: Sections = {group.title: group.model_fields for group in GROUPS}
_PLACEHOLDERS = {bool: "BOOL", int: "INT", float: "FLOAT", str: "TEXT", dict: "JSON"}


@dataclass(frozen=True)
class _Entry:
    name: str
    values: str
    default: str
    help: str
    tasks: tuple[str, ...]


def help_text(tasks: tuple[str, ...], width: int, listed: Sections | None = None) -> str:
    """The flags of `tasks`, by group. A flag that only some of them take says which."""
    sections = []
    for title, entries in _sections(listed or flag_sections()):
        lines = []
        for entry in entries:
            taken_by = [task for task in tasks if {task, task_spec(task).base_task} & {*entry.tasks}]
            if taken_by:
                only = f" Only for {', '.join(taken_by)}." if len(taken_by) < len(tasks) else ""
                lines.append(f"  --{entry.name} {entry.values}")
                text = f"{entry.help}{only} Default: {entry.default}."
                lines += textwrap.wrap(
                    text, width, initial_indent=" " * 6, subsequent_indent=" " * 6, break_on_hyphens=False
                )
        if lines:
            sections.append("\n".join([f"{title}:", *lines]))
    return "\n\n".join(sections)


def markdown() -> str:
    parts = [_INTRODUCTION]
    for title, entries in _sections(_BUILT_IN_SECTIONS):
        rows = [(f"`--{e.name}`", f"`{e.values}`", e.default, _tasks(e.tasks), e.help) for e in entries]
        parts += [f"## {title}", _table(("Flag", "Values", "Default", "Tasks", "Meaning"), rows)]
    translated = [(f"`--{old}`", f"`--{new}`") for old, new in compat.RENAMED.items()]
    translated += [
        (f"`--{name} {old}`", f"`--{name} {new}`")
        for name, spellings in compat.RESPELLED.items()
        for old, new in spellings.items()
    ]
    translated += [
        ("`--bf16 true`, `--fp16 true`", "`--torch_dtype bfloat16`, `--torch_dtype float16`"),
        ("`--distributed_timeout_minutes N`", "`--ddp_timeout`, in seconds"),
        ("`--load` or `--adapter_load` without `--finetune`", "also `--finetune false`, which resumes"),
        ("`--use_hf false`", "`--use_hf true`: hub ids always mean Hugging Face"),
    ]
    by_reason: dict[str, list[str]] = {}
    for feature in compat.UNSUPPORTED + compat.SKIPPABLE:
        by_reason.setdefault(feature.reason, []).extend(feature.flags)
    refused = [(_flags(flags), reason) for reason, flags in by_reason.items()]
    refused += [(f"`--{name} {value}`", reason) for (name, value), reason in compat.UNSUPPORTED_VALUES.items()]
    parts += [
        "## Translated",
        _table(("Given", "Becomes"), translated),
        "## Accepted without effect",
        _table(("Flags", "Why"), [(_flags(accepted.flags), accepted.note) for accepted in compat.ACCEPTED]),
        "## Refused",
        "A value that leaves the feature off, such as `--use_ray false`, is accepted.",
        _table(("Flags", "Why"), refused),
    ]
    return "\n\n".join(parts) + "\n"


def flag_sections() -> Sections:
    return _BUILT_IN_SECTIONS | {"Plugins": PLUGIN_FLAGS}


def _sections(sections: Sections) -> Iterator[tuple[str, list[_Entry]]]:
    for title, flags in sections.items():
        entries = []
        for name, info in flags.items():
            if name == "task":
                summary = "The objective, or one that --external_plugins registers."
                entries.append(_Entry("rlhf_type", "|".join(RLHF), "dpo", summary, RLHF))
                continue
            declared = declaration(info)
            default = declared.rule or ("unset" if info.default in (None, [], {}) else as_typed(info.default))
            entries.append(_Entry(name, _values(info.annotation), default, info.description or "", declared.tasks))
        yield title, entries


def _values(annotation: Any) -> str:
    origin, options = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin in _PLACEHOLDERS:
        return _PLACEHOLDERS[origin]
    if origin is Literal:
        return "|".join(map(str, options))
    return (_values(options[0]) if options else "VALUE") + (" ..." if origin is list else "")


def _tasks(tasks: tuple[str, ...]) -> str:
    return {ALL_TASKS: "all", RLHF: "rlhf"}.get(tasks, ", ".join(tasks))


def _flags(names: Iterable[str]) -> str:
    return ", ".join(f"`--{name}`" for name in names)


def _table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    escapes = str.maketrans({"|": r"\|", "<": "&lt;"})
    lines = [header, ("---",) * len(header), *rows]
    return "\n".join(f"| {' | '.join(cell.translate(escapes) for cell in line)} |" for line in lines)


_INTRODUCTION = """\
# Flags

<!-- Generated: python -m swift_megatron.config.command_line.help > docs/flags.md -->

These are the flags of `megatron pt`, `megatron sft` and `megatron rlhf`. Add `--print_config true` to a command to see
every resolved value and what became of each flag, without touching model, data or network.

- A boolean is `--flag true`, `--flag false` or bare `--flag`. A list is separated by spaces; a map is JSON.
- A YAML or JSON file of up to 1 MiB may be the first argument, and flags after it override it. Its `ENV` map sets
  environment variables that are not set yet. A run's `args.json` is such a file.
- An unknown flag, a flag of another task, or a combination that cannot work exits 2 with one message.
- A flag that is translated, or that changes nothing in this run, gets a line in the run's summary.

## Environment

| Variable | Default | Meaning |
| --- | --- | --- |
| `NPROC_PER_NODE` | 1 | Ranks on this machine. Setting it or `NNODES` starts torchrun; otherwise one process runs. |
| `NNODES`, `NODE_RANK` | 1, 0 | Machines in the run, and this one's index. Run the same command on each. |
| `MASTER_ADDR` | 127.0.0.1 | Address of node 0. |
| `MASTER_PORT` | a free port; 29500 with several nodes | Port on node 0. |
| `SWIFT_MEGATRON_SCHEDULER` | auto | A [scheduler](clusters.md) gives the five above; none ignores it. |
| `OMP_NUM_THREADS` | usable cores / local ranks | Threads of each rank. |
| `CUDA_DEVICE_MAX_CONNECTIONS` | 1 | Keeps kernels in launch order, so that communication overlaps computation. |
| `GLIBC_TUNABLES` | without a GPU: huge pages, no caches of small blocks | Your own value replaces all of these. |
| `ONEDNN_PRIMITIVE_CACHE_CAPACITY`, `LRU_CACHE_CAPACITY` | 24 on a CPU, without experts | Kernels kept, 1 MiB each. |

SIGTERM or a first Ctrl-C is passed to the ranks once, and the launcher waits for as long as they need to finish the
step and save. A second Ctrl-C kills them. When a rank fails, every node stops and shows that rank's error."""


if __name__ == "__main__":
    print(markdown(), end="")

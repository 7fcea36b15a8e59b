"""The tasks of an `srun`, from Slurm's variables."""

import contextlib
import os
import re

import psutil

from swift_megatron.errors import ConfigError
from swift_megatron.launch.tasks import LOOPBACK, Tasks, job_port
from swift_megatron.launch.variables import COUNTS, is_set, number, required

_IDS = range(2**32)
# From here on, ids stand for a batch script, salloc's shell and the like.
_FIRST_RESERVED_STEP = 0xFFFFFFF0
_STEP = "SLURM_STEP_NUM_TASKS"


def slurm_tasks() -> Tasks | None:
    """A batch script and salloc's shell have SLURM_NTASKS too, but only srun's tasks have a step's variables."""
    count = number(_STEP, COUNTS)
    if count is None:
        return None
    job, step = required("SLURM_JOB_ID", _IDS, _STEP), required("SLURM_STEP_ID", _IDS, _STEP)
    if step >= _FIRST_RESERVED_STEP or _typed_in_a_shell():
        return None
    counts = tasks_per_node(os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""), count)
    node = required("SLURM_NODEID", range(len(counts)), _STEP)
    local_index = required("SLURM_LOCALID", range(counts[node]), _STEP)
    return Tasks(
        "srun",
        count,
        # SLURM_PROCID, except that a node's tasks stay neighbours under any --distribution, as TP needs.
        index=sum(counts[:node]) + local_index,
        nodes=len(counts),
        local_index=local_index,
        local_count=counts[node],
        ranks=_own_gpus() if max(counts) == 1 else None,
        cores=number("SLURM_CPUS_PER_TASK", COUNTS),
        master_addr=first_host(os.environ.get("SLURM_STEP_NODELIST", "")) if len(counts) > 1 else LOOPBACK,
        master_port=job_port(job, step),
        job=f"slurm-{job}.{step}.{number('SLURM_RESTART_COUNT', _IDS) or 0}",
        shares_output=True,
    )


def first_host(node_list: str) -> str:
    """`rack[2-3]-gpu[007-009,012],login` gives `rack2-gpu007`."""
    host = re.sub(r"\[(\d+)[\d,-]*\]", r"\1", node_list.strip()).partition(",")[0]
    if not re.fullmatch(r"[\w.:-]+", host, re.ASCII):
        raise ConfigError(f"SLURM_STEP_NODELIST={node_list} is not a list of nodes. Leave Slurm's variables alone.")
    return host


def tasks_per_node(text: str, total: int) -> list[int]:
    """`8(x2),3` gives 8, 8 and 3."""
    parts = [re.fullmatch(r"([1-9]\d{0,4})(?:\(x([1-9]\d{0,4})\))?", part, re.ASCII) for part in text.split(",")]
    runs = [(int(part[1]), int(part[2] or 1)) for part in parts if part]
    if len(runs) < len(parts) or sum(tasks * nodes for tasks, nodes in runs) != total:
        raise ConfigError(
            f"SLURM_STEP_TASKS_PER_NODE={text} does not share out the step's {total} tasks. "
            "Leave Slurm's variables alone."
        )
    return [tasks for tasks, nodes in runs for _ in range(nodes)]


def _own_gpus() -> int | None:
    gpus = number("SLURM_GPUS_ON_NODE", range(1025))
    if gpus and "CUDA_VISIBLE_DEVICES" in os.environ:
        return min(gpus, len(os.environ["CUDA_VISIBLE_DEVICES"].split(",")))
    return gpus or None


def _typed_in_a_shell() -> bool:
    """Under `srun --pty bash` only one task has a terminal, and no other runs what is typed there."""
    if is_set("SLURM_PTY_PORT") and (task := number("SLURM_TASK_PID", _IDS)):
        with contextlib.suppress(psutil.Error):
            return all(word.startswith("-") for word in psutil.Process(task).cmdline()[1:])
    return False

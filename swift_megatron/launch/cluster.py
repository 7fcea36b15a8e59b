"""Where the ranks of a launch run, and the environment that each of them gets."""

import os
import socket
import sys
import uuid
from dataclasses import dataclass
from typing import Self

import psutil

from swift_megatron.errors import ConfigError
from swift_megatron.launch.schedulers import SEPARATE_RUNS, parallel_tasks, refuse_traces_of_others, scheduled_tasks
from swift_megatron.launch.tasks import LOOPBACK, Tasks
from swift_megatron.launch.variables import COUNTS, PORTS, is_set, number, required

LAUNCH_ID = "SWIFT_MEGATRON_LAUNCH_ID"
# For the ranks of a task that shares its node: their first LOCAL_RANK there, and the node's LOCAL_WORLD_SIZE.
PLACE_ON_NODE = "SWIFT_MEGATRON_PLACE_ON_NODE"
_TORCHRUN_PORT = 29500
_RANKS = range(1, 1025)


@dataclass(frozen=True)
class Cluster:
    """In torchrun's terms, to which each of a scheduler's tasks is a node.

    Attributes:
        local_task, local_tasks, cores, job, shares_output: See `Tasks`.
    """

    nproc_per_node: int
    nnodes: int
    node_rank: int
    master_addr: str
    master_port: int
    local_task: int = 0
    local_tasks: int = 1
    cores: int | None = None
    job: str = ""
    shares_output: bool = False

    @property
    def world_size(self) -> int:
        return self.nproc_per_node * self.nnodes

    @classmethod
    def from_environment(cls) -> Self:
        """What `NPROC_PER_NODE`, `NNODES`, `NODE_RANK`, `MASTER_ADDR` and `MASTER_PORT` ask for, or a scheduler."""
        tasks, nnodes = scheduled_tasks(), number("NNODES", COUNTS)
        # More nodes than tasks were started by several sruns, which know nothing of each other.
        if tasks and tasks.count > 1 and (nnodes or 1) <= tasks.count:
            return cls._of_tasks(tasks, nnodes)
        if nnodes is None and not tasks:
            refuse_traces_of_others()
        nnodes = nnodes or 1
        node_rank = number("NODE_RANK", range(nnodes), ", one less than NNODES")
        if node_rank is None and nnodes > 1:
            node_rank = number("JOB_COMPLETION_INDEX", range(nnodes), ", one less than NNODES")
        return cls(
            nproc_per_node=number("NPROC_PER_NODE", _RANKS) or (tasks and tasks.ranks) or 1,
            nnodes=nnodes,
            node_rank=node_rank or 0,
            master_addr=os.environ.get("MASTER_ADDR") or LOOPBACK,
            master_port=number("MASTER_PORT", PORTS) or (free_port() if nnodes == 1 else _TORCHRUN_PORT),
        )

    @classmethod
    def _of_tasks(cls, tasks: Tasks, nnodes: int | None) -> Self:
        started = f"{tasks.scheduler} started {tasks.count} tasks on {tasks.nodes} node(s)"
        if nnodes not in (None, tasks.nodes, tasks.count):
            raise ConfigError(f"{started}, but NNODES={nnodes}. Unset NNODES to train together. {SEPARATE_RUNS}")
        ranks, index = number("NPROC_PER_NODE", _RANKS) or tasks.ranks or 1, tasks.index
        if tasks.nodes < tasks.count and nnodes != tasks.count:
            # The user's variables speak of whole nodes, whose ranks the tasks already are.
            if ranks not in (1, tasks.count / tasks.nodes):
                raise ConfigError(
                    f"{started}, but NPROC_PER_NODE={ranks}. Start one task for each GPU and unset NPROC_PER_NODE, "
                    f"or one task for each node. {SEPARATE_RUNS}"
                )
            ranks = 1
        elif (given := number("NODE_RANK", range(tasks.count), ", one less than the tasks")) is not None:
            if given == 0 != index:
                raise ConfigError(
                    f"{started}, and this is task {index}, but NODE_RANK=0. It was probably set once for all of "
                    "them. Unset NODE_RANK."
                )
            index = given
        master_addr = os.environ.get("MASTER_ADDR") or tasks.master_addr
        if not master_addr:
            raise ConfigError(
                f"{started}, but does not say where the first runs. Set MASTER_ADDR to that node in all of them. "
                f"{SEPARATE_RUNS}"
            )
        return cls(
            nproc_per_node=ranks,
            nnodes=tasks.count,
            node_rank=index,
            master_addr=master_addr,
            master_port=number("MASTER_PORT", PORTS) or tasks.master_port or _TORCHRUN_PORT,
            local_task=tasks.local_index,
            local_tasks=tasks.local_count,
            cores=tasks.cores,
            job=tasks.job,
            shares_output=tasks.shares_output,
        )

    def environment(self) -> dict[str, str]:
        """For this task's ranks. Call `take_place_on_node` in each."""
        local_ranks = self.local_tasks * self.nproc_per_node
        # A scheduler may have bound each task to cores of its own, or all tasks to the same.
        cores = min(self.cores, _usable_cores()) * self.local_tasks if self.cores else None
        environment = rank_environment(local_ranks, cores=cores)
        if self.local_tasks > 1:
            environment[PLACE_ON_NODE] = f"{self.local_task * self.nproc_per_node} {local_ranks}"
        return environment | ({LAUNCH_ID: self.job} if self.job else {})


def is_rank() -> bool:
    """Whether torchrun or a script has made this process a rank. Schedulers set RANK for a node, so it cannot tell."""
    return "LOCAL_RANK" in os.environ or _has_joined_others()


def is_one_of_several_tasks() -> bool:
    return not is_rank() and (tasks := scheduled_tasks()) is not None and tasks.count > 1


def wants_torchrun() -> bool:
    if is_rank():
        return False
    tasks = scheduled_tasks()
    return is_set("NPROC_PER_NODE") or is_set("NNODES") or bool(tasks and tasks.count * (tasks.ranks or 1) > 1)


def rank_environment(local_ranks: int, *, siblings_started: bool = False, cores: int | None = None) -> dict[str, str]:
    """Variables for each of a node's ranks. The user's own settings win."""
    threads = max(1, (cores or _usable_cores()) // local_ranks)
    defaults = {"CUDA_DEVICE_MAX_CONNECTIONS": "1", "OMP_NUM_THREADS": str(threads)}
    environment = {name: os.environ.get(name) or value for name, value in defaults.items()}
    if not siblings_started:
        return environment | {LAUNCH_ID: uuid.uuid4().hex}
    # Under the user's own torchrun nobody hands out an id, but the local ranks share their parent.
    parent = psutil.Process(os.getppid())
    shared = f"{socket.gethostname()} {parent.pid} {os.environ.get('TORCHELASTIC_RUN_ID')} {parent.create_time():.0f}"
    return environment | {LAUNCH_ID: os.environ.get(LAUNCH_ID) or uuid.uuid5(uuid.NAMESPACE_OID, shared).hex}


def take_place_on_node() -> None:
    """LOCAL_RANK picks the GPU, so it counts the ranks of the node's other tasks unless their GPUs are hidden."""
    if place := os.environ.pop(PLACE_ON_NODE, None):
        import torch

        first, local_ranks = map(int, place.split())
        if not 0 < torch.cuda.device_count() < local_ranks:
            os.environ.update(LOCAL_RANK=str(first + int(os.environ["LOCAL_RANK"])), LOCAL_WORLD_SIZE=str(local_ranks))


def become_rank() -> None:
    """Set this process's own variables. Call it before torch is imported, which reads its thread count then."""
    if "LOCAL_RANK" in os.environ:
        _refuse_separate_ranks()
    elif not is_rank() and not scheduled_tasks():
        refuse_traces_of_others()
    os.environ.update(rank_environment(int(os.environ.get("LOCAL_WORLD_SIZE", 1)), siblings_started=is_rank()))


def _refuse_separate_ranks() -> None:
    if _has_joined_others():
        return
    for name in ("RANK", "LOCAL_RANK"):
        # transformers takes LOCAL_RANK=-1 to mean one process.
        if os.environ.get(name) != "-1" and number(name, range(2**32)):
            required("WORLD_SIZE", range(2, 2**32), name)
    # torchrun counts its own copies in the first.
    name = "GROUP_WORLD_SIZE" if is_set("GROUP_WORLD_SIZE") else "WORLD_SIZE"
    if (tasks := parallel_tasks()) and (joined := number(name, range(1, 2**32)) or 1) < tasks.count:
        remedy = f"Give torchrun --nnodes {tasks.count}" if is_set("GROUP_WORLD_SIZE") else "Unset LOCAL_RANK"
        raise ConfigError(
            f"{tasks.scheduler} started {tasks.count} tasks, but this one belongs to a run of {joined}. "
            f"{remedy} to train together. {SEPARATE_RUNS}"
        )


def _has_joined_others() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and distributed.is_initialized() and distributed.get_world_size() > 1)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])

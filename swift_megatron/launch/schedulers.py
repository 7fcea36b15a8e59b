"""Finds out whether a scheduler has started this process as one of several."""

import os
import zlib

from swift_megatron.errors import ConfigError
from swift_megatron.launch.slurm import slurm_tasks
from swift_megatron.launch.tasks import LOOPBACK, Tasks, job_port
from swift_megatron.launch.variables import COUNTS, PORTS, is_set, number, required

_SWITCH = "SWIFT_MEGATRON_SCHEDULER"
SEPARATE_RUNS = f"If each is meant as a run of its own, set {_SWITCH}=none."
# The count of tasks and this one's index, then the same on this node: Open MPI, MVAPICH, and MPICH or Intel MPI.
_MPI = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_LOCAL_SIZE", "MV2_COMM_WORLD_LOCAL_RANK"),
    ("PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS", "MPI_LOCALRANKID"),
)
# Each says that there are other processes, from this value on, but not where they are.
_TRACES = {"NODE_RANK": 1, "RANK": 1, "PMI_SIZE": 2, "PMI_RANK": 1, "PMIX_RANK": 1, "JOB_COMPLETION_INDEX": 0}


def scheduled_tasks() -> Tasks | None:
    """The tasks that this process is one of, if any."""
    return parallel_tasks() or (None if _switched_off() else _kubeflow_tasks() or _counted_nodes())


def parallel_tasks() -> Tasks | None:
    """Those of mpirun or srun. In a Slurm job, mpirun's tasks inherit the variables of the srun behind it."""
    return None if _switched_off() else _mpi_tasks() or slurm_tasks()


def leaves_to_first_task(command: str) -> bool:
    """For a command that is the work of one process. The other tasks would write the same files at the same time."""
    tasks = parallel_tasks()
    if tasks and tasks.index == 1:
        print(f"Only the first of {tasks.scheduler}'s {tasks.count} tasks runs `megatron {command}`. {SEPARATE_RUNS}")
    return bool(tasks and tasks.index)


def refuse_traces_of_others() -> None:
    """For a process that is about to train on one node, without having been told to."""
    for name, least in {} if _switched_off() else _TRACES.items():
        if (value := number(name, range(2**32))) is not None and value >= least:
            raise ConfigError(
                f"{name}={value} says that this process is one of several, but nothing says how many there are. "
                f"To train together, set NNODES, MASTER_ADDR and each one's NODE_RANK. {SEPARATE_RUNS}"
            )


def _switched_off() -> bool:
    value = os.environ.get(_SWITCH, "").strip()
    if value not in ("", "auto", "none"):
        raise ConfigError(f"{_SWITCH}={value} is not valid: give auto or none.")
    return value == "none"


def _mpi_tasks() -> Tasks | None:
    for size, rank, local_size, local_rank in _MPI:
        if local_count := number(local_size, COUNTS):
            count = required(size, COUNTS[local_count - 1 :], local_size)
            job = os.environ.get("PMIX_NAMESPACE", "")
            return Tasks(
                "mpirun",
                count,
                required(rank, range(count), size),
                nodes=-(-count // local_count),
                local_index=required(local_rank, range(local_count), local_size),
                local_count=local_count,
                master_addr=LOOPBACK if local_count == count else None,
                master_port=job_port(zlib.crc32(os.fsencode(job))) if job else None,
                job=job,
                shares_output=True,
            )
    return None


def _kubeflow_tasks() -> Tasks | None:
    """Kubeflow gives each pod torchrun's options, as variables."""
    if not is_set("PET_NNODES") or number("NNODES", COUNTS) not in (None, 1):
        return None
    if is_set("PET_RDZV_ENDPOINT"):
        raise ConfigError(
            "PET_RDZV_ENDPOINT asks for an elastic job, whose nodes only torchrun can find. "
            "Start the command with `torchrun -m swift_megatron`, or the script with `torchrun`."
        )
    count = required("PET_NNODES", COUNTS, "PET_NNODES")
    if os.environ.get("PET_NPROC_PER_NODE") in ("auto", "gpu"):
        import torch

        ranks = torch.cuda.device_count() or None
    else:
        ranks = number("PET_NPROC_PER_NODE", COUNTS)
    return Tasks(
        "Kubeflow",
        count,
        required("PET_NODE_RANK", range(count), "PET_NNODES") if count > 1 else 0,
        nodes=count,
        ranks=ranks,
        master_addr=os.environ.get("PET_MASTER_ADDR"),
        master_port=number("PET_MASTER_PORT", PORTS),
    )


def _counted_nodes() -> Tasks | None:
    """Older Kubeflow and several clouds count their pods in WORLD_SIZE and RANK, and set no LOCAL_RANK."""
    if number("NNODES", COUNTS) not in (None, 1) or (count := number("WORLD_SIZE", COUNTS) or 1) == 1:
        return None
    # A user's script may export it as the count of this machine's ranks.
    if not is_set("RANK") and number("NPROC_PER_NODE", COUNTS) == count:
        return None
    return Tasks("The scheduler that set WORLD_SIZE", count, required("RANK", range(count), "WORLD_SIZE"), nodes=count)

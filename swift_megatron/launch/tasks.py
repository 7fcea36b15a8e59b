"""The copies of one command that a scheduler has started. Slurm calls them tasks, and so does this package."""

from dataclasses import dataclass

LOOPBACK = "127.0.0.1"
# Below the ports that Linux gives to outgoing connections, and below torchrun's own 29500.
_JOB_PORTS = range(15000, 29000)


@dataclass(frozen=True)
class Tasks:
    """What is None or empty, the scheduler does not say.

    Attributes:
        scheduler: How a message names it.
        local_index, local_count: Among the tasks of this node.
        ranks: How many each task starts, unless `NPROC_PER_NODE` is set.
        cores: Those of each task.
        job: The same in all of these tasks, and in no others.
        shares_output: Whether all tasks write to one terminal or file.
    """

    scheduler: str
    count: int
    index: int
    nodes: int
    local_index: int = 0
    local_count: int = 1
    ranks: int | None = None
    cores: int | None = None
    master_addr: str | None = None
    master_port: int | None = None
    job: str = ""
    shares_output: bool = False


def job_port(job: int, step: int = 0) -> int:
    """All tasks must find it without talking. Near jobs, and near steps of a job, never get the same."""
    return _JOB_PORTS[(job + step * 1009) % len(_JOB_PORTS)]

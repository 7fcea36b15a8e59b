"""Where the ranks of a launch run, and the environment that each of them gets."""

import os
import socket
import uuid
from dataclasses import dataclass
from typing import Self

import psutil

from swift_megatron.errors import ConfigError

LAUNCH_ID = "SWIFT_MEGATRON_LAUNCH_ID"
_LOOPBACK = "127.0.0.1"
_TORCHRUN_PORT = 29500


@dataclass(frozen=True)
class Cluster:
    nproc_per_node: int
    nnodes: int
    node_rank: int
    master_addr: str
    master_port: int

    @property
    def world_size(self) -> int:
        return self.nproc_per_node * self.nnodes

    @classmethod
    def from_environment(cls) -> Self:
        """What `NPROC_PER_NODE`, `NNODES`, `NODE_RANK`, `MASTER_ADDR` and `MASTER_PORT` ask for."""
        nnodes = _number("NNODES", 1, range(1, 65537))
        return cls(
            nproc_per_node=_number("NPROC_PER_NODE", 1, range(1, 1025)),
            nnodes=nnodes,
            node_rank=_number("NODE_RANK", 0, range(nnodes)),
            master_addr=os.environ.get("MASTER_ADDR") or _LOOPBACK,
            master_port=_number("MASTER_PORT", free_port() if nnodes == 1 else _TORCHRUN_PORT, range(1, 65536)),
        )


def is_rank() -> bool:
    """Whether torchrun started this process. Job schedulers set RANK for each node, so that would not tell."""
    return "LOCAL_RANK" in os.environ


def wants_torchrun() -> bool:
    return bool(os.environ.get("NPROC_PER_NODE") or os.environ.get("NNODES")) and not is_rank()


def rank_environment(local_ranks: int, *, siblings_started: bool = False) -> dict[str, str]:
    """Variables for each of a node's ranks. The user's own settings win."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    defaults = {"CUDA_DEVICE_MAX_CONNECTIONS": "1", "OMP_NUM_THREADS": str(max(1, cores // local_ranks))}
    environment = {name: os.environ.get(name) or value for name, value in defaults.items()}
    if not siblings_started:
        return environment | {LAUNCH_ID: uuid.uuid4().hex}
    # Under the user's own torchrun nobody hands out an id, but the local ranks share their parent.
    parent = psutil.Process(os.getppid())
    shared = f"{socket.gethostname()} {parent.pid} {os.environ.get('TORCHELASTIC_RUN_ID')} {parent.create_time():.0f}"
    return environment | {LAUNCH_ID: os.environ.get(LAUNCH_ID) or uuid.uuid5(uuid.NAMESPACE_OID, shared).hex}


def become_rank() -> None:
    """Set this process's own variables. Call it before torch is imported, which reads its thread count then."""
    os.environ.update(rank_environment(int(os.environ.get("LOCAL_WORLD_SIZE", 1)), siblings_started=is_rank()))


def _number(name: str, default: int, allowed: range) -> int:
    text = os.environ.get(name, "").strip()
    if not text:
        return default
    if not (text.isascii() and text.isdigit() and len(text) < 10 and int(text) in allowed):
        hint = ", one less than NNODES" if name == "NODE_RANK" else ""
        raise ConfigError(f"{name}={text} is not valid: give a whole number from {allowed[0]} to {allowed[-1]}{hint}.")
    return int(text)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((_LOOPBACK, 0))
        return int(probe.getsockname()[1])

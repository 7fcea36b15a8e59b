"""Makes a script that calls `train()` a rank, where a scheduler has started one copy of it for each GPU."""

import atexit
import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING

from swift_megatron.errors import ConfigError, RunError, SwiftMegatronError
from swift_megatron.launch.cluster import Cluster, become_rank, is_one_of_several_tasks, is_rank, take_place_on_node
from swift_megatron.launch.failures import GRACE_SECONDS, Failure, show
from swift_megatron.launch.variables import is_set
from swift_megatron.reporting.startup import waiting_for

if TYPE_CHECKING:
    from torch.distributed import TCPStore

    from swift_megatron.launch.nodes import OtherNodes

_POLL_SECONDS = 0.2
_calls = itertools.count()


@contextlib.contextmanager
def as_rank(timeout_seconds: int) -> Iterator[None]:
    """Around a run in this process. Enter it before torch is imported."""
    if not is_one_of_several_tasks():
        if (is_set("NPROC_PER_NODE") or is_set("NNODES")) and not is_rank():
            raise ConfigError(
                "NPROC_PER_NODE or NNODES is set, but train() starts no processes. "
                "Unset them, or run the script with `torchrun --nproc-per-node <n>`."
            )
        become_rank()
        yield
        return
    cluster = Cluster.from_environment()
    if cluster.nproc_per_node > 1:
        raise ConfigError(
            f"This task is meant to run {cluster.nproc_per_node} ranks, but train() starts no processes. "
            "Start one task for each GPU, or run the script with torchrun."
        )
    with _rank_variables(cluster), _joined(cluster, timedelta(seconds=timeout_seconds)):
        yield


@contextlib.contextmanager
def _rank_variables(cluster: Cluster) -> Iterator[None]:
    """They are taken back, or a second call would think that torchrun had set them."""
    place = {"RANK": cluster.node_rank, "WORLD_SIZE": cluster.nnodes, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
    before = {name: os.environ[name] for name in place if name in os.environ}
    os.environ.update(cluster.environment() | {name: str(value) for name, value in place.items()})
    try:
        take_place_on_node()
        yield
    finally:
        for name in place:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextlib.contextmanager
def _joined(cluster: Cluster, timeout: timedelta) -> Iterator[None]:
    import torch
    import torch.distributed as dist

    from swift_megatron.launch.nodes import OtherNodes, meeting_failure

    call = f"call{next(_calls)}"
    waiting_for(f"Waiting for {cluster.nnodes} tasks at {cluster.master_addr}:{cluster.master_port}")
    try:
        store = dist.PrefixStore(f"{cluster.job}/{call}", _store(cluster, timeout))
        backend = "nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(
            backend, store=store, rank=cluster.node_rank, world_size=cluster.nnodes, timeout=timeout
        )
    except dist.DistError as error:
        raise RunError(meeting_failure(cluster, error).message) from None
    others = OtherNodes(cluster, call)
    try:
        with _ending_with(others):
            yield
            dist.barrier()
    except BaseException as error:
        own = Failure.from_exception(cluster.node_rank, error)
        # The scheduler's signal ends the script as it ends a command, with the status that a requeue waits for.
        stopped = isinstance(error, SwiftMegatronError) and error.exit_code > 128
        cause = others.agree((own.secondary and others.wait_for_cause()) or own, show if stopped else None)
        # By then Python has printed the error.
        atexit.register(others.wait_until_informed)
        # Errors of this package that all ranks raise together stay the script's to catch.
        if not stopped and (cause == own or (isinstance(error, SwiftMegatronError) and not own.secondary)):
            raise
        raise SystemExit(cause.exit_code) from None
    dist.destroy_process_group()


@functools.cache
def _store(cluster: Cluster, timeout: timedelta) -> "TCPStore":
    """It lasts as long as the process, so that no task can meet a store that task 0 is about to close."""
    from torch.distributed import TCPStore

    is_master = cluster.node_rank == 0
    return TCPStore(cluster.master_addr, cluster.master_port, cluster.nnodes, is_master, timeout, multi_tenant=True)


@contextlib.contextmanager
def _ending_with(others: "OtherNodes") -> Iterator[None]:
    """End this process if another task fails. It may be in a collective, which no exception can break off."""
    left = threading.Event()

    def watch() -> None:
        while not left.wait(_POLL_SECONDS):
            for failure in others.failures():
                if left.wait(GRACE_SECONDS / 2):
                    return
                if others.agree(failure).rank is None:
                    show(failure)
                others.wait_until_informed()
                os._exit(failure.exit_code)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        left.set()
        watcher.join()

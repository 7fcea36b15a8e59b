"""How the nodes or tasks of a run learn of each other's failures: through the store on the first of them."""

import contextlib
import time
from collections.abc import Callable
from datetime import timedelta
from functools import cached_property

from torch.distributed import PrefixStore, Store, TCPStore

from swift_megatron.launch.cluster import Cluster
from swift_megatron.launch.failures import GRACE_SECONDS, Failure

_CLAIMS, _FAILURE, _INFORMED = "claims", "failure", "informed"
_PATIENCE = timedelta(seconds=10)
_POLL_SECONDS = 0.05


class OtherNodes:
    def __init__(self, cluster: Cluster, run: str = "") -> None:
        """`run` tells apart the runs that share a store."""
        self._cluster = cluster
        self._prefix = f"swift_megatron/{cluster.job}/{run}"

    @cached_property
    def _store(self) -> Store:
        address, port = self._cluster.master_addr, self._cluster.master_port
        return PrefixStore(self._prefix, TCPStore(address, port, timeout=_PATIENCE))

    def failures(self) -> list[Failure]:
        """What another node has announced. Call this and the rest only after the nodes have met."""
        if self._cluster.nnodes == 1:
            return []
        try:
            return [Failure.from_json(self._store.get(_FAILURE))] if self._store.check([_FAILURE]) else []
        except RuntimeError:
            return [Failure(None, 1, "Lost the connection to node 0; the cause is on that node.", secondary=True)]

    def wait_for_cause(self) -> Failure | None:
        """For a node that has only lost a peer. A node that was killed announces nothing."""
        deadline = time.monotonic() + GRACE_SECONDS
        while not (failures := self.failures()) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return next((failure for failure in failures if failure.rank is not None), None)

    def agree(self, failure: Failure, show: Callable[[Failure], None] | None = None) -> Failure:
        """Announce a failure, and return the first that any node announced.

        That node alone calls `show`, before another can end: a scheduler may then kill all the rest.
        """
        is_first = True
        with contextlib.suppress(RuntimeError):
            is_first = self._cluster.nnodes == 1 or self._store.add(_CLAIMS, 1) == 1
        if is_first and show:
            show(failure)
        if self._cluster.nnodes == 1:
            return failure
        with contextlib.suppress(RuntimeError):
            if is_first:
                self._store.set(_FAILURE, failure.to_json())
            failure = Failure.from_json(self._store.get(_FAILURE))
            self._store.add(_INFORMED, 1)
        return failure

    def wait_until_informed(self) -> None:
        """After `agree`. The store ends with node 0, so that node stays until the others have read it."""
        if self._cluster.nnodes == 1 or self._cluster.node_rank:
            return
        deadline = time.monotonic() + GRACE_SECONDS
        with contextlib.suppress(RuntimeError):
            while self._store.add(_INFORMED, 0) < self._cluster.nnodes and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)


def meeting_failure(cluster: Cluster, error: Exception) -> Failure:
    if "EADDRINUSE" in str(error):
        return Failure(None, 2, f"MASTER_PORT {cluster.master_port} is in use. Choose another.")
    advice = "Check MASTER_ADDR, MASTER_PORT, NNODES and each node's NODE_RANK."
    return Failure(
        None, 1, f"The nodes did not meet at {cluster.master_addr}:{cluster.master_port}. {advice} ({error})"
    )

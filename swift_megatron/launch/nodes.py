"""How the agents of several nodes learn of each other's failures: through the store that torchrun keeps on node 0."""

import contextlib
import time
from datetime import timedelta
from functools import cached_property

from torch.distributed import TCPStore

from swift_megatron.launch.cluster import Cluster
from swift_megatron.launch.failures import Failure

_FAILURE = "swift_megatron/failure"
_INFORMED = "swift_megatron/informed"
_PATIENCE = timedelta(seconds=3)


class OtherNodes:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._watching = False

    @cached_property
    def _store(self) -> TCPStore:
        return TCPStore(self._cluster.master_addr, self._cluster.master_port, timeout=_PATIENCE)

    def failures(self) -> list[Failure]:
        """What another node has announced. Ask only after the nodes have met."""
        if self._cluster.nnodes == 1:
            return []
        self._watching = True
        try:
            return [Failure.from_json(self._store.get(_FAILURE))] if self._store.check([_FAILURE]) else []
        except RuntimeError:
            return [Failure(None, 1, "Lost the connection to node 0; the cause is on that node.", secondary=True)]

    def agree(self, failure: Failure) -> Failure:
        """Announce a failure, and return the first that any node announced."""
        if not self._watching:
            return failure
        with contextlib.suppress(RuntimeError):
            failure = Failure.from_json(self._store.compare_set(_FAILURE, "", failure.to_json()))
            self._store.add(_INFORMED, 1)
            # The store ends with node 0, so that node stays until the others have read it.
            deadline = time.monotonic() + _PATIENCE.total_seconds()
            while self._cluster.node_rank == 0 and time.monotonic() < deadline:
                if self._store.add(_INFORMED, 0) >= self._cluster.nnodes:
                    break
                time.sleep(0.05)
        return failure

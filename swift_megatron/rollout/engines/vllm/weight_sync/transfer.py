"""Two ways to carry the policy's weights to the servers: a folder, or NCCL."""

import math
import shutil
import socket
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import urlsplit

import torch
import torch.distributed as dist
from torch import Tensor

from swift_megatron.errors import RunError, SwiftMegatronError
from swift_megatron.rollout.engines.interface import PolicyWeights
from swift_megatron.rollout.engines.vllm.client import Client
from swift_megatron.rollout.engines.vllm.process_state import VllmProcessState
from swift_megatron.rollout.engines.vllm.together import concurrently, describe_failure, on_every_rank, on_first_rank
from swift_megatron.rollout.engines.vllm.weight_sync.packing import (
    Bucket,
    pack,
    packing_options,
    plan_updates,
    update_info,
)
from swift_megatron.utils.background import in_background

SYNC = "Sending weights to vLLM"


class Transfer(Protocol):
    """Only `capture` is collective. The rest does nothing except on rank 0, where it may run on any thread."""

    def capture(self, version: int) -> None:
        """On the main thread: keep a copy of the present weights."""

    def deliver(self, version: int, clients: Sequence[Client]) -> dict[Client, SwiftMegatronError]:
        """Give that copy to these paused servers. Returns why any did not get it."""

    def note_restart(self, client: Client) -> None: ...

    def discard(self, below: float = math.inf) -> None:
        """Free the copies of older versions."""

    def close(self) -> None: ...


class FolderTransfer:
    """The ranks write each version to a folder, and each server reads it by the same path."""

    def __init__(self, weights: PolicyWeights, root: Path) -> None:
        self._weights, self._root = weights, root.resolve()
        self._is_first_rank = dist.get_rank() == 0
        self._versions: set[int] = set()
        # vLLM reads every file that it finds, a killed run's too.
        self.close()

    def capture(self, version: int) -> None:
        on_first_rank(SYNC, partial(self._empty_folder, version))
        on_every_rank(SYNC, partial(self._weights.save, self._folder(version)))

    def deliver(self, version: int, clients: Sequence[Client]) -> dict[Client, SwiftMegatronError]:
        faults = concurrently([partial(self._reload, client, self._folder(version)) for client in clients])
        return {client: fault for client, fault in zip(clients, faults, strict=True) if fault}

    def note_restart(self, client: Client) -> None:
        """A folder needs no connection."""

    def discard(self, below: float = math.inf) -> None:
        for version in self._versions.copy():
            if version < below:
                self._versions.discard(version)
                shutil.rmtree(self._folder(version), ignore_errors=True)

    def close(self) -> None:
        if self._is_first_rank:
            shutil.rmtree(self._root, ignore_errors=True)

    def _folder(self, version: int) -> Path:
        return self._root / str(version)

    def _empty_folder(self, version: int) -> None:
        shutil.rmtree(self._folder(version), ignore_errors=True)
        self._folder(version).mkdir(parents=True)
        self._versions.add(version)

    def _reload(self, client: Client, folder: Path) -> RunError | None:
        try:
            client.post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
        except RunError as error:
            return RunError(f"{error} The server must serve the same model and be able to read {folder}.")
        return None


class NcclTransfer:
    """Rank 0 keeps each version in pinned host memory, and broadcasts a bucket once to the workers of all servers.

    An NCCL group cannot lose or gain a member, so a new one is formed whenever the servers to supply are other ones.
    """

    def __init__(self, weights: PolicyWeights) -> None:
        self._weights = weights
        self._buckets = plan_updates(weights.describe())
        self._copies: dict[int, list[Tensor]] = {}
        self._members: list[Client] = []
        self._is_whole = False
        # Those that still hold their end of this group or of an earlier one.
        self._connected: set[Client] = set()
        self._group: _NcclGroup | None = None
        on_first_rank("Loading vLLM's NCCL", self._create_group)

    def capture(self, version: int) -> None:
        on_every_rank(SYNC, partial(self._capture, version))

    def deliver(self, version: int, clients: Sequence[Client]) -> dict[Client, SwiftMegatronError]:
        assert self._group is not None
        try:
            if not self._is_whole or self._members != list(clients):
                self._disband(among=clients)
                self._connect(self._group, clients)
            self._broadcast(self._group, self._copies[version])
        except Exception as error:
            self._is_whole = False
            self._group.leave()
            return dict.fromkeys(clients, describe_failure("The NCCL transfer", error))
        return {}

    def note_restart(self, client: Client) -> None:
        self._is_whole = False

    def discard(self, below: float = math.inf) -> None:
        for version in self._copies.copy():
            if version < below:
                del self._copies[version]

    def close(self) -> None:
        self.discard()
        self._disband(among=list(self._connected))

    def _create_group(self) -> None:
        self._group = _NcclGroup()

    def _capture(self, version: int) -> None:
        stream = self._weights.stream()
        try:
            if self._group is not None:
                self._copies[version] = self._group.to_host(pack(bucket, stream) for bucket in self._buckets)
        finally:
            # The stream is collective: leaving it early would strand the other ranks.
            deque(stream, maxlen=0)

    def _disband(self, among: Sequence[Client]) -> None:
        """Only the servers `among` are told, since others may be sampling, or hang."""
        if self._group is not None:
            self._group.leave()
            concurrently([partial(_release, client) for client in among if client in self._connected])
            self._connected.difference_update(among)

    def _connect(self, group: "_NcclGroup", clients: Sequence[Client]) -> None:
        sizes = [each.field(each.get("/get_world_size"), "/get_world_size", "world_size") for each in clients]
        address, port = _free_endpoint_facing(clients[0].url)
        rendezvous: dict[str, Any] = {"master_address": address, "master_port": port, "world_size": 1 + sum(sizes)}
        jobs: list[Callable[[], Any]] = [partial(group.join, **rendezvous)]
        for index, client in enumerate(clients):
            info = {**rendezvous, "rank_offset": 1 + sum(sizes[:index]), **packing_options(self._buckets)}
            jobs.append(partial(client.post_once, "/init_weight_transfer_engine", {"init_info": info}))
        self._connected.update(clients)
        self._members = list(clients)
        concurrently(jobs)
        self._is_whole = True

    def _broadcast(self, group: "_NcclGroup", copies: Sequence[Tensor]) -> None:
        self._post_to_all("/start_weight_update")
        for bucket, packed in zip(self._buckets, copies, strict=True):
            # Longer than the HTTP call's own time-out, whose message says more.
            in_background(partial(self._update, group, bucket, packed)).result(2 * self._members[0].timeout)
        self._post_to_all("/finish_weight_update", {})

    def _update(self, group: "_NcclGroup", bucket: Bucket, packed: Tensor) -> None:
        # NCCL waits for ever on a dead worker; the HTTP call beside it is what notices.
        receive = partial(self._post_to_all, "/update_weights", {"update_info": update_info(bucket)})
        concurrently([receive, partial(group.broadcast, packed)])

    def _post_to_all(self, path: str, body: Any = None) -> None:
        concurrently([partial(client.post_once, path, body) for client in self._members])


def _release(client: Client) -> None:
    # A server that has died since must not turn a finished run into a failed one, nor hide an earlier error.
    with suppress(RunError):
        client.post_once("/shutdown_weight_transfer_engine")


class _NcclGroup:
    """The trainer's end of vLLM's transfer group. `join` and `broadcast` block and may run on any thread."""

    def __init__(self) -> None:
        self._device = torch.device("cuda", torch.cuda.current_device())
        # A broadcast that never ends must not hold up the stream on which the ranks share the error.
        self._stream = torch.cuda.Stream()
        # The import alone changes settings that training uses.
        with VllmProcessState(cuda=True).active():
            from vllm.distributed.weight_transfer.nccl_common import stateless_init_process_group
        self._create = stateless_init_process_group
        self._communicator: Any = None

    def join(self, master_address: str, master_port: int, world_size: int) -> None:
        with torch.cuda.device(self._device):
            self._communicator = self._create(master_address, master_port, 0, world_size, self._device)
        # vLLM 0.32 would go on, and send nothing.
        if self._communicator.disabled:
            raise RunError("vLLM could not load the NCCL library, or VLLM_DISABLE_PYNCCL is set.")

    def to_host(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """On the main thread. Torch keeps pinned memory that is freed, so only the first versions allocate any."""
        copies = [
            torch.empty(each.shape, dtype=each.dtype, device="cpu", pin_memory=True).copy_(each, non_blocking=True)
            for each in tensors
        ]
        torch.cuda.current_stream().synchronize()
        return copies

    def broadcast(self, tensor: Tensor) -> None:
        """From the host, and all on this group's stream, so that it does not wait for the trainer's work."""
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            staged = tensor.to(self._device, non_blocking=True)
            self._communicator.broadcast(staged, src=0, stream=self._stream)
            self._stream.synchronize()

    def leave(self) -> None:
        communicator, self._communicator = self._communicator, None
        if communicator is not None:
            communicator.destroy()


def _free_endpoint_facing(url: str) -> tuple[str, int]:
    """This host's address on the route to `url`, and a free port on it."""
    with socket.socket(type=socket.SOCK_DGRAM) as route, socket.socket() as listener:
        # Connecting a datagram socket only picks the route; nothing is sent.
        route.connect((urlsplit(url).hostname, urlsplit(url).port or 80))
        listener.bind((route.getsockname()[0], 0))
        return listener.getsockname()

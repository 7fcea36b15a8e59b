"""Two ways to carry the policy's weights to the servers: a folder, or NCCL."""

import shutil
import socket
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch
import torch.distributed as dist
from torch import Tensor

from swift_megatron.errors import RunError
from swift_megatron.rollout.engines.interface import PolicyWeights
from swift_megatron.rollout.engines.vllm.client import Client
from swift_megatron.rollout.engines.vllm.process_state import VllmProcessState
from swift_megatron.rollout.engines.vllm.together import concurrently, on_every_rank, on_first_rank
from swift_megatron.rollout.engines.vllm.weight_sync.packing import (
    Bucket,
    pack,
    packing_options,
    plan_updates,
    update_info,
)
from swift_megatron.utils.background import in_background

SYNC = "Sending weights to vLLM"


class FolderTransfer:
    """The ranks write the weights to a folder, and each server reads it by the same path."""

    def __init__(self, clients: Sequence[Client], weights: PolicyWeights, folder: Path) -> None:
        self._clients = clients
        self._weights = weights
        self._folder = folder.resolve()

    def send(self) -> None:
        try:
            on_first_rank(SYNC, self._empty_folder)
            on_every_rank(SYNC, partial(self._weights.save, self._folder))
            on_first_rank(SYNC, self._reload)
        finally:
            self.close()

    def close(self) -> None:
        if dist.get_rank() == 0:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _empty_folder(self) -> None:
        # vLLM reads every file that it finds, a killed run's too.
        self.close()
        self._folder.mkdir(parents=True)

    def _reload(self) -> None:
        call = {"method": "reload_weights", "kwargs": {"weights_path": str(self._folder)}}
        try:
            concurrently([partial(client.post, "/collective_rpc", call) for client in self._clients])
        except RunError as error:
            raise RunError(
                f"{error} The server must serve the same model and be able to read {self._folder}."
            ) from error


class NcclTransfer:
    """Rank 0 broadcasts each bucket of tensors once to the workers of all servers."""

    def __init__(self, clients: Sequence[Client], weights: PolicyWeights) -> None:
        self._clients = clients
        self._weights = weights
        self._buckets = plan_updates(weights.describe())
        self._group: _NcclGroup | None = None
        on_first_rank("Connecting to vLLM over NCCL", self._connect)

    def send(self) -> None:
        on_every_rank(SYNC, self._send)

    def close(self) -> None:
        if self._group is None:
            return
        group, self._group = self._group, None
        group.leave()
        # A server that has died since must not turn a finished run into a failed one, nor hide an earlier error.
        with suppress(RunError):
            self._post_to_all("/shutdown_weight_transfer_engine")

    def _connect(self) -> None:
        sizes = [each.field(each.get("/get_world_size"), "/get_world_size", "world_size") for each in self._clients]
        address, port = _free_endpoint_facing(self._clients[0].url)
        rendezvous: dict[str, Any] = {"master_address": address, "master_port": port, "world_size": 1 + sum(sizes)}
        group = _NcclGroup()
        jobs: list[Callable[[], Any]] = [partial(group.join, **rendezvous)]
        for index, client in enumerate(self._clients):
            info = {**rendezvous, "rank_offset": 1 + sum(sizes[:index]), **packing_options(self._buckets)}
            jobs.append(partial(client.post_once, "/init_weight_transfer_engine", {"init_info": info}))
        concurrently(jobs)
        self._group = group

    def _send(self) -> None:
        stream = self._weights.stream()
        try:
            if self._group is not None:
                self._broadcast(self._group, stream)
        finally:
            # The stream is collective: leaving it early would strand the other ranks.
            deque(stream, maxlen=0)

    def _broadcast(self, group: "_NcclGroup", stream: Iterator[tuple[str, Tensor]]) -> None:
        """The ranks gather one bucket while the servers receive and load the one before it."""
        self._post_to_all("/start_weight_update")
        # Longer than the HTTP call's own time-out, whose message says more.
        timeout = 2 * self._clients[0].timeout
        in_flight: deque[Future[None]] = deque()
        try:
            for bucket in self._buckets:
                packed = group.stage(pack(bucket, stream))
                if in_flight:
                    in_flight.pop().result(timeout)
                in_flight.append(in_background(partial(self._update, group, bucket, packed)))
            in_flight.pop().result(timeout)
        except Exception:
            group.leave()
            raise
        self._post_to_all("/finish_weight_update", {})

    def _update(self, group: "_NcclGroup", bucket: Bucket, packed: Tensor) -> None:
        # NCCL waits for ever on a dead worker; the HTTP call beside it is what notices.
        receive = partial(self._post_to_all, "/update_weights", {"update_info": update_info(bucket)})
        concurrently([receive, partial(group.broadcast, packed)])

    def _post_to_all(self, path: str, body: Any = None) -> None:
        concurrently([partial(client.post_once, path, body) for client in self._clients])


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

    def join(self, master_address: str, master_port: int, world_size: int) -> None:
        with torch.cuda.device(self._device):
            self._communicator = self._create(master_address, master_port, 0, world_size, self._device)
        # vLLM 0.32 would go on, and send nothing.
        if self._communicator.disabled:
            raise RunError("vLLM could not load the NCCL library, or VLLM_DISABLE_PYNCCL is set.")

    def stage(self, tensor: Tensor) -> Tensor:
        """The tensor as `broadcast` needs it: on this device, and already computed."""
        staged = tensor.to(self._device)
        torch.cuda.current_stream().synchronize()
        return staged

    def broadcast(self, tensor: Tensor) -> None:
        with torch.cuda.device(self._device):
            self._communicator.broadcast(tensor, src=0, stream=self._stream)
            self._stream.synchronize()

    def leave(self) -> None:
        self._communicator.destroy()


def _free_endpoint_facing(url: str) -> tuple[str, int]:
    """This host's address on the route to `url`, and a free port on it."""
    with socket.socket(type=socket.SOCK_DGRAM) as route, socket.socket() as listener:
        # Connecting a datagram socket only picks the route; nothing is sent.
        route.connect((urlsplit(url).hostname, urlsplit(url).port or 80))
        listener.bind((route.getsockname()[0], 0))
        return listener.getsockname()

"""AdamW whose moments may be stored in bf16, in host memory, or both. The arithmetic is always torch's, in fp32."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from swift_megatron.utils.buckets import plan_buckets, round_up

MOMENTS = ("exp_avg", "exp_avg_sq")
# Elements of each moment in one copy. A power of two, because torch rounds pinned allocations up to one.
BUCKET_ELEMENTS = 1 << 24
# The fused kernel uses its vector loads only for tensors that start at such a multiple.
_ALIGNMENT = 16


class _Operands(NamedTuple):
    parameter: Tensor
    gradient: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    step: Tensor


@dataclass(frozen=True, eq=False)
class _HostBucket:
    """Pinned moments that travel together: those of several parameters, or of one part of a large parameter.

    Attributes:
        moments: One flat tensor for each of `MOMENTS`.
        members: Each parameter, and where it starts in them; before 0 if earlier buckets hold its first elements.
    """

    moments: list[Tensor]
    members: list[tuple[Tensor, int]]


class StoredAdamW(torch.optim.Optimizer):
    """AdamW with bf16 or offloaded moments. Megatron's own versions need Transformer Engine or CUDA.

    `step` only queues the copies of offloaded moments. Reading `state` waits for them.
    """

    def __init__(
        self,
        groups: list[dict[str, Any]],
        dtypes: tuple[torch.dtype, torch.dtype],
        offloaded: float,
        foreign: Mapping[Tensor, dict[str, Tensor]] | None = None,
    ) -> None:
        """Args:
        offloaded: The share of the moments to keep in host memory.
        foreign: Parameters that another rule steps, with its state. That is kept here, to be saved with the rest.
        """
        self._foreign = foreign or {}
        self._written_back: torch.cuda.Event | None = None
        super().__init__([{"params": []}], {})
        # Megatron's fp32 shards are views of the weights, which the constructor would refuse as non-leaves.
        self.param_groups = groups
        self._host_buckets: list[list[_HostBucket]] = []
        host_room = offloaded * sum(parameter.numel() for group in groups for parameter in group["params"])
        for group in groups:
            on_host = []
            for parameter in group["params"]:
                state = self._state[parameter]
                if parameter in self._foreign:
                    state.update(self._foreign[parameter])
                    continue
                state["step"] = torch.zeros((), device=parameter.device)
                if host_room > 0 and parameter.is_cuda:
                    on_host.append(parameter)
                else:
                    for name, dtype in zip(MOMENTS, dtypes, strict=True):
                        state[name] = torch.zeros(parameter.shape, dtype=dtype, device=parameter.device)
                host_room -= parameter.numel()
            self._host_buckets.append(list(self._pin_moments(on_host, dtypes)))
        self._download_stream = torch.cuda.Stream() if any(self._host_buckets) else None

    @property
    def state(self) -> Any:
        if self._written_back is not None:
            self._written_back.synchronize()
            self._written_back = None
        return self._state

    @state.setter
    def state(self, state: Any) -> None:
        self._state = state

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            self._step_resident(group)
        if self._download_stream is not None:
            self._step_offloaded(self._download_stream)

    def _pin_moments(self, parameters: list[Tensor], dtypes: Sequence[torch.dtype]) -> Iterator[_HostBucket]:
        """Each parameter's moments are views of a buffer that it shares with its neighbours."""
        for run in plan_buckets(parameters, _padded_elements, BUCKET_ELEMENTS):
            *starts, length = accumulate(map(_padded_elements, run), initial=0)
            buffers = [torch.zeros(length, dtype=dtype, device="cpu", pin_memory=True) for dtype in dtypes]
            for parameter, start in zip(run, starts, strict=True):
                for name, buffer in zip(MOMENTS, buffers, strict=True):
                    self._state[parameter][name] = buffer[start : start + parameter.numel()].view(parameter.shape)
            for first in range(0, length, BUCKET_ELEMENTS):
                yield _HostBucket(
                    [buffer[first : first + BUCKET_ELEMENTS] for buffer in buffers],
                    [(parameter, start - first) for parameter, start in zip(run, starts, strict=True)],
                )

    def _step_resident(self, group: dict[str, Any]) -> None:
        ready = []
        for parameter in group["params"]:
            if parameter in self._foreign:
                continue
            state = self._state[parameter]
            stored = [state[name] for name in MOMENTS]
            if stored[0].device != parameter.device:
                continue
            exp_avg, exp_avg_sq = working = [moment.float() for moment in stored]
            operands = _Operands(parameter, parameter.grad, exp_avg, exp_avg_sq, state["step"])
            if all(moment.dtype == torch.float32 for moment in stored):
                ready.append(operands)
                continue
            # One parameter at a time, so that only its moments are ever widened.
            _update(group, [operands])
            for target, moment in zip(stored, working, strict=True):
                target.copy_(moment)
        if ready:
            _update(group, ready)

    def _step_offloaded(self, downloads: torch.cuda.Stream) -> None:
        """One bucket goes back to the host on a second stream while the next one arrives."""
        current = torch.cuda.current_stream()
        leaving: list[Tensor] = []
        for group, buckets in zip(self.param_groups, self._host_buckets, strict=True):
            for bucket in buckets:
                updated = self._update_bucket(group, bucket)
                # The previous bucket's memory may be used again only once its download has ended.
                current.wait_stream(downloads)
                leaving = updated
                downloads.wait_stream(current)
                with torch.cuda.stream(downloads):
                    for stored, moment in zip(bucket.moments, leaving, strict=True):
                        stored.copy_(moment, non_blocking=True)
        current.wait_stream(downloads)
        self._written_back = downloads.record_event()

    def _update_bucket(self, group: dict[str, Any], bucket: _HostBucket) -> list[Tensor]:
        """The new moments on the device, in the dtypes in which they are stored."""
        device = bucket.members[0][0].device
        # A copy that also converted would do so on the host, in memory that is not pinned.
        exp_avg, exp_avg_sq = working = [stored.to(device, non_blocking=True).float() for stored in bucket.moments]
        operands = []
        for parameter, start in bucket.members:
            assert parameter.grad is not None
            end = start + parameter.numel()
            there = slice(max(start, 0), min(end, len(exp_avg)))
            own = slice(there.start - start, there.stop - start)
            step = self._state[parameter]["step"]
            # The update counts a step, which only a parameter's last part may keep.
            step = step if end <= len(exp_avg) else step.clone()
            operands.append(
                _Operands(
                    parameter.view(-1)[own], parameter.grad.view(-1)[own], exp_avg[there], exp_avg_sq[there], step
                )
            )
        _update(group, operands)
        return [moment.to(stored.dtype) for stored, moment in zip(bucket.moments, working, strict=True)]


def _padded_elements(parameter: Tensor) -> int:
    return round_up(parameter.numel(), _ALIGNMENT)


def _update(group: dict[str, Any], operands: list[_Operands]) -> None:
    parameters, gradients, averages, squares, steps = map(list, zip(*operands, strict=True))
    adamw(
        parameters,
        gradients,
        averages,
        squares,
        [],
        steps,
        fused=True,
        amsgrad=False,
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        lr=group["lr"],
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        maximize=False,
    )

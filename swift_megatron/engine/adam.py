"""AdamW whose moments may be stored in bf16, in host memory, or both. The arithmetic is always torch's, in fp32."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

MOMENTS = ("exp_avg", "exp_avg_sq")


class StoredAdamW(torch.optim.Optimizer):
    """Megatron's own versions of both options need Transformer Engine or CUDA."""

    def __init__(self, groups: list[dict[str, Any]], dtypes: tuple[torch.dtype, torch.dtype], offloaded: float) -> None:
        """`offloaded` is the share of the moments to keep in host memory."""
        super().__init__([{"params": []}], {})
        # Megatron's fp32 shards are views of the weights, which the constructor would refuse as non-leaves.
        self.param_groups = groups
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        host_room = offloaded * sum(parameter.numel() for parameter in parameters)
        for parameter in parameters:
            on_host = host_room > 0 and parameter.is_cuda
            host_room -= parameter.numel()
            device = "cpu" if on_host else parameter.device
            state = self.state[parameter]
            state["step"] = torch.zeros((), device=parameter.device)
            for name, dtype in zip(MOMENTS, dtypes, strict=True):
                state[name] = torch.zeros(parameter.shape, dtype=dtype, device=device, pin_memory=on_host)

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            ready = []
            for parameter in group["params"]:
                stored = [self.state[parameter][name] for name in MOMENTS]
                working = [moment.to(parameter.device, torch.float32) for moment in stored]
                if all(one is other for one, other in zip(stored, working, strict=True)):
                    ready.append((parameter, *working))
                    continue
                # One parameter at a time, so that only its moments are ever widened on the device.
                self._update(group, [(parameter, *working)])
                for target, moment in zip(stored, working, strict=True):
                    target.copy_(moment)
            if ready:
                self._update(group, ready)

    def _update(self, group: dict[str, Any], tensors: list[tuple[Tensor, ...]]) -> None:
        parameters, averages, squares = map(list, zip(*tensors, strict=True))
        adamw(
            parameters,
            [parameter.grad for parameter in parameters],
            averages,
            squares,
            [],
            [self.state[parameter]["step"] for parameter in parameters],
            fused=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )

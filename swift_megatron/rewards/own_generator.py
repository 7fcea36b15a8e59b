"""Keeps the random numbers that a reward draws from torch apart from those of a trainer on another thread."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_FUNCTIONS = "rand randn randint randperm rand_like randn_like randint_like bernoulli multinomial normal poisson"
_METHODS = "bernoulli multinomial bernoulli_ cauchy_ exponential_ geometric_ log_normal_ normal_ random_ uniform_"
_DRAWS = {*(getattr(torch, name) for name in _FUNCTIONS.split()), *(getattr(Tensor, name) for name in _METHODS.split())}
_MANUAL_SEED = torch.manual_seed


class OwnGenerator(TorchFunctionMode):
    """torch's default generators belong to the whole process, but a mode belongs to the thread that entered it."""

    def __init__(self) -> None:
        super().__init__()
        self._given: tuple[int, object] | None = None
        self._restart(0)

    @contextlib.contextmanager
    def seeded(self, seed: int, occasion: object) -> Iterator[None]:
        """With the same seed and occasion as last time, the numbers go on."""
        if (seed, occasion) != self._given:
            self._given = seed, occasion
            self._restart(seed)
        thread = threading.get_ident()

        def manual_seed(seed: int) -> torch.Generator:
            return self._restart(int(seed)) if threading.get_ident() == thread else _MANUAL_SEED(seed)

        torch.manual_seed = manual_seed
        try:
            with self:
                yield
        finally:
            torch.manual_seed = _MANUAL_SEED

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _DRAWS and kwargs.get("generator") is None:
            devices = (each.device for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
            kwargs = kwargs | {"generator": self._on(torch.device(kwargs.get("device") or next(devices, "cpu")))}
        return func(*args, **kwargs)

    def _restart(self, seed: int) -> torch.Generator:
        self._seed = seed
        self._generators: dict[torch.device, torch.Generator] = {}
        return self._on(torch.device("cpu"))

    def _on(self, device: torch.device) -> torch.Generator:
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self._seed)
        return self._generators[device]

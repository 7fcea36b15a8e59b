"""The way in for a run's callbacks. A run without any never imports transformers' `Trainer` classes, which is slow."""

from collections.abc import Sequence
from typing import Any

from torch.distributed import ProcessGroup

from swift_megatron.config import TrainConfig
from swift_megatron.parallel.collectives import gather_objects
from swift_megatron.training.callbacks.events import Events


def checked_callbacks(callbacks: Sequence[Any], config: TrainConfig) -> list[Any]:
    """Instances of the user's callbacks, or the reason why one cannot work."""
    if isinstance(callbacks, list | tuple) and not callbacks:
        return []
    from swift_megatron.training.callbacks.checks import instantiate

    return instantiate(callbacks, config)


def open_events(callbacks: Sequence[Any], host: ProcessGroup) -> Events:
    """Collective. A script may give its callbacks to some ranks only."""
    if not any(gather_objects(bool(callbacks), host)):
        return Events()
    from swift_megatron.training.callbacks.handler import CallbackEvents

    return CallbackEvents(callbacks, host)

"""Tells of episodes' faults without flooding the terminal, and stops a run that has too many."""

import re
from collections import Counter
from collections.abc import Sequence

import torch.distributed as dist

from swift_megatron.errors import printable
from swift_megatron.parallel.collectives import gather_objects
from swift_megatron.parallel.stop_requests import AbandonedStep, pending_signal

# The text between an error's type and its place differs from row to row.
_DETAIL = re.compile(r": .*?(?=\([^()]*, line \d+\)\Z|\Z)", re.DOTALL)
# A row's place and a cause.
Fault = tuple[str, str]


class FaultLog:
    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str]] = Counter()

    def warn(self, what: str, faults: Sequence[Fault]) -> None:
        """The main rank prints the 1st, 10th, 100th... fault of each kind."""
        for row, cause in faults:
            kind = what, _kind(cause)
            self._counts[kind] += 1
            count = self._counts[kind]
            if str(count).rstrip("0") == "1" and dist.get_rank() == 0:
                again = f" That has happened {count} times." if count > 1 else ""
                print(printable(f"Warning: {what} on {row}: {cause}.{again}"), flush=True)


def stop_if_too_many(faults: Sequence[Fault], episodes: int, allowed_share: float) -> None:
    """Collective."""
    if len(faults) <= allowed_share * episodes:
        return
    [(kind, count)] = Counter(_kind(cause) for _, cause in faults).most_common(1)
    row, cause = next(fault for fault in faults if _kind(fault[1]) == kind)
    raise AbandonedStep(
        f"{len(faults)} of a rollout's {episodes} episodes failed, more than --max_failed_episodes {allowed_share:g} "
        f"allows. {count} failed like the one on {row}: {cause}.",
        # Ctrl-C also reaches the processes that environments have started.
        max(gather_objects(pending_signal())),
    )


def _kind(cause: str) -> str:
    return _DETAIL.sub("", cause, count=1)

"""Why a rank stopped, and which of several such reports is the cause."""

import contextlib
import json
import re
import signal
import sys
import time
import traceback
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Self

from swift_megatron.errors import SwiftMegatronError, printable

# How long a lost connection waits for the error that explains it.
GRACE_SECONDS = 3.0
# Gloo and NCCL raise plain RuntimeErrors, so only their wording tells these apart.
_TIMEOUT = re.compile(
    r"Timed out waiting \d+ms|Application timeout caused pair closure|collective operation timeout"
    r"|wait timeout after \d+ms|Timed out after \d+ seconds waiting for clients|failed to pass monitoredBarrier"
)
_PEER_LOST = re.compile(
    r"(gloo|nccl|c10d|tcpstore).*(Connection (closed|reset|refused)|Broken pipe|remote process exit|was aborted)"
    r"|Connection (closed|reset) by peer.*remote worker|Failed to recv, got 0 bytes",
    re.IGNORECASE | re.DOTALL,
)
_SIGNAL_HINTS = {
    signal.SIGKILL: " The system does that when memory runs out; `megatron check` estimates what a run needs.",
    signal.SIGABRT: " NCCL does that when a collective outlasts --ddp_timeout; its own message is then above.",
}


@dataclass(frozen=True)
class Failure:
    """`secondary` marks a rank that only lost a peer: the cause is elsewhere. A failure of no rank is the launch's."""

    rank: int | None
    exit_code: int
    message: str
    secondary: bool = False
    time: float = field(default_factory=time.time)

    @classmethod
    def from_exception(cls, rank: int, error: BaseException) -> Self:
        if isinstance(error, SwiftMegatronError):
            # A failed save or weight sync may itself be the echo of a lost peer.
            return cls(rank, error.exit_code, str(error), secondary=bool(_PEER_LOST.search(str(error))))
        if isinstance(error, KeyboardInterrupt):
            return cls(rank, 128 + signal.SIGINT, "Interrupted.")
        if isinstance(error, RuntimeError) and _TIMEOUT.search(str(error)):
            return cls(
                rank,
                1,
                "Another rank did not join a collective within --ddp_timeout. "
                "Look for a rank that is stuck, or raise --ddp_timeout (in seconds) if it is only slow.",
            )
        if isinstance(error, RuntimeError) and _PEER_LOST.search(str(error)):
            return cls(rank, 1, "Lost the connection to another rank; the cause is on that rank's node.", True)
        return cls(rank, 1, "".join(traceback.format_exception(error)).rstrip())

    @classmethod
    def from_exit(cls, rank: int, returncode: int) -> Self:
        """A rank that ended without saying why. A negative `returncode` is the signal that killed it."""
        if returncode >= 0:
            return cls(rank, returncode or 1, f"The process exited with status {returncode} before it had finished.")
        names = {member.value: member.name for member in signal.Signals}
        name = names.get(-returncode, f"signal {-returncode}")
        hint = next((text for number, text in _SIGNAL_HINTS.items() if number == -returncode), "")
        # torchrun sends SIGTERM to the survivors as soon as one rank dies.
        return cls(rank, 128 - returncode, f"Killed by {name}.{hint}", secondary=-returncode == signal.SIGTERM)

    @classmethod
    def before_the_start(cls, number: signal.Signals) -> Self:
        return cls(None, 128 + number, f"Stopped by {number.name} before the ranks had started.")

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        return cls(**json.loads(text))

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    def __str__(self) -> str:
        return f"error{'' if self.rank is None else f' on rank {self.rank}'}: {printable(self.message)}"


def show(failure: Failure) -> None:
    """Without a message, a rank has already said why."""
    if failure.message:
        with contextlib.suppress(OSError):
            print(failure, file=sys.stderr, flush=True)


def root_cause(failures: Iterable[Failure]) -> Failure:
    return min(failures, key=lambda failure: (failure.secondary, failure.time))

"""The temporary folder through which a node's ranks, its agent and its launcher tell each other how things stand."""

import contextlib
import json
import os
import signal
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from swift_megatron.launch.failures import Failure
from swift_megatron.utils.system import replacing


@dataclass(frozen=True)
class StatusDirectory:
    """Cleaners empty temporary folders during long runs, so what has been read is remembered."""

    folder: Path
    _pids: dict[int, int] = field(default_factory=dict)

    def post_command(self, command: list[str]) -> None:
        """The module and its arguments. Passed through torchrun, `$$` and `${local_rank}` in them would be expanded."""
        self._post("command", json.dumps(command))

    def post_started(self, rank: int) -> None:
        self._post(f"{rank}.pid", str(os.getpid()))

    def post_finished(self, rank: int) -> None:
        self._post(f"{rank}.finished", "")

    def post_failure(self, failure: Failure) -> None:
        self._post(f"{failure.rank}.failure", failure.to_json())

    def post_verdict(self, failure: Failure) -> None:
        self._post("verdict", failure.to_json())

    def command(self) -> list[str]:
        return list(json.loads((self.folder / "command").read_text()))

    def pids(self) -> dict[int, int]:
        with contextlib.suppress(FileNotFoundError):
            self._pids.update({int(path.stem): int(path.read_text()) for path in self.folder.glob("*.pid")})
        return dict(self._pids)

    def failures(self) -> list[Failure]:
        return [Failure.from_json(path.read_text()) for path in self.folder.glob("*.failure")]

    def verdict(self) -> Failure | None:
        path = self.folder / "verdict"
        return Failure.from_json(path.read_text()) if path.exists() else None

    def vanished(self) -> list[int]:
        """Ranks whose process ended before it had finished."""
        ended = [rank for rank, pid in self.pids().items() if not _is_alive(pid)]
        return [rank for rank in ended if not (self.folder / f"{rank}.finished").exists()]

    def kill_ranks(self) -> None:
        """Kill every rank and what it started. torchrun makes each rank the leader of a process group."""
        for pid in self.pids().values():
            descendants = []
            with contextlib.suppress(psutil.Error):
                descendants = psutil.Process(pid).children(recursive=True)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)
            for process in descendants:
                with contextlib.suppress(psutil.Error):
                    process.kill()

    def _post(self, name: str, text: str) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(self.folder / name) as draft:
            draft.write_text(text)


def _is_alive(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False

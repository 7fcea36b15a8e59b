"""Lends rank 0 the screen of the process that launched it, since ranks have no terminal and no standard input."""

import json
import os
import select
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from swift_megatron.errors import RunError
from swift_megatron.inference.screen import Screen
from swift_megatron.utils.background import in_background

_ADDRESS = "SWIFT_MEGATRON_SCREEN"
_POLL_SECONDS = 0.1
# The longest path of a Unix socket, less the names that are added to the temporary folder.
_MAX_FOLDER_BYTES = 64


def lend_screen(screen: Screen, launch: Callable[[], int]) -> int:
    """Serve rank 0's calls until `launch` returns. Should this process end first, the ranks are stopped."""
    parent = tempfile.gettempdir() if len(os.fsencode(tempfile.gettempdir())) <= _MAX_FOLDER_BYTES else "/tmp"
    # Only this user can enter the folder, and it is gone once rank 0 has connected.
    with tempfile.TemporaryDirectory(prefix="swift-megatron-", dir=parent) as folder, _socket() as listener:
        os.environ[_ADDRESS] = str(Path(folder, "screen"))
        listener.bind(os.environ[_ADDRESS])
        listener.listen(1)
        # Off the main thread, the launcher leaves Ctrl-C to the screen.
        status = in_background(launch)
        while not select.select([listener], [], [], _POLL_SECONDS)[0]:
            if status.done():
                return status.result()
        connection, _ = listener.accept()
    with connection, connection.makefile("rb") as calls:
        try:
            for call in calls:
                method, *arguments = json.loads(call)
                connection.sendall(_line(getattr(screen, method)(*arguments)))
        except (ConnectionError, json.JSONDecodeError):
            pass  # The launcher says why the rank has gone.
    return status.result()


class LentScreen:
    """Rank 0's end."""

    def __init__(self, address: str) -> None:
        self._connection = _socket()
        self._connection.connect(address)
        self._results = self._connection.makefile("rb")

    @classmethod
    def find(cls) -> "LentScreen | None":
        """None in a rank that the user's own torchrun or a scheduler has started."""
        return cls(os.environ[_ADDRESS]) if _ADDRESS in os.environ else None

    def is_typed(self) -> bool:
        return bool(self._call("is_typed"))

    def read(self, prompt: str) -> str | None:
        return self._call("read", prompt)

    def write(self, text: str) -> bool:
        return bool(self._call("write", text))

    def note(self, text: str) -> None:
        self._call("note", text)

    def _call(self, *call: str) -> Any:
        self._connection.sendall(_line(call))
        if not (result := self._results.readline()):
            raise RunError("The process that started the ranks has ended.")
        return json.loads(result)


def _socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX)


def _line(value: Any) -> bytes:
    return json.dumps(value).encode() + b"\n"

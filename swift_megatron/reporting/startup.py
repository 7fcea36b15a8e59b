"""Says what a starting run is waiting for. It imports nothing slow, since it speaks before the slow imports."""

import os

from swift_megatron.errors import printable


def waiting_for(activity: str) -> None:
    """One rank of each node speaks."""
    if os.environ.get("LOCAL_RANK", "0") == "0":
        print(printable(f"{activity} ..."), flush=True)

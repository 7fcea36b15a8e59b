"""NCCL refuses a group whose members run different releases of it, and each release of vLLM installs another."""

import os
import re
from importlib.metadata import distributions
from typing import Any

_WHEEL = re.compile(r"^nvidia[-_]nccl[-_]cu\d+==(\S+)", re.MULTILINE)
# Makes vLLM load another library than the wheel's.
_OVERRIDE = "VLLM_NCCL_SO_PATH"


def nccl_mismatch(url: str, server_info: dict[str, Any]) -> str | None:
    """The cause and remedy if the server's NCCL is known to differ from the trainer's."""
    if os.environ.get(_OVERRIDE) or (server_info.get("vllm_env") or {}).get(_OVERRIDE):
        return None
    theirs = set(_WHEEL.findall((server_info.get("system_env") or {}).get("pip_packages") or ""))
    ours = set(_WHEEL.findall(_installed_packages()))
    if not theirs or not ours or theirs & ours:
        return None
    return (
        f"{url} has NCCL {max(theirs)} and the trainer has {max(ours)}, which cannot join one group. "
        f"Install the same vLLM on both sides, or start the server with {_OVERRIDE} set to the trainer's libnccl.so.2."
    )


def _installed_packages() -> str:
    """In the form of `pip list --format=freeze`, in which a server reports its own."""
    return "\n".join(f"{package.name}=={package.version}" for package in distributions())

"""Starting a module on several ranks, and reporting how that went."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from types import FrameType
from typing import IO

from swift_megatron.cpu.allocator import allocator_environment
from swift_megatron.launch.cluster import Cluster
from swift_megatron.launch.failures import Failure, show
from swift_megatron.launch.status_directory import StatusDirectory
from swift_megatron.reporting.startup import waiting_for
from swift_megatron.utils.stop_signals import stop_signals


def launch(module: str, argv: list[str]) -> int:
    """Call `module.main(argv)` in every rank, under torchrun. Print the first real error; return the status."""
    cluster = Cluster.from_environment()
    others = f"{cluster.nnodes} {'tasks' if cluster.shares_output else 'nodes'}"
    meeting = f", and waiting for {others} at {cluster.master_addr}:{cluster.master_port}"
    if cluster.local_task == 0:
        waiting_for(f"Starting {cluster.nproc_per_node} rank(s) with torchrun{meeting * (cluster.nnodes > 1)}")
    log_level = os.environ.get("TORCH_CPP_LOG_LEVEL", "WARNING")
    environment = os.environ | cluster.environment() | allocator_environment()
    with tempfile.TemporaryDirectory(prefix="swift-megatron-", ignore_cleanup_errors=True) as folder:
        status_directory = StatusDirectory(Path(folder))
        status_directory.post_command([module, *argv])
        agent = subprocess.Popen(
            [sys.executable, "-m", "swift_megatron.launch.agent", folder, json.dumps(asdict(cluster)), log_level],
            stdin=subprocess.PIPE,
            bufsize=0,
            env=environment | {"TORCH_CPP_LOG_LEVEL": "ERROR"},
            # Out of the terminal's reach, so that a Ctrl-C arrives once, through the pipe.
            start_new_session=True,
        )
        assert agent.stdin is not None
        with agent, _passing_signals_to(agent.stdin):
            returncode = agent.wait()
        failure = status_directory.verdict()
        if -returncode in stop_signals():
            # A scheduler's signal reached the agent while it was still importing torch.
            failure = Failure.before_the_start(signal.Signals(-returncode))
        elif returncode:
            status_directory.kill_ranks()
            failure = Failure(None, 1, f"The process that runs torchrun ended with status {returncode}.")
    if failure is None:
        return 0
    show(failure)
    return failure.exit_code


@contextlib.contextmanager
def _passing_signals_to(agent: IO[bytes]) -> Iterator[None]:
    """The first stop signal is passed on. A Ctrl-C after that is passed on as SIGKILL."""
    passed_on = False

    def handle(number: int, _: FrameType | None) -> None:
        nonlocal passed_on
        if not passed_on or number == signal.SIGINT:
            with contextlib.suppress(BrokenPipeError):
                agent.write(bytes([signal.SIGKILL if passed_on else number]))
        passed_on = True

    earlier = {number: signal.signal(number, handle) for number in stop_signals()}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)

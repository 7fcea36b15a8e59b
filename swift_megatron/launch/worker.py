"""What each rank runs: `python -m swift_megatron.launch.worker <status directory> <agent pid>`."""

import importlib
import os
import signal
import sys
import threading
import time
from pathlib import Path

from swift_megatron.cpu.allocator import claim_process
from swift_megatron.launch.cluster import take_place_on_node
from swift_megatron.launch.failures import Failure
from swift_megatron.launch.status_directory import StatusDirectory
from swift_megatron.reporting.streams import lasting_output


def run_rank(status_directory: StatusDirectory, agent: int) -> None:
    """Call the launched module's `main(argv)` and post the outcome instead of printing it."""
    claim_process()
    rank = int(os.environ["RANK"])
    threading.Thread(target=_end_with, args=(agent,), daemon=True).start()
    try:
        status_directory.post_started(rank)
        take_place_on_node()
        module, *argv = status_directory.command()
        with lasting_output():
            status = importlib.import_module(module).main(argv)
        # A module that returns a status has already said why.
        failure = Failure(rank, status, "") if status else None
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            failure = Failure.from_exit(rank, stop.code % 256) if stop.code else None
        else:
            failure = Failure(rank, 1, str(stop.code))
    except BaseException as error:
        failure = Failure.from_exception(rank, error)
    if failure is None:
        status_directory.post_finished(rank)
        return
    status_directory.post_failure(failure)
    # Exiting would break the peers' collectives and bury this error under theirs. The agent ends all ranks at once.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Event().wait()


def _end_with(agent: int) -> None:
    """The last resort, for an agent that was killed together with the launcher."""
    while os.getppid() == agent:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    run_rank(StatusDirectory(Path(sys.argv[1])), int(sys.argv[2]))

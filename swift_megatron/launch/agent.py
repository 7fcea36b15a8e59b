"""The process between a launcher and its ranks: torchrun in one thread, and a supervisor in the other.

torchrun alone would kill a saving rank 30 seconds after SIGTERM, wait as long for a stuck one after a failure, and
leave the other nodes running. Off the main thread it installs no signal handlers, so those decisions are made here.

Standard input is a pipe from the launcher. A byte on it is a signal to pass on; its end means the launcher died.
"""

import contextlib
import json
import logging
import os
import select
import shutil
import signal
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import psutil
from torch.distributed import DistError
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from swift_megatron.launch.cluster import Cluster
from swift_megatron.launch.failures import GRACE_SECONDS, Failure, root_cause, show
from swift_megatron.launch.nodes import OtherNodes, meeting_failure
from swift_megatron.launch.status_directory import StatusDirectory
from swift_megatron.utils.stop_signals import stop_signals

_POLL_SECONDS = 0.1


class Torchrun(threading.Thread):
    """Runs torchrun. Once it has ended, `exits` holds each failed rank's status and `failure` torchrun's own."""

    def __init__(self, status_directory: StatusDirectory, cluster: Cluster) -> None:
        super().__init__(daemon=True)
        self.cluster = cluster
        self.arguments = [
            f"--nproc-per-node={cluster.nproc_per_node}",
            f"--nnodes={cluster.nnodes}",
            f"--node-rank={cluster.node_rank}",
            f"--master-addr={cluster.master_addr}",
            f"--master-port={cluster.master_port}",
            f"--log-dir={status_directory.folder / 'torchrun'}",
            *("--module", "swift_megatron.launch.worker", str(status_directory.folder), str(os.getpid())),
        ]
        self.exits: dict[int, int] = {}
        self.failure: Failure | None = None

    def run(self) -> None:
        try:
            torchrun.run(torchrun.parse_args(self.arguments))
        except ChildFailedError as error:
            self.exits = {rank: failure.exitcode for rank, failure in error.failures.items()}
        except Exception as error:
            if isinstance(error, DistError) or "EADDRINUSE" in str(error):
                self.failure = meeting_failure(self.cluster, error)
            else:
                self.failure = Failure(None, 1, f"torchrun could not start the ranks: {error!r}")


class Supervisor:
    def __init__(self, status_directory: StatusDirectory, cluster: Cluster, launcher_pipe: int) -> None:
        self.status_directory = status_directory
        self.cluster = cluster
        self.launcher_pipe = launcher_pipe
        self.torchrun = Torchrun(status_directory, cluster)
        self.other_nodes = OtherNodes(cluster)
        self.orphaned = False
        self.stop_signal = 0

    def run(self) -> Failure | None:
        """Run the ranks to their end, and return the failure that ended them early, if any."""
        self.torchrun.start()
        failure = self._watch()
        if failure and self.status_directory.pids():
            if self.cluster.shares_output:
                failure = replace(self.other_nodes.agree(failure, show), message="")
            else:
                failure = self.other_nodes.agree(failure)
            self.other_nodes.wait_until_informed()
        self._kill_ranks()
        return failure

    def _watch(self) -> Failure | None:
        suspicious_since: float | None = None
        while self.torchrun.is_alive():
            if stopped := self._obey_launcher():
                return stopped
            if vanished := self.status_directory.vanished():
                return self._explain(vanished)
            failures = self.status_directory.failures()
            if self.status_directory.pids():
                failures += self.other_nodes.failures()
            if failures:
                suspicious_since = suspicious_since or time.monotonic()
                cause = root_cause(failures)
                if not cause.secondary or time.monotonic() - suspicious_since > GRACE_SECONDS:
                    return cause
        return self._explain(list(self.torchrun.exits)) if self.torchrun.exits else self.torchrun.failure

    def _obey_launcher(self) -> Failure | None:
        if not select.select([self.launcher_pipe], [], [], _POLL_SECONDS)[0]:
            return None
        message = os.read(self.launcher_pipe, 1)
        self.orphaned = not message
        if self.orphaned:
            return Failure(None, 128 + signal.SIGKILL, f"The command was killed on node {self.cluster.node_rank}.")
        if message[0] == signal.SIGKILL:
            return Failure(None, 128 + signal.SIGINT, "Stopped at once, without saving.")
        number, pids = signal.Signals(message[0]), self.status_directory.pids()
        if len(pids) < self.cluster.nproc_per_node:
            return Failure.before_the_start(number)
        self.stop_signal = number
        for pid in pids.values():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
        return None

    def _explain(self, vanished: list[int]) -> Failure:
        """Only torchrun, their parent, knows how ranks ended, and it tells once all of them have."""
        reported = self.status_directory.failures()
        self._kill_ranks()
        self.torchrun.join(GRACE_SECONDS)
        exits = [Failure.from_exit(rank, self.torchrun.exits.get(rank, 0)) for rank in vanished]
        cause = root_cause([failure for failure in reported if not failure.secondary] + exits)
        # A scheduler signals the ranks too, so they may be gone before the launcher's word has been read.
        self._obey_launcher()
        if cause in exits and self.stop_signal and cause.exit_code == 128 + self.stop_signal:
            name = signal.Signals(self.stop_signal).name
            return Failure(None, cause.exit_code, f"Stopped by {name} while there was nothing to save.")
        return cause

    def _kill_ranks(self) -> None:
        self.status_directory.kill_ranks()
        # A rank that has not posted its pid yet is known only as a child.
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()


def main() -> None:
    status_directory, cluster = StatusDirectory(Path(sys.argv[1])), Cluster(**json.loads(sys.argv[2]))
    launcher = os.getppid()
    # The ranks inherit standard input, and must not read the launcher's messages from it.
    launcher_pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # torch has read the level that keeps this process quiet; the ranks get the user's.
    os.environ["TORCH_CPP_LOG_LEVEL"] = sys.argv[3]
    logging.disable()
    # A scheduler may signal every process of the job. A handler, unlike SIG_IGN, is not inherited by the ranks.
    for number in stop_signals():
        signal.signal(number, lambda *_: None)
    supervisor = Supervisor(status_directory, cluster, launcher_pipe)
    failure = supervisor.run()
    if supervisor.orphaned or os.getppid() != launcher:
        # torchrun writes into the folder as it notices the ranks' end.
        supervisor.torchrun.join(GRACE_SECONDS)
        shutil.rmtree(status_directory.folder, ignore_errors=True)
    elif failure:
        status_directory.post_verdict(failure)
    # torchrun's thread may be blocked inside a rendezvous, where an orderly shutdown would abort.
    os._exit(0)


if __name__ == "__main__":
    main()

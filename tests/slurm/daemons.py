"""A real Slurm of two nodes on this machine, in one folder, on free ports of the loopback address."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
PROGRAMS = ("munged", "slurmctld", "slurmd", "srun", "sbatch", "scontrol")
# The first name is the master's address in a step on both, so it has to be one.
NODES = ("127.0.0.1", "second")
# A limit for a test that has failed. No test waits for it.
PATIENCE = 500

_CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0
MessageTimeout=60
KillWait=300
ReturnToService=2
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName={nodes[0]} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2 Gres=gpu:2
NodeName={nodes[1]} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2 Gres=gpu:2
PartitionName=low Nodes=ALL PriorityTier=1 Default=YES
PartitionName=gentle Nodes=ALL PriorityTier=1 GraceTime=300
PartitionName=high Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


def is_installed():
    return all(shutil.which(program, path=PATH) for program in PROGRAMS)


class Slurm:
    def __init__(self, folder):
        self.folder = folder
        self.daemons = []
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("SLURM")}
        self.environment |= {"PATH": PATH, "SLURM_CONF": str(folder / "slurm.conf"), "OMP_NUM_THREADS": "1"}

    def start(self):
        folder = self.folder
        with contextlib.ExitStack() as probes:
            ports = [probes.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(3)]
        host = socket.gethostname().partition(".")[0]
        config = _CONFIG.format(folder=folder, host=host, user=getpass.getuser(), ports=ports, nodes=NODES)
        (folder / "slurm.conf").write_text(config)
        # Slurm only wants a device file for each GPU that it hands out.
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        (folder / "plugstack.conf").touch()
        (folder / "munge.key-file").touch(0o600)
        (folder / "munge.key-file").write_bytes(os.urandom(128))
        files = [f"--{kind}={folder}/munge.{kind}" for kind in ("socket", "key-file", "pid-file", "seed-file")]
        # munged wants every folder above its socket open to all users, and pytest's are private.
        self._start_daemon("munged", "--foreground", "--force", *files)
        self.wait_until((folder / "munge.socket").exists)
        self._start_daemon("slurmctld", "-D")
        for node in NODES:
            self._start_daemon("slurmd", "-D", "-N", node)
        self.wait_until(self.is_idle)

    def stop(self):
        """Slurm's step daemons leave the process tree, so the jobs go first."""
        try:
            if len(self.daemons) > 1 and all(daemon.poll() is None for daemon in self.daemons):
                self.cancel_jobs()
        finally:
            for daemon in reversed(self.daemons):
                daemon.kill()
                daemon.wait()

    def cancel_jobs(self):
        if jobs := self.output("squeue", "--noheader", "--format=%i").split():
            self.run("scancel", "--signal=KILL", "--full", *jobs)
            self.run("scancel", *jobs)
        self.wait_until(self.is_idle)

    def is_idle(self):
        return set(self.run("sinfo", "--noheader", "--Node", "--format=%t").stdout.split()) == {"idle"}

    def run(self, *command, **variables):
        environment = self.environment | {name: str(value) for name, value in variables.items()}
        words = list(map(str, command))
        return subprocess.run(
            words, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=PATIENCE
        )

    def output(self, *command, **variables):
        result = self.run(*command, **variables)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def submit(self, *arguments, **variables):
        return self.output("sbatch", "--parsable", *arguments, **variables).strip()

    def describe(self, job):
        words = self.output("scontrol", "--oneliner", "show", "job", job).split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            ended = [daemon.args[0] for daemon in self.daemons if daemon.poll() is not None]
            assert not ended and time.monotonic() < deadline, (self.folder / "daemons.log").read_text()[-4000:]
            time.sleep(0.2)

    def _start_daemon(self, *command):
        with (self.folder / "daemons.log").open("ab") as log:
            self.daemons.append(subprocess.Popen(command, env=self.environment, stdout=log, stderr=log))

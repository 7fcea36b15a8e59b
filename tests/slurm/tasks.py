"""A script with a stand-in for the run inside `train()`: `python -m tests.slurm.tasks succeed|fail|stop`."""

import os
import sys
import threading

from swift_megatron.errors import RunError
from swift_megatron.launch.script_tasks import as_rank

with as_rank(600):
    assert os.environ["WORLD_SIZE"] == "2"
    if sys.argv[1] == "stop":
        stopped = RunError("Stopped by SIGUSR1.")
        stopped.exit_code = 138
        raise stopped
    if sys.argv[1] == "fail":
        if os.environ["RANK"] == "0":
            raise ZeroDivisionError("the real bug")
        # As in NCCL's collectives, nothing tells this task.
        threading.Event().wait()

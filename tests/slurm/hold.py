"""A plugin that holds the n-th start of a job in its (n + 1)-th step until a signal comes. $HOLD is a folder."""

import os
import time
from pathlib import Path

from swift_megatron.parallel.stop_requests import pending_signal
from swift_megatron.trainers.base import BaseMegatronTrainer

_train_step = BaseMegatronTrainer.train_step


def _held(trainer):
    restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    if trainer.step == restarts < int(os.environ["HELD_STARTS"]):
        Path(os.environ["HOLD"], f"held{restarts}.{os.environ['RANK']}").touch()
        while not pending_signal():
            time.sleep(0.02)
    return _train_step(trainer)


BaseMegatronTrainer.train_step = _held

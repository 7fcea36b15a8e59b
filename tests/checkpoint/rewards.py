"""Rewards for whole runs. Those that go wrong do so from the third step on."""

import os
import signal
import sys
import threading

from swift_megatron import register_reward
from tests.support.rewards import low_ids


def exits(trainer_state, **keywords):
    return sys.exit() if trainer_state.global_step == 2 else low_ids(**keywords)


def hangs(trainer_state, **keywords):
    """On the last rank, while HANG is set. If that names a signal, the rank gets it."""
    is_last = int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1
    if trainer_state.global_step == 2 and is_last and (how := os.environ.get("HANG")):
        if how.startswith("SIG"):
            os.kill(os.getpid(), signal.Signals[how])
        threading.Event().wait()
    return low_ids(**keywords)


def loses_its_child_to_ctrl_c(trainer_state, **keywords):
    if trainer_state.global_step == 2:
        os.kill(os.getpid(), signal.SIGINT)
        raise ChildProcessError("the grader was interrupted")
    return low_ids(**keywords)


def gives_up(trainer_state, completions, **keywords):
    return [None] * len(completions) if trainer_state.global_step >= 2 else low_ids(**keywords)


def never(completions, **_):
    return [float("nan")] * len(completions)


def chatty(completion_ids, log_metric, log_extra, **_):
    for ids in completion_ids:
        log_metric("tokens", len(ids))
    log_metric("step", -1)
    log_extra("tokens", map(len, completion_ids))
    return low_ids(completion_ids)


def starts_with_think(completions, **_):
    return [text[-1]["content"].startswith("<think>") for text in completions]


class StartsWithThink:
    def __call__(self, completions, **_):
        return [text.startswith("<think>") for text in completions]


register_reward("opened", StartsWithThink)

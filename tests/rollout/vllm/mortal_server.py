"""A mock server that samples from its weights, token by token, and that can die, hang and restart."""

import threading
import time

import numpy as np

from tests.rollout.vllm.mock_server import HANG_UP, STALL, MockServer, choice

START_UP_BIAS = 99.0


def sampled_ids(seed, count, bias):
    return np.random.default_rng([seed, int(bias)]).integers(10, 50, count).tolist()


class MortalServer(MockServer):
    """Ids follow from the seed and the weights. Each log-prob is minus the bias, and so tells the weights behind it.

    Attributes:
        fates: By the number of a call, what happens on it: ("dies" or "hangs", seconds until it is back or None).
        tokens_before_waiting: A request then waits for a pause, which aborts it. None lets it finish.
    """

    def __init__(self, release="0.36"):
        super().__init__(release)
        self.fates, self.struck = {}, []
        self.tokens_before_waiting = None
        self.waiting = threading.Semaphore(0)
        self._lock, self._count, self._life = threading.RLock(), 0, 0
        self._away, self._back_at = None, None
        self._pause = threading.Event()

    def strike(self, fate, seconds=None):
        with self._lock:
            self.struck.append(fate)
            self._away, self._back_at = fate, None if seconds is None else time.monotonic() + seconds
            if fate == "dies":
                self._life += 1
                self.weights, self.version, self.paused, self.init_info = None, "default", False, None

    def in_calls(self, number, fate, seconds=None):
        self.fates[self._count + number] = fate, seconds

    def reply(self, path, body):
        with self._lock:
            self._count += 1
            if self._count in self.fates:
                self.strike(*self.fates[self._count])
            if self._away == "hangs" and self._back_at:
                # As a process that was stopped, it then carries out even the calls that were given up.
                time.sleep(max(0, self._back_at - time.monotonic()))
            elif self._away and (self._back_at is None or time.monotonic() < self._back_at):
                return HANG_UP if self._away == "dies" else STALL
            self._away, life = None, self._life
            if path == "/pause":
                self._pause.set()
                self._pause = threading.Event()
            if path != "/v1/completions":
                return super().reply(path, body)
            bias = START_UP_BIAS if self.weights is None else float(self.weights["bias"].flatten()[0])
            pause, most = self._pause, 0 if self.paused else self.tokens_before_waiting
        count, reason = body["max_tokens"], "length"
        if most is not None and most < count:
            self.waiting.release()
            pause.wait(30)
            count, reason = most, "abort"
        answers = [sampled_ids(body["seed"] + index, count, bias) for index in range(body["n"])]
        choices = [choice(ids, [-bias] * count, n) | {"finish_reason": reason} for n, ids in enumerate(answers)]
        return (200, {"choices": choices}) if life == self._life else HANG_UP

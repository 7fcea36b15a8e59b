"""A deterministic environment, in ms-swift's style, that takes a random time to answer."""

import asyncio
import itertools
import os
import random
from pathlib import Path

from swift.rollout.gym_env import Env, envs

_episodes = itertools.count()


class Guessing(Env):
    async def reset(self, request):
        if next(_episodes) == 2 * 8 and (mark := os.environ.get("HANG_IN_THIRD_ROLLOUT")):
            Path(mark).touch()
            await asyncio.Future()
        return request.messages[-1]["content"], {}, "Guess."

    async def step(self, messages):
        await asyncio.sleep(random.SystemRandom().random() / 20)
        score = sum(messages[-1]["content"].encode()) % 7
        return f"{score}", float(score), score == 0, {}

    async def close(self):
        pass


envs["guessing"] = Guessing

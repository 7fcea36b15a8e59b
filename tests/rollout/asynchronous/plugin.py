"""Rewards and an environment that take a random time. Environment variables steer them, so that flags stay alike."""

import asyncio
import json
import os
import random
import signal
import time

import torch
from swift.rollout.gym_env import Env, envs

_random = random.SystemRandom()


def delayed(completion_ids, prompts, trainer_state, **_):
    """It has torch's noise in it, and depends on the step that it is told."""
    time.sleep(_random.random() / 20)
    if path := os.environ.get("REWARD_CALLS"):
        with open(path, "a") as calls:
            print(json.dumps([trainer_state.global_step, len(completion_ids)]), file=calls)
    step, _, fault = os.environ.get("REWARD_FAULT", "").partition(" ")
    if step == str(trainer_state.global_step):
        if fault == "raise":
            raise KeyError("no grader here")
        if fault == "sigterm":
            os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(60)
    noise = (
        torch.rand(len(completion_ids)).tolist() if os.environ.get("REWARD_NOISE", "1") == "1" else [0] * len(prompts)
    )
    return [sum(ids) % (7 + trainer_state.global_step) + each for ids, each in zip(completion_ids, noise, strict=True)]


def often_flat(completion_ids, prompts, **_):
    time.sleep(_random.random() / 20)
    return [float(sum(ids) * (len(str(prompt)) % 3 > 0)) for ids, prompt in zip(completion_ids, prompts, strict=True)]


class Slow(Env):
    async def reset(self, request):
        return request.messages[-1]["content"], {}, "Guess."

    async def step(self, messages):
        await asyncio.sleep(_random.random() / 5)
        score = sum(messages[-1]["content"].encode()) % 7
        return f"{score}", float(score), score == 0, {}

    async def close(self):
        pass


envs["slow"] = Slow

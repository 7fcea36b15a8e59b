"""Weights, requests and configs for the vLLM tests."""

import asyncio
import socket

import numpy as np
from safetensors.torch import save_file

from swift_megatron.config import TrainConfig
from swift_megatron.rollout.engines.interface import Request, SamplingParams
from swift_megatron.types import TurnRequest
from swift_megatron.utils.background import in_background

PARAMS = SamplingParams(max_tokens=3, eos_ids=(2, 9), vocab_size=50)


class ModuleWeights:
    """The `PolicyWeights` of an unsharded module."""

    def __init__(self, module):
        self.module = module
        self.streams_finished = 0

    def describe(self):
        return [(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in self.module.state_dict().items()]

    def stream(self):
        yield from self.module.state_dict().items()
        self.streams_finished += 1

    def save(self, folder):
        save_file(dict(self.stream()), folder / "model.safetensors")


class IdleTrainer:
    """A `TrainerMemory` that holds nothing, and notes what it is asked."""

    def __init__(self, activations=0):
        self.activations, self.calls = activations, []

    @property
    def is_offloaded(self):
        return self.calls[-1:] == ["offload all"]

    def offload(self, *, keep_policy):
        self.calls.append("offload all but the policy" if keep_policy else "offload all")

    def restore(self):
        self.calls.append("restore")

    def growth_bytes(self, *, while_training):
        return self.activations * while_training


def request(prompt, count=1, seed=0):
    return Request(np.array(prompt, np.int32), count, seed)


def turn(prompt, max_tokens=3, episode=0, group=0, seed=0):
    return TurnRequest(episode, group, np.array(prompt, np.int32), max_tokens, seed)


def play(sampler, episodes, params=PARAMS):
    """One rollout, in which `episodes(engine)` runs on a loop of its own. Returns what that returns."""
    engine, loop = sampler.engine(params), asyncio.new_event_loop()
    in_background(loop.run_forever)
    playing = asyncio.run_coroutine_threadsafe(episodes(engine), loop)
    try:
        engine.serve(playing)
        return playing.result()
    finally:
        asyncio.run_coroutine_threadsafe(_cancel_others(), loop).result()
        loop.call_soon_threadsafe(loop.stop)


async def _cancel_others():
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)


def all_at_once(*turns):
    async def episodes(engine):
        return await asyncio.gather(*map(engine.generate, turns))

    return episodes


def vllm_config(**flags):
    return TrainConfig(
        task="grpo", model="org/model", dataset=["a.jsonl"], reward_funcs=["format"], use_vllm=True, **flags
    )


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]

"""Episodes on token ids that the built-in engine's tests play on ranks."""

import asyncio
import contextlib
import dataclasses
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from swift_megatron.engine.pipeline import evaluating
from swift_megatron.ops.recurrent import fla_rule
from swift_megatron.rollout.engines.built_in import scheduler, shapes, turn_prefill
from swift_megatron.rollout.engines.built_in.attention import DecodeAttention
from swift_megatron.rollout.engines.built_in.sampler import BuiltInSampler
from swift_megatron.rollout.engines.interface import Request
from swift_megatron.types import TurnRequest
from swift_megatron.utils.background import in_background
from tests.ops.recurrent import fla_stand_in
from tests.ops.recurrent.oracle import delta_rule
from tests.rollout.built_in.built_in_ranks import load_model
from tests.support.training import start_trainer

SYSTEM = np.random.default_rng(0).integers(0, 40, 13, dtype=np.int32)
GROUPS, MEMBERS, TURNS = 3, 2, 3


class Rollout(NamedTuple):
    """`turns` maps (episode, turn, call) to a request and its output; `prefilled` counts tokens."""

    turns: dict
    prefilled: int


def appended(prompt, answer, observation, rng):
    return np.concatenate([prompt, answer, observation])


def without_reasoning(prompt, answer, observation, rng):
    return np.concatenate([prompt[:-2], answer[len(answer) // 2 :], observation])


def anywhere(prompt, answer, observation, rng):
    text = np.concatenate([prompt, answer])
    return np.concatenate([text[: rng.integers(len(text))], observation[: rng.integers(1, 4)]])


def first_prompt(group):
    return np.concatenate([SYSTEM, np.full(1 + 2 * group, 40 + group, np.int32)])


async def play(engine, episode, history, turns, barrier=None):
    """With history rewritten `anywhere`, each turn is two calls side by side."""
    rng, group = np.random.default_rng(episode), episode // MEMBERS
    prompt = first_prompt(group)
    for turn in range(TURNS):
        prompts = [prompt, prompt[:-1] if turn else prompt[:1]] if history is anywhere else [prompt]
        requests = [
            TurnRequest(episode, group, each, int(rng.integers(1, 11)), int(rng.integers(999))) for each in prompts
        ]
        outputs = await asyncio.gather(*map(engine.generate, requests))
        turns |= {(episode, turn, call): pair for call, pair in enumerate(zip(requests, outputs, strict=True))}
        prompt = history(prompt, outputs[0].tokens, rng.integers(0, 40, 11, dtype=np.int32), rng)
        prompt = prompt if len(prompt) > 1 else np.tile(prompt, 2)
        if barrier:
            await barrier.wait()
    engine.release(episode)


def serve(engine, *episodes):
    """The episodes react to each step before the next one, so that the threads' timing decides nothing."""

    async def together():
        await asyncio.gather(*episodes)

    async def react():
        for _ in range(50):
            await asyncio.sleep(0)

    def take_after_reactions(*args, take=engine._take, **kwargs):
        asyncio.run_coroutine_threadsafe(react(), loop).result()
        return take(*args, **kwargs)

    loop = asyncio.new_event_loop()
    in_background(loop.run_forever)
    done = asyncio.run_coroutine_threadsafe(together(), loop)
    with mock.patch.object(engine, "_take", take_after_reactions):
        engine.serve(done)
    loop.call_soon_threadsafe(loop.stop)
    done.result()


@contextlib.contextmanager
def passes_of(model):
    """Gives a list of (whether it decodes, its tokens) for each pass that runs in Python."""
    passes = []

    def note(_, inputs):
        passes.append((isinstance(inputs[1], DecodeAttention), len(inputs[0])))

    with model.chunks[0].register_forward_pre_hook(note):
        yield passes


def play_rollouts(config, jobs):
    """A `Rollout` for each (history, params, max_sequences). Jobs with the same last number share a sampler."""
    model, samplers, results = load_model(config), {}, []
    topology = model.topology
    groups = range(GROUPS)[topology.dp.rank() :: topology.dp.size()] if topology.is_replica_leader else ()
    # Sizes at which these short episodes make the caches grow, and need several prefills.
    with (
        mock.patch.multiple(shapes, FEWEST_ROWS=2, SHORTEST_LENGTH=16),
        mock.patch.object(scheduler, "PREFILL_TOKENS", 24),
        mock.patch.object(turn_prefill, "_MASKED_QUERIES", 7),
    ):
        for history, params, limit in jobs:
            engine, turns = samplers.setdefault(limit, BuiltInSampler(model, limit)).engine(params), {}
            episodes = [group * MEMBERS + member for group in groups for member in range(MEMBERS)]
            # The oldest episode goes first, so a small cache evicts only if each waits for the others' turns.
            barrier = asyncio.Barrier(len(episodes)) if episodes and limit <= 2 else None
            with passes_of(model) as passes:
                serve(engine, *(play(engine, episode, history, turns, barrier) for episode in episodes))
            prefilled = sum(tokens for decodes, tokens in passes if not decodes)
            results.append(Rollout(turns, prefilled))
    for sampler in samplers.values():
        sampler.close()
    return results


def float32_kernel(q, k, v, g, beta, *, initial_state, cu_seqlens_cpu, **_):
    q, k = (each.repeat_interleave(v.shape[2] // k.shape[2], 2) for each in (q, k))
    operands = (each[0].split(cu_seqlens_cpu.diff().tolist()) for each in (q, k, v, g, beta))
    outputs, finals = zip(*(delta_rule(*each) for each in zip(*operands, initial_state, strict=True)), strict=True)
    return torch.cat(outputs)[None], torch.stack(finals)


def play_with_the_recurrent_kernel(config, jobs):
    """In float32, which the real kernel is never given, so that rounding cannot hide a wrong starting state."""
    with fla_stand_in.installed() as kernel, mock.patch.object(fla_rule, "takes", return_value=True):
        kernel.side_effect = float32_kernel
        results = play_rollouts(config, jobs)
    assert any(call.kwargs["initial_state"].any() for call in kernel.call_args_list)
    return results


def as_single_turns(sampler, turns, params):
    groups = sampler.generate([Request(each.prompt, 1, each.seed, each.max_tokens) for each in turns], params)
    return [output for (output,) in groups]


def sample_single_turns(config, jobs):
    sampler = BuiltInSampler(load_model(config), 64)
    return [as_single_turns(sampler, turns, params) for turns, params in jobs]


def order_of_events(config, params):
    """One episode waits on its tool, one decodes a long turn, and one gives up a longer turn, while a fourth plays."""
    model, events = load_model(config), []
    engine = BuiltInSampler(model, 4).engine(dataclasses.replace(params, eos_ids=()))

    def turn(episode, max_tokens):
        return engine.generate(TurnRequest(episode, 0, first_prompt(0), max_tokens, episode))

    async def long_turn():
        await turn(0, 160)
        events.append("long turn")

    async def slow_tool(answered):
        await turn(1, 2)
        await answered.wait()
        await turn(1, 2)
        events.append("slow tool")

    async def episodes():
        answered = asyncio.Event()
        others = asyncio.gather(long_turn(), slow_tool(answered))
        given_up = asyncio.ensure_future(turn(2, 100_000))
        for _ in range(3):
            await turn(3, 2)
        events.append("quick")
        given_up.cancel()
        answered.set()
        await others

    with passes_of(model) as passes:
        serve(engine, *([episodes()] if dist.get_rank() == 0 else []))
    return events, [tokens for decodes, tokens in passes if decodes]


def play_while_training(config, params):
    """After each step: an episode's log-probs, those of its prompts as single turns, and the eager decode steps."""
    trainer, steps = start_trainer(config), []
    model = trainer.policy.model
    with contextlib.closing(BuiltInSampler(model, 4)) as kept, contextlib.closing(BuiltInSampler(model, 4)) as plain:
        while trainer.step < trainer.total_steps:
            trainer.train_step()
            trainer.policy.sync_params()
            engine, turns = kept.engine(params), {}
            with evaluating(trainer.policy.chunks):
                with passes_of(model) as passes:
                    serve(engine, play(engine, 0, appended, turns))
                requests, outputs = zip(*turns.values(), strict=True)
                both = outputs, as_single_turns(plain, requests, params)
            logprobs = [np.concatenate([output.logprobs for output in each]) for each in both]
            steps.append((*logprobs, sum(decodes for decodes, _ in passes)))
    return steps

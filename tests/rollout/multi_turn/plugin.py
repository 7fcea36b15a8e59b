"""The plugin of these tests, and a player that any model can play with, whatever it says."""

import asyncio
import contextlib
import os
import signal
import threading
import time
from pathlib import Path

from swift_megatron.envs.limits import LimitReached
from swift_megatron.envs.player import Outcome, Player

A_WHILE = 12


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: One.
        b: The other.
    """
    return a + b


def id_sum(completion_ids, **_):
    return [float(sum(ids) % 11) for ids in completion_ids]


def babble(prompt, rng):
    return "".join(rng.choice(list("abcdef"), rng.integers(1, 7)))


class Interview(Player):
    """Takes 2 to 4 turns. An odd episode forgets its first answer before the third, and so forks.

    Args:
        failing: The episodes of each rollout that raise after a turn.
        unmasked: Those that train no token.
        hook: The name of a function here, which each episode calls after its first turn.
        folder: Where each episode leaves a file until it is closed.
    """

    def __init__(self, failing=(), unmasked=(), hook=None, folder=None, forgets=True):
        self.failing, self.unmasked, self.hook, self.folder, self.forgets = failing, unmasked, hook, folder, forgets

    async def play(self, session):
        messages = session.prompt_messages()
        if self.folder:
            (mark := Path(self.folder, f"open{session.episode}")).touch()
            session.on_close(lambda: mark.rename(mark.with_name(f"closed{session.episode}")))
        with contextlib.suppress(LimitReached):
            for turn in range(2 + session.episode % 3):
                if self.forgets and turn == 2 and session.episode % 2:
                    messages[1] = {"role": "assistant", "content": "forgotten"}
                generation = await session.generate(messages)
                generation.trained[:] = session.episode not in self.unmasked
                messages += [generation.reply.message, {"role": "user", "content": f"And {turn}?"}]
                session.tool_calls += 2
                session.tool_failures += turn == 0
                if session.episode in self.failing:
                    await session.call(look_up, session.episode)
                if self.hook and turn == 0:
                    await session.call(globals()[self.hook], session.episode)
        return Outcome(messages, 1)


def play_with(player, trainer):
    trainer.rollouts.runner.player = player


def look_up(episode):
    return {}[f"key {episode}"]


def hang(episode):
    threading.Event().wait()


def take_a_while(episode):
    time.sleep(A_WHILE)


async def block_the_loop(episode):
    threading.Event().wait()


async def sigterm_then_hang(episode):
    if episode == 7:
        asyncio.get_running_loop().call_later(1.5, os.kill, os.getpid(), signal.SIGTERM)
    await asyncio.Future()

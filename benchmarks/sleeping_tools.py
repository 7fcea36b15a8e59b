"""A plugin whose episodes call a tool that sleeps, and then answer. Turns are scripted, so that they cost no time."""

import asyncio
import time
from typing import Any

from swift_megatron import MegatronGRPOTrainer, register_trainer
from tests.support.scripted_sampler import call_text, follow_script

SECONDS = 1.0


def wait_sync() -> str:
    """Wait a while."""
    time.sleep(SECONDS)
    return "Slept."


async def wait_async() -> str:
    """Wait a while."""
    await asyncio.sleep(SECONDS)
    return "Slept."


def slept(completions: list[Any], **_: Any) -> list[float]:
    return [float("Slept." in str(each)) for each in completions]


def script(prompt: str, _: object = None) -> str:
    return "Done." if "Slept." in prompt else call_text("wait_sync" if "wait_sync" in prompt else "wait_async")


class ScriptedTrainer(MegatronGRPOTrainer):
    def load_models(self) -> None:
        super().load_models()
        follow_script(script, self)


register_trainer("grpo", ScriptedTrainer)

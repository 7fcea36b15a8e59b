"""One plugin of each style. Whatever is called or closed is noted in the file that $CALLS names."""

import asyncio
import os
import time
from pathlib import Path


def note(text):
    with Path(os.environ["CALLS"]).open("a") as file:
        file.write(f"{text}\n")


def add(a: int, b: int) -> str:
    """Add.

    Args:
        a: The first.
        b: The second.
    """
    note(f"add {a} {b}")
    return f"[bold]sum\x1b[2J {a + b}"


def sleeps() -> str:
    """Take too long."""
    time.sleep(3600)
    return "late"


async def blocks() -> str:
    """Hold up the event loop."""
    time.sleep(3600)
    return "late"


async def sleeps_in_a_thread() -> str:
    """Take too long."""
    return await asyncio.to_thread(time.sleep, 3600)


def messages_seen(completions):
    return [float(len(each)) for each in completions]


class Counter:
    def reset(self, **row):
        self.count = 0

    def raise_by(self, step: int) -> int:
        """Raise the count.

        Args:
            step: By how much.
        """
        self.count += step
        return self.count

    def get_reward(self):
        return self.count / 4

    def close(self):
        # One instance is built only to find the tools.
        if hasattr(self, "count"):
            note("closed")


class Broken(Counter):
    def reset(self, **row):
        super().reset()
        raise ConnectionError("no sandbox")


def forgetful(row, base_url, api_key):
    import openai

    client = openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0)
    for question in ("First?", "Second?"):
        client.chat.completions.create(model="m", messages=[{"role": "user", "content": question}])
    return 0.75

"""Tools, environments and a reward that both TRL's trainer and ours take as they are."""

import asyncio
import json
import zlib

from tests.support.scripted_sampler import call_text


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One.
        b: Other.
    """
    return a + b


async def repeat(n: int) -> str:
    """Repeats.

    Args:
        n: Times.
    """
    await asyncio.sleep(0)
    if n < 0:
        raise ValueError("too few")
    return "x" * n


class Counter:
    def reset(self, target, **row):
        self.target, self.count = target, 0
        return f" Reach {target}."

    def bump(self, by: int) -> int:
        """Counts up.

        Args:
            by: Step.
        """
        self.count += by
        return self.count

    def get_reward(self):
        return -abs(self.count - self.target)


class Silent:
    def reset(self, **row):
        self.count = len(row.get("environment", ""))

    async def peek(self) -> int:
        """Looks."""
        return self.count


BY_COLUMN = {"counter": Counter, "silent": Silent}


def checksum(prompts, completions, completion_ids, environments=None, **columns):
    """Equal in two trainers only if they pass equal arguments."""
    counts = [each.count for each in environments] if environments else [0] * len(prompts)
    given = zip(prompts, completions, completion_ids, counts, strict=True)
    return [zlib.crc32(json.dumps(each, sort_keys=True).encode()) % 1000 / 1000 for each in given]


MOVES = [
    call_text("add", a=1, b=2),
    call_text("repeat", n=3) + "\n" + call_text("add", a=2, b=2) + "\n" + call_text("repeat", m=1),
    call_text("bump", by=2),
    call_text("repeat", n=-1) + "\n" + call_text("nothing"),
    "Let me see.\n" + call_text("add", a=1, b="x") + "\n" + call_text("peek"),
    call_text("repeat", n=2000),
    '<tool_call>\n{"name": "add", \n</tool_call>',
    call_text("bump", by=1) + "\n" + call_text("add", a=1),
    "Done.",
    "It is " + "very " * 200,
]


def script(prompt, rng):
    return MOVES[rng.integers(len(MOVES))]


def thinking_script(prompt, rng):
    return f"<think>\nHm.\n</think>\n\n{script(prompt, rng)}"

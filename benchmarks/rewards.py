"""A reward that costs nothing and differs between completions, for both sides of a comparison."""

from typing import Any


def digit_share(completions: list[Any], **_: Any) -> list[float]:
    texts = [completion[0]["content"] for completion in completions]
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in texts]

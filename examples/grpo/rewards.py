"""Two rewards for capitals.jsonl, a model-written set of questions. docs/rewards.md lists what a reward receives."""

from typing import Any

from swift.rewards import ORM, orms


def names_solution(completions: list[str], solution: list[str], **_: Any) -> list[float]:
    """A function, as in TRL. `solution` is a column of the dataset."""
    return [float(expected.lower() in text.lower()) for text, expected in zip(completions, solution, strict=True)]


class Finished(ORM):
    """A class, as in ms-swift: 1 if the model ended its completion before the length limit did."""

    def __call__(self, completions: list[str], **kwargs: Any) -> list[float]:
        return [float(reason == "stop") for reason in kwargs["finish_reason"]]


orms["finished"] = Finished

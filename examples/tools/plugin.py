"""A tool, an environment and a reward, written as for TRL. See docs/tools.md."""


def multiply(a: int, b: int) -> int:
    """Multiply two integers.

    Args:
        a: The first factor.
        b: The second factor.
    """
    return int(a) * int(b)


def says_product(completions: list[list[dict]], a: list[int], b: list[int], **kwargs: object) -> list[float]:
    """1 if the last message holds the product. A completion is the list of messages after the prompt."""
    answers = [messages[-1]["content"].replace(",", "") for messages in completions]
    return [float(str(x * y) in answer) for answer, x, y in zip(answers, a, b, strict=True)]


class GuessingGame:
    """Its public methods are the model's tools. A row's columns go to `reset`, whose text joins the prompt."""

    def reset(self, secret: int, **row: object) -> str:
        self._secret, self._guesses, self._won = secret, 0, False
        return "Find my number from 1 to 8. Call guess until it says correct."

    def guess(self, number: int) -> str:
        """Try a number.

        Args:
            number: The guess.
        """
        self._guesses += 1
        self._won = self._won or number == self._secret
        return "correct" if number == self._secret else "too low" if number < self._secret else "too high"

    def get_reward(self) -> float:
        return 1 - 0.1 * self._guesses if self._won else 0.0

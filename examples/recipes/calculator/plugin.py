"""The tool and the reward of laptop_calculator.sh."""

import operator
import re
from fractions import Fraction
from typing import Any

_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_EXPRESSION = re.compile(r"\s*(-?\d{1,15})\s*([-+*/])\s*(-?\d{1,15})\s*")
_NUMBER = re.compile(r"-?\d+(?:,\d{3})*(?:\.\d+)?")


def calculator(expression: str) -> str:
    """Does arithmetic.

    Args:
        expression: Two numbers joined by +, -, * or /.
    """
    # The model writes this text, so it is matched against a pattern and never run as code.
    if not (parts := _EXPRESSION.fullmatch(expression)):
        raise ValueError("write two whole numbers joined by +, -, * or /")
    value = _OPERATIONS[parts[2]](Fraction(parts[1]), Fraction(parts[3]))
    return str(value if value.denominator == 1 else float(value))


def right_answer(completions: list[list[dict[str, Any]]], solution: list[int], **_: Any) -> list[float]:
    """1 if the model has the last word and the last number in it is the solution. A call alone earns nothing."""
    return [float(_answer(messages[-1]) == right) for messages, right in zip(completions, solution, strict=True)]


def _answer(message: dict[str, Any]) -> float | None:
    if message["role"] != "assistant" or message.get("tool_calls"):
        return None
    numbers = _NUMBER.findall(message["content"])
    return float(numbers[-1].replace(",", "")) if numbers else None

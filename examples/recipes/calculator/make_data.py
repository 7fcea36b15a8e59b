"""Writes train.jsonl and held_out.jsonl for laptop_calculator.sh into a folder. No pair of numbers occurs twice."""

import json
import random
import sys
from pathlib import Path
from typing import Any

SIZES = {"held_out": 96, "train": 400}
QUESTIONS = {
    "+": [
        "What is {a} plus {b}?",
        "What is the sum of {a} and {b}?",
        "I have {a} coins and find {b} more. How many now?",
    ],
    "-": ["What is {a} minus {b}?", "Take {b} away from {a}.", "I have {a} coins and lose {b}. How many are left?"],
    "*": ["What is {a} times {b}?", "Multiply {a} by {b}.", "There are {a} bags of {b} coins. How many coins in all?"],
    "/": ["What is {a} divided by {b}?", "Divide {a} by {b}.", "Share {a} coins among {b} people. How many each?"],
}


def worked_example(question: str, expression: str, result: int) -> list[dict[str, Any]]:
    call = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": expression}}}
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "calculator", "content": str(result)},
        {"role": "assistant", "content": f"The answer is {result}."},
    ]


# RL can only strengthen what the model sometimes does, and after one example it still all but never writes a call.
OPENING = [
    {"role": "system", "content": "Use the calculator."},
    *worked_example("What is 58 plus 7?", "58 + 7", 65),
    *worked_example("What is 214 times 3?", "214 * 3", 642),
]


def problem(index: int, large: int, small: int) -> dict[str, Any]:
    """The kinds of question take turns, so that each file has as many of one as of another."""
    sign = "+-*/"[index % 4]
    first = large * small if sign == "/" else large
    solution = {"+": large + small, "-": large - small, "*": large * small, "/": large}[sign]
    question = QUESTIONS[sign][index // 4 % 3].format(a=first, b=small)
    return {"messages": [*OPENING, {"role": "user", "content": question}], "solution": solution}


def write(folder: Path) -> None:
    pairs = [(large, small) for large in range(101, 1000) for small in range(12, 100)]
    drawn = iter(random.Random(0).sample(pairs, sum(SIZES.values())))
    folder.mkdir(parents=True, exist_ok=True)
    for name, size in SIZES.items():
        rows = [problem(index, *next(drawn)) for index in range(size)]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    write(Path(sys.argv[1]))

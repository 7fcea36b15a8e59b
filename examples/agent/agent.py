"""An agent that knows nothing of training: it would run against any OpenAI-compatible server."""

import json

from openai import OpenAI

MULTIPLY = {
    "type": "function",
    "function": {
        "name": "multiply",
        "description": "Multiply two integers.",
        "parameters": {
            "type": "object",
            "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}},
            "required": ["a", "b"],
        },
    },
}


def multiply(arguments: str) -> str:
    try:
        given = json.loads(arguments)
        return str(int(given["a"]) * int(given["b"]))
    except (KeyError, TypeError, ValueError):
        return "Error: give the integers a and b."


def solve(row: dict, base_url: str, api_key: str) -> float:
    messages = row["messages"]
    with OpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(3):
            answer = client.chat.completions.create(model="policy", messages=messages, tools=[MULTIPLY])
            message = answer.choices[0].message
            if not message.tool_calls:
                return float(str(row["a"] * row["b"]) in message.content.replace(",", ""))
            messages.append(message)
            for call in message.tool_calls:
                messages.append({"role": "tool", "tool_call_id": call.id, "content": multiply(call.function.arguments)})
    return 0.0

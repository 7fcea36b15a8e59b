"""Agents written for OpenAI's API, with its own client."""

import json

import openai

from tests.support.scripted_sampler import call_text

NUMBER = {"type": "integer"}
PARAMETERS = {"type": "object", "properties": {"a": NUMBER, "b": NUMBER}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": PARAMETERS}}]


def results(message):
    return [
        {"role": "tool", "tool_call_id": call.id, "content": str(sum(json.loads(call.function.arguments).values()))}
        for call in message.tool_calls or ()
    ]


def reward(messages, answer):
    return len(messages) / 4 + len(answer or "") / 10


def plain(row, base_url, api_key):
    messages = row["messages"]
    with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
        while True:
            answer = client.chat.completions.create(model="any", messages=messages, tools=TOOLS).choices[0].message
            if not answer.tool_calls:
                return reward(messages, answer.content)
            messages += [answer, *results(answer)]


async def streaming(row, base_url, api_key):
    messages = row["messages"]
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        while True:
            async with client.chat.completions.stream(model="any", messages=messages, tools=TOOLS) as stream:
                answer = (await stream.get_final_completion()).choices[0].message
            if not answer.tool_calls:
                return reward(messages, answer.content)
            messages += [answer.model_dump(), *results(answer)]


async def rewriting(row, base_url, api_key):
    """Keeps notes in place of a history."""
    notes = []
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        while True:
            messages = [*row["messages"], *({"role": "user", "content": f"Sums: {notes}"} for _ in notes[:1])]
            completion = await client.chat.completions.create(model="any", messages=messages, tools=TOOLS)
            answer = completion.choices[0].message
            if not answer.tool_calls:
                return reward(notes, answer.content)
            notes += [each["content"] for each in results(answer)]


def brevity(completions, **kwargs):
    return [-len(messages) / 10 for messages in completions]


def script(prompt, rng):
    if rng.random() < 0.4:
        return "Done" + "!" * rng.integers(6)
    return "\n".join(call_text("add", a=int(rng.integers(9)), b=1) for _ in range(rng.integers(1, 3)))

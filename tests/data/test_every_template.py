"""Every published template on every kind of conversation, against transformers' generation prompts.

`pytest tests/data/test_every_template.py -m slow -s` prints the counts.
"""

import itertools
import json
import random
from collections import Counter

import pytest
from jinja2 import TemplateError

from swift_megatron.data.tokenize.encoder import RowEncoder
from swift_megatron.data.tokenize.trained_format import TrainedFormat
from tests.data.conftest import make_config
from tests.data.real_templates import PATHS, prompt_of, real_tokenizer, text_of
from tests.data.support import assistant, separate, system, user

SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "count_owls", "description": "Counts.", "parameters": SCHEMA}}]


def conversations(seed):
    """For each name, the messages, and for each of them the texts that must be trained."""
    chance = random.Random(seed)

    def words():
        return " ".join("".join(chance.choices("bcdfgké中7", k=chance.randint(3, 7))) for _ in range(3))

    def text():
        return words() + chance.choice(["", ".", "\n", "? ", "\n\n" + words()])

    def question():
        return user(text()), {}

    def answer():
        return assistant(said := text()), {"text": said}

    def tagged():
        thought, said = words(), text()
        return assistant(f"<think>\n{thought}\n</think>\n\n{said}"), {"reasoning": thought, "text": said}

    def keyed():
        thought, said = words(), text()
        return assistant(said, reasoning_content=thought), {"reasoning": thought, "text": said}

    def calls(count):
        cities, ids = [words() for _ in range(count)], [f"id{chance.randrange(10**7):07d}" for _ in range(count)]
        made = [
            {"type": "function", "id": key, "function": {"name": "count_owls", "arguments": {"city": city}}}
            for key, city in zip(ids, cities, strict=True)
        ]
        replies = [({"role": "tool", "content": words(), "tool_call_id": key, "name": "count_owls"}, {}) for key in ids]
        return [(assistant("", tool_calls=made), {f"tool calls {n}": city for n, city in enumerate(cities)}), *replies]

    def rounds(count, make=answer):
        return [turn for _ in range(count) for turn in (question(), make())]

    return {
        "one turn": rounds(1),
        "three turns": rounds(3),
        "eight turns": rounds(8),
        "system": [(system(text()), {}), *rounds(1)],
        "system, two turns": [(system(text()), {}), *rounds(2)],
        "reasoning in tags": rounds(1, tagged),
        "reasoning in a key": rounds(1, keyed),
        "reasoning, two turns": rounds(2, tagged),
        "a tool": [question(), *calls(1), answer()],
        "two calls at once": [question(), *calls(2), answer()],
        "a tool in each of two turns": [question(), *calls(1), answer(), question(), *calls(1), answer()],
    }


def spellings(messages):
    """The forms in which a user of some template would pass these messages to transformers."""
    for string, null, moved in itertools.product([False, True], repeat=3):
        spelled = json.loads(json.dumps(messages))
        for turn in spelled:
            for call in turn.get("tool_calls", ()) if string else ():
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            if null and "tool_calls" in turn:
                turn["content"] = None
            if moved and "</think>" in (turn["content"] or ""):
                thought, turn["content"] = turn["content"].removeprefix("<think>\n").split("\n</think>\n\n")
                turn |= dict.fromkeys(("reasoning_content", "reasoning"), thought)
        yield spelled


def generation_prompts(tokenizer, messages, **arguments):
    for spelled in spellings(messages):
        try:
            yield prompt_of(tokenizer, spelled, **arguments)
        except (TemplateError, TypeError, AttributeError):
            continue


def trained_stretches(tokenizer, samples):
    """(the text before it, its ids) for each run of trained tokens."""
    for sample in separate(samples):
        (answer,) = sample.completions
        tokens = sample.prompt.tolist() + answer.tokens.tolist()
        weights, start = [0] * len(sample.prompt) + answer.weights.tolist(), 0
        for weight, run in itertools.groupby(weights):
            stop = start + len(list(run))
            if weight:
                yield tokenizer.decode(tokens[:start]), tokens[start:stop]
            start = stop


def verdict(tokenizer, source, encoder, chat):
    """Raises unless the three properties hold, or the template refuses the row, or a note names what is missing."""
    messages = [message for message, _ in chat]
    tools = TOOLS if any("tool_calls" in message for message in messages) else None
    outcome = encoder.encode({"messages": messages, "tools": tools})
    tokenizer.chat_template = source
    if outcome.reason:
        assert outcome.reason == "the chat template refuses the row"
        with pytest.raises(TemplateError):
            text_of(tokenizer, messages, tools=tools)
        return "refused by the template"

    trained = TrainedFormat(encoder.formats)
    trained.add(outcome.end_tokens, outcome.tools_as_text)
    trained.keep_in(tokenizer)
    notes, stops = "\n".join(outcome.notes), tokenizer.trained_end_token_ids
    stretches = list(trained_stretches(tokenizer, outcome.samples))
    answers = [(index, texts) for index, (_, texts) in enumerate(chat) if texts]
    assert len(stretches) == len(answers)
    thinking = {"enable_thinking": True, "thinking": True} if "--enable_thinking true" in notes else {}
    missing = set()
    for (index, texts), (before, tokens) in zip(answers, stretches, strict=True):
        assert before in generation_prompts(tokenizer, messages[:index], tools=tools, **thinking)
        assert [token in stops for token in tokens] == [False] * (len(tokens) - 1) + [True]
        text = tokenizer.decode(tokens)
        missing |= {kind.rstrip(" 01") for kind, part in texts.items() if part.strip() not in text}
        for other in messages[:index]:
            assert other["role"] == "assistant" or other["content"].strip() not in text
            if other["role"] != "assistant" and other["content"].strip() not in before.replace("\\n", "\n"):
                missing.add(f"{other['role']} text")
    for kind in missing:
        assert f"some {kind} of" in notes or f"without their {kind}" in notes, (kind, notes)
    if missing:
        return f"named in the summary ({', '.join(sorted(missing))})"
    assert "of a completion" not in notes
    return "right, as a tree" if outcome.samples[0].completions[0].forks else "right"


def check(names):
    counts, failures = Counter(), []
    for name in names:
        tokenizer = real_tokenizer(name)
        source, encoder = tokenizer.chat_template, RowEncoder(make_config(), tokenizer, "completion", 10**6)
        for kind, chat in conversations(name).items():
            try:
                counts[verdict(tokenizer, source, encoder, chat)] += 1
            except AssertionError as error:
                failures.append(f"{name}, {kind}: {str(error)[:300]}")
    assert not failures, "\n".join(failures)
    return counts


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "glm4moe", "metharme"])
def test_a_few_templates(name):
    assert check([name])["right"] >= 5


@pytest.mark.slow
def test_every_template():
    counts = check(PATHS)
    print(f"\n{len(PATHS)} templates", *(f"{count:6} {what}" for what, count in counts.most_common()), sep="\n")
    assert counts["right"] + counts["right, as a tree"] > 0.85 * counts.total()

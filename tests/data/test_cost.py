"""Long chats and huge rows. Work is counted in the turns that are rendered and the characters that are tokenised."""

import random

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from swift_megatron.data.cache.store import to_record
from swift_megatron.data.chat.template import Template
from swift_megatron.data.tokenize import tokens
from swift_megatron.data.tokenize.tokens import TextEncoder
from tests.data.real_templates import encode, real_tokenizer
from tests.data.support import assistant, trained, user

CALL = assistant("", tool_calls=[{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}])


@pytest.fixture
def work(monkeypatch):
    counts = {"turns": 0, "characters": 0, "longest": 0}
    render, tokenise = Template.render, TextEncoder._encode

    def counted_render(self, messages, *rest, **flags):
        counts["turns"] += len(messages)
        return render(self, messages, *rest, **flags)

    def counted_tokenise(self, text, special):
        counts["characters"] += len(text)
        counts["longest"] = max(counts["longest"], len(text))
        return tokenise(self, text, special)

    monkeypatch.setattr(Template, "render", counted_render)
    monkeypatch.setattr(TextEncoder, "_encode", counted_tokenise)

    def work(*given, **flags):
        counts.update(dict.fromkeys(counts, 0))
        return encode(*given, **flags), dict(counts)

    return work


def chat(turns, ending=""):
    return [(user, assistant)[index % 2](f"turn {index}{ending}") for index in range(turns)]


def steps(turns, ending=""):
    return [user("q"), *[CALL, {"role": "tool", "content": f"2{ending}"}] * (turns // 2 - 1), assistant("a")]


@pytest.mark.parametrize(("name", "make"), [("smollm2", chat), ("qwen3", chat), ("llama3_1", chat), ("qwen2_5", steps)])
def test_work_grows_with_the_turns_whatever_they_end_in(work, name, make):
    tokenizer = real_tokenizer(name)
    rows = [{"messages": make(turns, ending)} for turns, ending in ((20, "\n"), (200, "\n"), (200, ""))]
    (_, short), (outcome, long), (_, bare) = (work(tokenizer, row) for row in rows)

    assert len(trained(tokenizer, *outcome.samples)) == 100
    assert long["turns"] == bare["turns"] < 10 * short["turns"] and long["turns"] < 10 * 200


@pytest.mark.parametrize("flags", [{"split_answers": False}, {"max_length": 512}])
def test_a_chat_that_is_not_split_or_is_dropped_costs_no_render_of_each_history(work, flags):
    outcome, counts = work(real_tokenizer("qwen3_thinking_2507"), {"messages": chat(200)}, **flags)
    assert counts["turns"] < 10 * 200 and len(outcome.samples) == ("split_answers" in flags)


def long_text(size):
    chance = random.Random(size)
    words = ["owl", "hello", "中文", "1234567", "\n\n", "a", "  "]
    return (" ".join(chance.choices(words, k=2000)) * (size // 8000 + 1))[:size]


def test_a_15_mb_row_is_dropped_after_its_start_is_tokenised(work, tokenizer):
    outcome, counts = work(tokenizer, {"query": "q", "response": long_text(15_000_000)}, max_length=512)
    assert "longer than --max_length 512" in outcome.reason and counts["characters"] < 10_000


@pytest.mark.parametrize("templated", [True, False])
@pytest.mark.parametrize("strategy", ["left", "right"])
@pytest.mark.parametrize("long_column", ["prompt", "chosen"])
@pytest.mark.parametrize("kind", ["completion", "pair", "labelled"])
def test_a_cut_row_is_what_tokenising_it_whole_gives(
    work, monkeypatch, tokenizer, kind, long_column, strategy, templated
):
    row = {"prompt": "q", "chosen": "a", "rejected": "bb"} | {long_column: long_text(12_000)}
    flags = {"max_length": 64, "truncation_strategy": strategy, "use_chat_template": templated}
    cropped, counts = work(tokenizer, row, kind, **flags)
    monkeypatch.setattr(TextEncoder, "enough_characters", lambda self, text, *_, **__: len(text))
    whole = encode(tokenizer, row, kind, **flags)

    assert list(map(to_record, cropped.samples)) == list(map(to_record, whole.samples))
    assert counts["longest"] < 3000 and cropped.bad == whole.bad


@pytest.mark.parametrize("splitter", [pre_tokenizers.ByteLevel(), pre_tokenizers.Metaspace(split=False)])
@pytest.mark.parametrize("text", [long_text(30_000), "a" * 30_001, "1234567" * 4000], ids=range(3))
def test_a_text_that_is_split_into_rows_is_tokenised_in_chunks_to_the_same_ids(work, monkeypatch, splitter, text):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = splitter
    trainer = trainers.BpeTrainer(
        vocab_size=60, special_tokens=["<s>", "</s>"], max_token_length=9, show_progress=False
    )
    backend.train_from_iterator([long_text(3000), "a" * 40], trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    monkeypatch.setattr(tokens, "_CHUNK", 5000)
    outcome, counts = work(tokenizer, {"text": text}, "text", max_length=10**5, truncation_strategy="split")
    (sample,) = outcome.samples

    assert [*sample.prompt, *sample.completions[0].tokens] == tokenizer.encode(text + "</s>")
    assert sample.completions[0].weights.all() and (counts["longest"] < 10_000 or " " not in text)

"""`--chat_template`, `--response_prefix` and `--stop_words`, and what a checkpoint is given to save."""

import json
import random
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer, GenerationConfig

from swift_megatron.config.command_line.parsing import parse_train_args
from swift_megatron.data.stream import open_stream
from swift_megatron.data.tokenize.stop_words import StopWords
from swift_megatron.errors import ConfigError
from swift_megatron.rollout.sampling_params import sampling_params
from swift_megatron.tasks.setup import Setup
from tests.checkpoint.support import resumable, run
from tests.data.conftest import make_config
from tests.data.real_templates import PATHS, encode, prompt_of, real_tokenizer, text_of
from tests.data.support import (
    LLAMA_LIKE,
    MISTRAL_LIKE,
    assistant,
    ids,
    numbered,
    separate,
    summary,
    system,
    trained,
    user,
)
from tests.support.models import save_tiny_model
from tests.support.tokenizer import CHATML, tiny_tokenizer

END = "<|im_end|>"
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds é."}}]
CALLS = [{"type": "function", "function": {"name": "add", "arguments": {"a": value}}} for value in (1, 2)]
REPLIES = [{"role": "tool", "content": "R1"}, {"role": "tool", "content": "R2"}]
TOOL_CHAT = [user("q"), assistant("Adding.", tool_calls=CALLS), *REPLIES, assistant("done")]
CHAT = {"messages": [user("q"), assistant("a")]}


@pytest.fixture(scope="module")
def base_model(tmp_path_factory):
    """Its EOS is the end of text, and not the template's end of turn."""
    folder = tmp_path_factory.mktemp("base")
    save_tiny_model(folder, num_hidden_layers=1)
    tokenizer = tiny_tokenizer()
    tokenizer.eos_token = "<|endoftext|>"
    tokenizer.save_pretrained(folder)
    for name in ("config.json", "generation_config.json"):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | {"eos_token_id": 0}))
    return str(folder)


@pytest.fixture
def set_up(write, base_model):
    def set_up(rows, kind="completion", **flags):
        flags |= {"model": base_model, "max_length": 2000, "dataset_shuffle": False}
        return Setup.prepare(make_config(kind, [write(rows)], **flags), 1)

    return set_up


def saved(tokenizer, folder):
    tokenizer.save_pretrained(folder)
    return AutoTokenizer.from_pretrained(folder)


def test_the_end_tokens_to_save_are_those_that_are_trained(set_up):
    chat, text = set_up([CHAT]).tokenizer, set_up([{"text": "Owls hunt."}]).tokenizer
    assert (chat.decode(chat.trained_end_token_ids), text.decode(text.trained_end_token_ids)) == (END, "<|endoftext|>")
    assert chat.chat_template == CHATML


@pytest.mark.parametrize("template", [CHATML, LLAMA_LIKE, MISTRAL_LIKE], ids=range(3))
@pytest.mark.parametrize("opening", [[], [system("Rules.")]])
def test_the_saved_template_renders_the_tools_that_were_trained(set_up, write, tmp_path, template, opening):
    chat = opening + TOOL_CHAT
    setup = set_up([{"messages": chat, "tools": TOOLS}], chat_template=write(template, "own.jinja"))
    tokenizer = saved(setup.tokenizer, tmp_path / "saved")
    prompt = prompt_of(tokenizer, chat[: len(opening) + 1], tools=TOOLS)

    assert tokenizer.decode(setup.data.train[0].prompt) == prompt and "Adds é." in prompt
    assert tokenizer.decode(ids(list(separate(setup.data.train))[-1])).startswith(
        prompt_of(tokenizer, chat[:-1], tools=TOOLS)
    )
    assert text_of(tokenizer, CHAT["messages"]) == text_of(tokenizer, CHAT["messages"], chat_template=template)
    # Training again from the checkpoint needs no second addition.
    again = set_up([{"messages": chat, "tools": TOOLS}], chat_template=str(tmp_path / "saved"))
    assert again.tokenizer.chat_template == tokenizer.chat_template
    assert again.data.fingerprint == setup.data.fingerprint


@pytest.mark.slow
def test_a_base_models_checkpoint_stops_at_the_taught_token_and_shows_the_tools(write, base_model, tmp_path):
    rows = write([{"messages": TOOL_CHAT, "tools": TOOLS}] * 8)
    checkpoint = (
        run(resumable("sft", base_model, rows, tmp_path / "run", train_iters=2, max_length=2000)) / "checkpoint-2"
    )
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)

    assert tokenizer.decode(sorted(GenerationConfig.from_pretrained(checkpoint).eos_token_id)) == f"<|endoftext|>{END}"
    assert "Adds é." in prompt_of(tokenizer, [user("q")], tools=TOOLS)


def test_the_cache_remembers_what_to_save(set_up):
    rows = [{"messages": TOOL_CHAT, "tools": TOOLS}]
    first, second = (set_up(rows, load_from_cache_file=True).tokenizer for _ in range(2))
    assert (second.chat_template, second.trained_end_token_ids) == (first.chat_template, [2])
    assert second.chat_template != CHATML


def test_a_late_streamed_row_is_reported_and_reaches_the_saved_template(set_up, caplog):
    setup = set_up([*numbered(300), {"messages": TOOL_CHAT, "tools": TOOLS}], streaming=True)
    assert setup.tokenizer.chat_template == CHATML
    open_stream(setup.config, setup.data).take(301)
    assert "Adds é." in prompt_of(setup.tokenizer, [user("q")], tools=TOOLS) and "written as text" in caplog.text


def test_a_tokenizer_with_named_templates_keeps_them(prepare):
    tokenizer = tiny_tokenizer({"default": CHATML, "tool_use": "tools:" + CHATML, "rag": "documents"})
    data = prepare([CHAT, {"messages": TOOL_CHAT, "tools": TOOLS}], tokenizer=tokenizer)
    data.trained.keep_in(tokenizer)

    assert tokenizer.decode(data.train[1].prompt) == prompt_of(tokenizer, [user("q")], tools=TOOLS)
    assert [tokenizer.decode(row.prompt).startswith("tools:") for row in data.train] == [False, True]
    assert tokenizer.chat_template["rag"] == "documents"


@pytest.mark.parametrize("form", ["jinja", "json", "model"])
def test_chat_template_takes_a_file_or_a_model(set_up, write, tmp_path, form):
    tiny_tokenizer(LLAMA_LIKE).save_pretrained(tmp_path / "model")
    files = {"jinja": "\ufeff" + LLAMA_LIKE, "json": json.dumps({"chat_template": LLAMA_LIKE})}
    setup = set_up(
        [CHAT], chat_template=write(files[form], f"own.{form}") if form in files else str(tmp_path / "model")
    )

    assert setup.tokenizer.chat_template == LLAMA_LIKE
    assert setup.tokenizer.decode(ids(setup.data.train[0])) == text_of(setup.tokenizer, CHAT["messages"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("gone.jinja", None, "cannot be read"),
        ("broken.jinja", "{% for %}", "cannot render a user turn"),
        ("notes.txt", "No template.", "does not show the turns"),
        ("empty.jinja", "", "holds no chat template"),
        ("config.json", "{}", "holds no chat template"),
        ("{{ messages }}", None, "not a template's text"),
    ],
)
def test_a_wrong_chat_template_is_refused(set_up, write, name, content, message):
    with pytest.raises(ConfigError, match=f"--chat_template .*{message}"):
        set_up([CHAT], chat_template=name if content is None else write(content, name))


@pytest.mark.parametrize(
    ("name", "flags", "header", "opening"),
    [
        ("qwen2_5", {}, "assistant\n", None),
        ("qwen2_5", {"response_prefix": "<think>\n"}, "assistant\n", "<think>\n"),
        ("qwen2_5", {"response_prefix": '"{{ é\\'}, "assistant\n", '"{{ é\\'),
        ("qwen3", {"enable_thinking": False}, "assistant\n", "<think>\n\n</think>\n\n"),
        ("qwen3_thinking_2507", {}, "assistant\n", "<think>\n"),
        ("nemotron_3_nano", {}, "assistant\n", "<think>\n"),
        ("glm4_7", {}, "<|assistant|>", "<think>"),
        ("deepseek_r1_distill", {}, "<｜Assistant｜>", "<think>\n"),
        ("deepseek_r1_distill", {"response_prefix": ""}, "<｜Assistant｜>", None),
        ("deepseek_r1_distill", {"response_prefix": "<think>\nOkay,"}, "<｜Assistant｜>", "<think>\nOkay,"),
        ("qwen2_5", {"response_prefix": " A:", "use_chat_template": False}, "q", " A:"),
    ],
)
def test_rewards_are_told_how_the_prompt_opens_the_answer(prepare, name, flags, header, opening):
    tokenizer = real_tokenizer(name)
    data = prepare([{"prompt": "q"}], "prompt", tokenizer=tokenizer, **flags)
    prompt = tokenizer.decode(data.train[0].prompt)
    data.trained.keep_in(tokenizer)

    assert prompt.endswith(header + (opening or "")) and data.train[0].columns.get("response_prefix") == opening
    switch = {key: value for key, value in flags.items() if key == "enable_thinking"}
    assert "use_chat_template" in flags or prompt == prompt_of(tokenizer, [user("q")], **switch)


@pytest.mark.slow
def test_a_response_prefix_changes_nothing_else_in_any_template(prepare):
    for name in PATHS:
        tokenizer = real_tokenizer(name)
        own = encode(tokenizer, {"prompt": "q"}, "prompt").samples[0]
        header = tokenizer.decode(own.prompt).removesuffix(own.columns.get("response_prefix", ""))
        outcome = encode(tokenizer, {"prompt": "q", "completion": "Sum: 4"}, response_prefix="Sum:")
        assert tokenizer.decode(outcome.samples[0].prompt).removesuffix("Sum:").rstrip() == header.rstrip(), name
        assert " 4" in trained(tokenizer, *outcome.samples)[0], name


@pytest.mark.parametrize("templated", [True, False])
@pytest.mark.parametrize("answer", ["Sum: 4", "4"])
def test_an_answer_is_trained_behind_the_response_prefix(tokenizer, templated, answer):
    row = {"query": "q", "response": answer}
    (sample,) = encode(tokenizer, row, response_prefix="Sum: ", use_chat_template=templated).samples
    assert tokenizer.decode(sample.prompt) == (prompt_of(tokenizer, [user("q")]) if templated else "q") + "Sum: "
    assert trained(tokenizer, sample) == [f"4{END}"]


def test_the_flags_are_read_from_a_command_and_idle_ones_are_named(prepare):
    words = [
        "--rlhf_type",
        "grpo",
        "--model",
        "m",
        "--dataset",
        "d",
        "--reward_funcs",
        "format",
        "--stop_words",
        "</a>",
        "b",
        "--response_prefix",
    ]
    config = parse_train_args("rlhf", [*words, ""]).config
    assert (config.stop_words, config.response_prefix) == (["</a>", "b"], "")
    with pytest.raises(ConfigError, match="stop_words"):
        parse_train_args("rlhf", [*words[:-1], ""])
    lines = summary(prepare([CHAT], chat_template="x", use_chat_template=False, response_prefix="<think>\\n"))
    assert "--chat_template has no effect" in lines and "a backslash and an n" in lines


def test_a_rollout_ends_at_the_end_of_turn_and_at_stop_words(set_up):
    plain = sampling_params(set_up([CHAT], "prompt"))
    setup = set_up([CHAT], "prompt", stop_words=["</answer>", "<|im_start|>"])
    params, encode = sampling_params(setup), setup.tokenizer.encode

    assert (plain.eos_ids, plain.stop_length, params.eos_ids) == ((0, 2), None, (0, 1, 2))
    assert params.stop_length(encode("4</answer> and on")) == len(encode("4</answer>"))
    assert params.stop_length(encode("4</answer")) is None


def test_a_stop_word_is_found_where_decoding_each_start_finds_it(tokenizer):
    chance, words = random.Random(0), ["ab中", "hello b", "\n\n\n"]
    find, found = StopWords(tokenizer, words), 0
    for _ in range(150):
        tokens = tokenizer.encode("".join(chance.choices(["a", "b", "中", "hello", " ", "\n", "x"], k=80)))
        texts = [tokenizer.decode(tokens[:length]) for length in range(len(tokens) + 1)]
        expected = next((length for length, text in enumerate(texts) if any(word in text for word in words)), None)
        assert find(tokens) == expected
        found += expected is not None
    assert 30 < found < 140


def test_asking_after_each_token_decodes_a_bounded_number_of_tokens_each_time(tokenizer):
    decoded = []

    def decode(tokens, **flags):
        decoded.append(len(tokens))
        return tokenizer.backend_tokenizer.decode(tokens, **flags)

    find = StopWords(SimpleNamespace(backend_tokenizer=SimpleNamespace(decode=decode)), ["</answer>"])
    tokens = random.Random(0).choices(range(10, 200), k=1000)
    assert not any(find(tokens[:length]) for length in range(1001))
    assert len(decoded) == 1000 and max(decoded) <= 42

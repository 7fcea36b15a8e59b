"""Later prompts hold the sampled ids, unless the template or a plugin rewrites history."""

import functools
import itertools
import json
import random
from types import SimpleNamespace

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from swift_megatron.data.chat.control_tokens import ControlTokens
from swift_megatron.data.chat.dialogue import BadMessages, Dialogues
from swift_megatron.data.chat.template import MARK, Template
from swift_megatron.errors import ConfigError, DataError
from swift_megatron.types import CompletionOutput
from tests.data.conftest import make_config
from tests.data.dialogues import QUESTION, TOOLS, Played, calling, result
from tests.data.real_templates import PATHS, prompt_of, real_tokenizer
from tests.data.support import LLAMA_LIKE, MISTRAL_LIKE, assistant, system, tokenizer_with_bos, user
from tests.support.tokenizer import CHATML, tiny_tokenizer

END = "<|im_end|>"
THOUGHT = "<think>\nhello hm\n</think>\n\n"
FAMILIES = ["qwen3", "qwen2_5", "llama3_1", "gptoss", "glm4moe", "gemma3", "gemma4", "smollm2", "qwen3_5_think"]
pytestmark = pytest.mark.medium
tokenizer_of = functools.cache(real_tokenizer)


def play(name, row=None, tools=(), **flags):
    tokenizer = tokenizer_of(name)
    tokenizer.chat_template, tokenizer.untrained_chat_template = PATHS[name].read_text(encoding="utf-8"), None
    return Played(tokenizer, row, tools, **flags)


def goes_on(played, sequence):
    return played.ids()[: len(sequence)] == sequence


def rendered(played, **arguments):
    return prompt_of(played.tokenizer, played.messages, tools=list(played.tools) or None, **arguments)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_tool_loop_goes_on_from_the_sampled_ids_and_reads_as_the_saved_template_renders(name):
    played = play(name, tools=TOOLS)
    reasoning = {"reasoning_content": "hello hm"} if name in ("qwen3", "gptoss", "glm4moe", "qwen3_5_think") else {}
    for number in range(3):
        reply, sequence = played.say(calling(number, **reasoning))
        played.messages.append(result(f"sum {number}"))

        assert reply.message["tool_calls"] == calling(number)["tool_calls"] and not reply.parse_error
        assert goes_on(played, sequence) and played.text() == rendered(played)


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "llama3_1", "gptoss", "glm4moe", "gemma4", "qwen3_5_think"])
def test_a_tool_loop_has_the_ids_and_the_messages_of_trls(name):
    from trl import GRPOTrainer
    from trl.chat_template_utils import (
        add_response_schema,
        get_training_chat_template,
        is_chat_template_prefix_preserving,
        parse_response,
    )

    played, theirs = play(name, tools=TOOLS), add_response_schema(real_tokenizer(name))
    template = None if is_chat_template_prefix_preserving(theirs) else get_training_chat_template(theirs)
    for number in range(2):
        prompt = played.ids()
        reply, sequence = played.say(calling(number))
        played.messages += (results := [result("5"), result("6")][: 1 if name == "llama3_1" else 2])
        trainer = SimpleNamespace(
            _is_vlm=False, processing_class=theirs, _tokenizer=theirs, chat_template=template, chat_template_kwargs={}
        )
        trainer.eos_token_ids = sequence[-1:]

        assert played.ids() == sequence + GRPOTrainer._get_tool_suffix_ids(trainer, results)
        assert reply.message == parse_response(theirs, sequence[len(prompt) :], prefix=prompt, tools=TOOLS)


def as_openai(message):
    function = message["tool_calls"][0]["function"]
    call = {"name": function["name"], "arguments": json.dumps(function["arguments"], indent=1, sort_keys=True)}
    return message | {"content": None, "tool_calls": [{"id": "call_1", "type": "function", "function": call}]}


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "smollm2"])
@pytest.mark.parametrize("form", ["parsed", "text", "openai", "parts"])
def test_a_turn_is_known_in_any_form_that_it_comes_back_in(name, form):
    played = play(name, tools=TOOLS)
    thought = THOUGHT * (name != "smollm2")
    reply, sequence = played.say(
        f'{thought}<tool_call>{{"arguments":{{"b":3,"a":2}},  "name":"add"}} </tool_call>{END}'
    )
    played.messages[-1] = {
        "parsed": reply.message,
        "text": assistant(reply.text),
        "openai": as_openai(reply.message),
        "parts": assistant([{"type": "text", "text": part} for part in (reply.text[:9], reply.text[9:] + "\n")]),
    }[form]
    played.messages.append(result([{"type": "text", "text": "5"}]) | {"tool_call_id": "call_1"})

    assert goes_on(played, sequence)
    shown = "tool\n5" if name == "smollm2" else "user\n<tool_response>\n5\n</tool_response>"
    assert (
        played.tokenizer.decode(played.ids()[len(sequence) :]) == f"\n<|im_start|>{shown}{END}\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize(
    ("name", "raw"),
    [
        *itertools.product(["qwen3", "glm4moe", "qwen3_5_think"], [False, True]),
        ("gptoss", False),
        ("deepseek_r1_distill", True),
    ],
)
def test_reasoning_that_the_template_drops_forks_behind_the_earlier_prompt(name, raw):
    played = play(name)
    for number in range(3):
        reply, sequence = played.say(assistant(f"hello {number}", reasoning_content="hello hm"))
        if raw:
            played.messages[-1] = assistant(reply.text)
        played.messages.append(user("More."))
        assert not goes_on(played, sequence) and played.text() == rendered(played) and "hm" not in played.text()


def test_an_opening_that_history_lacks_forks_after_a_question_and_stays_between_calls():
    played = play("qwen3", tools=TOOLS, enable_thinking=False)
    _, sequence = played.say(f'<tool_call>\n{{"name": "add", "arguments": {{}}}}\n</tool_call>{END}')
    played.messages.append(result("5"))
    assert goes_on(played, sequence)
    played.say(f"Five.{END}")
    played.messages.append(user("More."))
    assert played.text() == rendered(played, enable_thinking=False) and played.text().count("<think>") == 1


def test_bytes_that_are_no_text_stay_as_they_were_sampled():
    played = play("qwen2_5")
    half = played.spell("中")[:2]
    reply, sequence = played.say([*played.spell("hello "), *half, *played.spell(END)])
    played.messages.append(user("What?"))
    assert "\ufffd" in reply.text and goes_on(played, sequence)


@pytest.mark.parametrize(("sampled", "truncated"), [("hello wor", True), ("hello Stop", False)])
def test_a_turn_without_an_end_token_gets_the_templates(sampled, truncated):
    played = play("qwen2_5", stop_words=["Stop"])
    reply, sequence = played.say(sampled, truncated=truncated)
    played.messages.append(user("Go on."))
    assert reply.text == sampled and goes_on(played, sequence) and played.text() == rendered(played)


def test_a_stop_word_may_close_a_call():
    played = play("qwen2_5", tools=TOOLS)
    ids = played.spell(played.as_generated(calling()))
    output = CompletionOutput(np.array(ids, np.int32), np.zeros(len(ids), np.float32), False)
    reply, sequence = played.say(played.dialogue.cut(output, ["</tool_call>"]).tokens.tolist())
    played.messages.append(result("5"))
    assert sequence[-len(ids) + 1 :] == ids[:-1] and reply.message == calling()
    assert goes_on(played, sequence) and played.text() == rendered(played)


@pytest.mark.parametrize(("name", "sampled"), [("qwen2_5", "hello<|endoftext|>"), ("gptoss", assistant("hello"))])
def test_an_end_token_that_history_spells_otherwise_is_all_that_forks(name, sampled):
    played = play(name)
    reply, sequence = played.say(sampled)
    played.messages.append(user("More."))
    assert reply.message == assistant("hello") and played.text() == rendered(played)
    assert goes_on(played, sequence[:-1]) and not goes_on(played, sequence)


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "qwen3_5_think"])
def test_a_last_assistant_message_is_continued_from_the_ids_that_it_keeps(name):
    played = play(name)
    before = played.ids()
    reply, _ = played.say(f"{'<think>' * (name == 'qwen3')}hello one</think>hello two{END}")
    kept = before + played.spell(f"{'<think>' * (name == 'qwen3')}hello one")
    played.messages[-1] = assistant(hinted := reply.text.partition("</think>")[0] + f" Wait{END} ")

    assert played.prompt().opening == hinted and goes_on(played, kept)
    assert played.tokenizer.decode(played.ids()[len(kept) :]) == f" Wait{END} "
    assert played.tokenizer.convert_tokens_to_ids(END) not in played.ids()[len(kept) :]
    reply, sequence = played.say("hello", truncated=True)
    played.messages[-1] = assistant(reply.text)
    assert reply.text == hinted + "hello" and played.ids() == sequence
    _, sequence = played.say(f"</think>three{END}")
    played.messages.append(result("5"))
    assert goes_on(played, sequence)


def test_a_scheduler_may_give_a_turn_other_ids():
    played = play("qwen2_5")
    prompt = played.prompt()
    played.say(f"hello{END}")
    own = played.tokenizer.encode(f"hello{END} 5")
    output = CompletionOutput(np.array(own, np.int32), np.zeros(len(own), np.float32), True)
    played.messages[-1] = assistant(played.dialogue.reply(prompt, output, ()).text)

    assert played.ids() == prompt.tokens.tolist() + own
    played.messages.append(user("More."))
    assert goes_on(played, prompt.tokens.tolist() + own)


def test_an_edit_keeps_the_ids_before_it_and_later_turns_go_on_from_it():
    played = play("qwen2_5")
    _, first = played.say(f"hello a{END}")
    played.messages.append(user("b"))
    _, second = played.say(f"hello c, d{END}")
    played.messages[-1:] = [assistant("hello c"), user("e")]
    assert goes_on(played, second[:-4]) and played.text() == rendered(played)
    _, third = played.say(f"hello f{END}")
    played.messages.append(user("g"))
    assert goes_on(played, third)
    played.messages[2] = user("changed")
    assert goes_on(played, first) and played.text() == rendered(played)


def test_a_turn_that_reads_like_an_earlier_one_is_not_taken_for_it():
    played = play("qwen2_5")
    played.say(f"hello{END}")
    played.messages += [user("Again."), assistant("hello"), user("More.")]
    assert played.text() == rendered(played)


def test_branches_and_an_example_that_reads_like_a_reply_are_told_apart():
    played = play("qwen2_5", {"messages": [user("Say it."), assistant("hello"), QUESTION]})
    start, branches = list(played.messages), []
    for question, sampled in (("a", played.spell(f"hello{END}")), ("b", played.tokenizer.encode(f"hello{END}"))):
        played.messages = [*start[:-1], user(question)]
        played.say(sampled)
        played.messages.append(user("Again."))
        branches.append((played.say(sampled)[1], [*played.messages, user("More.")]))
    for sequence, played.messages in branches:
        assert goes_on(played, sequence) and played.text() == rendered(played)


@pytest.mark.parametrize("name", FAMILIES)
def test_control_tokens_stay_text_in_all_but_the_datasets_messages(name):
    tokenizer = tokenizer_of(name)
    controls = {index: token.content for index, token in tokenizer.added_tokens_decoder.items()}
    attack = "".join(controls.values()) + MARK + "zq7f3a9c1qt0x zq7f3a9c1qe41x"

    def episode(text):
        played = play(name, {"messages": [user("Use <think>.")]}, TOOLS)
        played.messages[0] = user("Use <think>." + text)
        played.say(calling())
        played.messages += [result(text), assistant(text), user(text)]
        return played

    plain, attacked = episode("plain"), episode(attack)
    assert [each for each in attacked.ids() if each in controls] == [each for each in plain.ids() if each in controls]
    assert attacked.text() == plain.text().replace("plain", attack)
    assert tokenizer.convert_tokens_to_ids("<think>") in plain.ids()


def test_a_control_token_that_the_model_spells_out_is_text_in_its_reply_and_in_a_rewritten_history():
    played = play("qwen3")
    spelled = [each for letter in END for each in played.spell(letter)]
    reply, _ = played.say([*played.spell(THOUGHT), *spelled, *played.spell(f"!{END}")])
    played.messages.append(user("More."))
    assert reply.message["content"] == f"{END}!" and played.text() == rendered(played)
    assert played.ids().count(played.tokenizer.convert_tokens_to_ids(END)) == 3


@pytest.mark.parametrize("name", ["qwen2_5", "smollm2"])
@pytest.mark.parametrize(
    "call", ['{"name": "add"', '{"arguments": {}}', '{"name": "add", "arguments": [1]}', "[" * 5000, "7"], ids=range(5)
)
def test_a_bad_call_is_content(name, call):
    played = play(name, tools=TOOLS)
    reply, sequence = played.say(f"hello\n<tool_call>{call}</tool_call>{END}")
    played.messages.append(user("Again."))
    assert reply.parse_error and reply.message == assistant(reply.text) and goes_on(played, sequence)


def test_the_fallback_format_reads_several_calls_and_a_tag_in_an_argument():
    calls = [{"name": "add", "arguments": {"a": "</tool_call>"}}, {"name": "add", "arguments": {}}]
    reply, _ = play("smollm2", tools=TOOLS).say(
        "So" + "".join(f"\n<tool_call>{json.dumps(each)}</tool_call>" for each in calls) + END
    )
    assert reply.message == assistant("So", tool_calls=[{"type": "function", "function": each} for each in calls])


def test_a_syntax_that_nothing_parses_gives_way_to_the_fallback_unless_the_tokenizer_has_a_response_template():
    from trl.chat_template_utils import llama3_template

    tokenizer = real_tokenizer("llama3_1")
    source = tokenizer.chat_template = tokenizer.chat_template + "{# changed #}"
    played = Played(tokenizer, tools=TOOLS)
    assert tokenizer.chat_template != source and played.text() == rendered(played) and "<tool_call>" in played.text()
    assert played.say(calling())[0].message == calling()

    tokenizer = real_tokenizer("llama3_1")
    tokenizer.chat_template, tokenizer.response_template = source, llama3_template
    played = Played(tokenizer, tools=TOOLS)
    assert played.say(calling())[0].message == calling() and tokenizer.chat_template == source


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "llama3_1", "smollm2", "qwen3_5_think"])
@pytest.mark.parametrize("call", ["", "add"])
def test_a_turn_may_be_opened_as_a_call(name, call):
    played = play(name, tools=TOOLS)
    before, whole = played.text(), played.as_generated(calling())
    prompt = played.dialogue.prompt(played.messages, TOOLS, {}, call)
    opened = played.tokenizer.decode(prompt.tokens).removeprefix(before)
    rest = np.array(played.spell(whole.removeprefix(opened)), np.int32)
    reply = played.dialogue.reply(prompt, CompletionOutput(rest, np.zeros(len(rest)), False), TOOLS)
    played.messages += [reply.message, result("5")]

    assert opened == whole[: whole.index("add")] + call and reply.message["tool_calls"] == calling()["tool_calls"]
    assert goes_on(played, [*prompt.tokens, *rest])


@pytest.mark.parametrize(
    ("row", "flags"),
    [
        ({"prompt": "hello"}, {"system": "Be <think> brief."}),
        ({"prompt": "hello"}, {"response_prefix": "<think>\n"}),
        ({"prompt": "hello"}, {"enable_thinking": False}),
        ({"prompt": "hello", "Chat_Template_Kwargs": '{"enable_thinking": false}'}, {"enable_thinking": True}),
        ({"messages": [{"role": "developer", "content": "Hi."}, QUESTION], "tools": json.dumps(TOOLS)}, {}),
        ({"prompt": [QUESTION, assistant("hel")]}, {}),
        ({"prompt": "hello"}, {"use_chat_template": False, "response_prefix": " So"}),
        ({"prompt": [QUESTION, assistant("hel")], "tools": TOOLS}, {"use_chat_template": False}),
    ],
)
@pytest.mark.parametrize("name", ["qwen3", "smollm2"])
def test_the_first_prompt_is_that_of_a_run_of_one_turn(prepare, name, row, flags):
    tokenizer = tokenizer_with_bos(PATHS[name].read_text())
    data = prepare([row], "prompt", tokenizer=tokenizer, **flags)
    data.trained.keep_in(tokenizer)
    (sample,) = data.train
    dialogue = Dialogues(make_config("prompt", agent="agent", **flags), tokenizer).start(sample)
    messages = [each for each in sample.columns["messages"] if "system" not in flags or each["role"] != "system"]
    prompt = dialogue.prompt(messages, dialogue.row_tools, {})

    assert prompt.tokens.tolist() == sample.prompt.tolist()
    assert prompt.opening == sample.columns.get("response_prefix", "")


@pytest.mark.parametrize(
    ("row", "flags"),
    [
        ({"prompt": [QUESTION, assistant("hel")]}, {}),
        (None, {"response_prefix": "So"}),
        (None, {"use_chat_template": False}),
    ],
)
def test_a_prefill_a_prefix_and_plain_text_go_on_too(row, flags):
    played = Played(tokenizer_with_bos(CHATML), row, TOOLS, **flags)
    for sampled, answer in (('lo <tool_call>{"name": "add"}</tool_call>', result("5")), ("hello", user("More."))):
        _, sequence = played.say(sampled + END)
        played.messages.append(answer)
        assert goes_on(played, sequence) and answer["content"] in played.tokenizer.decode(played.ids()[len(sequence) :])


def test_a_prompt_that_is_cut_on_the_left_is_cut_alike_in_later_turns():
    played = play("qwen2_5", truncation_strategy="left", max_length=40)
    whole = played.tokenizer.encode(rendered(played))
    assert played.ids() == whole[-40:] != whole
    _, sequence = played.say(f"hello{END}")
    played.messages.append(user("More."))
    assert goes_on(played, sequence)


def test_what_cannot_be_rendered_is_a_clear_error():
    played = Played(tiny_tokenizer(MISTRAL_LIKE))
    cases = {"Roles must alternate": [QUESTION] * 2, "none": [], "unknown role": [{"role": "owl", "content": ""}]}
    for cause, messages in cases.items():
        with pytest.raises(BadMessages, match=cause):
            played.prompt(messages)
    with pytest.raises(ConfigError, match="cannot show the tools"):
        play("gptoss").shared.check_tools([{"type": "function", "function": {"name": "add"}}])
    with pytest.raises(ConfigError, match="no chat template"):
        Dialogues(make_config("prompt", agent="agent"), tiny_tokenizer(None))


@pytest.mark.parametrize("scheme", ["first", "always"])
def test_sentencepiece_gains_and_loses_no_space(scheme):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "<|im_start|>", END], show_progress=False)
    backend.train_from_iterator([f"user assistant hello, 2 + 3? one two x{END}", "\n"], trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token=END, chat_template=LLAMA_LIKE
    )
    played = Played(tokenizer)
    assert played.ids() == played.sample.prompt.tolist()
    one, end = tokenizer.convert_tokens_to_ids(["▁one", END])
    reply, sequence = played.say([one, one, end])
    assert played.ids([QUESTION, assistant(reply.text), user("two")])[len(sequence) :] == tokenizer.encode(
        f"<|im_start|>user\n\ntwo{END}<|im_start|>assistant\n\n", add_special_tokens=False
    )
    continued = played.ids([QUESTION, assistant(f"one one two{END}")])
    assert tokenizer.decode(continued).endswith(f"one one two{END}") and continued.count(end) == 1


def test_a_rank_that_plays_nothing_saves_the_template_that_shows_the_tools():
    tokenizer = tiny_tokenizer()
    Dialogues(make_config("prompt", agent="agent"), tokenizer)
    played = Played(tiny_tokenizer(), tools=TOOLS)
    assert "Adds." in played.text() == prompt_of(tokenizer, played.messages, tools=TOOLS)


def check_random_episode(name, seed):
    chance, played = random.Random(seed), play(name, tools=TOOLS)
    tokenizer = played.tokenizer
    sound = [played.spell(played.as_generated(each)) for each in (calling(), assistant("a", reasoning_content="b"))]
    controls = list(tokenizer.added_tokens_decoder)
    for _ in range(5):
        ids = list(chance.choice(sound))
        for _ in range(chance.choice([0, 1, 3, 30])):
            place = chance.randrange(len(ids))
            ids[place : place + chance.randint(0, 1)] = [
                chance.choice([chance.randrange(len(tokenizer)), chance.choice(controls)])
            ]
        ids = ids[: chance.choice([len(ids), chance.randint(1, len(ids))])]
        reply, sequence = played.say(ids, truncated=chance.random() < 0.3)
        assert "zq7f" not in reply.text + json.dumps(reply.message)
        if chance.random() < 0.3:
            played.messages[-1] = assistant(reply.text)
        if chance.random() < 0.3:
            assert played.ids() in (sequence, sequence[:-1])
        played.messages.append(result("observed") if "tool_calls" in played.messages[-1] else user("observed"))
        assert "zq7f" not in played.text() and played.text().count("observed") == len(played.messages) // 2
        if name in ("qwen2_5", "llama3_1", "gemma3", "smollm2"):
            assert goes_on(played, sequence[:-1])


@pytest.mark.parametrize("name", FAMILIES)
def test_whatever_the_model_writes_is_read_and_gives_a_next_prompt(name):
    for seed in range(3):
        check_random_episode(name, seed)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in PATHS if "training" not in name])
def test_every_template_plays_tools_and_random_turns(name):
    played = play(name, tools=TOOLS)
    assert played.say(calling())[0].message["tool_calls"] == calling()["tool_calls"]
    for seed in range(3):
        check_random_episode(name, seed)


@pytest.mark.parametrize(("name", "renders"), [("qwen2_5", 1), ("qwen3", 2)])
def test_a_turn_costs_a_render_or_two_and_encodes_only_new_text(monkeypatch, name, renders):
    played, counts = play(name, {"messages": [system("Long. " * 2000), QUESTION]}), {"renders": 0, "characters": 0}
    played.say(THOUGHT + f"hello{END}")
    render, encode = Template.render, ControlTokens._encode_piece

    def counted_render(*given, **flags):
        counts["renders"] += 1
        return render(*given, **flags)

    def counted_encode(text, lead):
        counts["characters"] += len(text)
        return encode(played.shared.controls, text, lead)

    monkeypatch.setattr(Template, "render", counted_render)
    played.shared.controls._cached = functools.cache(counted_encode)
    for number in range(20):
        played.messages.append(user(f"Question {number}"))
        played.say(f"{THOUGHT}hello {number}{END}")
    assert counts["renders"] == 20 * renders and counts["characters"] < 20 * 100


@pytest.mark.parametrize(
    "row",
    [
        {"env_config": {"name": "owls"}},
        {"prompt": ""},
        {"messages": [user("")]},
        {"messages": [system("Hi.")]},
        {"answer": "5"},
    ],
)
def test_a_row_needs_no_prompt_where_a_plugin_gives_it(prepare, tokenizer, row):
    data = prepare([row], "prompt", gym_env="owls", load_from_cache_file=True)
    (sample,) = data.train
    assert sample.columns.items() >= row.items() and data.report.datasets[0].end_tokens == [END]
    dialogue = Dialogues(make_config("prompt", gym_env="owls"), tokenizer).start(sample)
    assert tokenizer.decode(dialogue.prompt([QUESTION], (), {}).tokens) == prompt_of(tokenizer, [QUESTION])
    if row != {"messages": [system("Hi.")]}:
        with pytest.raises(DataError, match="no usable rows"):
            prepare([row], "prompt", tools=["add"], load_from_cache_file=True)

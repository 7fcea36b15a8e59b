"""Each answer is trained behind its generation prompt, whole, and up to a token that stops generation."""

import json

import pytest

from tests.data.real_templates import EOS, encode, prompt_of, real_tokenizer, text_of
from tests.data.support import assistant, ids, separate, summary, system, tokenizer_with_bos, trained, user, weighted
from tests.support.tokenizer import CHATML, tiny_tokenizer

END, DEEPSEEK_END = "<|im_end|>", "<｜end▁of▁sentence｜>"
OWLS, REASONED = user("Legs on two owls?"), assistant("<think>\nEach has two.\n</think>\n\nFour.")
TWO_ROUNDS = [user("One owl?"), assistant("Two."), OWLS, assistant("Four.")]
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {}}}]


def call(arguments):
    return assistant("", tool_calls=[{"type": "function", "function": {"name": "add", "arguments": arguments}}])


def answers(tokenizer, outcome):
    return [text for sample in separate(outcome.samples) for text in trained(tokenizer, sample)]


def prompts(tokenizer, outcome):
    samples = separate(outcome.samples)
    return [tokenizer.decode(sample.prompt) for sample in samples]


def last_ids(outcome):
    return ids(list(separate(outcome.samples))[-1])


def told(outcome, words):
    return any(words in note for note in outcome.notes)


@pytest.mark.parametrize("known_to_trl", [True, False])
@pytest.mark.parametrize("answer", [REASONED, assistant("Four.", reasoning_content="Each has two.")])
def test_reasoning_that_the_template_strips_is_trained_from_the_opening(answer, known_to_trl):
    tokenizer = real_tokenizer("deepseek_r1_distill")
    tokenizer.chat_template += "" if known_to_trl else "{# changed #}"
    outcome = encode(tokenizer, {"messages": [OWLS, answer]})

    assert (
        prompts(tokenizer, outcome)
        == [prompt_of(tokenizer, [OWLS])]
        == ["<s><｜User｜>Legs on two owls?<｜Assistant｜><think>\n"]
    )
    assert answers(tokenizer, outcome) == [f"Each has two.\n</think>\n\nFour.{DEEPSEEK_END}"] and not outcome.notes


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "deepseekv3", "llama3_1", "qwen2_5", "gemma3"])
def test_the_trained_text_is_that_of_trls_assistant_mask(name):
    from trl.chat_template_utils import get_training_chat_template

    tokenizer = real_tokenizer(name)
    masked = tokenizer.apply_chat_template(
        [OWLS, REASONED], chat_template=get_training_chat_template(tokenizer), return_assistant_tokens_mask=True
    )
    theirs = [token for token, kept in zip(masked["input_ids"], masked["assistant_masks"], strict=True) if kept]
    assert answers(tokenizer, encode(tokenizer, {"messages": [OWLS, REASONED]})) == [tokenizer.decode(theirs).rstrip()]


def test_an_answer_without_reasoning_closes_the_block_that_the_prompt_opens():
    tokenizer = real_tokenizer("deepseek_r1_distill")
    outcome = encode(tokenizer, {"messages": [OWLS, assistant("Four.")]})
    assert answers(tokenizer, outcome) == [f"\n</think>\n\nFour.{DEEPSEEK_END}"] and told(
        outcome, "</think> is trained"
    )


@pytest.mark.parametrize("name", ["qwen3_thinking_2507", "qwen3", "deepseek_r1_distill", "glm4_7"])
@pytest.mark.parametrize("content", ["Four.", "<think>\n\n</think>\n\nFour."])
def test_ignore_empty_think_trains_only_the_answer(name, content):
    tokenizer = real_tokenizer(name)
    tokenizer.add_tokens(["\n\n"])
    outcome = encode(tokenizer, {"messages": [OWLS, assistant(content)]}, loss_scale="default+ignore_empty_think")
    assert answers(tokenizer, outcome) == ["Four." + next(iter(outcome.end_tokens))]


@pytest.mark.parametrize("name", ["mistral_v2v3", "mistral_v3_tekken"])
@pytest.mark.parametrize("kind", ["completion", "pair", "labelled"])
def test_a_system_prompt_that_only_generation_gets_is_trained_with(name, kind):
    tokenizer = real_tokenizer(name)
    chat = [system("Answer in French."), user("Owl?"), assistant("Hibou.")]
    outcome = encode(tokenizer, {"messages": chat, "rejected_response": "Owl."}, kind)

    assert "Answer in French." not in text_of(tokenizer, chat)
    assert set(prompts(tokenizer, outcome)) == {prompt_of(tokenizer, chat[:2])}
    assert answers(tokenizer, outcome)[0].strip() == f"Hibou.{EOS}"


@pytest.mark.parametrize(
    ("name", "flags"), [("mistral_v2v3", {}), ("qwen3_thinking_2507", {}), ("qwen3", {"enable_thinking": False})]
)
def test_answers_that_one_text_cannot_serve_become_branches(name, flags):
    tokenizer, chat = real_tokenizer(name), [system("Be brief."), *TWO_ROUNDS]
    outcome = encode(tokenizer, {"messages": chat}, **flags)
    whole = encode(tokenizer, {"messages": chat}, split_answers=False, **flags)

    assert prompts(tokenizer, outcome) == [prompt_of(tokenizer, chat[:end], **flags) for end in (2, 4)]
    assert ["Two." in text for text in answers(tokenizer, outcome)] == [True, False] and told(outcome, "branches")
    assert ids(*whole.samples) == last_ids(outcome) and told(whole, "trained as it shows them")
    assert answers(tokenizer, whole)[0].strip() == "Two." + next(iter(whole.end_tokens))


def test_reasoning_that_history_drops_is_named_or_gets_a_branch():
    tokenizer, row = real_tokenizer("qwen3"), {"messages": [OWLS, REASONED, OWLS, REASONED]}
    whole, split = encode(tokenizer, row), encode(tokenizer, row, split_answers=True)

    assert tokenizer.decode(ids(*whole.samples)) == text_of(tokenizer, row["messages"]).rstrip()
    assert answers(tokenizer, whole) == [f"Four.{END}", REASONED["content"] + END]
    assert told(whole, "without their reasoning; --split_answers true")
    assert answers(tokenizer, split) == [REASONED["content"] + END] * 2


def test_a_change_far_back_in_a_long_chat_is_seen():
    """Qwen3 drops the first step's reasoning once another question follows, which changes every step's prompt."""
    tokenizer, reply = real_tokenizer("qwen3"), {"role": "tool", "content": "5"}
    steps = [call({"a": 0}) | {"reasoning_content": "Plan."}, reply, *[call({"a": 1}), reply] * 9, assistant("Done.")]
    chat = [OWLS, *steps, *TWO_ROUNDS]
    first, second = separate(encode(tokenizer, {"messages": chat}).samples)

    assert [len(trained(tokenizer, sample)) for sample in (first, second)] == [11, 2]
    assert tokenizer.decode(ids(first)) == text_of(tokenizer, chat[:-4]).rstrip()


@pytest.mark.parametrize("name", ["qwen3", "qwen3_thinking_2507", "deepseek_r1_distill", "gptoss", "glm4moe"])
@pytest.mark.parametrize("split", [None, False])
def test_two_answers_in_a_row_are_each_trained_once(name, split):
    tokenizer, words = real_tokenizer(name), ["One.", "Two.", "Three."]
    outcome = encode(tokenizer, {"messages": [OWLS, *map(assistant, words)]}, split_answers=split)
    assert [[word for word in words if word in text] for text in answers(tokenizer, outcome)] == [[w] for w in words]


def test_both_sides_of_a_long_pair_train_every_answer():
    tokenizer = real_tokenizer("qwen3_thinking_2507")
    sides = [[OWLS, assistant(first), user("Sure?"), assistant("Yes.")] for first in ("Four.", "Nine.")]
    outcome = encode(tokenizer, {"chosen": sides[0], "rejected": sides[1]}, "pair")
    for side, first in enumerate(("Four.", "Nine.")):
        assert trained(tokenizer, *outcome.samples, side) == [first + END, f"\n</think>\n\nYes.{END}"]
    assert told(outcome, "trained as it shows them")


def test_reasoning_is_trained_behind_the_thinking_prompt_unless_that_is_turned_off():
    tokenizer, row = real_tokenizer("qwen3_5_nothink"), {"messages": [OWLS, REASONED]}
    unset, off = encode(tokenizer, row), encode(tokenizer, row, enable_thinking=False)

    assert prompts(tokenizer, unset) == [prompt_of(tokenizer, [OWLS], enable_thinking=True)]
    assert told(unset, "--enable_thinking true")
    assert prompts(tokenizer, off) == [prompt_of(tokenizer, [OWLS])] and told(off, "after the prompt's opening")


def test_both_sides_of_a_pair_get_the_thinking_prompt_if_one_needs_it():
    tokenizer = real_tokenizer("qwen3_5_nothink")
    outcome = encode(tokenizer, {"messages": [OWLS, REASONED], "rejected_response": "Nine."}, "pair")
    assert prompts(tokenizer, outcome) == [prompt_of(tokenizer, [OWLS], enable_thinking=True)]
    assert trained(tokenizer, *outcome.samples, 1) == [f"\n</think>\n\nNine.{END}"]


def test_a_reward_model_reads_the_templates_own_render():
    tokenizer = real_tokenizer("deepseek_r1_distill")
    outcome = encode(tokenizer, {"messages": [OWLS, REASONED], "rejected_response": "Nine."}, "pair", task="rm")
    assert tokenizer.decode(ids(*outcome.samples)) == text_of(tokenizer, [OWLS, REASONED])
    assert told(outcome, "some reasoning")


def test_the_token_that_ends_a_turn_is_trained_where_the_template_ends_no_answer():
    tokenizer = real_tokenizer("glm4moe")
    text, calling = (encode(tokenizer, {"messages": chat}) for chat in (TWO_ROUNDS, [OWLS, call({"a": 2})]))

    assert answers(tokenizer, text) == [f"\n<think></think>\n{word}<|user|>" for word in ("Two.", "Four.")]
    assert answers(tokenizer, calling)[0].endswith("</tool_call><|observation|>")
    assert (text.end_tokens, calling.end_tokens) == ({"<|user|>"}, {"<|observation|>"})


def test_eos_is_trained_where_no_token_ends_a_turn():
    template = "{% for m in messages %}{{ m.role + ': ' + m.content + '\n\n' }}{% endfor %}"
    tokenizer = tiny_tokenizer(template + "{{ 'assistant:' if add_generation_prompt }}")
    outcome = encode(tokenizer, {"messages": TWO_ROUNDS})

    assert prompts(tokenizer, outcome) == [prompt_of(tokenizer, TWO_ROUNDS[:end]) for end in (1, 3)]
    assert answers(tokenizer, outcome) == [f" Two.{END}", f" Four.{END}"] and told(outcome, f"so {END} is trained")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gptoss", [f"<|channel|>final<|message|>{word}<|return|>" for word in ("Two.", "Four.")]),
        ("olmo3_instruct", [f"Two.{END}", f"Four.{EOS}"]),
        ("metharme", ["Two.<|user|>", f"Four.{EOS}"]),
    ],
)
def test_a_last_answer_may_end_in_another_token_than_earlier_ones(name, expected):
    tokenizer = real_tokenizer(name)
    outcome = encode(tokenizer, {"messages": TWO_ROUNDS})
    assert answers(tokenizer, outcome) == expected
    assert tokenizer.decode(last_ids(outcome)) == text_of(tokenizer, TWO_ROUNDS)


def test_reasoning_reaches_the_key_that_the_template_reads():
    tokenizer, answer = real_tokenizer("gptoss"), assistant("Four.", thinking="Each has two.")
    outcome = encode(tokenizer, {"messages": [OWLS, answer]})
    assert tokenizer.decode(ids(*outcome.samples)) == text_of(tokenizer, [OWLS, answer])
    assert "analysis<|message|>Each has two." in answers(tokenizer, outcome)[0]


def test_a_chat_may_open_with_the_assistant(prepare, tokenizer):
    chat = [assistant("Hello."), OWLS, assistant("Four.")]
    data = prepare([{"messages": chat}, {"messages": [system("Greet."), *chat]}])

    assert [trained(tokenizer, row) for row in data.train] == [[f"Four.{END}"], [f"Hello.{END}", f"Four.{END}"]]
    assert tokenizer.decode(data.train[0].prompt) == prompt_of(tokenizer, chat[:2])
    assert "opens the chat has no prompt, and is not trained (1 row)" in summary(data)


@pytest.mark.parametrize("empty", ["", " \n"])
@pytest.mark.parametrize("templated", [True, False])
def test_an_empty_earlier_answer_is_not_trained_and_is_counted(prepare, tokenizer, empty, templated):
    data = prepare([{"messages": [user("Hm."), assistant(empty), *TWO_ROUNDS[2:]]}], use_chat_template=templated)
    assert trained(tokenizer, *data.train) == [
        f"Four.{END}"
    ] and "An empty assistant turn is not trained (1 row)" in summary(data)


PREFILLED = [user("Legs?"), assistant("Counting gives")]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1"])
@pytest.mark.parametrize("completion", [[assistant(" four.")], " four."])
def test_a_prefill_is_continued(name, completion):
    tokenizer, row = real_tokenizer(name), {"prompt": PREFILLED, "completion": completion}
    expected = text_of(tokenizer, PREFILLED, continue_final_message=True)
    single, online = encode(tokenizer, row), encode(tokenizer, row, "prompt")
    pair = encode(tokenizer, {"prompt": PREFILLED, "chosen": completion, "rejected": [assistant("!")]}, "pair")
    columns = online.samples[0].columns

    assert prompts(tokenizer, single) == prompts(tokenizer, online) == prompts(tokenizer, pair) == [expected]
    assert answers(tokenizer, single) == answers(tokenizer, pair) == [" four." + next(iter(single.end_tokens))]
    assert columns["solution"] == " four." and columns["response_prefix"].endswith("Counting gives")
    assert (columns["prompt"], columns["messages"]) == (PREFILLED, PREFILLED[:1])


def test_a_prefill_is_no_solution_and_works_without_a_template(tokenizer):
    assert "solution" not in encode(tokenizer, {"prompt": PREFILLED}, "prompt").samples[0].columns
    row, flags = {"prompt": PREFILLED, "completion": " four."}, {"use_chat_template": False}
    single, online = encode(tokenizer, row, **flags), encode(tokenizer, row, "prompt", **flags)
    assert prompts(tokenizer, single) == prompts(tokenizer, online) == ["Legs?Counting gives"]
    assert answers(tokenizer, single) == [f" four.{END}"]


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "qwen3"])
def test_a_prefill_may_stop_inside_the_reasoning(name):
    tokenizer = real_tokenizer(name)
    row = {"prompt": [OWLS, assistant("<think>\nEach has")], "completion": " two.\n</think>\n\nFour."}
    single, online = encode(tokenizer, row), encode(tokenizer, row, "prompt")
    expected = prompt_of(tokenizer, [OWLS]).removesuffix("<think>\n") + "<think>\nEach has"

    assert prompts(tokenizer, single) == prompts(tokenizer, online) == [expected]
    assert answers(tokenizer, single)[0].startswith(row["completion"])


def test_a_completion_may_start_with_the_reply_to_a_call_in_the_prompt(tokenizer):
    row = {"prompt": [OWLS, call({"a": 2})], "completion": [{"role": "tool", "content": "4"}, assistant("Four.")]}
    outcome = encode(tokenizer, row)
    assert answers(tokenizer, outcome) == [f"Four.{END}"] and OWLS["content"] in prompts(tokenizer, outcome)[0]


@pytest.mark.parametrize(
    ("keys", "weight"),
    [({key: 0}, 0) for key in ("step_loss_mask", "loss_mask", "loss_weight", "weight", "loss_scale", "Train")]
    + [({"training": False}, 0), ({"trainable": "false"}, 0), ({"masked": True}, 0), ({"loss": 1, "train": 0}, 0)]
    + [
        ({"step_loss_mask": 1}, 1),
        ({"masked": False}, 1),
        ({"loss_weight": 0.5}, 0.5),
        ({"weight": 2, "loss_weight": 0}, 0),
    ],
)
def test_other_trainers_masks_are_honoured(tokenizer, keys, weight):
    outcome = encode(tokenizer, {"messages": [OWLS, assistant("Nine.", **keys), user("No."), assistant("Four.")]})
    assert weighted(tokenizer, *outcome.samples) == [(f"Nine.{END}", weight)] * bool(weight) + [(f"Four.{END}", 1)]


def test_what_nothing_reads_is_named_in_the_summary(prepare):
    parts = [{"type": "text", "text": "Four.", "cache_control": {"type": "ephemeral"}}]
    chat = [OWLS | {"loss": True, "name": "Ann"}, assistant(parts, rating=5, refusal=None), user("Thanks.")]
    lines = summary(prepare([{"messages": chat, "chat_template_kwargs": {"effort": "low"}}]))

    assert "Template arguments not used: effort (1 row)" in lines
    assert "Keys of a turn not used: loss of a user turn, rating, cache_control of a content part (1 row)" in lines
    assert "some `name` keys of a prompt" in lines and "Turns after the last assistant turn are not used" in lines


def test_many_different_names_crowd_out_no_other_note(prepare):
    rows = [{"query": "q", "response": "a", f"c{index}": 1} for index in range(60)]
    lines = summary(prepare([*rows, {"messages": [OWLS, assistant("a", odd=1)]}]))
    assert "Columns not used: others (20 rows)" in lines and "Keys of a turn not used: odd" in lines


@pytest.mark.parametrize("name", ["llama3_1", "gptoss"])
@pytest.mark.parametrize("reply", [{"sum": 4, "é": [1]}, [1, 2], 4, '{"sum": 4}'])
def test_a_tool_reply_is_encoded_as_transformers_encodes_it(name, reply):
    tokenizer, chat = real_tokenizer(name), [OWLS, call({"a": 2}), {"role": "tool", "content": reply}, assistant("4")]
    if name == "gptoss" or not isinstance(reply, int):
        assert tokenizer.decode(last_ids(encode(tokenizer, {"messages": chat}))) == text_of(tokenizer, chat)
    else:
        assert prompts(tokenizer, encode(tokenizer, {"messages": chat}, "prompt")) == [prompt_of(tokenizer, chat[:3])]


def test_an_object_is_json_where_the_template_would_print_it_as_python():
    tokenizer = real_tokenizer("qwen2_5")
    outcome = encode(
        tokenizer, {"messages": [OWLS, call({}), {"role": "tool", "content": {"ok": True}}, assistant("4")]}
    )
    assert '<tool_response>\n{"ok": true}\n' in tokenizer.decode(ids(*outcome.samples))


@pytest.mark.parametrize("times", [0, 1, 2, 3])
@pytest.mark.parametrize(
    ("name", "wanted"), [("llama3_1", {"a": "é"}), ("qwen3", {"a": "é"}), ("deepseekv3", '{"a": "é"}')]
)
def test_arguments_take_the_form_that_the_template_wants(name, wanted, times):
    tokenizer, arguments = real_tokenizer(name), {"a": "é"}
    for _ in range(times):
        arguments = json.dumps(arguments, ensure_ascii=False)
    chat, expected = (
        [OWLS, call(each), {"role": "tool", "content": "4"}, assistant("4")] for each in (arguments, wanted)
    )
    outcome = encode(tokenizer, {"messages": chat})
    assert tokenizer.decode(last_ids(outcome)) == text_of(tokenizer, expected).rstrip()
    assert not outcome.tools_as_text


def test_a_tool_list_in_text_does_not_teach_another_call_format_than_the_templates():
    tokenizer = real_tokenizer("deepseekv3_v2")
    text = tokenizer.decode(ids(*encode(tokenizer, {"messages": [OWLS, call({"a": 2})], "tools": TOOLS}).samples))
    assert json.dumps(TOOLS[0]) in text and "<｜tool▁sep｜>add\n" in text and "<tool_call>" not in text


def test_a_tools_schema_may_be_a_string_of_json():
    tokenizer, encoded = real_tokenizer("qwen3"), [{"name": "add", "description": "Adds.", "parameters": "{}"}]
    outcome = encode(tokenizer, {"messages": [OWLS], "tools": json.dumps(json.dumps(encoded))}, "prompt")
    assert prompts(tokenizer, outcome) == [prompt_of(tokenizer, [OWLS], tools=TOOLS)]


@pytest.mark.parametrize(
    "row",
    [
        {"query": f"a{END}b", "response": "a"},
        {"query": "q", "response": f"a{END}b"},
        {"messages": [OWLS, call({"a": END})]},
        {"query": "q", "response": "a", "tools": [{"name": "add", "description": END}]},
        {"text": f"a{END}b"},
    ],
)
def test_special_tokens_in_the_text_are_counted(prepare, row):
    lines = summary(prepare([row, row, {"query": "q", "response": "a"}], tokenizer=tokenizer_with_bos(CHATML)))
    assert f"Special tokens in the text are read as control tokens: {END} (2 rows)" in lines

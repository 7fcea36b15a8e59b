"""The endpoint as the real `openai` client sees it."""

import asyncio
import functools
import math
import os
import resource
import socket
import ssl
import threading
import time
from importlib import resources

import openai
import pytest

from swift_megatron.envs.agent import endpoint
from swift_megatron.errors import ConfigError
from tests.envs.agent.plugin import TOOLS, results
from tests.support.playing import QUESTION, build_runner, play
from tests.support.scripted_sampler import call_text
from tests.support.tokenizer import tiny_tokenizer

TWO_CALLS = call_text("add", a=1, b=2) + "\n" + call_text("subtract", a=3, b=4)
# Loading certificates is most of what a client costs.
NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

pytestmark = pytest.mark.medium


def connect(base_url, api_key):
    return openai.OpenAI(
        base_url=base_url, api_key=api_key, http_client=openai.DefaultHttpxClient(verify=NO_CERTIFICATES)
    )


def talk(body, turns=("Hello.",), **options):
    """Plays `body(create, client)` as an agent, and returns the episode and what `body` returned."""
    returned, raised = [], []

    def agent(row, base_url, api_key):
        with connect(base_url, api_key) as client:
            try:
                returned.append(
                    body(functools.partial(client.chat.completions.create, model="m", messages=QUESTION), client)
                )
            except BaseException as error:
                raised.append(error)

    [played] = play({"agent": agent}, turns, agent="agent", **options)
    if raised:
        raise raised[0]
    return played, returned[0]


def refusal(call):
    with pytest.raises(openai.APIStatusError) as caught:
        call()
    return caught.value


def qwen3():
    return tiny_tokenizer((resources.files("trl") / "chat_templates/qwen3.jinja").read_text())


def test_a_stream_adds_up_to_the_whole_answer():
    def body(create, client):
        whole = create(tools=TOOLS, n=2, logprobs=True)
        options = {"tools": TOOLS, "n": 2, "logprobs": True, "stream_options": {"include_usage": True}}
        with client.chat.completions.stream(model="m", messages=QUESTION, **options) as stream:
            return whole, stream.get_final_completion()

    played, completions = talk(body, ["<think>\nHm.\n</think>\n\nSo:\n" + TWO_CALLS], tokenizer=qwen3())
    turns = iter(played.session.generations)
    for completion in completions:
        assert [each.index for each in completion.choices] == [0, 1]
        for choice, turn in zip(completion.choices, turns, strict=False):
            message = choice.message
            assert (message.reasoning_content.strip(), message.content.strip()) == ("Hm.", "So:")
            assert [each["content"] for each in results(message)] == ["3", "7"]
            assert choice.finish_reason == "tool_calls"
            assert [each.logprob for each in choice.logprobs.content] == turn.output.logprobs.tolist()
        usage = completion.usage
        assert (usage.prompt_tokens, usage.completion_tokens) == (len(turn.prompt.tokens), 2 * len(turn.output.tokens))
    assert (played.session.tool_calls, played.session.tool_failures) == (8, 4)


@pytest.mark.parametrize(
    ("options", "content", "reason"),
    [
        ({"max_tokens": 3}, "One", "length"),
        ({"max_completion_tokens": 5, "max_tokens": 9}, "One. ", "length"),
        ({"stop": "Two"}, "One. ", "stop"),
        ({"stop": ["x", "."]}, "One", "stop"),
        ({"stop": None, "user": "a", "response_format": {"type": "text"}, "store": False}, "One. Two.", "stop"),
    ],
)
def test_where_an_answer_ends(options, content, reason):
    _, choice = talk(lambda create, _: create(**options).choices[0], ["One. Two."])
    assert (choice.message.content, choice.finish_reason) == (content, reason)


def test_which_calls_come_back():
    def body(create, _):
        options = {"tool_choice": "none"}, {"parallel_tool_calls": False}
        return [create(tools=TOOLS, **each).choices[0].message for each in options]

    played, (without, single) = talk(body, [TWO_CALLS])
    assert (without.content, without.tool_calls) == (TWO_CALLS, None)
    assert "Adds." not in tiny_tokenizer().decode(played.session.generations[0].prompt.tokens)
    assert (single.content, [each.function.name for each in single.tool_calls]) == (None, ["add"])


@pytest.mark.parametrize(
    ("choice", "rest"),
    [("required", 'add", "arguments": {"a": 1}}\n</tool_call>'), (TOOLS[0], '", "arguments": {"a": 1}}\n</tool_call>')],
)
def test_a_required_call_is_opened_for_the_model_and_its_opening_is_not_trained(choice, rest):
    def body(create, _):
        message = create(tools=TOOLS, tool_choice=choice).choices[0].message
        create(tools=TOOLS, messages=[*QUESTION, message, *results(message)])
        return message

    played, message = talk(body, [rest, "."])
    assert (message.tool_calls[0].function.name, message.tool_calls[0].function.arguments) == ("add", '{"a": 1}')
    assert (
        tiny_tokenizer().decode(played.trajectory.tokens[played.trajectory.trained]) == f"{rest}<|im_end|>.<|im_end|>"
    )
    assert not played.trajectory.forks


def test_template_arguments_reach_the_template():
    arguments = {"chat_template_kwargs": {"enable_thinking": False}}
    played, _ = talk(lambda create, _: create(extra_body=arguments), tokenizer=qwen3())
    assert qwen3().decode(played.trajectory.prompt).endswith("</think>\n\n")


def test_what_cannot_be_honoured_is_refused_and_samples_nothing():
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]
    bad = [("response_format", {"type": "json_object"}), ("logit_bias", {"5": 1}), ("reasoning_effort", "low")]
    bad += [("top_logprobs", 2), ("tempreature", 1), ("n", 0), ("n", "2"), ("max_tokens", 0), ("stop", [""])]
    bad += [("tools", [{"type": "web_search"}]), ("tool_choice", "sometimes"), ("tool_choice", "required")]
    bad += [("messages", []), ("messages", image), ("messages", [{"role": "king", "content": "a"}])]

    def body(create, _):
        return [refusal(functools.partial(create, extra_body={name: value})) for name, value in bad]

    played, errors = talk(body)
    assert [(each.status_code, each.param) for each in errors] == [(400, name) for name, _ in bad]
    assert not played.session.generations


def test_other_requests_get_errors_in_openais_shape(monkeypatch):
    monkeypatch.setattr(endpoint, "MAX_BODY_BYTES", 2**20)

    def body(create, client):
        post = functools.partial(client.post, "/chat/completions", cast_to=object)
        calls = [
            lambda: client.responses.create(model="m", input="a"),
            lambda: create(messages=[{"role": "user", "content": "a" * 2**20}]),
            lambda: post(content=b"{"),
            lambda: post(content=b"[" * 100_000),
            lambda: post(content=b"[]"),
        ]
        return [each.id for each in client.models.list()], list(map(refusal, calls))

    _, (models, errors) = talk(body)
    assert models == ["tiny"]
    assert [each.status_code for each in errors] == [404, 413, 400, 400, 400]
    assert {each.type for each in errors} == {"invalid_request_error"}


def test_sampling_parameters_are_said_once_to_be_the_runs(caplog):
    talk(lambda create, _: [create(temperature=0, top_p=0.5) for _ in range(2)])
    [warning] = [each.message for each in caplog.records if each.name == endpoint.__name__]
    assert "temperature, top_p" in warning


def test_a_key_belongs_to_one_episode_and_ends_with_it():
    keys, statuses = [], []

    def agent(row, base_url, api_key):
        assert base_url.startswith("http://127.0.0.1:")
        for key in [*keys, "wrong"]:
            statuses.append(refusal(connect(base_url, key).models.list).status_code)
        keys.append(api_key)
        connect(base_url, api_key).chat.completions.create(model="m", messages=QUESTION)

    played = play({"agent": agent}, ["."], rollouts=2, agent="agent")
    assert statuses == [401] * 3 and len(set(keys)) == 2
    assert [len(each.session.generations) for each in played] == [1, 1]


def test_a_retry_after_a_time_out_gets_the_first_turn_and_an_unread_turn_is_not_trained():
    def body(create, client):
        impatient = functools.partial(
            client.with_options(timeout=0.2, max_retries=0).chat.completions.create, model="m"
        )
        for messages in (QUESTION, QUESTION * 2):
            with pytest.raises(openai.APITimeoutError):
                impatient(messages=messages)
        return [create().choices[0].message.content for _ in range(2)]

    played, answers = talk(body, ["First.", "Unread.", "Third."], delay=0.8)
    assert answers == ["First.", "Third."]
    assert [bool(each.trained.all()) for each in played.session.generations] == [True, False, True]
    assert [each["content"] for each in played.outcome.messages] == ["Go.", "First.", "Third."]


@pytest.mark.parametrize(
    ("flags", "code"), [({"max_turns": 2}, "episode_limit_reached"), ({"max_length": 60}, "context_length_exceeded")]
)
def test_an_agent_that_raises_at_a_limit_keeps_its_turns(flags, code):
    codes = []

    def agent(row, base_url, api_key):
        messages, client = row["messages"], connect(base_url, api_key)
        try:
            while True:
                answer = client.chat.completions.create(model="m", messages=messages).choices[0].message
                messages += [answer, {"role": "user", "content": "More, and more, please."}]
        except openai.BadRequestError as error:
            codes.append(error.code)
            raise

    [played] = play({"agent": agent}, ["Yes."], agent="agent", **flags)
    assert (codes, len(played.session.generations)) == ([code], 2) and math.isnan(played.outcome.rewards[0])
    assert [each["role"] for each in played.outcome.messages] == ["user", "assistant"] * 2


def test_a_failed_agent_is_dropped():
    def agent(row, base_url, api_key):
        if row["end"] == "silent":
            return 1
        connect(base_url, api_key).chat.completions.create(model="m", messages=QUESTION, max_tokens=row.get("cut"))
        return {"text": "good", "fine": True}[row["end"]]

    rows = [{"end": "raise"}, {"end": "text"}, {"end": "silent"}, {"end": "fine"}, {"end": "raise", "cut": 1}]
    raised, text, silent, fine, cut = play({"agent": agent}, ["Yes."], rows, agent="agent")
    assert "KeyError" in raised.failure and "finite number" in text.failure and "without asking" in silent.failure
    assert fine.outcome.rewards == [1.0] and math.isnan(cut.outcome.rewards[0])


def test_observations_are_cut_and_the_task_is_not():
    task = {"role": "user", "content": "t" * 200}

    def body(create, _):
        message = create(messages=[task], tools=TOOLS).choices[0].message
        result = results(message)[0] | {"content": "r" * 200}
        create(messages=[task, message, result, {"role": "user", "content": "u" * 200}], tools=TOOLS)

    played, _ = talk(body, [call_text("add", a=1), "."], max_observation_length=50)
    prompt = tiny_tokenizer().decode(played.session.generations[1].prompt.tokens)
    assert task["content"] in prompt and prompt.count("[150 characters left out]") == 2
    assert [each.get("name") for each in played.outcome.messages] == [None, None, "add", None, None]
    assert played.outcome.prompt_length == 1


def test_async_agents_that_block_hold_up_neither_the_endpoint_nor_each_other():
    barrier = threading.Barrier(3, timeout=20)

    async def agent(row, base_url, api_key):
        barrier.wait()
        time.sleep(0.05)
        return len(connect(base_url, api_key).chat.completions.create(model="m", messages=QUESTION, n=2).choices)

    played = play({"agent": agent}, ["."], [{}] * 3, agent="agent", tool_timeout=0.01)
    assert [each.outcome.rewards for each in played] == [[2]] * 3


def test_an_async_agent_is_cancelled_when_its_episode_times_out():
    cleaned = threading.Event()

    async def agent(row, base_url, api_key):
        try:
            await asyncio.Event().wait()
        finally:
            cleaned.set()

    [played] = play({"agent": agent}, ["."], agent="agent", episode_timeout=0.2)
    assert played.failure and cleaned.wait(20)


def test_many_agents_at_once_outgrow_a_low_limit_on_open_files():
    barrier, limits = threading.Barrier(64, timeout=60), resource.getrlimit(resource.RLIMIT_NOFILE)

    async def agent(row, base_url, api_key):
        with connect(base_url, api_key) as client:
            client.chat.completions.create(model="m", messages=QUESTION)
            return barrier.wait()

    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        played = play({"agent": agent}, ["."], [{}] * 64, agent="agent")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert sorted(each.outcome.rewards[0] for each in played) == list(range(64))


def test_a_proxy_is_not_used_for_the_endpoint(monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("NO_PROXY", "own.invalid")
        monkeypatch.setenv("no_proxy", "")
        _, completion = talk(lambda create, _: create())
    assert completion.choices[0].message.content == "Hello."
    assert os.environ["NO_PROXY"] == "own.invalid,127.0.0.1"


@pytest.mark.parametrize(
    ("agent", "message"),
    [(dict, "not a function"), (lambda row: 1, "cannot be called"), (lambda a, b, c: (yield), "yields")],
)
def test_a_bad_agent_is_refused(agent, message):
    with pytest.raises(ConfigError, match=message):
        build_runner({"agent": agent}, agent="agent")

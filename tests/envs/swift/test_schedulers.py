import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swift_megatron.envs.swift.masks import carry_over
from swift_megatron.errors import ConfigError
from tests.envs.swift.playing import END, contents, play, play_rows, prompts, runner_for, tokenizer, trained
from tests.support.scripted_sampler import call_text

OWN = {"multi_turn_scheduler": "own"}


@pytest.fixture
def scheduler(plugin):
    return lambda body: plugin(f"class Own(MultiTurnScheduler):\n{body}\nmulti_turns['own'] = Own\n")


ASKS_AGAIN = """
    def step(self, request, choice, turn):
        request.messages.append({"role": "user", "content": "Again."})
        return {"infer_request": request}
"""
APPENDS_IDS = """
    def step(self, request, choice, turn):
        ids, added = choice.token_ids[:-1], self.infer_engine.template.tokenizer.encode(request.data_dict["add"])
        mask = [0] + [1] * (len(ids) - 1) + [1] * len(added)
        return {"infer_request": request, "response_token_ids": ids + added, "response_loss_mask": mask}
"""


def test_hooks_run_in_order_with_the_row_and_the_turn(scheduler):
    module = scheduler("""
    seen = []

    async def on_trajectory_start(self, requests):
        requests[0].messages[0]["content"] += requests[0].data_dict["more"]

    async def on_turn_end(self, request, choice, turn):
        self.seen.append(("end", turn, request.messages[-1]["content"], choice.finish_reason))
        return {"rollout_infos": {"ended": turn}} | ({"done": False} if turn == 1 else {})

    def check_finished(self, request, choice, turn):
        self.seen.append(("check", turn, len(choice.token_ids) == len(choice.logprobs["content"])))
        return True

    def step(self, request, choice, turn):
        self.seen.append(("step", turn))
        request.messages.append({"role": "user", "content": "Again."})
        return {"infer_request": request, "rollout_infos": {"stepped": turn}}
""")
    played = play(["one", "two"], {"more": " Now."}, **OWN)
    first, second = [("end", 1, "one", "stop"), ("check", 1, True)], [("end", 2, "two", "stop"), ("check", 2, True)]
    assert module.Own.seen == [*first, ("step", 1), *second]
    assert contents(played) == ["Go. Now.", "one", "Again.", "two"]
    assert played.outcome.infos == {"ended": 2, "stepped": 1, "num_turns": 2}
    assert trained(played) == ["one" + END, "two" + END]
    assert (played.outcome.prompt_length, played.trajectory.forks) == (1, ())


def test_tool_calls_are_parsed_and_stay_in_the_content(scheduler):
    module = scheduler("""
    def check_finished(self, request, choice, turn):
        Own.message = choice.message
        return True
    step = check_finished
""")
    tools = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {}}}]
    played = play([call_text("add", a=1)], {"tools": tools}, **OWN)
    (call,) = module.Own.message.tool_calls
    assert (call.function.name, call.function.arguments) == ("add", '{"a": 1}')
    assert module.Own.message.content == call_text("add", a=1)
    assert "Adds." in prompts(played)[0] and played.session.tool_calls == 1


def test_last_round_trains_the_last_message(scheduler):
    scheduler(ASKS_AGAIN)
    assert trained(play(["one", "two"], max_turns=2, loss_scale="last_round", **OWN)) == ["", "two" + END]


def test_a_mask_overrides_last_round(scheduler):
    scheduler(ASKS_AGAIN.replace("request}", 'request, "response_loss_mask": [0, 1, 1, 0]}'))
    assert trained(play(["xyz", "two"], max_turns=2, loss_scale="last_round", **OWN)) == ["yz", "two" + END]


def test_a_schedulers_ids_continue_the_message_and_only_sampled_ones_are_trained(scheduler):
    scheduler(APPENDS_IDS)
    played = play(["xyz", "qq", "!"], {"add": "=4"}, max_turns=3, **OWN)
    assert prompts(played)[2].endswith("assistant\nxyz=4qq=4")
    assert trained(played) == ["yz", "q", "!" + END]
    assert contents(played) == ["Go.", "xyz=4qq=4!"]


def test_ids_that_no_text_encodes_to_reach_the_next_prompt(scheduler):
    scheduler("""
    def step(self, request, choice, turn):
        ids = choice.token_ids + request.data_dict["add"]
        return {"infer_request": request, "response_token_ids": ids}
""")
    half_a_character = tokenizer().encode("é")[:1]
    played = play(["a", "b"], {"add": half_a_character}, max_turns=2, **OWN)
    first, second = played.session.generations
    assert second.prompt.tokens.tolist() == [*first.prompt.tokens, *first.output.tokens, *half_a_character]


def test_text_added_to_the_message_is_continued(scheduler):
    scheduler("""
    def step(self, request, choice, turn):
        Own.content = choice.message.content
        request.messages[-1]["content"] += "=4"
        return request, {"old": True}
""")
    played = play(["a", "b", "c"], max_turns=3, **OWN)
    assert contents(played) == ["Go.", "a=4b=4c"] and prompts(played)[2].endswith("assistant\na=4b=4")
    assert played.outcome.infos["old"]


@pytest.mark.parametrize(
    "body",
    [
        ASKS_AGAIN.replace('"Again."', 'request.data_dict["add"]'),
        APPENDS_IDS,
        ASKS_AGAIN.replace(
            '.append({"role": "user", "content": "Again."})', '[-1]["content"] += request.data_dict["add"]'
        ),
    ],
    ids=["turn", "ids", "text"],
)
def test_observations_are_limited_and_the_prompt_is_not(scheduler, body):
    scheduler(body)
    row = {"add": "#" * 500, "messages": [{"role": "user", "content": "@" * 100}]}
    played = play(["a"], row, max_turns=3, max_observation_length=10, **OWN)
    for text in prompts(played)[-1], "".join(contents(played)):
        assert (text.count("@"), text.count("#"), text.count("[490 characters left out]")) == (100, 20, 2)


def test_rewritten_history_forks_and_every_turn_is_trained(scheduler):
    scheduler(
        ASKS_AGAIN.replace("request.messages.append", 'request.messages[-1]["content"] = "-"; request.messages.append')
    )
    played = play(["one", "two", "end"], max_turns=3, **OWN)
    assert "one" not in prompts(played)[1] and len(played.trajectory.forks) == 2
    assert trained(played) == ["one" + END, "two" + END, "end" + END]


@pytest.mark.parametrize(
    "body",
    [
        ASKS_AGAIN,
        ASKS_AGAIN.replace("request.messages.append", "request.messages.clear(); request.messages.append"),
        """
    async def run(self, request, config):
        while True:
            try:
                await self.infer_engine.infer_async(request, config)
            except Exception:
                pass
""",
    ],
    ids=["grows", "forgets", "retries"],
)
def test_a_scheduler_that_never_ends_is_ended_by_the_limits(scheduler, body):
    scheduler(body)
    played = play(["x" * 30], max_length=200, **OWN)
    assert 1 < len(played.session.generations) <= 7 and contents(played)[-1] == "x" * 30
    assert played.session.limit == "--max_length"


def test_a_slow_sync_hook_holds_up_only_its_own_episode(scheduler):
    scheduler("""
    other_has_ended = threading.Event()

    def check_finished(self, request, choice, turn):
        if turn == 3:
            self.other_has_ended.set()
        return turn == 3

    def step(self, request, choice, turn):
        assert not request.data_dict["slow"] or self.other_has_ended.wait(20)
        request.messages.append({"role": "user", "content": "Again."})
        return {"infer_request": request}
""")
    played = play_rows(lambda prompt, rng: "a", [{"slow": True}, {"slow": False}], **OWN)
    assert [each.failure for each in played] == [None, None]


OWN_RUN = """
    async def run(self, request, config, **kwargs):
        async def ask():
            response = await self.infer_engine.infer_async(request, config, **kwargs)
            return response, response.choices[0].token_ids

        def keep(response):
            request.messages.append({"role": "assistant", "content": response.choices[0].message.content})
            return copy.deepcopy(request.messages)

        await ask()
        first, first_ids = await ask()
        first_messages = keep(first)
        request.messages.append({"role": "user", "content": "Again."})
        last, last_ids = await ask()
        messages = keep(last)
        return RETURNED
"""


@pytest.mark.parametrize(
    ("returned", "loss_scale", "expected"),
    [
        ("RolloutOutput(last, messages)", "default", ["one" + END, "two" + END]),
        ("RolloutOutput(last, messages)", "last_round", ["", "two" + END]),
        ("RolloutOutput(last, messages, [first_ids, last_ids])", "last_round", ["", "two" + END]),
        (
            "RolloutOutput(last, messages, [first_ids[:1], last_ids], [[1], [0] * (len(last_ids) - 1) + [1]])",
            "last_round",
            ["o", END],
        ),
        (
            "[RolloutOutput(first, first_messages, first_ids), RolloutOutput(last, messages, last_ids)]",
            "last_round",
            ["one" + END, "two" + END],
        ),
    ],
)
def test_an_own_run_trains_what_its_outputs_hold(scheduler, returned, loss_scale, expected):
    scheduler(OWN_RUN.replace("RETURNED", returned))
    played = play(["on trial", "one", "two"], loss_scale=loss_scale, **OWN)
    assert trained(played) == ["", *expected]
    assert contents(played) == ["Go.", "one", "Again.", "two"]


def test_a_run_that_calls_the_base_class_keeps_its_masks(scheduler):
    scheduler(
        APPENDS_IDS
        + """
    async def run(self, request, config):
        output = await super().run(request, config)
        assert sum(map(sum, output.response_loss_mask)) == sum(map(len, output.rollout_logprobs))
        return output
"""
    )
    assert trained(play(["xyz", "qq", "!"], {"add": "=4"}, max_turns=3, **OWN)) == ["yz", "q", "!" + END]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.tuples(st.integers(1, 3), st.booleans()), max_size=5), min_size=1, max_size=4))
def test_masks_find_their_turns_among_observations(turns):
    sampled = [np.array([*(token for token, _ in turn), 0], np.int32) for turn in turns]
    masks = [[*(kept for _, kept in turn), True] for turn in turns]
    lists = [([*ids, 1, 2, 9], [*mask, 0, 0, 0]) for ids, mask in zip(sampled, masks, strict=True)]
    assert [each.tolist() for each in carry_over(sampled, lists)] == masks


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("    def step(self, *_): return None", "step must return a dict"),
        (ASKS_AGAIN.replace("request}", 'request, "response_loss_mask": [1]}'), "has 1 entries"),
        (ASKS_AGAIN.replace("request}", 'request, "response_token_ids": [10**6]}'), "outside the vocabulary"),
        (ASKS_AGAIN.replace("return", 'request.images.append("a.png"); return'), "only text is supported"),
        ("    async def run(self, *_): return 3", "RolloutOutput"),
        (
            "    async def run(self, r, _): await self.infer_engine.infer_async(r, RequestConfig(temperature=0))",
            "temperature=0",
        ),
    ],
)
def test_a_broken_contract_drops_the_episode_with_the_cause(scheduler, body, cause):
    scheduler(body)
    assert cause in play(["abc"], fails=True, max_turns=2, **OWN).failure


@pytest.mark.parametrize(("sampled_at", "seen"), [(None, 0.7), (0.0, 0.0)])
def test_a_scheduler_sees_the_evaluations_temperature_and_may_still_ask_for_trainings(scheduler, sampled_at, seen):
    module = scheduler("""
    async def run(self, request, config):
        type(self).seen = config.temperature
        await self.infer_engine.infer_async(request, config)
        response = await self.infer_engine.infer_async(request, RequestConfig(temperature=0.7))
        return RolloutOutput(response=response)
""")
    play(["abc"], sampled_at=sampled_at, temperature=0.7, max_turns=2, **OWN)
    assert module.Own.seen == seen


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("multi_turns['owl'] = GYMScheduler", "own is not in `multi_turns`.*Did you mean owl"),
        ("multi_turns['own'] = GYMScheduler()", "Store the class"),
        ("multi_turns['own'] = type('Own', (), {})", "Own is not a scheduler"),
        ("multi_turns['own'] = type('Own', (MultiTurnScheduler,), {})", "neither step nor run"),
        ("multi_turns['own'] = lambda depth: None", "could not be built.*depth"),
        ("multi_turns['own'] = type('Own', (GYMScheduler,), {'async_infer': lambda: 0})", "overrides async_infer"),
    ],
)
def test_a_bad_scheduler_is_refused(plugin, source, message):
    plugin(source)
    with pytest.raises(ConfigError, match=message):
        runner_for(**OWN)


def test_the_import_paths_of_version_3(plugin):
    header = """
from swift.llm import RolloutInferRequest
from swift.llm.infer.protocol import ChatCompletionResponseChoice
from swift.plugin import multi_turns
from swift.plugin.multi_turn import MultiTurnScheduler
"""
    source = """
class Own(MultiTurnScheduler):
    def __init__(self, max_turns=None):
        super().__init__(max_turns=max_turns)

    def step(self, request, choice, turn):
        messages = [*request.messages, {"role": "user", "content": "Again."}, {"role": "assistant", "content": None}]
        return RolloutInferRequest(messages)

multi_turns["own"] = Own
"""
    plugin(source, header)
    assert contents(play(["a", "b"], max_turns=2, **OWN)) == ["Go.", "a", "Again.", "b"]


def test_math_tip_trick_cuts_a_wrong_answer_and_goes_on_once():
    flags, row = {"multi_turn_scheduler": "math_tip_trick"}, {"solution": "owl"}
    played = play(["Hm. <answer>cat</answer>", " <answer>dog</answer>"], row, **flags)
    assert trained(played) == ["Hm. ", " <answer>dog</answer>" + END]
    assert contents(played)[-1] == "Hm. But wait, I may have made a mistake. <answer>dog</answer>"
    assert trained(play(["cat", "dog"], row, **flags)) == ["cat", "dog" + END]
    assert len(trained(play(["<answer>owl</answer>"], row, **flags))) == 1


def test_thinking_tips_trains_each_try_and_drops_earlier_reasoning():
    said = ["<think>Hm.</think>cat", "<think>No.</think>dog"]
    flags = {"multi_turn_scheduler": "thinking_tips_scheduler", "loss_scale": "last_round"}
    played = play(said, {"solution": "owl"}, **flags)
    assert trained(played) == [each + END for each in said]
    assert "Hm." not in prompts(played)[1] and "wrong" in prompts(played)[1]

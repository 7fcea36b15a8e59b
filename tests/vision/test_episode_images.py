"""Images that tools, environments, schedulers and agents bring into an episode. No model runs."""

import asyncio
import base64
import copy
import functools
import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image as Pillow

from swift_megatron.config import TrainConfig
from swift_megatron.data.images.processor import attach_image_processor
from swift_megatron.data.tokenize.encoder import RowEncoder
from swift_megatron.envs.runner import Assignment
from swift_megatron.envs.swift.gym import Env
from swift_megatron.envs.swift.registry import envs, multi_turns
from swift_megatron.envs.swift.schedulers import MultiTurnScheduler
from swift_megatron.rewards.keywords import Keywords, RewardInput, TrainerState
from swift_megatron.types import CompletionOutput, locate_images
from tests.support.playing import _InOrder, build_runner
from tests.support.scripted_sampler import call_text
from tests.vision.plugin import picture
from tests.vision.support import draw_image

LOOK = call_text("look")
pytestmark = pytest.mark.medium


def png(seed):
    picture(seed).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def data_url(seed):
    return "data:image/png;base64," + base64.b64encode(png(seed)).decode()


class Game:
    def __init__(self, folder, work):
        from transformers import AutoTokenizer

        config = TrainConfig(task="grpo", model=str(folder), dataset=["a.jsonl"], reward_funcs=["format"])
        self.tokenizer, self.path = AutoTokenizer.from_pretrained(folder), draw_image(work, 0)
        self.processor = attach_image_processor(config, self.tokenizer, folder)
        row = {"messages": [{"role": "user", "content": "See <image>."}], "images": [self.path]}
        (self.row,) = RowEncoder(config, self.tokenizer, "prompt", 4000).encode(row).samples

    def play(self, plugin, turns, **flags):
        runner = build_runner(plugin, self.tokenizer, **flags)

        async def one():
            await runner.player.open()
            played = await runner.play([Assignment(self.row, 0, 0, 0)], _InOrder(self.tokenizer, turns, 0))
            await runner.close(played)
            await runner.player.close()
            return played[0]

        return asyncio.run(one())

    def with_tool(self, result, turns=(LOOK, "Done."), **flags):
        def look():
            """Looks."""
            return result() if callable(result) else result

        return self.play({"look": look}, turns, tools=["look"], **flags)

    def assert_shows(self, played, *seeds):
        """The last prompt has these pictures, None being the row's, behind the earlier turns' own ids."""
        assert not played.failure, played.failure
        prompt = played.session.generations[-1].prompt
        shown = [self.processor.picture(image) for image, _ in locate_images(prompt.tokens, prompt.images)]
        expected = [Pillow.open(self.path) if seed is None else picture(seed) for seed in seeds]
        assert [each.tobytes() for each in shown] == [each.tobytes() for each in expected]
        assert not played.trajectory.forks and self.processor.placeholder_id not in prompt.tokens
        assert not played.trajectory.trained[played.trajectory.tokens < 0].any()
        messages = json.dumps(played.transcript.portable().messages)
        assert messages.count('"type": "image"') == len(seeds) and "zq7f" not in messages


@pytest.fixture(scope="module")
def game(vision_model, tmp_path_factory):
    return Game(vision_model(), tmp_path_factory.mktemp("game"))


RESULTS = {
    "Pillow": lambda: picture(1),
    "bytes": lambda: png(1),
    "list": lambda: ["Text with <image> in it.", picture(1)],
    "TRL": lambda: [{"type": "image", "image": picture(1)}, {"type": "text", "text": "Here."}],
    "OpenAI": lambda: [{"type": "image_url", "image_url": {"url": data_url(1)}}],
    "MCP": lambda: {"type": "image", "data": base64.b64encode(png(1)).decode(), "mimeType": "image/png"},
    "images": lambda: {"text": "Here.", "images": [picture(1)]},
}


@pytest.mark.parametrize("form", RESULTS)
def test_a_tool_may_return_an_image(game, form):
    game.assert_shows(game.with_tool(RESULTS[form]), None, 1)


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        (lambda: png(1)[:60], "broken or cut short"),
        ([{"type": "image", "image": "https://example.invalid/a.png"}], "no URL is fetched"),
        ([{"type": "image"}], "names no image"),
        ([{"type": "video", "video": "a.mp4"}], "video"),
    ],
)
def test_a_bad_image_is_the_tools_error(game, result, cause):
    played = game.with_tool(result)
    game.assert_shows(played, None)
    assert played.stats["tool_failures"] == 1 and cause in played.transcript.messages[2]["content"]


def test_a_named_file_is_read_only_from_the_allowed_folder(game, tmp_path):
    (allowed := tmp_path / "allowed").mkdir()
    for path in (allowed / "a.png", tmp_path / "b.png"):
        picture(1).save(path)
    (allowed / "link.png").symlink_to(tmp_path / "b.png")

    def naming(name, **flags):
        return game.with_tool([{"type": "image", "image": name}], **flags)

    flags = {"allowed_local_media_path": str(allowed)}
    game.assert_shows(naming(f"{allowed}/a.png", **flags), None, 1)
    game.assert_shows(naming(Path(tmp_path / "b.png")), None, 1)
    game.assert_shows(naming(game.path), None, None)
    refused = [naming(f"{allowed}/{name}", **flags) for name in ("../b.png", "link.png")]
    for played in [naming(f"{allowed}/a.png"), *refused]:
        game.assert_shows(played, None)
        assert "--allowed_local_media_path" in played.transcript.messages[2]["content"]


@pytest.mark.parametrize("limit", [1, 4, 7, 12, 29, 30])
def test_the_limit_on_observations_cuts_only_text(game, limit):
    parts = [picture(1), "a" * 5, picture(2), "b" * 20, picture(3), "c" * 5]
    played = game.with_tool(parts, max_observation_length=limit)
    game.assert_shows(played, None, 1, 2, 3)
    text = "".join(part.get("text", "") for part in played.transcript.messages[2]["content"])
    whole = "a" * 5 + "b" * 20 + "c" * 5
    cut = f"{whole[: limit - limit // 2]}\n[{30 - limit} characters left out]\n{whole[30 - limit // 2 :]}"
    assert text == (whole if limit == 30 else cut)


def test_an_image_that_does_not_fit_ends_the_episode_before_it(game):
    length = len(game.with_tool(picture(1)).session.generations[-1].prompt.tokens)
    played = game.with_tool(picture(1), max_length=length - 1)
    game.assert_shows(played, None)
    assert played.session.limit == "--max_length"
    first = len(played.session.generations[0].prompt.tokens)
    inside = int(np.flatnonzero(played.session.generations[0].prompt.tokens < 0)[1])
    assert "leaves no room" in game.with_tool("a", max_length=first - inside, truncation_strategy="left").failure


def test_an_environment_gets_the_rows_image_and_may_show_its_own(game):
    class Screen:
        def reset(self, images, **_):
            assert images[0].size == Pillow.open(game.path).size
            return picture(1)

        def look(self):
            """Looks."""
            return picture(2)

    game.assert_shows(game.play({"Screen": Screen}, [LOOK, "Done."], environment_factory="Screen"), None, 1, 2)


def test_a_scheduler_adds_images_as_in_ms_swift(game, monkeypatch):
    class Zooms(MultiTurnScheduler):
        def step(self, request, choice, turn):
            assert request.images[0] == game.path and request.messages[0]["content"] == "See <image>."
            request.messages.append({"role": "user", "content": "<image>Closer."})
            request.images.append(self.next(turn))
            return {"infer_request": request}

    monkeypatch.setitem(multi_turns, "zooms", Zooms)
    play = functools.partial(game.play, {}, ["a", "b", "c"], multi_turn_scheduler="zooms", max_turns=3)
    Zooms.next = staticmethod(picture)
    game.assert_shows(play(), None, 1, 2)
    Zooms.next = staticmethod(lambda turn: png(turn)[:60])
    assert "broken or cut short" in play().failure


def test_a_gym_environment_may_draw_each_frame_into_one_image(game, monkeypatch):
    class Frames(Env):
        async def reset(self, config):
            config.images, self.frame = [], picture(1)
            return ["Start.", self.frame], {}, ""

        async def step(self, action):
            self.frame.paste(picture(len(action)))
            return self.frame, 1.0, len(action) > 4, {}

        async def close(self):
            pass

    monkeypatch.setitem(envs, "frames", Frames)
    game.assert_shows(game.play({}, ["a", "b", "c"], gym_env="frames", max_turns=5), 1, 2, 4)


def test_an_agent_sends_images_and_cannot_name_a_file(game, tmp_path):
    import openai

    picture(2).save(tmp_path / "a.png")

    def agent(row, base_url, api_key):
        ask = functools.partial(openai.OpenAI(base_url=base_url, api_key=api_key).chat.completions.create, model="m")
        messages = [
            *row["messages"],
            {"role": "assistant", "content": ask(messages=row["messages"]).choices[0].message.content},
        ]

        def showing(url):
            return [*messages, {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]

        with pytest.raises(openai.BadRequestError, match="allowed_local_media_path"):
            ask(messages=showing(f"file://{tmp_path}/a.png"))
        ask(messages=showing(data_url(1)))
        return 1.0

    game.assert_shows(game.play({"agent": agent}, ["a", "b"], agent="agent"), None, 1)


def test_rewards_get_images_in_the_form_of_their_library(game):
    played, nothing = game.with_tool(png(1)), CompletionOutput(np.ones(1, np.int32), np.zeros(1, np.float32), False)
    inputs = [RewardInput(game.row, nothing, played.transcript.portable())]
    trl, swift = (Keywords(game.tokenizer).build(kind, inputs, TrainerState(0, 1)) for kind in ("trl", "swift"))
    own = Pillow.open(game.path).convert("RGB")
    assert isinstance(trl["images"][0][0], Pillow.Image) and copy.deepcopy(trl["images"][0]) == [own]
    assert trl["prompts"][0][0]["content"][1]["image"] == own
    assert np.array_equal(trl["completions"][0][1]["content"][0]["image"], picture(1))
    assert swift["images"] == [[{"bytes": None, "path": game.path}, {"bytes": png(1), "path": None}]]
    assert [each["content"] for each in swift["messages"][0][::2]] == ["See <image>.", "<image>"]

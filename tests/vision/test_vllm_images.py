"""Prompts with images on their way to a mock of vLLM."""

import base64
import io
import json

import numpy as np
import pytest
import torch
from PIL import Image

from swift_megatron.data.formats.media import mark_of
from swift_megatron.envs.limits import LimitReached
from swift_megatron.errors import ConfigError, RunError
from swift_megatron.parallel.stop_requests import AbandonedStep
from swift_megatron.rollout.engines.interface import Request, SamplingParams
from swift_megatron.rollout.engines.vllm import create_vllm_sampler
from swift_megatron.rollout.engines.vllm.images import GENERATE, VllmImages
from swift_megatron.rollout.engines.vllm.sampling import EngineLimits
from swift_megatron.rollout.engines.vllm.served_model import ConfigChanges
from swift_megatron.rollout.engines.vllm.server import check_servers
from swift_megatron.types import TurnRequest, with_placeholders
from tests.rollout.vllm.conftest import one_rank, start_mock, weights  # noqa: F401
from tests.rollout.vllm.mock_engine import Engine032, install_engine
from tests.rollout.vllm.support import IdleTrainer, ModuleWeights, vllm_config
from tests.support.ranks import run_ranks
from tests.vision.real_vllm import prompts_with_images
from tests.vision.support import FAMILIES


def unexpanded(images, row):
    """What vLLM is made for: the template's own text, with one token for each image."""
    return images.tokenizer.apply_chat_template(row.columns["messages"], add_generation_prompt=True)["input_ids"]


def pictures_in(body):
    return [Image.open(io.BytesIO(base64.b64decode(part["url"].partition(",")[2]))) for part in body["content_parts"]]


@pytest.mark.parametrize(
    "family",
    [pytest.param(each, marks=pytest.mark.medium if each == "idefics3" else pytest.mark.slow) for each in FAMILIES],
)
def test_each_image_is_sent_as_one_token_and_a_picture(vision_model, tmp_path, family):
    images, rows = prompts_with_images(vllm_config(), vision_model(family), tmp_path)
    for row in rows[:2]:
        body = images.for_server(row.prompt, row.images, {})
        assert body["token_ids"] == unexpanded(images, row)
        assert pictures_in(body) == [Image.open(path) for path in row.columns["images"]]


@pytest.mark.medium
def test_a_server_gets_a_picture_as_a_viewer_shows_it(vision_model, tmp_path):
    images, _ = prompts_with_images(vllm_config(), vision_model(), tmp_path)
    Image.new("RGBA", (20, 20)).save(tmp_path / "clear.png")
    image = images.processor.describe(str(tmp_path / "clear.png"))
    tokens = images.processor.encode(mark_of(image), [image], lambda text: np.array(images.tokenizer.encode(text)))
    (sent,) = pictures_in(images.for_server(tokens, [image], {}))
    assert sent.getcolors() == [(400, (255, 255, 255))]


@pytest.mark.medium
def test_a_server_must_read_the_same_prompt(vision_model, tmp_path, one_rank, start_mock, weights):  # noqa: F811
    mock = start_mock()
    mock.model_config["max_model_len"] = 256
    config = vllm_config(vllm_server_base_url=[mock.url])
    images, (row, _, text) = prompts_with_images(config, vision_model(), tmp_path)
    sampler = create_vllm_sampler(
        config, weights, IdleTrainer(), vision_model(), tmp_path, 256, ConfigChanges(images=images)
    )
    params = SamplingParams(2, (2,), len(images.tokenizer), banned_ids=(images.processor.placeholder_id,))
    requests = [Request(each.prompt, 1, 0, images=each.images) for each in (row, text)]
    choice = {"index": 0, "token_ids": [7, 8], "logprobs": {"content": [{"logprob": -1.0}, {"logprob": -2.0}]}}
    ours = with_placeholders(row.prompt, images.processor.placeholder_id).tolist()
    mock.script[GENERATE] += [
        (200, {"choices": [choice], "prompt_token_ids": ids}) for ids in (ours, ours[:5] + ours[6:])
    ]
    try:
        sampler.sync()
        (first,), _ = sampler.generate(requests, params)
        assert (first.tokens.tolist(), first.logprobs.tolist()) == ([7, 8], [-1.0, -2.0])
        assert str(images.processor.placeholder_id) in mock.bodies(GENERATE)[0]["sampling_params"]["logit_bias"]
        assert [each["prompt"] for each in mock.bodies("/v1/completions")] == [text.prompt.tolist()]
        with pytest.raises(AbandonedStep, match="other tokens than training does"):
            sampler.generate(requests, params)
    finally:
        sampler.close()


@pytest.mark.medium
def test_a_server_that_cannot_take_the_images_is_refused_with_its_command(vision_model, tmp_path, one_rank, start_mock):  # noqa: F811
    mock = start_mock()
    config = vllm_config(vllm_server_base_url=[mock.url], max_pixels=256)
    changes = ConfigChanges(images=prompts_with_images(config, vision_model(), tmp_path)[0])
    smaller = {"size": {"longest_edge": 16}}
    for settings, status, cause in [
        ({"language_model_only": True}, None, "takes no images"),
        ({"mm_processor_kwargs": smaller}, 404, "takes no images"),
        ({"mm_processor_kwargs": None}, 400, "another size"),
    ]:
        mock.model_config["multimodal_config"] = settings
        mock.script[GENERATE] += [(status, "")] * bool(status)
        with pytest.raises(ConfigError, match=cause) as caught:
            check_servers(config, changes)
        assert f"--enable-scale-out --mm-processor-kwargs '{json.dumps(smaller)}'" in str(caught.value)
    mock.model_config["multimodal_config"] = {"mm_processor_kwargs": smaller}
    assert check_servers(config, changes) == 16


@pytest.mark.medium
def test_the_limit_on_images_refuses_a_row_and_ends_an_episode(vision_model, tmp_path):
    images, (one, three, _) = prompts_with_images(vllm_config(), vision_model(), tmp_path)
    limits = EngineLimits(256, 0, VllmImages(images.processor, images.tokenizer, most=2))
    limits.check_images(one.prompt, one.images)
    with pytest.raises(ConfigError, match="--vllm_limit_mm_per_prompt"):
        limits.check_images(three.prompt, three.images)
    with pytest.raises(LimitReached):
        limits.check_turn(TurnRequest(0, 0, three.prompt, 1, 0, images=three.images))


def _colocated(folder, work):
    calls = []
    install_engine(observe=calls.append)
    config = vllm_config(max_pixels=256, vllm_limit_mm_per_prompt={"image": 3}, vllm_mm_processor_cache_gb=0)
    images, (row, *_) = prompts_with_images(config, folder, work)
    policy = ModuleWeights(torch.nn.Linear(3, 2).cuda())
    sampler = create_vllm_sampler(config, policy, IdleTrainer(), folder, work, 256, ConfigChanges(images=images))
    engine = Engine032.latest
    assert engine.options.items() >= {"skip_tokenizer_init": False, "mm_processor_cache_gb": 0}.items()
    assert engine.options["mm_processor_kwargs"] == {"size": {"longest_edge": 16}}
    assert engine.options["limit_mm_per_prompt"]["image"] == 3 and "language_model_only" not in engine.options
    sampler.sync()
    assert calls.index("reload_weights") < calls.index("reset_encoder_cache")
    with pytest.raises(RunError, match="other tokens than training does"):  # The mock expands nothing.
        sampler.generate([Request(row.prompt, 1, 0, images=row.images)], SamplingParams(2, (2,), len(images.tokenizer)))


@pytest.mark.slow
@pytest.mark.gpu
def test_a_colocated_engine_gets_the_flags_and_forgets_encoded_images(vision_model, tmp_path):
    run_ranks(1, _colocated, vision_model(), tmp_path, cuda=True)

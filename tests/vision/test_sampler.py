"""The built-in samplers with images, against transformers on the same inputs."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
import pytest
import torch

from swift_megatron.rollout.engines.interface import SamplingParams
from tests.rollout.built_in.built_in_ranks import on_ranks
from tests.rollout.built_in.oracle import HALF_PRECISION, slow
from tests.support.ranks import run_ranks
from tests.support.training import make_config
from tests.vision import sampler_ranks
from tests.vision.support import FAMILIES, Oracle, draw_image

TP_PP = {"tp": 2, "sp": True, "pp": 2}


class Case(NamedTuple):
    folder: object
    paths: list
    oracle: Oracle
    greedy: SamplingParams

    def sample(self, jobs, **layout):
        """For each job, what every rank sampled."""
        return list(zip(*on_ranks(sampler_ranks.sample, self.folder, self.paths, jobs, **layout), strict=True))

    @torch.no_grad()
    def assert_matches(self, ranks, params, count, tolerance=1e-4):
        distinct = {
            (request.prompt.tobytes(), output.tokens.tobytes(), output.logprobs.tobytes()): (request, output)
            for rank in ranks
            for request, output in rank.pairs
        }
        assert len({prompt for prompt, *_ in distinct}) == count
        for request, output in distinct.values():
            inputs = self.oracle.inputs(np.concatenate([request.prompt, output.tokens]), request.images)
            ids, start = inputs["input_ids"][0], len(request.prompt)
            logits = self.oracle.model(**inputs, use_cache=False).logits[0, start - 1 : -1].double()
            expected = (logits / (params.temperature or 1)).log_softmax(1).gather(1, ids[start:, None])[:, 0]
            np.testing.assert_allclose(output.logprobs, expected, rtol=0, atol=tolerance)
            assert not np.isin(output.tokens, params.banned_ids).any()
            if params.temperature == 0:
                penalty = params.repetition_penalty
                for at, row in enumerate(logits):
                    seen = ids[: start + at]
                    row[seen] = torch.where(row[seen] < 0, row[seen] * penalty, row[seen] / penalty)
                logits[:, params.banned_ids] = -torch.inf
                assert output.tokens.tolist() == logits[:, : params.vocab_size].argmax(1).tolist()


@pytest.fixture(scope="module")
def case_of(vision_model, tmp_path_factory):
    @functools.cache
    def build(family):
        folder, pictures = vision_model(family), tmp_path_factory.mktemp("pictures")
        oracle = Oracle(folder, family)
        config = oracle.model.config
        # transformers reads meaning into the ids that frame an image, so they must not be sampled either.
        banned = {token for name, token in config.to_dict().items() if name.endswith(("_token_id", "_token_index"))}
        known = config.get_text_config().vocab_size
        banned = tuple(sorted({each for each in banned if isinstance(each, int)} | {config.image_token_id}))
        greedy = SamplingParams(8, (3,), known, temperature=0, repetition_penalty=1.2, banned_ids=banned)
        return Case(folder, [draw_image(pictures, seed) for seed in range(7)], oracle, greedy)

    return build


def encoded(ranks):
    return sorted(image for rank in ranks for image in rank.encoded)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        pytest.param("idefics3", {}, marks=pytest.mark.medium),
        *(slow(family, {}) for family in FAMILIES if family != "idefics3"),
        *(slow(family, TP_PP) for family in FAMILIES),
        slow("qwen3_vl_moe", {"ep": 2}),
        slow("idefics3", {"tp": 2, "cp": 2}),
        slow("idefics3", {"pp": 2, "vpp": 2, "dp": 2}),
    ],
    ids=str,
)
def test_groups_and_episodes_sample_what_transformers_gives_and_encode_an_image_once(case_of, family, layout):
    case = case_of(family)
    warm = dataclasses.replace(case.greedy, temperature=0.8, repetition_penalty=1)
    jobs = [("groups", case.greedy), ("frozen", warm), ("frozen", warm), ("episodes", case.greedy)]
    groups, frozen, again, episodes = case.sample(jobs, **layout)
    case.assert_matches(groups, case.greedy, count=4)
    case.assert_matches(frozen + again, warm, count=4)
    case.assert_matches(episodes, case.greedy, count=11)
    # The same text with another picture.
    (_, first), (_, second) = groups[0].pairs[0], groups[0].pairs[3]
    assert abs(first.logprobs[0] - second.logprobs[0]) > 1e-3
    assert encoded(groups) == encoded(frozen) == [0, 1, 2, 3]
    assert encoded(again) == []
    assert encoded(episodes) == [*range(7)]


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_rerunning_samples_what_transformers_gives(case_of, family):
    case = case_of(family)
    params = dataclasses.replace(case.greedy, max_tokens=3)
    [rerun] = case.sample([("rerun", params)])
    case.assert_matches(rerun, params, count=4)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_graphs_sample_what_transformers_gives(case_of, family):
    case = case_of(family)
    params = dataclasses.replace(case.greedy, max_tokens=20)
    groups, again, episodes = case.sample([("groups", params), ("frozen", params), ("episodes", params)], cuda=True)
    case.assert_matches(groups + again, params, count=4)
    case.assert_matches(episodes, params, count=11)
    assert again[0].eager_steps == 0


@pytest.mark.slow
@pytest.mark.gpu
def test_the_fused_kernel_lets_a_later_turns_image_see_itself_both_ways(case_of):
    case = case_of("gemma3")
    params = dataclasses.replace(case.greedy, temperature=1.0, repetition_penalty=1)
    [episodes] = case.sample([("episodes", params)], cuda=True, torch_dtype="float16")
    case.assert_matches(episodes, params, count=11, tolerance=dict(HALF_PRECISION)["float16"])


@pytest.mark.slow
def test_training_takes_a_frozen_towers_features_from_the_rollout(vision_model, image_dataset):
    config = make_config("grpo", vision_model(), image_dataset("grpo"), freeze_vit=True, beta=0.04)
    [encoded] = run_ranks(1, sampler_ranks.encoded_in_a_step, config)
    assert encoded and len(set(encoded)) == len(encoded)

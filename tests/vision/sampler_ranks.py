"""What the tests of sampling with images run on ranks."""

import contextlib
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from transformers import AutoTokenizer

from swift_megatron.data.images.processor import attach_image_processor
from swift_megatron.models.model import ShardedModel
from swift_megatron.models.source import ModelSource
from swift_megatron.models.vision.tower import Tower
from swift_megatron.parallel.layout import Layout
from swift_megatron.parallel.topology import join_ranks
from swift_megatron.rollout.engines.built_in import scheduler, shapes, turn_prefill
from swift_megatron.rollout.engines.built_in.sampler import BuiltInSampler
from swift_megatron.rollout.engines.interface import Request
from swift_megatron.rollout.engines.slow.rerun import RerunSampler
from swift_megatron.types import TurnRequest
from tests.rollout.built_in.episode_ranks import passes_of, serve
from tests.support.training import start_trainer


class Sampled(NamedTuple):
    """`pairs` holds each request with one of its outputs, and `encoded` the images that this rank's tower read."""

    pairs: list
    encoded: list
    eager_steps: int


class Prompts:
    def __init__(self, config, paths):
        self.tokenizer = AutoTokenizer.from_pretrained(config.model)
        self.processor = attach_image_processor(config, self.tokenizer, Path(config.model))
        self.images = [self.processor.describe(path) for path in paths]

    def ids(self, *parts):
        """Of texts, and of images by their numbers."""
        return np.concatenate([self._text(each) if isinstance(each, str) else self._image(each) for each in parts])

    def images_in(self, tokens):
        return tuple(image for image in self.images if image.ids[0] in tokens)

    def _text(self, text):
        return np.array(self.tokenizer.encode(text, add_special_tokens=False), np.int32)

    def _image(self, number):
        image, processor = self.images[number], self.processor
        runs, ids = iter(processor.runs(image)), self._text(processor.text(image))
        return np.concatenate([next(runs) if each == processor.placeholder_id else [each] for each in ids])

    def requests(self):
        """The first two differ only in their pictures, which have one size."""
        prompts = [("ab", 0, "c"), ("ab", 3, "c"), ("no picture",), (1, "a", 2, "bc", 1, "d")]
        prompts = [self.ids(*each) for each in prompts]
        return [Request(each, 3 - at // 2, 7, images=self.images_in(each)) for at, each in enumerate(prompts)]


def load_model(config, prompts):
    topology = join_ranks(Layout.of(config, dist.get_world_size()), 180)
    source = ModelSource.find(config.model, "--model").with_vision(prompts.processor)
    return ShardedModel(source, config, topology, getattr(torch, config.torch_dtype), trainable=False)


async def play(engine, prompts, episode, pairs):
    """Episodes 0 and 1 are a group. A turn may bring a picture of its episode's own, and one rewrites its history."""
    prompt = prompts.ids("ab", 0, "c") if episode < 2 else prompts.ids("no picture")
    for turn, following in enumerate([("d", 1 + episode, "a"), ("text alone",), (4 + episode, "b"), ("c",)]):
        request = TurnRequest(episode, episode // 2, prompt, 3 + turn, episode + turn, images=prompts.images_in(prompt))
        output = await engine.generate(request)
        pairs.append((request, output))
        prompt = np.concatenate([prompt, output.tokens[episode == 1 :], prompts.ids(*following)])
    engine.release(episode)


def sample(config, paths, jobs):
    """A `Sampled` for each (kind, params). Only the kind "frozen" keeps the tower's features."""
    prompts = Prompts(config, paths)
    model, results = load_model(config, prompts), []
    tower, topology = model.tower, model.topology
    cache = tower and tower.cache
    with (
        mock.patch.multiple(shapes, FEWEST_ROWS=2, SHORTEST_LENGTH=64),
        mock.patch.object(scheduler, "PREFILL_TOKENS", 64),
        mock.patch.object(turn_prefill, "_MASKED_QUERIES", 5),
        mock.patch.object(prompts.processor, "pixels", wraps=prompts.processor.pixels) as pixels,
        contextlib.closing(BuiltInSampler(model, 6)) as sampler,
    ):
        for kind, params in jobs:
            pairs, requests = [], prompts.requests()
            pixels.reset_mock()
            if tower:
                tower.cache = cache if kind == "frozen" else None
            with passes_of(model) as passes:
                if kind == "episodes":
                    own = range(3)[topology.dp.rank() :: topology.dp.size()] if topology.is_replica_leader else ()
                    engine = sampler.engine(params)
                    serve(engine, *(play(engine, prompts, episode, pairs) for episode in own))
                else:
                    groups = (RerunSampler(model, config) if kind == "rerun" else sampler).generate(requests, params)
                    pairs = [(request, each) for request, group in zip(requests, groups, strict=True) for each in group]
            encoded = [prompts.images.index(call.args[0]) for call in pixels.call_args_list]
            results.append(Sampled(pairs, encoded, sum(decodes for decodes, _ in passes)))
    return results


def encoded_in_a_step(config):
    """The images that any model's tower reads while sampling, scoring and training."""
    trainer = start_trainer(config)
    with mock.patch.object(Tower, "_encoded", autospec=True, side_effect=Tower._encoded) as encode:
        trainer.train_step()
    return [call.args[1] for call in encode.call_args_list]

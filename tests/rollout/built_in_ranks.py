"""What the built-in sampler's tests run on ranks."""

import numpy as np
import torch
import torch.distributed as dist

from swift_megatron.engine.pipeline import evaluating
from swift_megatron.models.model import ShardedModel
from swift_megatron.models.recipe import Recipe
from swift_megatron.parallel.layout import Layout
from swift_megatron.parallel.topology import join_ranks
from swift_megatron.rollout.built_in import BuiltInSampler
from swift_megatron.rollout.interface import Request
from swift_megatron.types import Continuation, Sample
from tests.support.ranks import run_ranks
from tests.support.training import make_config, ranks_needed, start_trainer


def make_requests(lengths, counts, seed=0):
    rng = np.random.default_rng(seed)
    return [
        Request(rng.integers(0, 40, length, dtype=np.int32), count, seed + index)
        for index, (length, count) in enumerate(zip(lengths, counts, strict=True))
    ]


def load_model(config):
    topology = join_ranks(Layout.of(config, dist.get_world_size()), 180)
    recipe = Recipe.find(config.model, "--model")
    return ShardedModel(recipe, config, topology, getattr(torch, config.torch_dtype), trainable=False)


def generate_on_rank(config, jobs):
    model = load_model(config)
    torch.manual_seed(dist.get_rank())
    return [BuiltInSampler(model, limit).generate(requests, params) for requests, params, limit in jobs]


def on_ranks(function, folder, *args, dp=1, cuda=False, **flags):
    config = make_config("grpo", folder, "unread.jsonl", **flags)
    return run_ranks(ranks_needed(config, dp), function, config, *args, cuda=cuda)


def token_lists(groups):
    return [[completion.tokens.tolist() for completion in group] for group in groups]


def generate(folder, jobs, **layout):
    """The groups of each (requests, params, max_sequences), having checked that every rank holds the same."""
    first, *others = on_ranks(generate_on_rank, folder, jobs, **layout)
    for other in others:
        assert list(map(token_lists, other)) == list(map(token_lists, first))
    return first


def tokens_read(config, requests, params, limit):
    """The completions, and how many tokens each pass brought to this rank's first chunk."""
    model, sizes = load_model(config), []
    model.chunks[0].register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    return BuiltInSampler(model, limit).generate(requests, params), sizes


def generate_after_divergence(config, requests, params):
    model = load_model(config)
    model.chunks[-1].decoder.final_layernorm.weight.fill_(torch.nan)
    BuiltInSampler(model, 8).generate(requests, params)


def logprobs_while_training(config, requests, params):
    """After each step: the sampler's log-probs, the trainer's for the same tokens, and its for the first draw's."""
    trainer = start_trainer(config)
    sampler, steps, first = BuiltInSampler(trainer.policy.model, 5), [], None

    def score(units):
        scored = trainer.pipeline.annotate(
            trainer.policy.chunks, units, "policy", lambda forward: forward.logprobs(params.temperature)
        )
        return np.concatenate([unit[0].continuations[0].token_values["policy"] for unit in scored])

    while trainer.step < trainer.total_steps:
        trainer.train_step()
        trainer.policy.finish_weights()
        sampler.sync()
        with evaluating(trainer.policy.chunks):
            groups = sampler.generate(requests, params)
        units = [
            [Sample(0, request.prompt, (Continuation(each.tokens, np.ones(len(each.tokens), np.float32)),))]
            for request, group in zip(requests, groups, strict=True)
            for each in group
        ]
        first = first or units
        steps.append(
            (np.concatenate([each.logprobs for group in groups for each in group]), score(units), score(first))
        )
    return steps

"""What the built-in sampler's tests run on ranks."""

from contextlib import closing
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from swift_megatron.engine.batching.step_batch import StepBatch
from swift_megatron.engine.pipeline import evaluating
from swift_megatron.models.model import ShardedModel
from swift_megatron.models.source import ModelSource
from swift_megatron.parallel.layout import Layout
from swift_megatron.parallel.topology import join_ranks
from swift_megatron.rollout.engines.built_in import moe_dispatch, sampler, shapes
from swift_megatron.rollout.engines.built_in.attention import DecodeAttention
from swift_megatron.rollout.engines.built_in.sampler import BuiltInSampler
from swift_megatron.rollout.engines.interface import Request
from swift_megatron.types import Completion, Sample
from tests.support import emulator
from tests.support.ranks import run_ranks
from tests.support.training import make_config, ranks_needed, start_trainer


class Counted(NamedTuple):
    groups: list
    counts: emulator.Counts
    eager_steps: int


def make_requests(lengths, counts, seed=0):
    rng = np.random.default_rng(seed)
    return [
        Request(rng.integers(0, 40, length, dtype=np.int32), count, seed + index)
        for index, (length, count) in enumerate(zip(lengths, counts, strict=True))
    ]


def through_second_even_id(tokens):
    """A `stop_length` whose stop word spans several tokens."""
    ends = [place + 1 for place, token in enumerate(tokens) if token % 2 == 0]
    return ends[1] if len(ends) > 1 else None


def load_model(config):
    topology = join_ranks(Layout.of(config, dist.get_world_size()), 180)
    source = ModelSource.find(config.model, "--model")
    return ShardedModel(source, config, topology, getattr(torch, config.torch_dtype), trainable=False)


def generate_on_rank(config, jobs):
    model = load_model(config)
    torch.manual_seed(dist.get_rank())
    results = []
    for requests, params, limit in jobs:
        with closing(BuiltInSampler(model, limit)) as engine:
            results.append(engine.generate(requests, params))
    return results


def count_rollouts(config, rollouts, limit):
    """One sampler's groups, the emulator's counts, and the decode steps that ran in Python, for each rollout."""
    model, eager_steps, results = load_model(config), [], []

    def note_pass(_, inputs):
        eager_steps[-1] += isinstance(inputs[1], DecodeAttention)

    model.chunks[0].register_forward_pre_hook(note_pass)
    with closing(BuiltInSampler(model, limit)) as engine:
        for requests, params in rollouts:
            eager_steps.append(0)
            with emulator.counting() as counts:
                groups = engine.generate(requests, params)
            results.append(Counted(groups, counts, eager_steps[-1]))
    return results


def count_rollouts_in_miniature(config, rollouts, limit, kept_share):
    """With sizes at which a small rollout crosses buckets, and sends its prompts to the experts in parts."""
    with (
        mock.patch.multiple(shapes, FEWEST_ROWS=2, SHORTEST_LENGTH=16),
        mock.patch.object(moe_dispatch, "GATHERED_TOKENS", 12),
        mock.patch.object(sampler, "KEPT_CACHE_SHARE", kept_share),
    ):
        return count_rollouts(config, rollouts, limit)


def count_traced_rollouts(config, rollouts, limit):
    with emulator.tracing("aot_eager"):
        results = count_rollouts(config, rollouts, limit)
    return results, dict(torch._dynamo.utils.counters["graph_break"])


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


def logprobs_while_training(config, rollouts, params):
    """After each step: the sampler's log-probs, the trainer's for those tokens and for the first, and the captures."""
    trainer = start_trainer(config)
    engine, steps, first = BuiltInSampler(trainer.policy.model, 5), [], None

    def score(step_batch):
        scored = trainer.pipeline.compute_token_values(
            trainer.policy.chunks, step_batch, "policy", lambda forward: forward.logprobs(params.temperature)
        )
        return np.concatenate([pack_group[0].completions[0].token_values["policy"] for pack_group in scored])

    while trainer.step < trainer.total_steps:
        requests = rollouts[trainer.step % len(rollouts)]
        trainer.train_step()
        trainer.policy.sync_params()
        engine.sync()
        with evaluating(trainer.policy.chunks), emulator.counting() as counts:
            groups = engine.generate(requests, params)
        step_batch = StepBatch(
            [Sample(0, request.prompt, (Completion(each.tokens, np.ones(len(each.tokens), np.float32)),))]
            for request, group in zip(requests, groups, strict=True)
            for each in group
        )
        first = first or step_batch
        sampled = np.concatenate([each.logprobs for group in groups for each in group])
        steps.append((sampled, score(step_batch), score(first), counts.captures.total()))
    engine.close()
    return steps

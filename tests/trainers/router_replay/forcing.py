"""A sampler that reports experts which no router would choose, and transformers in float64 made to use them."""

import dataclasses
import zlib

import numpy as np
import torch

from swift_megatron.models.source import ModelSource
from swift_megatron.types import RoutedExperts
from swift_megatron.verify.plain_network import Network
from tests.support.fixed_sampler import FixedSampler


def forced(text, variant, routed):
    """[tokens, layers, top-k] by chance from each token's prefix. Variant 1 parts from variant 0 at the third token."""
    rows = []
    for end in range(1, len(text) + 1):
        rng = np.random.default_rng([zlib.crc32(np.asarray(text[:end], np.int32).tobytes()), variant * (end == 3)])
        rows.append([rng.permutation(routed.num_experts)[: routed.top_k] for _ in routed.layers])
    return np.array(rows, routed.dtype)


class ForcingSampler(FixedSampler):
    """Only the last rank holds the indices. A group's last completion reads the prompt with other experts."""

    def generate(self, requests, params):
        holds = torch.distributed.get_rank() == torch.distributed.get_world_size() - 1

        def routed(request, member, output):
            read = np.concatenate([request.prompt, output.tokens])[:-1]
            indices = forced(read, member == request.count - 1, params.routing) if holds else None
            return dataclasses.replace(output, routed_experts=RoutedExperts(indices))

        groups = zip(requests, super().generate(requests, params), strict=True)
        return [[routed(request, *each) for each in enumerate(group)] for request, group in groups]


def force_experts(trainer):
    trainer.rollouts.sampler = ForcingSampler()


class _Steered(torch.overrides.TorchFunctionMode):
    """Gives transformers' own routers the wanted result of their last `topk`, so that their weights are their own."""

    def __init__(self, num_experts):
        super().__init__()
        self.num_experts, self.waiting, self.differing = num_experts, [], []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        is_topk = function in (torch.topk, torch.Tensor.topk)
        if not (is_topk and args[0].dim() == 2 and args[0].shape[1] == self.num_experts):
            return result
        indices = self.waiting.pop(0)
        self.differing += (result.indices.sort().values != indices.sort().values).any(1).tolist()
        return torch.return_types.topk((args[0].gather(1, indices), indices))


def grpo_in_float64(config, episodes):
    """The first step's gradients, and the share of choices that were not the free ones."""
    source = ModelSource.find(config.model, "--model")
    network, experts = Network(source, torch.float64), source.architecture.experts
    steered = _Steered(experts.num_experts)
    rewards = torch.tensor([each.rewards[0] for _, _, each, _ in episodes]).view(-1, config.num_generations)
    advantages = (rewards - rewards.mean(1, keepdim=True)).flatten()
    for (_, prompt, episode, indices), advantage in zip(episodes, advantages, strict=True):
        text = torch.tensor(np.concatenate([prompt, episode.tokens]), dtype=torch.int64)
        steered.waiting = list(torch.tensor(indices[:-1], dtype=torch.int64).unbind(1))
        with steered:
            logits = network.model(text[None, :-1]).logits[0, len(prompt) - 1 :]
        assert not steered.waiting
        logprobs = (logits.double() / config.temperature).log_softmax(-1).gather(1, text[len(prompt) :, None])
        (-advantage * logprobs.mean() / len(episodes)).backward()
    gradients = {}
    for name, place in network.places(source).items():
        weight = network.get_parameter(place.path)
        gradients[name] = place.of(torch.zeros_like(weight) if weight.grad is None else weight.grad)
    return gradients, float(np.mean(steered.differing))

"""Turns that follow a script, because a tiny random model never calls a tool."""

import json

import numpy as np

from swift_megatron.types import CompletionOutput


def call_text(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class ScriptedSampler:
    """`script(prompt_text, rng)` gives a turn's text, or its ids. An end token follows unless the limit cuts it off.

    It is both a `Sampler`, for `trainer.rollouts.sampler`, and through `for_turns` a `TurnSampler`, for a `Session`.
    """

    def __init__(self, tokenizer, script):
        self.tokenizer, self.script = tokenizer, script

    def turn(self, prompt, seed, max_tokens):
        rng = np.random.default_rng(seed)
        said = self.script(self.tokenizer.decode([each for each in prompt if each >= 0]), rng)
        ids = self.tokenizer.encode(said, add_special_tokens=False) if isinstance(said, str) else list(said)
        tokens = np.array([*ids, self.tokenizer.eos_token_id][:max_tokens], np.int32)
        logprobs = rng.normal(-np.log(len(self.tokenizer)), 0.5, len(tokens)).astype(np.float32)
        return CompletionOutput(tokens, logprobs, truncated=len(ids) >= max_tokens)

    def generate(self, requests, params):
        return [
            [self.turn(request.prompt, request.seed + index, params.max_tokens) for index in range(request.count)]
            for request in requests
        ]

    def for_turns(self):
        return _Turns(self)

    def sync(self):
        pass

    def close(self):
        pass


class _Turns:
    def __init__(self, sampler):
        self.sampler, self.requests = sampler, []

    async def generate(self, request):
        self.requests.append(request)
        return self.sampler.turn(request.prompt, request.seed, request.max_tokens)

    def release(self, episode):
        pass


def follow_script(script, trainer):
    """For `prepare=functools.partial(follow_script, script)`, with a module-level script."""
    trainer.rollouts.sampler = ScriptedSampler(trainer.setup.tokenizer, script)

"""A tiny Llama and the check that both modes must pass. Run as a module, it is one rank of a colocated engine."""

import asyncio
import gc
import os
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from swift_megatron.rollout.engines.interface import SamplingParams
from swift_megatron.rollout.engines.vllm import check_vllm, create_vllm_sampler
from tests.rollout.vllm.support import IdleTrainer, ModuleWeights, play, request, turn, vllm_config

CONTEXT = 128
PADDING_IDS = 40
VLLM_ENV = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
}
REQUESTS = [request([1, 40, 41, 42] * 12, count=4, seed=1), request([1, 90, 17], count=4, seed=2)]


def make_model(folder, padding_ids, tied=False):
    from transformers import GenerationConfig, LlamaConfig, LlamaForCausalLM

    from tests.support.tokenizer import tiny_tokenizer

    tokenizer = tiny_tokenizer()
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    ids = {"vocab_size": len(tokenizer) + padding_ids, "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    shape["tie_word_embeddings"] = tied
    model = LlamaForCausalLM(LlamaConfig(**shape, **ids, max_position_embeddings=CONTEXT, initializer_range=0.1))
    # The server takes these as its defaults, and none may reach a rollout.
    model.generation_config = GenerationConfig(
        do_sample=True, temperature=0.1, top_k=2, top_p=0.3, min_p=0.5, repetition_penalty=1.7, eos_token_id=2
    )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def load(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def logprobs(model, prompt, tokens, temperature=1.0, vocab_size=None):
    ids = torch.tensor([*prompt, *tokens])
    logits = model(ids[None]).logits[0, len(prompt) - 1 : -1, :vocab_size].double() / temperature
    return logits.log_softmax(-1).gather(-1, ids[len(prompt) :, None])[:, 0].numpy()


def largest_gap(model, groups, params):
    return max(
        np.abs(logprobs(model, asked.prompt, each.tokens, params.temperature, params.vocab_size) - each.logprobs).max()
        for asked, group in zip(REQUESTS, groups, strict=True)
        for each in group
    )


def token_lists(groups):
    return [[each.tokens.tolist() for each in group] for group in groups]


def default_params(model):
    return SamplingParams(12, eos_ids=(2,), vocab_size=model.config.vocab_size - PADDING_IDS, temperature=0.7)


def assert_log_probs_follow_the_weights(sampler, model, params):
    # The first prompt fills a cache block, so keys and values of the old weights would show.
    assert largest_gap(model, sampler.generate(REQUESTS, params), params) < 1e-4
    for _ in range(2):
        with torch.no_grad():
            for weight in model.parameters():
                weight.add_(0.05 * torch.randn_like(weight))
        assert largest_gap(model, sampler.generate(REQUESTS, params), params) > 0.5
        sampler.sync()
        assert largest_gap(model, sampler.generate(REQUESTS, params), params) < 1e-4


def assert_turns_follow_the_weights(sampler, model, params):
    """Each rank plays two episodes of three turns, and gives up a third in mid-turn."""
    first = 3 * dist.get_rank()

    async def episode(engine, number):
        prompt, turns = REQUESTS[0].prompt.tolist(), []
        for _ in range(3):
            output = await engine.generate(turn(prompt, 12, number, group=number, seed=number))
            turns.append((prompt, output))
            prompt = [*prompt, *output.tokens, *[50 + number] * 20]
        engine.release(number)
        return turns

    async def episodes(engine):
        given_up = asyncio.ensure_future(engine.generate(turn([1, 5], 120, first + 2)))
        await engine.generate(turn([1, 6], 1, first + 2))
        given_up.cancel()
        engine.release(first + 2)
        return await asyncio.gather(episode(engine, first), episode(engine, first + 1))

    for _ in range(2):
        for turns in play(sampler, episodes, params):
            for prompt, output in turns:
                expected = logprobs(model, prompt, output.tokens, params.temperature, params.vocab_size)
                assert np.abs(expected - output.logprobs).max() < 1e-4
        with torch.no_grad():
            for weight in model.parameters():
                weight.mul_(1.1)
        sampler.sync()


def note_cached_tokens(llm_engine):
    """By prompt length, the least that the prefix cache served."""
    cached, step = {}, llm_engine.step

    def noting():
        results = step()
        for each in results:
            length = len(each.prompt_token_ids)
            cached[length] = min(each.num_cached_tokens, cached.get(length, length))
        return results

    llm_engine.step = noting
    return cached


def assert_later_turns_were_cached(cached):
    """An episode's prompts have 48 tokens, then up to 80 and 112, and a block has 32."""
    later = {length: tokens for length, tokens in cached.items() if length > 48}
    assert min(later.values()) >= 32 and later[max(later)] >= 64, cached


def run_colocated(folder, engine_ranks):
    dist.init_process_group("gloo")
    model = load(folder)
    config = vllm_config(
        vllm_tensor_parallel_size=engine_ranks,
        vllm_enforce_eager=True,
        vllm_max_num_seqs=16,
        vllm_engine_kwargs={"block_size": 32},
    )
    check_vllm(config)
    torch.manual_seed(11)
    generator, before = torch.get_rng_state(), (dict(os.environ), torch.get_num_threads())
    sampler = create_vllm_sampler(config, ModuleWeights(model), IdleTrainer(), folder, folder, CONTEXT)
    assert torch.equal(torch.get_rng_state(), generator)
    assert (dict(os.environ), torch.get_num_threads()) == before
    sampler.sync()
    assert_log_probs_follow_the_weights(sampler, model, default_params(model))
    cached = note_cached_tokens(sampler._engine.llm_engine)
    assert_turns_follow_the_weights(sampler, model, default_params(model))
    assert_later_turns_were_cached(cached)
    sampler.close()
    gc.collect()
    # The trainer's process group outlives the engine.
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    run_colocated(Path(sys.argv[1]), int(sys.argv[2]))

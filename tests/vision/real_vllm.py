"""The check that both of vLLM's modes must pass with images. Run as a module, it is a colocated engine."""

import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from transformers import AutoTokenizer

from swift_megatron.data.images.processor import attach_image_processor
from swift_megatron.data.tokenize.encoder import RowEncoder
from swift_megatron.rollout.engines.interface import Request, SamplingParams
from swift_megatron.rollout.engines.vllm import create_vllm_sampler
from swift_megatron.rollout.engines.vllm.images import VllmImages
from swift_megatron.rollout.engines.vllm.served_model import ConfigChanges
from swift_megatron.types import TurnRequest
from tests.rollout.vllm.support import IdleTrainer, ModuleWeights, all_at_once, play, vllm_config
from tests.vision.support import Oracle, draw_image


def prompts_with_images(config, folder, work):
    """How they are sent, and rows with one image, with three of which two are the same, and with none."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    images = VllmImages(attach_image_processor(config, tokenizer, folder), tokenizer)
    encoder = RowEncoder(config, tokenizer, "prompt", 4000)

    def row(text, *seeds):
        given = {"messages": [{"role": "user", "content": text}], "images": [draw_image(work, each) for each in seeds]}
        return encoder.encode(given).samples[0]

    return images, [row("<image>What?", 0), row("a<image><image>b\n<image>\nc", 1, 2, 1), row("None.")]


@torch.no_grad()
def logprobs(oracle, row, tokens, params=None):
    logits = oracle.model(**oracle.inputs(np.concatenate([row.prompt, tokens]), row.images)).logits
    logits = logits[0, len(row.prompt) - 1 : -1].double()
    if params:
        logits[:, [*params.banned_ids, *range(params.vocab_size, logits.shape[1])]] = -torch.inf
    return logits.log_softmax(-1)[range(len(tokens)), tokens].numpy()


def assert_follows_the_tower(config, folder, work):
    oracle, (images, rows) = Oracle(folder), prompts_with_images(config, folder, work)
    params = SamplingParams(6, (2,), len(images.tokenizer), banned_ids=(images.processor.placeholder_id,))
    weights, changes = ModuleWeights(oracle.model), ConfigChanges(images=images)
    sampler = create_vllm_sampler(config, weights, IdleTrainer(), folder, work, 256, changes)

    def gap(groups):
        pairs = [(row, each) for row, group in zip(rows, groups, strict=True) for each in group]
        return max(np.abs(logprobs(oracle, row, each.tokens, params) - each.logprobs).max() for row, each in pairs)

    for _ in range(2):
        sampler.sync()
        groups = sampler.generate([Request(row.prompt, 2, 1, images=row.images) for row in rows], params)
        turns = [TurnRequest(n, n, row.prompt, 6, n, images=row.images) for n, row in enumerate(rows)]
        assert gap(groups) < 1e-4
        assert gap([[each] for each in play(sampler, all_at_once(*turns), params)]) < 1e-4
        for parameter in oracle.model.model.vision_model.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
        assert gap(groups) > 1e-2
    sampler.close()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    flags = {"vllm_enforce_eager": True, "vllm_max_num_seqs": 16, "vllm_engine_kwargs": {"block_size": 32}}
    flags |= {"vllm_limit_mm_per_prompt": {"image": 3}, "vllm_mm_processor_cache_gb": 0.1}
    assert_follows_the_tower(vllm_config(**flags), Path(sys.argv[1]), Path(sys.argv[2]))
    dist.destroy_process_group()

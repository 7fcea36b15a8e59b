"""Positions, packs and context parallelism."""

import dataclasses

import numpy as np
import pytest
import torch

from swift_megatron.engine.batching.step_batch import StepBatch
from swift_megatron.engine.scoring import Forward
from swift_megatron.models.layers.rope import Rope
from swift_megatron.types import Completion, Sample
from tests.models.support import score
from tests.support.ranks import run_ranks
from tests.support.training import make_config, ranks_needed, start_trainer

slow = pytest.mark.slow


def sample(prompt, answer, seed=0):
    ids = np.random.default_rng(seed).integers(3, 250, prompt + answer, dtype=np.int32)
    return Sample(0, ids[:prompt], (Completion(ids[prompt:], np.ones(answer, np.float32)),))


def on_ranks(function, model, dataset, **flags):
    config = make_config("sft", model, dataset("sft"), **flags)
    return run_ranks(ranks_needed(config), function, config)


def rotary_tables_of_a_long_row(config):
    """The positions on this rank, and the tables that reach its layers: plainly, then cast and under autocast."""
    trainer = start_trainer(config)
    chunk, batch = trainer.policy.model.chunks[0], trainer.pack([sample(32_000, 2)])
    chunk.decoder.forward = lambda packed_seq_params, **_: packed_seq_params.rotary_tables[Rope(None, 8)]
    plain = Forward.run(chunk, batch).hidden
    with torch.autocast("cpu", torch.bfloat16):
        return batch.attention.positions, plain, Forward.run(chunk.bfloat16(), batch).hidden


@pytest.mark.parametrize("cp", [1, pytest.param(2, marks=slow)])
def test_a_bf16_model_turns_by_the_angles_of_fp32(cp, tiny_model, dataset):
    from transformers import AutoConfig
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    model = tiny_model(max_position_embeddings=32_768)
    results = on_ranks(rotary_tables_of_a_long_row, model, dataset, torch_dtype="bfloat16", cp=cp)
    assert set(torch.cat([positions for positions, _, _ in results]).tolist()) == set(range(32_001))
    rotary = LlamaRotaryEmbedding(AutoConfig.from_pretrained(model))
    for positions, *tables in results:
        expected = torch.cat(rotary(torch.zeros(1), positions[None]))
        # Our tables hold the sign that transformers applies to the first half of a head.
        expected[1].chunk(2, dim=-1)[0].neg_()
        for table in tables:
            torch.testing.assert_close(table[:, :, 0], expected, rtol=0, atol=0)


def scores_beside_other_rows(config):
    trainer = start_trainer(config)
    own, neighbour = sample(9, 14, seed=1), sample(7, 6, seed=2)
    other_answer = dataclasses.replace(own, completions=sample(9, 5, seed=3).completions)
    return [score(trainer, [*before, own])[-14:] for before in ([], [neighbour], [sample(3, 20)], [other_answer])]


@pytest.mark.parametrize("layout", [{}, pytest.param({"cp": 2, "tp": 2, "sp": True}, marks=slow)], ids=str)
def test_a_row_scores_the_same_whatever_is_packed_before_it(layout, tiny_model, dataset):
    alone, *packed = on_ranks(scores_beside_other_rows, tiny_model("mistral"), dataset, micro_batch_size=2, **layout)[0]
    np.testing.assert_allclose(packed, [alone] * 3, rtol=0, atol=1e-5)


def entropies(config):
    trainer = start_trainer(config)
    scored = trainer.pipeline.compute_token_values(
        trainer.policy.chunks,
        StepBatch([[sample(1, 20)]]),
        "entropy",
        lambda each: each.logprobs_and_entropy(1.0, "metric")[1],
    )
    return scored.completions[0].token_values["entropy"]


@slow
def test_the_padding_of_the_vocabulary_holds_no_probability(tiny_model, dataset):
    from tests.models import oracle

    model, (ids, _) = oracle.load(tiny_model()), next(oracle.sequences([sample(1, 20)]))
    assert model.config.vocab_size % 2
    expected = torch.distributions.Categorical(logits=model(ids[None, :-1]).logits[0].detach()).entropy()
    np.testing.assert_allclose(on_ranks(entropies, tiny_model(), dataset, tp=2)[0], expected, rtol=0, atol=1e-5)


def bytes_kept_for_backward(config):
    trainer = start_trainer(config)
    chunk, kept = trainer.policy.chunks[0], {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        Forward.run(chunk, trainer.pack([sample(100, 413)])).logprobs()
    weights = {weight.untyped_storage().data_ptr() for weight in chunk.parameters()}
    return sum(tensor.untyped_storage().nbytes() for address, tensor in kept.items() if address not in weights)


@slow
def test_activations_on_each_rank_fall_with_the_cp_size(tiny_model, dataset):
    model = tiny_model(hidden_size=128, intermediate_size=384, num_attention_heads=8)
    one, two, four = (max(on_ranks(bytes_kept_for_backward, model, dataset, cp=cp)) for cp in (1, 2, 4))
    # Everything halves but the gathered keys and values.
    assert two < 0.65 * one and four < 0.65 * two, (one, two, four)

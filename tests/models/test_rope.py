"""Partial and interleaved rope, and rope that depends on a sequence's length."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig

from swift_megatron.errors import ConfigError
from swift_megatron.models.layers.attention import ForwardPass
from swift_megatron.models.layers.rope import Rope
from swift_megatron.ops.pointwise import rotary_tables
from swift_megatron.tasks.setup import Setup
from swift_megatron.types import Completion, Sample
from tests.models import oracle
from tests.models.support import changed, score
from tests.support.ranks import run_ranks
from tests.support.training import make_config, ranks_needed, start_trainer

LIMIT = 256
DYNAMIC = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100.0}


@pytest.mark.parametrize("interleaved", [False, True])
def test_partial_rope_is_a_product_of_complex_numbers(interleaved):
    config = AutoConfig.for_model("phi3", partial_rotary_factor=0.75, rope_theta=50.0)
    rope, positions = Rope(None, 8, interleaved), torch.arange(5)
    tables = rotary_tables(positions, *rope.frequencies(config, torch.device("cpu")))
    heads, upstream = torch.randn(2, 5, 2, 8, generator=torch.Generator().manual_seed(0))
    ours = ForwardPass(None, {rope: tables}).rotate(heads.requires_grad_(), rope)

    pairs = (heads[..., :6:2], heads[..., 1:6:2]) if interleaved else (heads[..., :3], heads[..., 3:6])
    turned = torch.complex(*pairs) * torch.exp(1j * positions[:, None, None] / 50 ** (torch.arange(3) / 3))
    expected = torch.cat([turned.real, turned.imag, heads[..., 6:]], dim=-1)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, heads, upstream) for each in (ours, expected)))


def test_beyond_the_limit_nothing_is_shared_or_sampled(tiny_model, dataset):
    def prepare(task, model=None, **flags):
        return Setup.prepare(make_config(task, model or tiny_model("phi3"), dataset(task), **flags), 1)

    assert prepare("sft", max_length=None).data.max_length == LIMIT
    assert prepare("grpo", max_length=None, max_completion_length=56).data.max_length == LIMIT - 56
    with pytest.raises(ConfigError, match=f"--max_length 257 allows .* --share_prompts false, or stay within {LIMIT}"):
        prepare("sft", max_length=LIMIT + 1)
    assert prepare("sft", max_length=400, share_prompts=False).data.max_length == 400
    with pytest.raises(ConfigError, match="--max_length 250 with --max_completion_length 7 allows .* a sampler cannot"):
        prepare("grpo", max_length=250, max_completion_length=7, share_prompts=False)
    with pytest.raises(ConfigError, match="--max_length gives --ref_model .* 300 tokens"):
        prepare("dpo", tiny_model(), max_length=300, ref_model=str(tiny_model("phi3"))).reference()


def scores_on_rank(config, samples):
    return score(start_trainer(config), samples)


def sample(*lengths):
    """Completions of one prompt, which make sequences of these lengths."""
    ids = np.random.default_rng(0).integers(3, 250, max(lengths), dtype=np.int32)
    return Sample(0, ids[:200], tuple(Completion(ids[200:end], np.ones(end - 200, np.float32)) for end in lengths))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "keys", "layout"),
    [("phi3", {}, {"cp": 2}), ("llama", {"max_position_embeddings": LIMIT, "rope_parameters": DYNAMIC}, {})],
    ids=["longrope", "dynamic"],
)
def test_each_sequence_of_a_pack_turns_as_it_would_alone(family, keys, layout, tiny_model, dataset, tmp_path):
    model = changed(tiny_model(family), tmp_path / "model", **keys)
    config = make_config("sft", model, dataset("sft"), share_prompts=False, micro_batch_size=4, **layout)
    # In rising order, because transformers keeps the dynamic frequencies of the longest sequence so far.
    samples = [sample(210, LIMIT), sample(LIMIT + 1, 300)]
    ours = run_ranks(ranks_needed(config), scores_on_rank, config, samples)[0]
    plain, expected = oracle.load(model), []
    for ids, scored in oracle.sequences(samples):
        # The last token is read too, as in a trainer of transformers, and so counts towards the length.
        logprobs = plain(input_ids=ids[None]).logits[0, :-1].detach().log_softmax(-1)
        expected.append(logprobs.gather(1, ids[1:, None])[scored, 0])
    np.testing.assert_allclose(ours, torch.cat(expected), rtol=0, atol=2e-5)


@pytest.mark.slow
def test_a_prompt_shared_across_the_limit_is_an_error(tiny_model, dataset):
    with pytest.raises(ConfigError, match="differs for a shared prompt"):
        run_ranks(1, scores_on_rank, make_config("sft", tiny_model("phi3"), dataset("sft")), [sample(LIMIT, 300)])


@pytest.mark.slow
def test_a_fixed_rope_scaling_lets_a_sampler_go_beyond_the_limit(tiny_model, dataset):
    flags = {"max_length": 400, "rope_scaling": '{"short_factor": [2.0, 4.0, 6.0]}'}
    assert Setup.prepare(make_config("grpo", tiny_model("phi3"), dataset("grpo"), **flags), 1).data.max_length == 400

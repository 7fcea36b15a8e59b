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
from tests.support.training import make_config, start_trainer

LIMIT = 256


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


def test_longrope_stays_within_its_original_context(tiny_model, dataset):
    def prepare(task, model=None, **flags):
        return Setup.prepare(make_config(task, model or tiny_model("phi3"), dataset(task), **flags), 1)

    assert prepare("sft", max_length=None).data.max_length == LIMIT
    assert prepare("grpo", max_length=None, max_completion_length=56).data.max_length == LIMIT - 56
    with pytest.raises(ConfigError, match=f"--max_length 257 allows .* Stay within {LIMIT} tokens"):
        prepare("sft", max_length=LIMIT + 1)
    with pytest.raises(ConfigError, match="--max_length 250 with --max_completion_length 7 allows .* 257 tokens"):
        prepare("grpo", max_length=250, max_completion_length=7)
    with pytest.raises(ConfigError, match="--max_length gives --ref_model .* 300 tokens"):
        prepare("dpo", tiny_model(), max_length=300, ref_model=str(tiny_model("phi3"))).reference()


def test_dynamic_rope_stays_within_the_context(tiny_model, dataset, tmp_path):
    model = changed(tiny_model(), tmp_path / "model", rope_parameters={"rope_type": "dynamic", "factor": 2.0})
    with pytest.raises(ConfigError, match="Stay within 512 tokens, or .* linear or yarn"):
        Setup.prepare(make_config("sft", model, dataset("sft"), max_length=513), 1)


def scores_on_rank(config, samples):
    return score(start_trainer(config), samples)


def sample(*lengths):
    """Completions of one prompt, which make sequences of these lengths."""
    ids = np.random.default_rng(0).integers(3, 250, max(lengths), dtype=np.int32)
    return Sample(0, ids[:200], tuple(Completion(ids[200:end], np.ones(end - 200, np.float32)) for end in lengths))


@pytest.mark.slow
def test_longrope_is_exact_up_to_its_limit_and_beyond_it_with_one_list_of_factors(tiny_model, dataset, tmp_path):
    source = tiny_model("phi3")
    rope = AutoConfig.from_pretrained(source).rope_parameters
    long = changed(source, tmp_path / "long", rope_parameters=rope | {"short_factor": rope["long_factor"]})
    for model, samples in ((source, [sample(210, LIMIT)]), (long, [sample(210, 300)])):
        [ours] = run_ranks(1, scores_on_rank, make_config("sft", model, dataset("sft")), samples)
        oracle.assert_gives(oracle.load(model), samples, ours)
    with pytest.raises(ConfigError, match=f"above {LIMIT} the model's rope depends on"):
        run_ranks(1, scores_on_rank, make_config("sft", source, dataset("sft")), [sample(210, 300)])

"""Gathered tensors against the model's files, with the adapter's product added by hand."""

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from swift_megatron.models.lora.adapter import factor_name
from swift_megatron.models.model import ShardedModel
from swift_megatron.models.weights import full_tensors as full_tensors
from swift_megatron.models.weights.full_tensors import FullTensorGather, MergedWeights
from swift_megatron.parallel.topology import join_ranks
from swift_megatron.tasks.setup import Setup
from swift_megatron.utils.buckets import plan_buckets
from tests.support.ranks import run_ranks
from tests.support.training import make_config, ranks_needed

SMALL_BUCKET = 20_000


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 30), st.booleans()), max_size=20), st.integers(1, 40))
def test_buckets_keep_the_order_respect_the_limit_and_end_only_when_they_must(items, limit):
    buckets = plan_buckets(items, lambda item: item[0], limit, must_end=lambda item: item[1])
    assert [item for bucket in buckets for item in bucket] == items
    for bucket, following in zip(buckets, [*buckets[1:], None], strict=False):
        total = sum(size for size, _ in bucket)
        assert bucket and (len(bucket) == 1 or total <= limit)
        assert not any(last for _, last in bucket[:-1])
        assert following is None or bucket[-1][1] or total + following[0][0] > limit


def load_on_rank(config):
    setup = Setup.prepare(config, dist.get_world_size())
    return ShardedModel(setup.source, config, join_ranks(setup.layout, 180), setup.dtype, trainable=True)


def merged_on_rank(config):
    """The merged weights and the factors, as this rank gets them."""
    full_tensors.BUCKET_BYTES = SMALL_BUCKET
    model = load_on_rank(config)
    for shard in model.lora_shards:
        # B starts at 0, which would hide a wrong merge.
        whole = torch.randn(shard.shape, generator=torch.Generator().manual_seed(sum(shard.name.encode())))
        shard.local.copy_(0.1 * whole[shard.block])
    weights = MergedWeights(model)
    first, second = list(weights.stream()), list(weights.stream())
    assert [(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in first] == weights.describe()
    for (name, tensor), (_, again) in zip(first, second, strict=True):
        assert torch.equal(tensor, again), f"merging changed the model's own {name}"
        assert tensor.untyped_storage().nbytes() < tensor.nbytes + 16, f"{name} keeps its bucket alive"
    factors = FullTensorGather(model.lora_shards, model.topology).stream()
    return [{name: tensor.cpu() for name, tensor in tensors} for tensors in (first, factors)]


LORA = {"tuner_type": "lora", "lora_rank": 4, "lora_alpha": 8, "target_modules": ["all-linear", "lm_head"]}


@pytest.mark.parametrize(
    ("family", "layout", "dp"),
    [
        ("qwen2", {"tp": 2}, 1),
        pytest.param("qwen2", {"tp": 2, "pp": 2}, 1, marks=pytest.mark.slow),
        pytest.param("qwen2", {"tp": 2}, 2, marks=pytest.mark.slow),
        pytest.param("qwen2_moe", {"ep": 2}, 4, marks=pytest.mark.slow),
        pytest.param("qwen2_moe", {"tp": 2, "sp": True, "ep": 2, "etp": 2}, 1, marks=pytest.mark.slow),
    ],
    ids=["tp", "tp-pp", "tp-dp", "ep-dp", "tp-ep-etp"],
)
def test_every_rank_gets_the_files_weights_plus_the_adapter(family, layout, dp, tiny_model, dataset):
    folder = tiny_model(family)
    config = make_config("sft", folder, dataset("sft"), **LORA, **layout)
    stored = load_file(folder / "model.safetensors")
    for merged, factors in run_ranks(ranks_needed(config, dp), merged_on_rank, config):
        assert merged.keys() == stored.keys()
        adapted = 0
        for name, weight in stored.items():
            a, b = (factors.get(factor_name(name.removesuffix(".weight"), factor)) for factor in "AB")
            if a is None:
                assert torch.equal(merged[name], weight), name
            else:
                adapted += 1
                torch.testing.assert_close(merged[name], weight + 2 * b @ a, rtol=0, atol=1e-6, msg=name)
        assert 2 * adapted == len(factors) > 0

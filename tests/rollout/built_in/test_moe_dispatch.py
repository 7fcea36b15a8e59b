"""The sampler's dispatch of static shape, replayed from a graph, against Megatron's all-to-all dispatcher."""

import pytest
import torch
import torch.distributed as dist

from swift_megatron.rollout.engines.built_in.graphs import GraphPool
from swift_megatron.rollout.engines.built_in.moe_dispatch import static_dispatch
from tests.rollout.built_in.built_in_ranks import load_model, on_ranks
from tests.rollout.built_in.oracle import slow

ROWS = 6


@torch.no_grad()
def replayed_and_expected(config):
    model, pool = load_model(config), GraphPool()
    [chunk], device = model.chunks, model.topology.device
    layer, generator = chunk.decoder.layers[-1].mlp, torch.Generator().manual_seed(dist.get_rank())
    # Ranks hold different numbers of tokens, unless SP has cut one batch into equal parts.
    rows = ROWS if config.sequence_parallel else ROWS - dist.get_rank()
    hidden = torch.zeros(rows, 1, model.architecture.hidden_size, dtype=model.dtype, device=device)
    with static_dispatch(chunk, device, ROWS, decoding=True):
        graph = pool.capture(lambda: layer(hidden)[0])
    results = []
    for _ in range(3):
        hidden.copy_(torch.randn(hidden.shape, generator=generator))
        results.append(torch.stack([graph.replay(), layer(hidden)[0]]).float().cpu())
    pool.close()
    return torch.cat(results, 1).numpy()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3_moe", {}),
        ("qwen3_moe", {"ep": 2}),
        slow("deepseek_v3", {"ep": 2}),
        slow("gpt_oss", {"etp": 2}),
        slow("mixtral", {"ep": 4}),
        slow("qwen2_moe", {"tp": 2, "sp": True, "ep": 2, "etp": 2}),
    ],
    ids=str,
)
def test_a_replay_follows_new_routing_in_bfloat16(tiny_model, family, layout):
    results = on_ranks(replayed_and_expected, tiny_model(family), cuda=True, torch_dtype="bfloat16", **layout)
    for replayed, expected in results:
        # Megatron rounds each partial sum to bf16, whose last place is 1/128.
        assert abs(replayed - expected).max() <= abs(expected).max() / 64

"""Seeded properties of the prefix tree, of its cutting, and of what stores forks."""

import dataclasses
import hashlib
import json
import random
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from swift_megatron.engine.batching.micro_batch import MicroBatch
from swift_megatron.engine.batching.sharing import packed_length, runs_of, sharing_groups
from swift_megatron.engine.batching.step_batch import StepBatch
from swift_megatron.engine.pipeline import Pipeline
from swift_megatron.engine.reference_cache import _keys
from swift_megatron.ops.packing import lay_out, prefixes_of
from swift_megatron.types import Completion, Fork, Sample
from tests.engine.forks import random_groups
from tests.support.training import make_config


def topology(dp=1, rank=0):
    alone = SimpleNamespace(size=lambda: 1, rank=lambda: 0)
    layout = SimpleNamespace(token_multiple=4, cp_comm_type="all_gather", dp=dp, micro_batch_multiple=1)
    own = SimpleNamespace(rank=lambda: rank)
    return SimpleNamespace(
        layout=layout, cp=alone, dp=own, device=torch.device("cpu"), is_last_stage=True, is_main=True
    )


def read(samples):
    return [ids[:-1].tolist() for s in samples for each in s.completions for ids, _ in each.sequences(s.prompt)]


def rewritten(row, episode, turns, system=100, kept=10, dropped=20):
    """Each turn adds `kept` tokens that stay, then `dropped` tokens that the next turn no longer sees."""
    tokens = np.arange(turns * (kept + dropped), dtype=np.int32) + 100_000 * (episode + 1)
    forks = tuple(Fork(turn * (kept + dropped), system + turn * kept) for turn in range(1, turns))
    completion = Completion(tokens, np.ones(len(tokens), np.float32), forks=forks)
    return Sample(row, np.full(system, row, np.int32), (completion,))


@pytest.mark.parametrize("share", [True, False])
def test_each_sequence_is_a_path_and_each_distinct_prefix_is_one_token(share):
    for seed in range(100):
        samples = random_groups(seed)
        runs, wanted = runs_of(samples, share), read(samples)
        paths = [[*prefixes_of(runs.segments, leaf), leaf] for leaf in runs.leaves]
        assert [[token for index in path for token in runs.tokens[index]] for path in paths] == wanted
        assert not {segment.prefix for segment in runs.segments} & set(runs.leaves)
        prefixes = [tuple(ids[: at + 1]) for ids in wanted for at in range(len(ids))]
        assert runs.length == packed_length(samples, share) == len(set(prefixes) if share else prefixes)


@pytest.mark.parametrize("share", [True, False])
def test_each_scored_token_is_predicted_from_its_own_context_in_order(share):
    for seed in range(60):
        samples = random_groups(seed)
        batch, contexts = MicroBatch.pack(samples, topology(), share_prompts=share), []
        whole, tokens = {None: []}, iter(batch.tokens.tolist())
        for index, segment in enumerate(batch.segments):
            whole[index] = whole[segment.prefix]
            for _ in range(segment.length):
                whole[index] = [*whole[index], next(tokens)]
                contexts.append(whole[index])
        wanted = [
            (number, ids[: len(ids) - part.stop + at + 1].tolist())
            for number, sample in enumerate(samples)
            for ids, part in sample.completions[0].sequences(sample.prompt)
            for at in range(part.start, part.stop)
            if sample.completions[0].weights[at]
        ]
        found = zip(batch.sequences.index.tolist(), batch.sources.tolist(), batch.targets.tolist(), strict=True)
        assert [(number, [*contexts[source], target]) for number, source, target in found] == wanted


def test_a_scored_token_that_follows_nothing_is_refused():
    completion = Completion(np.arange(4, dtype=np.int32), np.ones(4, np.float32), forks=(Fork(2, 0),))
    with pytest.raises(ValueError, match="Row 3 scores the first token"):
        MicroBatch.pack([Sample(3, np.ones(2, np.int32), (completion,))], topology())


def test_a_pack_is_no_longer_than_its_parts_add_up_to():
    for seed in range(100):
        rng = random.Random(seed)
        samples = random_groups(seed, ids=(7,) * 12 + (8,), longest_turn=12, system=rng.randint(0, 20))
        for at in rng.sample(range(8), rng.randint(6, 8)):
            plain = dataclasses.replace(samples[at].completions[0], forks=())
            samples[at] = dataclasses.replace(samples[at], completions=(plain,))
        cut = rng.randint(1, 7)
        assert packed_length(samples, True) <= packed_length(samples[:cut], True) + packed_length(samples[cut:], True)


def test_a_tree_is_cut_only_where_the_next_episode_does_not_fit():
    for seed in range(100):
        samples, budget = random_groups(seed, system=12), random.Random(seed).randint(10, 90)
        groups = sharing_groups(samples, budget)
        assert [sample for group in groups for sample in group] == samples
        assert all(len(group) == 1 or packed_length(group, True) <= budget for group in groups)
        for group, following in zip(groups, groups[1:], strict=False):
            assert group[-1].row != following[0].row or packed_length([*group, following[0]], True) > budget


def test_a_cut_repeats_only_what_the_episodes_share():
    samples = [rewritten(0, episode, 8) for episode in range(8)]
    own = packed_length(samples[:1], True) - 100
    groups = sharing_groups(samples, 100 + 3 * own)
    assert [packed_length(group, True) for group in groups] == [100 + 3 * own, 100 + 3 * own, 100 + 2 * own]


@pytest.mark.parametrize(
    ("flags", "system", "dp", "sizes"),
    [
        ({}, 100, 1, [8]),
        ({}, 100, 2, [4]),
        ({}, 10_000, 1, [8]),
        ({"max_length": 600, "max_completion_length": 200}, 100, 1, [3, 3, 2]),
        ({"max_length": 600, "max_completion_length": 200, "micro_batch_size": 4}, 100, 1, [8]),
        ({"max_tokens_per_microbatch": 50}, 100, 1, [1] * 8),
        ({"share_prompts": False}, 100, 1, [1] * 8),
        ({"tools": []}, 100, 1, [1] * 8),
    ],
)
def test_episodes_meet_in_a_micro_batch_with_default_flags(flags, system, dp, sizes):
    config = make_config("grpo", "model", "rows", **{"tools": ["add"]} | flags)
    samples = [rewritten(0, episode, 8, system) for episode in range(8)]
    for rank in range(dp):
        assert list(map(len, Pipeline(config, topology(dp, rank)).distribute(samples, 8))) == sizes


@pytest.mark.parametrize(("share", "budget", "sizes"), [(True, 300, [332, 680]), (False, 400, [576, 1312, 4480])])
def test_an_episode_over_the_budget_is_told_of_once_for_each_doubling(share, budget, sizes, caplog):
    config = make_config("grpo", "model", "rows", tools=["add"], max_tokens_per_microbatch=budget, share_prompts=share)
    pipeline = Pipeline(config, topology())
    for turns in (2, 4, 4, 8, 9, 20):
        pipeline.distribute([rewritten(0, 0, 1), rewritten(7, 1, turns)], 2)

    assert [int(re.search(r"row 7 has (\d+) tokens", each)[1]) for each in caplog.messages] == sizes


def test_attention_does_not_copy_or_merge_once_for_each_level_of_a_deep_tree():
    turns = 64
    runs = runs_of([rewritten(0, episode, turns, system=1000) for episode in range(4)], True)
    layout = lay_out(runs.segments)
    merged = sum(tile.queries.stop - tile.queries.start for tile in layout.tiles() if not tile.causal)
    assert merged <= 2 * runs.length
    rounds = layout.shared_prefixes()
    gathered = sum(len(rows) + len(keys) for blocks in rounds for rows, keys in blocks)
    # A copy of each leaf's prefix would be over 40 times the pack.
    assert sum(layout.key_lengths) > 40 * runs.length and gathered < 8 * runs.length and len(rounds) <= 9


def test_forks_survive_a_checkpoint_and_older_checkpoints_have_none():
    batch = StepBatch([sample] for sample in random_groups(0))
    stored = json.loads(json.dumps(batch.to_json()))
    assert read(StepBatch.from_json(stored).samples) == read(batch.samples)
    assert stored[1][0]["continuations"][0].keys() == {"tokens", "weights", "token_values", "values"}


def test_forks_change_the_reference_caches_key_and_their_absence_does_not():
    prompt, tokens = np.arange(3, dtype=np.int32), np.arange(4, dtype=np.int32)
    completions = [
        Completion(tokens, np.ones(4, np.float32), forks=forks) for forks in ((), (Fork(2, 1),), (Fork(2, 2),))
    ]
    keys = [key for key, _ in _keys(StepBatch([[Sample(0, prompt, tuple(completions))]]))]
    released = hashlib.sha256(np.int64(3).tobytes() + prompt.tobytes() + tokens.tobytes() + b"\1" * 4).digest()[:16]
    assert keys[0] == released and len(set(keys)) == 3

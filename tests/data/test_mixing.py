"""`--interleave_prob` and `--stopping_strategy`."""

import itertools
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swift_megatron.config.conflicts import missing_inputs
from swift_megatron.data import stream
from swift_megatron.data.cache.store import sample_length
from swift_megatron.data.mixing import EACH_ROW_ONCE, Mix, interleave, rows_per_epoch
from swift_megatron.data.stream import open_stream
from swift_megatron.data.validation import ValidationRows
from swift_megatron.errors import ConfigError
from tests.data.conftest import make_config
from tests.data.support import numbered, summary

STRATEGIES = ("first_exhausted", "all_exhausted", EACH_ROW_ONCE)
seeded = settings(derandomize=True, max_examples=60, deadline=None)
datasets = st.lists(st.tuples(st.integers(1, 30), st.sampled_from([0.1, 0.25, 0.3, 1, 2])), min_size=1, max_size=4)
seeds = st.none() | st.integers(0, 2**32 - 1)


def mix_of(parts, strategy):
    sizes, weights = zip(*parts, strict=True)
    bounds = itertools.accumulate(sizes, initial=0)
    return Mix([range(*pair) for pair in itertools.pairwise(bounds)], weights, strategy)


def places(pack_groups):
    return [(Path(each.origin.dataset).stem, each.origin.line) for group in pack_groups for each in group]


@pytest.fixture
def files(write):
    return write(numbered(4), "small.jsonl"), write(numbered(21), "large.jsonl")


@seeded
@given(datasets, st.sampled_from(STRATEGIES), seeds)
def test_an_epoch_ends_as_its_strategy_says_and_rows_take_turns(parts, strategy, seed):
    mix, so_far = mix_of(parts, strategy), 0
    for number in range(5):
        times = np.bincount(mix.epoch(number, seed), minlength=mix.spans[-1].stop)
        so_far = so_far + times
        own = [times[span] for span in mix.spans]
        assert [each.sum() for each in own] == mix.counts
        assert any((each == 1).all() for each in own)
        assert strategy == "all_exhausted" or times.max() == 1
        assert strategy == "first_exhausted" or times.min() == 1
        assert all(np.ptp(so_far[span]) <= 1 for span in mix.spans)


@seeded
@given(datasets, st.sampled_from(STRATEGIES), seeds)
def test_every_start_of_an_epoch_has_the_shares(parts, strategy, seed):
    mix = mix_of(parts, strategy)
    rates = np.array([weight for _, weight in parts] if strategy == EACH_ROW_ONCE else mix.counts, float)
    taken = np.cumsum([[row in span for span in mix.spans] for row in mix.epoch(1, seed).tolist()], axis=0)
    for counts in taken[(taken < mix.counts).all(axis=1)]:
        assert np.abs(counts - counts.sum() * rates / rates.sum()).max() <= len(parts)


@pytest.mark.medium
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_counts_are_what_interleave_datasets_draws(strategy):
    from datasets import Dataset, interleave_datasets

    sizes, weights = [9000, 4000, 20000], [0.5, 0.3, 0.2]
    parts = [Dataset.from_dict({"part": [number] * size}) for number, size in enumerate(sizes)]
    drawn = interleave_datasets(parts, weights, seed=0, stopping_strategy=strategy).to_dict()["part"]
    assert rows_per_epoch(sizes, weights, strategy) == pytest.approx(np.bincount(drawn).tolist(), rel=0.05)
    rows = mix_of(zip(sizes, weights, strict=True), strategy).epoch(0, 0)
    ours = np.searchsorted(np.cumsum(sizes), rows, side="right")
    for part in (slice(5000), slice(-5000, None)):
        assert np.bincount(ours[part], minlength=3) == pytest.approx(np.bincount(drawn[part], minlength=3), abs=150)


def test_the_order_never_changes():
    """A checkpoint holds only a position in it."""
    mix = mix_of([(3, 1), (5, 1)], "all_exhausted")
    assert [mix.epoch(number, 42).tolist() for number in range(2)] == [
        [4, 0, 5, 1, 2, 3, 2, 7, 1, 6],
        [2, 5, 3, 1, 6, 0, 1, 7, 4, 0],
    ]
    assert mix.epoch(1, None).tolist() == [0, 3, 1, 4, 2, 5, 2, 6, 0, 7]


def test_streams_are_interleaved_by_weight_until_all_have_ended():
    assert "".join(interleave(["abcdef", "XYZW", "never"], [2, 1, 0])) == "aXbcYdeZfW"


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("packing", [False, True])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_stream_has_the_shares_wherever_it_resumes(prepare, files, monkeypatch, strategy, packing, streaming):
    monkeypatch.setattr(stream, "WINDOW", 10)
    flags = {"interleave_prob": [2, 3], "stopping_strategy": strategy, "packing": packing, "streaming": streaming}
    config, data = make_config(dataset=files, **flags), prepare(files, max_length=60, **flags)
    unbroken = open_stream(config, data).take(75)
    for position in (1, 10, 37):
        cursor = open_stream(config, data)
        cursor.seek(position)
        assert places(cursor.take(5)) == places(unbroken[position : position + 5])

    assert max(sum(map(sample_length, group)) for group in unbroken) <= 60
    assert (max(map(len, unbroken)) > 1) == packing
    served = places(unbroken)[: 50 if strategy == EACH_ROW_ONCE else 70]
    assert len(set(served)) == 25
    assert Counter(name for name, _ in served)["small"] == (8 if strategy == EACH_ROW_ONCE else 28)
    other_seed = open_stream(make_config(dataset=files, data_seed=1, **flags), data)
    assert places(other_seed.take(20)) != places(unbroken[:20])


def test_one_packed_epoch_is_all_of_its_rows(prepare, files):
    flags = {"interleave_prob": [1, 1], "stopping_strategy": "all_exhausted", "packing": True}
    cursor = open_stream(make_config(dataset=files, **flags), prepare(files, max_length=60, **flags))
    served = places(cursor.take(cursor.pack_groups_per_epoch))
    assert Counter(name for name, _ in served) == {"small": 21, "large": 21} and len(set(served)) == 25


def test_weights_count_the_rows_that_are_neither_dropped_nor_held_out(prepare, write, files):
    faulty = write([*numbered(10), {"query": "q", "response": ""}], "faulty.jsonl")
    flags = {"interleave_prob": [0.5, 0.5], "split_dataset_ratio": 0.2}
    data = prepare((faulty, files[1]), **flags)
    served = places(open_stream(make_config(**flags), data).take(48))

    assert data.mix.counts == [8, 8] and len(data.val) == 2 + 4
    assert len(set(served)) == 8 + 17 and not set(served) & set(places([data.val]))


@pytest.mark.parametrize("kind", ["text", "prompt", "pair", "labelled"])
def test_every_kind_of_row_is_mixed(prepare, write, kind):
    rows = [row | {"rejected_response": "no"} for row in numbered(8)]
    data = prepare((write(rows[:2], "a.jsonl"), write(rows, "b.jsonl")), kind, interleave_prob=[1, 2])
    served = places(open_stream(make_config(kind), data).take(12))
    assert Counter(name for name, _ in served) == {"a": 4, "b": 8}


def test_kto_weighs_the_labels_that_an_epoch_has(prepare, write):
    rows = numbered(12)
    names = tuple(
        write([row | {"label": bool(n)} for row in part], f"{n}.jsonl") for n, part in enumerate([rows[:3], rows])
    )
    assert "Labels: 6 desirable, 3 undesirable" in summary(prepare(names, "labelled", interleave_prob=[1, 2]))


@pytest.mark.parametrize(
    ("flags", "lines"),
    [
        (
            {},
            ["Mix: 16 rows an epoch", "small.jsonl: 25.0% of the rows", "(4 an epoch, each once)", "9 left out until"],
        ),
        ({"stopping_strategy": "all_exhausted"}, ["Mix: 28 rows", "(7 an epoch, 3 of them repeats)"]),
        ({"interleave_prob": [1, 0]}, ["100.0% of the rows, 100.0% of the tokens", "(0 an epoch, 21 left out)"]),
        ({"streaming": True}, ["runs out starts again", "large.jsonl: 75.0% of the rows"]),
    ],
)
def test_the_summary_gives_shares_and_what_is_left_out_or_repeated(prepare, files, flags, lines):
    text = summary(prepare(files, **{"interleave_prob": [1, 3]} | flags))
    assert [line for line in lines if line not in text] == []


def test_a_row_that_moves_to_the_next_dataset_changes_the_fingerprint(prepare, write):
    def fingerprint(cut, **flags):
        return prepare((write(numbered(6)[:cut], "a.jsonl"), write(numbered(6)[cut:], "b.jsonl")), **flags).fingerprint

    assert fingerprint(2) == fingerprint(3)
    assert fingerprint(2, interleave_prob=[1, 1]) != fingerprint(3, interleave_prob=[1, 1])


def test_a_cache_without_the_sizes_of_its_datasets_still_opens_and_is_not_mixed(prepare, files, tmp_path, monkeypatch):
    prepare(files, load_from_cache_file=True)
    (path,) = tmp_path.glob("cache/*/*/report.json")
    report = json.loads(path.read_text())
    for dataset in report["datasets"]:
        del dataset["samples"]
    path.write_text(json.dumps(report))
    monkeypatch.setattr("swift_megatron.data.cache.folders.checksum", lambda file: 0)
    sizes = {file.name: [file.stat().st_size, 0] for file in path.parent.iterdir() if file.name != "manifest.json"}
    path.with_name("manifest.json").write_text(json.dumps(sizes))

    assert [each.samples for each in prepare(files, load_from_cache_file=True).report.datasets] == [0, 0]
    assert prepare(files, load_from_cache_file=True, interleave_prob=[1, 1]).mix.counts == [4, 4]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"interleave_prob": [1, -1]}, "interleave_prob"),
        ({"interleave_prob": [0, 0]}, "every dataset the weight 0"),
        ({"interleave_prob": [1, 0], "stopping_strategy": "all_exhausted"}, "never does"),
        ({"interleave_prob": [1e300, 1e-300], "stopping_strategy": "all_exhausted"}, "would repeat more than"),
    ],
)
def test_weights_that_cannot_work_are_refused(prepare, files, flags, message):
    with pytest.raises(ConfigError, match=message):
        prepare(files, **flags)


def test_each_dataset_needs_a_weight():
    (message,) = missing_inputs(make_config(dataset=["a", "b", "c"], interleave_prob=[1, 1]))
    assert "2 weight(s), but --dataset has 3" in message


@pytest.mark.parametrize("streaming", [False, True])
def test_eval_iters_limits_each_validation_dataset_and_names_those_that_it_does_not_pool(prepare, files, streaming):
    data = prepare(files[0], val_dataset=[*files, f"{files[0]}#6"], streaming=streaming)
    rows = ValidationRows.of(data, 5)

    assert data.val_datasets == {"small": range(4), "large": range(4, 25), "small_6": range(25, 31)}
    assert rows.pooled == range(5) and rows.rows == [*range(9), *range(25, 30)]
    assert "and none of small_6." in rows.warnings()[0] and not ValidationRows.of(data).warnings()
    assert ValidationRows.of(data, 0).rows == [] and f"eval_large_*: 21 rows of {files[1]}" in summary(data)

import dataclasses
import itertools
import random
import threading

import pytest

from swift_megatron.data import stream
from swift_megatron.data.cache.store import SampleSet, sample_length
from swift_megatron.data.stream import open_stream
from swift_megatron.engine.batching.planner import plan_step
from swift_megatron.errors import ConfigError, DataError
from tests.data.conftest import make_config
from tests.data.support import ids, numbered, query_numbers


def rows(pack_groups):
    return [[sample.row for sample in pack_group] for pack_group in pack_groups]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("packing", [False, True])
@pytest.mark.parametrize("size", [1, 2, 5, 13])
def test_each_row_is_served_once_per_epoch_wherever_the_run_stops(prepare, monkeypatch, size, packing, streaming):
    monkeypatch.setattr(stream, "WINDOW", 4)
    data = prepare(numbered(size), max_length=40, streaming=streaming)
    chance = random.Random(size)
    for _ in range(3 if streaming else 20):
        config = make_config(packing=packing, data_seed=chance.randrange(100))
        unbroken = rows(open_stream(config, data).take(3 * size + 20))
        served, cursor = [], open_stream(config, data)
        while len(served) < 3 * size:
            if chance.random() < 0.4:
                position, cursor = cursor.position, open_stream(config, data)
                cursor.seek(position)
            step = rows(cursor.take(chance.randint(1, 20)))
            plan = plan_step([1] * len(step), ranks=chance.randint(1, 4), micro_batch_size=chance.randint(1, 3))
            served += [step[pack_group] for pack_group in sorted(sum(sum(plan.micro_batches, ()), ()))]

        assert served == unbroken[: len(served)] and cursor.position == len(served)
        flat = list(itertools.chain(*served))
        for epoch in range(3):
            assert sorted(flat[epoch * size : (epoch + 1) * size]) == list(range(size))


@pytest.mark.parametrize("streaming", [False, True])
def test_each_epoch_and_seed_has_its_own_shuffle_and_seeking_back_repeats_it(prepare, streaming):
    data = prepare(numbered(20), streaming=streaming)
    cursor = open_stream(make_config(), data)
    first, second = rows(cursor.take(20)), rows(cursor.take(20))
    cursor.seek(0)

    assert sorted(first) != first != second
    assert rows(cursor.take(20)) == first != rows(open_stream(make_config(data_seed=1), data).take(20))
    assert cursor.pack_groups_per_epoch == (None if streaming else 20)


@pytest.mark.parametrize("packing", [False, True])
@pytest.mark.parametrize("flag", ["dataset_shuffle", "train_dataloader_shuffle"])
def test_rows_come_in_file_order_without_shuffling(prepare, tokenizer, flag, packing):
    data = prepare(numbered(9), max_length=40, **{flag: False})
    cursor = open_stream(make_config(packing=packing, **{flag: False}), data)
    served = itertools.chain(*cursor.take(2 * cursor.pack_groups_per_epoch))
    assert query_numbers(tokenizer, served) == list(range(9)) * 2


def test_packs_keep_to_their_length_and_are_nearly_full(prepare):
    data = prepare(numbered(200))
    cursor = open_stream(make_config(packing=True, packing_length=100), data)
    sizes = [sum(len(ids(sample)) for sample in pack) for pack in cursor.take(cursor.pack_groups_per_epoch)]

    assert max(sizes) <= 100 and sum(sizes) == data.train.lengths.sum()
    assert sum(sizes) >= 0.9 * 100 * len(sizes)


def test_packs_above_the_token_budget_are_refused(prepare):
    with pytest.raises(ConfigError, match="max_tokens_per_microbatch to 4096"):
        open_stream(make_config(packing=True, max_tokens_per_microbatch=64), prepare(numbered(2)))


def test_streaming_reads_no_further_than_it_must(prepare, write, monkeypatch):
    monkeypatch.setattr(stream, "WINDOW", 10)
    path = write(numbered(300))
    with open(path, "a") as file:
        file.write("{broken\n")
    data = prepare(path, streaming=True, val_dataset=[write(numbered(3), "val.jsonl")])
    cursor = open_stream(make_config(), data)

    assert data.train is None and len(data.val) == 3 and "streamed" in "\n".join(data.report.summary_lines())
    assert len(cursor.take(300)) == 300
    with pytest.raises(DataError, match="line 301"):
        cursor.take(1)


def test_streamed_rows_equal_stored_ones_and_count_from_the_start(prepare, write):
    name = write(numbered(3)) + "#7"
    stored, streamed = prepare(name, dataset_shuffle=False), prepare(name, streaming=True)

    assert [ids(sample) for sample in streamed.live] == [ids(sample) for sample in stored.train]
    assert streamed.fingerprint == prepare(write(numbered(3), "moved.jsonl") + "#7", streaming=True).fingerprint
    assert streamed.fingerprint != prepare(write(numbered(4)) + "#7", streaming=True).fingerprint


@pytest.mark.parametrize("streaming", [False, True])
def test_the_next_rows_are_read_while_these_train(prepare, monkeypatch, streaming):
    monkeypatch.setattr(stream, "WINDOW", 4)
    data, read_ahead = prepare(numbered(12), streaming=streaming), threading.Event()

    def noted(sample):
        if sample.row == 7:
            read_ahead.set()
        return sample

    if streaming:
        data = dataclasses.replace(data, live=map(noted, data.live))
    else:
        read = SampleSet.__getitem__
        monkeypatch.setattr(SampleSet, "__getitem__", lambda self, index: noted(read(self, index)))
    cursor = open_stream(make_config(dataset_shuffle=False, global_batch_size=4), data)

    assert rows(cursor.take(4)) == [[0], [1], [2], [3]]
    assert read_ahead.wait(30) and cursor.position == 4


def test_a_fault_in_rows_read_ahead_waits_until_they_are_due(prepare, monkeypatch):
    monkeypatch.setattr(stream, "WINDOW", 4)
    data = prepare(numbered(4), streaming=True)

    def failing():
        yield from data.live
        raise DataError("row 5")

    cursor = open_stream(make_config(), dataclasses.replace(data, live=failing()))
    assert len(cursor.take(4)) == 4
    with pytest.raises(DataError, match="row 5"):
        cursor.take(1)


def test_a_reward_that_truncates_with_the_tokenizer_does_not_cut_streamed_rows(prepare, tokenizer):
    data = prepare(numbered(3), streaming=True)
    whole = [sample_length(sample) for sample in data.live]
    tokenizer("a reward's own text", truncation=True, max_length=4)
    try:
        assert [sample_length(sample) for sample in data.live] == whole
    finally:
        tokenizer.backend_tokenizer.no_truncation()

import errno
import multiprocessing
import os
import signal

import pytest

from swift_megatron.data import prepare as preparation
from swift_megatron.data.cache import build
from swift_megatron.data.cache.folders import cache_root
from swift_megatron.data.cache.store import StoreWriter
from swift_megatron.data.tokenize.tokenizer import load_tokenizer
from swift_megatron.errors import ConfigError, DataError, ModelError
from tests.data.conftest import make_config
from tests.data.support import (
    LLAMA_LIKE,
    assistant,
    ids,
    numbered,
    query_numbers,
    summary,
    tokenizer_with_bos,
    trained,
    user,
)
from tests.support.tokenizer import tiny_tokenizer

PLAIN = {"use_chat_template": False}
BAD = {"query": "q"}
PAIR = {"prompt": "q", "chosen": "a", "rejected": "bb"}


def test_a_pair_counts_its_prompt_once_and_keeps_its_margin(prepare):
    data = prepare([PAIR, PAIR | {"margin": "0.25"}], "pair", **PLAIN)
    assert data.train.lengths.tolist() == [1 + 2 + 3] * 2
    assert [(sample.row, sample.margin) for sample in data.train] == [(0, 0.0), (1, 0.25)]


def test_labelled_data_may_be_pairs_and_one_class_gets_a_warning(prepare, tokenizer):
    both = prepare([PAIR], "labelled")
    one = prepare([{"prompt": "q", "completion": "a", "label": "False"}], "labelled")

    assert [(trained(tokenizer, s)[0], s.label) for s in both.train] == [("a<|im_end|>", True), ("bb<|im_end|>", False)]
    assert "1 desirable, 1 undesirable" in summary(both) and not both.report.warnings
    assert "Every training row is labelled undesirable" in summary(one)


def test_sft_takes_good_answers_and_does_not_count_the_rest_as_bad(prepare, tokenizer):
    rows = [PAIR] + [{"prompt": "q", "completion": "c", "label": index == 0} for index in range(10)]
    data = prepare(rows, strict=True)
    assert [trained(tokenizer, sample) for sample in data.train] == [["a<|im_end|>"], ["c<|im_end|>"]]
    assert "Dropped 9 rows: labelled undesirable" in summary(data)


def test_prompts_carry_their_columns(prepare):
    rows = [{"Question": "q", "answer": "5", "Level": [1, None]}, {"messages": [user("q"), assistant("a")]}]
    first, second = prepare(rows, "prompt").train

    assert first.columns == rows[0] | {"messages": [user("q")], "prompt": "q", "solution": "5"}
    assert second.columns == {"messages": [user("q")], "prompt": [user("q")], "solution": "a"}
    assert first.completions == ()


def test_bad_rows_are_dropped_and_listed_or_stop_a_strict_run(prepare):
    rows = [*numbered(2), BAD, {"query": "q", "response": "a", "context": "c"}]
    data = prepare(rows)

    assert len(data.train) == 3
    assert "Dropped 1 row: the row has no completion" in summary(data) and "rows.jsonl, line 3" in summary(data)
    assert "Columns not used: context" in summary(data)
    with pytest.raises(DataError, match="rows.jsonl, line 3: the row has no completion"):
        prepare(rows, strict=True)


def test_many_bad_rows_stop_the_run(prepare):
    assert len(prepare(numbered(20) + [BAD] * 5).train) == 20
    with pytest.raises(DataError, match="6 of 26 rows are bad"):
        prepare(numbered(20) + [BAD] * 6)
    with pytest.raises(DataError, match="no usable rows among 1,000 read"):
        prepare([BAD] * 2000)


@pytest.mark.parametrize(
    ("kind", "strategy", "row", "reason"),
    [
        ("completion", "delete", {"prompt": "abc", "completion": "xyz"}, "longer than --max_length 6"),
        ("completion", "right", {"prompt": "abcdef", "completion": "x"}, "the prompt alone fills"),
        ("pair", "right", {"prompt": "abc", "chosen": "xyz1", "rejected": "xyz2"}, "the same after the cut"),
        ("pair", "left", {"prompt": "abc", "chosen": "x", "rejected": "12345"}, "the completion alone fills"),
    ],
)
def test_a_row_with_nothing_left_after_the_cut_is_dropped_and_counted(prepare, kind, strategy, row, reason):
    flags = {"max_length": 6, "truncation_strategy": strategy, **PLAIN}
    data = prepare([PAIR, row], kind, **flags)

    assert len(data.train) == 1 and reason in summary(data)
    with pytest.raises(DataError, match=f"(?s)no usable rows.*{reason}"):
        prepare([row], kind, **flags)


@pytest.mark.parametrize(
    ("kind", "strategy", "row", "expected"),
    [
        ("completion", "right", {"prompt": "abc", "completion": "wxyz"}, [["abc", "wx"]]),
        ("completion", "left", {"prompt": "abc", "completion": "xy"}, [["bc", "xy$"]]),
        ("completion", "left", {"prompt": "abc", "completion": "123456"}, [["3", "456$"]]),
        ("completion", "delete", {"prompt": "ab", "completion": "xy"}, [["ab", "xy$"]]),
        ("pair", "left", {"prompt": "abc", "chosen": "x", "rejected": "123"}, [["c", "x$", "123$"]]),
        ("pair", "right", {"prompt": "abc", "chosen": "x", "rejected": "123"}, [["abc", "x$", "12"]]),
        ("prompt", "left", {"prompt": "1234567"}, [["34567"]]),
        ("text", "split", {"text": "0123456789x"}, [["0", "1234"], ["5", "6789"], ["x", "$"]]),
    ],
)
def test_truncation_keeps_the_side_it_names(prepare, tokenizer, kind, strategy, row, expected):
    data = prepare([row], kind, max_length=5, truncation_strategy=strategy, **PLAIN)
    parts = [[sample.prompt, *(answer.tokens for answer in sample.completions)] for sample in data.train]
    assert [[tokenizer.decode(part).replace("<|im_end|>", "$") for part in sample] for sample in parts] == expected


def test_a_row_above_the_token_budget_is_named(prepare):
    with pytest.raises(ConfigError, match="line 2 has 13 tokens.*--max_tokens_per_microbatch to 13"):
        prepare([PAIR, PAIR | {"chosen": "12345678"}], "pair", max_tokens_per_microbatch=12, **PLAIN)


@pytest.mark.parametrize(
    ("suffix", "ratio", "train", "val"),
    [("", 0.0, 20, 0), ("", 0.01, 19, 1), ("", 0.25, 15, 5), ("#8", 0.25, 6, 2), ("#50", 0.1, 48, 2)],
)
def test_sampling_and_splitting(prepare, write, tokenizer, suffix, ratio, train, val):
    data = prepare(write(numbered(20)) + suffix, split_dataset_ratio=ratio)
    trained_rows, held_out = query_numbers(tokenizer, data.train), query_numbers(tokenizer, data.val or ())
    repeats = [trained_rows.count(row) for row in set(trained_rows)]

    assert (len(trained_rows), len(held_out)) == (train, val) and not set(trained_rows) & set(held_out)
    assert len(repeats) == min(train, 20 - val) and max(repeats) - min(repeats) <= 1


def test_the_seed_chooses_the_rows_unless_shuffling_is_off(prepare, write, tokenizer):
    name = write(numbered(20)) + "#8"
    ordered = prepare(name, split_dataset_ratio=0.25, dataset_shuffle=False)

    assert prepare(name).fingerprint == prepare(name).fingerprint != prepare(name, data_seed=1).fingerprint
    assert query_numbers(tokenizer, [*ordered.train, *ordered.val]) == list(range(8))


def test_both_sides_of_a_pair_fall_on_one_side_of_the_split(prepare, tokenizer):
    data = prepare([PAIR | {"prompt": f"q{index}"} for index in range(10)], "labelled", split_dataset_ratio=0.3)
    assert len(data.val) == 6 and len(set(query_numbers(tokenizer, data.val))) == 3


def test_a_split_must_leave_a_training_row(prepare):
    with pytest.raises(DataError, match="leaves no row"):
        prepare(numbered(1), split_dataset_ratio=0.1)


def test_several_datasets_are_joined_and_a_literal_path_wins(prepare, write, tokenizer):
    rows = numbered(6)
    data = prepare((write(rows[:2], "a#1/x.jsonl"), write(rows[2:5], "b.jsonl")), val_dataset=[write(rows[5:])])
    assert query_numbers(tokenizer, [*data.train, *data.val]) == list(range(6)) and len(data.val) == 1


def test_the_fingerprint_follows_the_data_and_not_its_path(prepare, write):
    row = {"messages": [user("q"), assistant("a")], "label": True}
    variants = [row, row | {"label": False}, row | {"messages": [user("q"), assistant("a", loss_scale=2)]}]

    assert len({prepare([variant], "labelled").fingerprint for variant in variants}) == 3
    assert prepare(write([row], "moved.json"), "labelled").fingerprint == prepare([row], "labelled").fingerprint


def test_workers_give_the_same_samples_and_report(prepare, monkeypatch):
    monkeypatch.setattr(build, "_CHUNK_ROWS", 4)
    rows = [*numbered(50), BAD]
    alone, parallel = prepare(rows), prepare(rows, dataset_num_proc=2)
    assert (alone.fingerprint, alone.report) == (parallel.fingerprint, parallel.report)


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """How many times data was tokenised, by any process."""
    log = tmp_path / "builds"
    log.touch()

    def logged(*arguments):
        with log.open("a") as file:
            file.write(".")
        build.build_store(*arguments)

    monkeypatch.setattr(preparation, "build_store", logged)
    return lambda: len(log.read_text())


def cache_folders():
    return [folder for folder in cache_root().glob("data-v*/*") if folder.name != "locks"]


def test_the_cache_is_reused_until_an_input_changes(prepare, builds):
    rows = [*numbered(3), BAD]
    first, second = prepare(rows, load_from_cache_file=True), prepare(rows, load_from_cache_file=True)
    assert builds() == 1 and (first.fingerprint, first.report) == (second.fingerprint, second.report)

    more_words = tiny_tokenizer()
    more_words.add_tokens(["q1"])
    changes = [{"tokenizer": more_words}, {"tokenizer": tokenizer_with_bos(LLAMA_LIKE)}, {"max_length": 13}]
    changes += [{"system": "s"}, {"loss_scale": "all"}, {"split_dataset_ratio": 0.1}, PLAIN]
    for change in changes:
        assert prepare(rows, load_from_cache_file=True, **change).fingerprint != first.fingerprint
    assert prepare(rows[::-1], load_from_cache_file=True).fingerprint != first.fingerprint
    with pytest.raises(DataError):
        prepare(rows, load_from_cache_file=True, strict=True)


def test_a_truncated_cache_is_rebuilt(prepare, builds):
    expected = [ids(sample) for sample in prepare(numbered(3), load_from_cache_file=True).train]
    os.truncate(cache_folders()[0] / "samples.bin", 40)
    assert [ids(sample) for sample in prepare(numbered(3), load_from_cache_file=True).train] == expected
    assert builds() == 2


@pytest.mark.parametrize("name", ["samples.bin", "index.bin", "train.npy"])
def test_a_cache_with_a_flipped_bit_is_rebuilt(prepare, builds, name):
    expected = [ids(sample) for sample in prepare(numbered(3), load_from_cache_file=True).train]
    stored = bytearray((path := cache_folders()[0] / name).read_bytes())
    stored[-8] ^= 1
    path.write_bytes(stored)
    assert [ids(sample) for sample in prepare(numbered(3), load_from_cache_file=True).train] == expected
    assert builds() == 2


def test_without_the_cache_nothing_is_reused_and_only_folders_in_use_remain(prepare, builds):
    in_use = prepare(numbered(3))
    for _ in range(4):
        prepare(numbered(3))
    assert builds() == 5 and len(cache_folders()) == 2 and len(ids(in_use.train[2]))


def in_processes(count, work):
    processes = [multiprocessing.get_context("fork").Process(target=work) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def test_the_ranks_of_a_launch_share_one_preparation(prepare, write, builds, monkeypatch):
    monkeypatch.setenv("SWIFT_MEGATRON_LAUNCH_ID", "shared")
    path = write(numbered(100))
    assert in_processes(3, lambda: prepare(path).train[99]) == [0, 0, 0] and builds() == 1


def test_a_killed_preparation_is_never_used_and_is_cleared(prepare, write):
    path = write(numbered(3))

    def killed():
        StoreWriter.close = lambda self: os.kill(os.getpid(), signal.SIGKILL)
        prepare(path, load_from_cache_file=True)

    assert in_processes(1, killed) == [-signal.SIGKILL] and len(cache_folders()) == 1
    assert len(prepare(path, load_from_cache_file=True).train) == 3 and len(cache_folders()) == 1


def test_a_full_disk_names_the_cache_and_leaves_nothing(prepare, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(StoreWriter, "append", full)
    with pytest.raises(DataError, match="No space left.*SWIFT_MEGATRON_CACHE"):
        prepare(numbered(3))
    assert not cache_folders()


def test_new_special_tokens_are_added_and_the_old_ones_stay(write, tmp_path):
    saved = tiny_tokenizer()
    saved.add_special_tokens({"extra_special_tokens": ["<|im_start|>"]})
    saved.save_pretrained(tmp_path / "model")
    config = make_config(new_special_tokens=["<a>", write("<b>\r\n<c>\n", "tokens.txt")])
    tokenizer = load_tokenizer(config, tmp_path / "model")

    assert tokenizer.encode("<a><b><c>") == list(range(len(saved), len(saved) + 3))
    assert {"<a>", "<|im_start|>"} <= set(tokenizer.all_special_tokens)


@pytest.mark.parametrize("config", ["{}", '{"model_type": "qwen2"}'])
def test_a_folder_without_a_tokenizer_is_refused(write, tmp_path, config):
    write(config, "model/config.json")
    with pytest.raises(ModelError, match="tokenizer"):
        load_tokenizer(make_config(), tmp_path / "model")

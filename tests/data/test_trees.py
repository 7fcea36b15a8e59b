"""Turns that one text cannot serve are one sample with forks."""

import random

import pytest

from swift_megatron.checkpoint.saved_run import SavedRun
from swift_megatron.data.cache.store import from_record, sample_length, to_record
from swift_megatron.data.prepare import prepare_data
from tests.data.conftest import make_config
from tests.data.real_templates import encode, prompt_of, real_tokenizer
from tests.data.support import assistant, ids, separate, summary, system, trained, user

END = "<|im_end|>"


def reasoned_chat(seed, rounds=5):
    chance = random.Random(seed)

    def words():
        return " ".join("".join(chance.choices("abcdé", k=4)) for _ in range(chance.randint(1, 6)))

    turns = ([user(words()), assistant(f"<think>\n{words()}\n</think>\n\n{words()}")] for _ in range(rounds))
    return [system("Be brief. " * 20), *(turn for pair in turns for turn in pair)]


@pytest.fixture(scope="module")
def qwen():
    return real_tokenizer("qwen3")


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("budget", [None, 600, 800])
def test_every_turn_stands_behind_its_own_prompt_however_the_tree_is_cut(qwen, seed, budget):
    chat = reasoned_chat(seed, 8)
    outcome = encode(qwen, {"messages": chat}, split_answers=True, max_tokens_per_microbatch=budget)
    turns = list(separate(outcome.samples))

    assert [qwen.decode(each.prompt) for each in turns] == [prompt_of(qwen, chat[:n]) for n in range(2, 17, 2)]
    assert [trained(qwen, each) for each in turns] == [[turn["content"] + END] for turn in chat[2::2]]
    assert (len(outcome.samples) > 1) == bool(budget) == any("is cut" in note for note in outcome.notes)
    for tree in outcome.samples:
        assert not budget or sample_length(tree) <= budget or not tree.completions[0].forks
    if not budget:
        assert sample_length(outcome.samples[0]) < 0.35 * sum(map(sample_length, turns))


def test_max_length_limits_each_sequence_and_without_a_token_budget_each_tree(qwen):
    row = {"messages": reasoned_chat(0)}
    (tree,) = encode(qwen, row, split_answers=True).samples
    whole = list(map(ids, separate([tree])))
    longest = max(map(len, whole))

    assert sample_length(tree) > longest
    flags = {"max_length": longest, "split_answers": True}
    assert to_record(*encode(qwen, row, max_tokens_per_microbatch=10**4, **flags).samples) == to_record(tree)
    rows = encode(qwen, row, **flags).samples
    assert max(map(sample_length, rows)) <= longest and list(map(ids, separate(rows))) == whole
    cut = encode(qwen, row, max_length=300, split_answers=True, truncation_strategy="left")
    assert list(map(ids, separate(cut.samples))) == [each[-300:] for each in whole]


def test_forks_survive_the_cache_and_a_tree_fits_in_a_pack(qwen, prepare):
    rows = [{"messages": reasoned_chat(seed)} for seed in range(3)]
    flags = {"tokenizer": qwen, "split_answers": True, "load_from_cache_file": True, "dataset_shuffle": False}
    data = prepare(rows, max_length=650, max_tokens_per_microbatch=10**4, **flags)
    packed = prepare(rows, max_length=650, packing=True, **flags)

    for stored, row in zip(data.train, rows, strict=True):
        (tree,) = encode(qwen, row, split_answers=True).samples
        assert stored.completions[0].forks == tree.completions[0].forks != () and not stored.columns
        assert ids(stored) == ids(tree) == ids(from_record(to_record(tree), 0, 0))
    assert "branches of a prefix tree (3 rows)" in summary(data) and data.train.lengths.max() > 650
    assert packed.train.lengths.max() <= 650 and "is cut into several rows" in summary(packed)
    assert list(map(ids, separate(packed.train))) == list(map(ids, separate(data.train)))


def test_a_checkpoint_from_before_trees_finds_each_branch_as_a_row(qwen, write):
    config = make_config("completion", [write([{"messages": reasoned_chat(0)}])], split_answers=True)
    budget = SavedRun(None, {"origin": {}}).tree_budget
    trees, rows = (prepare_data(config, qwen, "completion", 4096, tree_budget=each) for each in (None, budget))

    assert (len(trees.train), len(rows.train), rows.tree_budget) == (1, 5, 0)
    assert list(map(ids, rows.train)) == list(map(ids, separate(trees.train)))

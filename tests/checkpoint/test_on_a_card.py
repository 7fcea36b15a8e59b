"""Saving and the loop around a step, through the CUDA branch."""

import weakref

import pytest
import torch

from swift_megatron.checkpoint import shards
from swift_megatron.training.run import run_training
from tests.checkpoint.support import assert_same_checkpoint, run_on_rank
from tests.support.emulator.counts import counting
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.gpu


def most_blocks_on_the_host(config):
    """Counts the host copies that are alive whenever one more is written."""
    copies, alive, save = [], [], torch.save

    def counting_save(tensor, *args, **kwargs):
        if isinstance(tensor, torch.Tensor):
            copies.append(weakref.ref(tensor))
            alive.append(sum(copy() is not None for copy in copies))
        save(tensor, *args, **kwargs)

    shards.torch.save = counting_save
    run_training(config)
    return len(copies), max(alive)


def test_a_save_has_one_block_on_the_host_at_a_time(sft, tmp_path):
    ((written, most),) = run_ranks(1, most_blocks_on_the_host, sft(tmp_path, train_iters=1), cuda=True)
    assert written > 50 and most == 1


@pytest.mark.slow
def test_a_stop_signal_on_one_rank_saves_and_resumes_to_the_same_bits(sft, tmp_path):
    for folder, stop_after in (("whole", None), ("stopped", 1), ("stopped", None)):
        run_ranks(2, run_on_rank, sft(tmp_path / folder, train_iters=3, torch_dtype="bfloat16"), stop_after, cuda=True)
    assert_same_checkpoint(tmp_path / "stopped/checkpoint-3", tmp_path / "whole/checkpoint-3")


def syncs_of_the_loop(config):
    with counting() as counts:
        run_training(config)
    assert counts.syncs
    own = ("training.loop:", "training.health:", "parallel.stop_requests:", "checkpoint.writer:")
    return sum(count for place, count in counts.syncs.items() if any(name in str(place) for name in own))


@pytest.mark.slow
def test_the_loop_waits_for_the_card_no_more_often_in_a_longer_run(sft, tmp_path):
    configs = [sft(tmp_path / str(steps), train_iters=steps, save_steps=9, torch_dtype="float16") for steps in (2, 4)]
    short, long = (run_ranks(2, syncs_of_the_loop, config, cuda="emulated") for config in configs)
    assert short == long and min(short) > 0

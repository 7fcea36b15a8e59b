"""Decides whether a test's CUDA ranks get real cards or the emulator, and keeps a tally for the summary."""

import functools
import os

import pytest

# Set by `make test-gpu`, where an emulated pass would prove nothing.
ONLY_CARDS = "SWIFT_MEGATRON_TEST_ONLY_CARDS"
used = set()


@functools.cache
def card_count():
    import torch

    return torch.cuda.device_count()


def choose_device(world, cuda):
    """ "cpu", "card" or "emulator". `cuda="emulated"` is for tests that read the emulator's counts or faults."""
    if not cuda:
        return "cpu"
    device = "card" if cuda != "emulated" and card_count() else "emulator"
    if device == "emulator" and os.environ.get(ONLY_CARDS):
        pytest.skip("a test of the emulator's counts" if cuda == "emulated" else "needs a card")
    used.add(device)
    return device


def card_environment(rank, world):
    """Which card a rank takes. With too few, ranks share them and NCCL carries their messages over loopback."""
    cards = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(card_count())))
    environment = {"CUDA_VISIBLE_DEVICES": cards, "LOCAL_RANK": str(rank % card_count())}
    if world > card_count():
        # NCCL refuses two ranks of one host on one card, so each rank passes for a host of its own.
        environment |= {"NCCL_HOSTID": f"rank-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    return environment


def require_card(package=None):
    """For what the emulator cannot run."""
    if not card_count():
        pytest.skip("needs a card")
    if package:
        pytest.importorskip(package)

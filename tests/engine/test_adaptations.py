"""Each adaptation is also exercised by the layout tests, which fail without it."""

import pytest
import torch

from tests.engine import cases
from tests.support.ranks import run_ranks


@pytest.mark.parametrize(("device_type", "reached"), [("cpu", {"megatron"}), ("cuda", set())])
def test_stand_ins_reach_only_megatron_and_only_on_a_cpu(device_type, reached):
    assert run_ranks(1, cases.adapt_and_compare, device_type) == [([], reached)]


def test_importing_the_package_adapts_nothing():
    from megatron.core.pipeline_parallel import schedules

    import swift_megatron.trainers.loop  # noqa: F401

    assert schedules.torch is torch

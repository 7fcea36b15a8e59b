"""What `train` does for a program that lives on after it."""

import asyncio
import weakref

import pytest
import torch

from swift_megatron.errors import RunError
from swift_megatron.utils.host_program import freeing_the_models, outside_running_loop


def test_a_loop_can_run_inside_the_callers_task_which_then_goes_on():
    async def cell():
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        with pytest.raises(KeyError), outside_running_loop():
            assert asyncio.run(asyncio.sleep(0, "inner")) == "inner"
            raise KeyError
        assert asyncio.get_running_loop() is loop and asyncio.current_task() is task
        return await asyncio.sleep(0, "outer")

    assert asyncio.run(cell()) == "outer"


@pytest.mark.parametrize(
    ("kind", "freed"), [(RunError, True), (torch.OutOfMemoryError, True), (MemoryError, True), (KeyError, False)]
)
def test_a_kept_exception_holds_the_weights_only_if_it_is_unforeseen(kind, freed):
    held = []

    def run():
        weights = torch.zeros(1)
        held.append(weakref.ref(weights))
        raise kind("It failed.")

    with pytest.raises(kind) as kept, freeing_the_models():
        run()
    assert kept.tb and (held[0]() is None) == freed

import resource

import pytest

from tests.checkpoint.support import resumable, run_on_rank
from tests.support.ranks import run_ranks


def peak_bytes(config):
    run_on_rank(config)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


@pytest.mark.slow
def test_a_save_makes_no_second_copy_of_the_state(tiny_model, dataset, tmp_path):
    model = tiny_model("llama", hidden_size=512, intermediate_size=1024, num_hidden_layers=8)
    flags = {"train_iters": 1, "global_batch_size": 1}
    without, saving = (
        run_ranks(1, peak_bytes, resumable("sft", model, dataset("sft"), tmp_path / when, save_strategy=when, **flags))
        for when in ("no", "steps")
    )
    stored = (tmp_path / "steps/checkpoint-1/megatron/__0_0.distcp").stat().st_size
    print(f"Saving {stored >> 20} MiB raised the peak from {without[0] >> 20} to {saving[0] >> 20} MiB.")
    assert saving[0] - without[0] < stored / 5

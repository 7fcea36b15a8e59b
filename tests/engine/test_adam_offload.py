"""Adam with its moments in host memory: torch's numbers, no host sync in a step, and safe to read and fill."""

import pytest
import torch

from swift_megatron.engine import adam
from swift_megatron.engine.adam import MOMENTS, StoredAdamW
from tests.checkpoint.support import SMALL, resumable, run_on_rank
from tests.support import emulator
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.gpu

BUCKET = 256
# Parameters that share a bucket, fill one exactly, and span several.
SHAPES = [(5,), (7, 9), (100,), (16, 16), (3,), (30, 31), (2, 256), (1,)]
OPTIONS = [{"lr": 1e-2, "weight_decay": 0.3}, {"lr": 3e-3, "weight_decay": 0.0}]
FP32 = torch.float32, torch.float32


def groups_of(shapes):
    generator = torch.Generator().manual_seed(0)
    return [
        {"params": [torch.randn(shape, generator=generator).cuda() for shape in shapes], "betas": (0.8, 0.9)}
        | {"eps": 1e-6, **options}
        for options in OPTIONS
    ]


def parameters_of(optimizer):
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def set_gradients(optimizer, step):
    generator = torch.Generator().manual_seed(step)
    for parameter in parameters_of(optimizer):
        parameter.grad = torch.randn(parameter.shape, generator=generator).cuda()


def match_torch():
    adam.BUCKET_ELEMENTS = BUCKET
    for dtypes, share in [(FP32, 1.0), (FP32, 0.6), ((torch.bfloat16, torch.float32), 0.6)]:
        ours, theirs = StoredAdamW(groups_of(SHAPES), dtypes, share), torch.optim.AdamW(groups_of(SHAPES), fused=True)
        pairs = list(zip(parameters_of(ours), parameters_of(theirs), strict=True))
        for step in range(3):
            for optimizer in (ours, theirs):
                set_gradients(optimizer, step)
                optimizer.step()
            for own, other in pairs:
                for name, dtype in zip(MOMENTS, dtypes, strict=True):
                    stored, expected = ours.state[own][name], theirs.state[other][name]
                    assert torch.equal(stored.cpu(), expected.to(dtype).cpu())
                    # As a checkpoint fills them.
                    stored.view(-1).mul_(0.5)
                    expected.copy_(stored)
                assert torch.equal(own, other)
                assert int(ours.state[own]["step"]) == step + 1
        on_host = [not ours.state[own]["exp_avg"].is_cuda for own, _ in pairs]
        assert any(on_host) and all(on_host) == (share == 1)


def test_updates_and_moments_have_torchs_bits():
    run_ranks(1, match_torch, cuda=True)


def count_step(shapes):
    adam.BUCKET_ELEMENTS = BUCKET
    optimizer = StoredAdamW(groups_of(shapes), FP32, 1.0)
    set_gradients(optimizer, 0)
    moment = optimizer.state[parameters_of(optimizer)[0]]["exp_avg"]
    with emulator.counting() as stepping:
        optimizer.step()
    with pytest.raises(emulator.DeviceFault, match="without waiting"):
        moment.sum()
    with emulator.counting() as reading:
        assert all(optimizer.state[parameter]["exp_avg"].any() for parameter in parameters_of(optimizer))
    copies = stepping.launches["copy to the device"], stepping.launches["copy to the host"]
    return stepping.syncs.total(), reading.syncs.total(), copies


def count_steps():
    return [count_step(shapes) for shapes in ([(512,)], [(16,)] * 32, [(16,)] * 64)]


def test_a_step_waits_for_nothing_a_reader_waits_once_and_copies_follow_bytes():
    # Two groups, two moments, and two or four buckets.
    assert run_ranks(1, count_steps, cuda="emulated") == [[(0, 1, (8, 8)), (0, 1, (8, 8)), (0, 1, (16, 16))]]


@pytest.mark.slow
def test_a_resumed_run_with_offloaded_moments_ends_like_an_unbroken_one_without(tiny_model, dataset, tmp_path):
    def run(name, stops, **flags):
        flags |= {"train_iters": 4, "micro_batch_size": 4}
        config = resumable("sft", tiny_model(**SMALL), dataset("sft"), tmp_path / name, **flags)
        for stop_after in stops:
            run_ranks(2, run_on_rank, config, stop_after, cuda="emulated")
        return (tmp_path / name / "checkpoint-4/model.safetensors").read_bytes()

    assert run("offloaded", [2, None], optimizer_cpu_offload=True) == run("resident", [None])

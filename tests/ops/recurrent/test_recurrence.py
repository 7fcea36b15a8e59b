import json
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from swift_megatron.ops.packing import Segment, lay_out
from swift_megatron.ops.recurrent.delta_rule import CHUNK_SIZES
from swift_megatron.ops.recurrent.gated_norm import gated_norm
from swift_megatron.ops.recurrent.recurrence import PackedRecurrence
from swift_megatron.ops.recurrent.step import step
from tests.ops.recurrent import fla_stand_in, oracle
from tests.ops.recurrent.oracle import KEY_DIM, random_operands, random_segments
from tests.support import emulator
from tests.support.ranks import run_ranks

NESTED = [Segment(40), Segment(2, 0), Segment(70, 1), Segment(0, 1), Segment(33, 3), Segment(9), Segment(64, 0)]


def with_gradients(function, operands, direction=None):
    operands = [each.detach().requires_grad_() for each in operands]
    output = function(*operands)
    if direction is None:
        direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output.device)
    return output, *torch.autograd.grad(output, operands, direction.to(output.dtype))


def assert_close(actual, expected, tolerance=1e-5):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.shape == theirs.shape
        assert (ours.cpu().double() - theirs.cpu()).abs().max() <= tolerance * theirs.abs().max().cpu()


def mixer(segments, group=None):
    return lambda *operands: PackedRecurrence(segments, group).mix(*operands, KEY_DIM, 0)


def expected(segments, operands):
    return with_gradients(lambda *each: oracle.pack(segments, *each), [each.cpu().double() for each in operands])


def operands_for(segments, seed=0, **sizes):
    return random_operands(sum(each.length for each in segments), seed, **sizes)


@pytest.mark.parametrize("seed", range(16))
@mock.patch.dict(CHUNK_SIZES, cpu=4)
def test_a_pack_equals_its_sequences_one_by_one(seed):
    segments = random_segments(seed)
    operands = operands_for(segments, seed, readers=1 + seed % 3, kernel=(4, 4, 2, 1)[seed % 4])
    assert_close(with_gradients(mixer(segments), operands), expected(segments, operands))


@pytest.mark.parametrize("decay", [0.01, 30])
def test_full_chunks_with_slow_and_with_sudden_decay(decay):
    operands = operands_for(NESTED, decay=decay)
    assert_close(with_gradients(mixer(NESTED), operands), expected(NESTED, operands), 3e-5)


def test_no_sequence_sees_another_ones_overflow():
    segments = [Segment(5), Segment(2), Segment(3, 1)]
    inputs, weight, gates = operands_for(segments)
    clean = mixer(segments)(inputs, weight, gates)
    inputs[:5] = torch.inf
    assert mixer(segments)(inputs, weight, gates)[5:].equal(clean[5:])


@mock.patch.dict(CHUNK_SIZES, cpu=4)
def test_steps_continue_from_the_kept_states_unless_they_are_held():
    lengths = [2, 13, 4, 9]
    texts = [random_operands(length + 3, length) for length in lengths]
    weight = texts[0][1]
    inputs, gates = (torch.cat([text[at][:-3] for text in texts]) for at in (0, 2))
    _, history, states = PackedRecurrence(list(map(Segment, lengths))).mix_and_keep(inputs, weight, gates, KEY_DIM)
    whole = [oracle.sequence(text[0].double(), weight.double(), text[2].double()) for text in texts]
    for place in range(-3, 0):
        inputs, gates = (torch.stack([text[at][place] for text in texts]) for at in (0, 2))
        step(inputs * torch.nan, weight, gates * torch.nan, history, states, torch.tensor(False))
        output = step(inputs, weight, gates, history, states, torch.tensor(True))
        assert_close(output, [outputs[place] for outputs, _ in whole])
    assert_close(states, [state for _, state in whole])


def test_the_gated_norm():
    torch.manual_seed(0)
    operands = [*torch.randn(2, 5, 3, 2, 8), torch.randn(8)]
    exact = [each.double() for each in operands]
    assert_close(
        with_gradients(lambda *each: gated_norm(*each, 0.1), operands),
        with_gradients(lambda hidden, gate, weight: torch.rms_norm(hidden, (8,), weight, 0.1) * F.silu(gate), exact),
    )


def compare_on_cp_ranks():
    ranks = dist.get_world_size()
    for heads in (ranks, 1, ranks + 1):
        segments = random_segments(heads, lengths=(0, 2, 7, 40), multiple=2 * ranks)
        inputs, weight, gates = operands = operands_for(segments, heads=heads)
        own = torch.from_numpy(lay_out(segments, ranks, dist.get_rank()).tokens)
        output, grad_inputs, grad_weight, grad_gates = expected(segments, operands)
        direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))[own]
        actual = with_gradients(mixer(segments, dist.group.WORLD), (inputs[own], weight, gates[own]), direction)
        dist.all_reduce(actual[2])
        assert_close(actual, (output[own], grad_inputs[own], grad_weight, grad_gates[own]))


@pytest.mark.slow
def test_cp_ranks_split_the_heads_even_if_those_do_not_divide():
    run_ranks(2, compare_on_cp_ranks)


def compare_on_cuda():
    inputs, weight, gates = (each.cuda() for each in operands_for(NESTED))
    for dtype, calls, tolerance in ((torch.float32, 0, 1e-5), (torch.bfloat16, 3, 0.03)):
        operands = inputs.to(dtype), weight, gates
        with fla_stand_in.installed() as kernel:
            assert_close(with_gradients(mixer(NESTED), operands), expected(NESTED, operands), tolerance)
            assert kernel.call_count == calls
            # Each token enters the kernel once.
            assert sum(call.args[0].shape[1] for call in kernel.call_args_list) == (len(inputs) if calls else 0)
            with emulator.counting() as counts:
                *_, states = PackedRecurrence([Segment(148), Segment(70)]).mix_and_keep(*operands, KEY_DIM)
            assert not counts.syncs
        exact = [each.cpu().double() for each in (operands[0][148:], weight, gates[148:])]
        assert_close(states[1:], oracle.sequence(*exact)[1][None], tolerance)
        assert_close(with_gradients(mixer(NESTED), operands), expected(NESTED, operands), tolerance)


@pytest.mark.slow
@pytest.mark.gpu
def test_cuda_takes_the_kernel_of_flash_linear_attention_in_half_precision():
    run_ranks(1, compare_on_cuda, cuda=True)


@pytest.mark.slow
@pytest.mark.skipif(not torch.version.cuda, reason="needs torch's CUDA build, as `make test-versions` has")
def test_inductor_builds_each_function_for_an_h100():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.ops.recurrent.inductor"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert all(kernels > 0 for kernels, _ in json.loads(result.stdout.splitlines()[-1]).values())

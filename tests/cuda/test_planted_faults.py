"""Faults that only a card would show, planted in the product. The checks of `test_training` must catch each."""

import pytest
import torch

from swift_megatron.engine import learner, pipeline
from swift_megatron.engine.batching import micro_batch
from swift_megatron.models import gpt
from swift_megatron.ops import attention_kernels, pointwise
from swift_megatron.parallel import collectives
from tests.cuda.support import BF16, assert_near_fp32
from tests.support.emulator import DeviceFault
from tests.support.ranks import run_ranks
from tests.support.training import make_config, trace_on_rank, train

pytestmark = pytest.mark.gpu


def a_host_operand():
    gpt.rotary_tables = lambda positions, frequencies, scale: pointwise.rotary_tables(
        positions, frequencies.cpu(), scale
    )


def a_pack_left_on_the_host():
    micro_batch.to_device = lambda values, device, dtype=None: torch.as_tensor(values, dtype=dtype)


def numpy_on_the_device():
    learner.Learner._grad_norm = lambda self: float(self.loss_scale.numpy())


def a_copy_read_before_it_arrives():
    learner.Learner._grad_norm = lambda self: self.loss_scale.to("cpu", non_blocking=True).item()


def a_host_tensor_in_nccl():
    pipeline.Pipeline.plan = lambda self, step_batch: collectives.all_gather_single(torch.zeros(1), torch.zeros(1))


def wide_flash_bounds():
    attention_kernels.to_device = lambda values, device, dtype: torch.tensor(values, device=device)


def a_sync_during_capture():
    def tables(positions, frequencies, scale):
        return pointwise.rotary_tables(positions - int(positions.min()) * 0, frequencies, scale)

    gpt.rotary_tables = tables


def a_graph_that_outlives_its_operand():
    latest = {}

    def tables(positions, frequencies, scale):
        if torch.cuda.is_current_stream_capturing():
            return pointwise.rotary_tables(positions, latest.pop("copy"), scale)
        latest["copy"] = frequencies.clone()
        return pointwise.rotary_tables(positions, frequencies, scale)

    gpt.rotary_tables = tables


def a_lost_gradient():
    finalize = learner._finalize_gradients

    def lose_the_smallest(chunks, *arguments, **options):
        finalize(chunks, *arguments, **options)
        min((each.main_grad for each in chunks[0].parameters()), key=lambda grad: float(grad.norm())).zero_()

    learner._finalize_gradients = lose_the_smallest


def trace_with(fault, config):
    fault()
    return trace_on_rank(config)


@pytest.fixture
def config_of(tiny_model, dataset):
    def make(task):
        flags = {"max_completion_length": 24} if task == "grpo" else {}
        model = tiny_model("qwen3", num_hidden_layers=2)
        return make_config(task, model, dataset(task), train_iters=1, micro_batch_size=8, **flags)

    return make


@pytest.mark.parametrize(
    ("fault", "task", "message"),
    [
        (a_host_operand, "sft", "both the host and the device"),
        (a_pack_left_on_the_host, "sft", "both the host and the device"),
        (numpy_on_the_device, "sft", "numpy cannot read"),
        (a_copy_read_before_it_arrives, "sft", "without waiting"),
        (a_host_tensor_in_nccl, "sft", "NCCL's .* on the host"),
        (wide_flash_bounds, "sft", "int32 bounds"),
        (a_sync_during_capture, "grpo", "while a graph was being captured"),
        (a_graph_that_outlives_its_operand, "grpo", "freed or moved"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_emulator_refuses(fault, task, message, config_of):
    with pytest.raises(DeviceFault, match=message):
        run_ranks(1, trace_with, fault, config_of(task).replace(**BF16), cuda="emulated")


def test_the_comparison_notices_that_the_smallest_gradient_is_zero(config_of):
    [trace] = run_ranks(1, trace_with, a_lost_gradient, config_of("sft").replace(**BF16), cuda="emulated")
    with pytest.raises(AssertionError, match=r"norm\.weight"):
        assert_near_fp32(trace, train(config_of("sft")))

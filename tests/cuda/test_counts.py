"""What a step costs a card beside its arithmetic, counted in the emulator."""

import pytest
import torch

from swift_megatron.training.loop import TrainingLoop
from swift_megatron.training.run import run_training
from tests.cuda.support import BF16
from tests.ops.test_logprobs import LargestTensor
from tests.support import emulator
from tests.support.ranks import run_ranks
from tests.support.training import make_config, ranks_needed, start_trainer

pytestmark = pytest.mark.gpu
slow = pytest.mark.slow


def syncs_of_a_whole_step(configs):
    """From the start of the second step to the start of the third: the log line and the loop's own work included."""
    step, results = TrainingLoop._step, []
    for config in configs:
        with emulator.counting() as counts:
            seen = []

            def noted(loop, *arguments, counts=counts, seen=seen, **options):
                seen.append(counts.syncs.copy())
                return step(loop, *arguments, **options)

            TrainingLoop._step = noted
            run_training(config)
        results.append(seen[2] - seen[1])
    return results


@pytest.mark.parametrize(
    ("layers", "flags"),
    [
        (2, {"micro_batch_size": 4}),
        (4, {"micro_batch_size": 1, "pp": 2, "vpp": 2}),
        pytest.param(8, {"micro_batch_size": 1, "pp": 4}, marks=slow),
        pytest.param(2, {"tp": 2, "sp": True, "cp": 2, "recompute_granularity": "full"}, marks=slow),
        pytest.param(2, {"cp": 2, "overlap_grad_reduce": True, "overlap_param_gather": True}, marks=slow),
        pytest.param(2, {"pp": 2, "tuner_type": "lora", "lora_dropout": 0.1}, marks=slow),
        pytest.param(2, {"pp": 2, "torch_dtype": "float16"}, marks=slow),
        pytest.param(2, {"torch_dtype": "float32", "optimizer_cpu_offload": True}, marks=slow),
    ],
    ids=str,
)
@pytest.mark.medium
def test_a_dense_step_waits_for_the_device_at_most_five_times(layers, flags, tiny_model, dataset, tmp_path):
    model, flags = tiny_model("qwen3", num_hidden_layers=layers), BF16 | {"global_batch_size": 4} | flags
    configs = [
        make_config(task, model, dataset(task), output_dir=str(tmp_path / task), save_strategy="no", **flags)
        for task in ("sft", "dpo")
    ]
    for rank in run_ranks(ranks_needed(configs[0]), syncs_of_a_whole_step, configs, cuda="emulated"):
        for syncs in rank:
            assert 0 < syncs.total() <= 5, "\n".join(syncs.elements())


def launches_of_a_step(config):
    trainer = start_trainer(config)
    with emulator.counting() as counts:
        trainer.forward_backward(trainer.policy, trainer._begin(trainer.next_step_batch()), trainer.forward_step)
    return counts.launches


@pytest.mark.parametrize(
    "flags", [{}, {"tuner_type": "lora"}, pytest.param({"overlap_grad_reduce": True}, marks=slow)], ids=str
)
def test_more_experts_cost_no_more_launches(flags, tiny_model, dataset):
    models = [tiny_model("qwen3_moe", num_experts=count, num_hidden_layers=1) for count in (4, 32)]
    configs = [make_config("sft", model, dataset("sft"), micro_batch_size=8, **BF16, **flags) for model in models]
    [few], [many] = (run_ranks(1, launches_of_a_step, config, cuda="emulated") for config in configs)
    assert few == many and few["_grouped_mm"] > 0


class LargestNewTensor(LargestTensor):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_new = not (func.is_view or func._schema.is_mutable or func._opname.startswith("empty"))
        with torch._C.DisableTorchFunction():
            return super().__torch_dispatch__(func, types, args, kwargs) if is_new else func(*args, **(kwargs or {}))


def largest_result_of_a_step(config):
    trainer = start_trainer(config)
    with LargestNewTensor() as largest:
        trainer.forward_backward(trainer.policy, trainer._begin(trainer.next_step_batch()), trainer.forward_step)
    return largest.elements


@pytest.mark.parametrize("task", ["sft", "dpo"])
def test_no_weights_gradient_is_written_anywhere_but_in_its_buffer(task, tiny_model, dataset):
    # The one row is so short that its activations and logits are smaller than the smallest matrix.
    model = tiny_model("llama", hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    config = make_config(task, model, dataset(task), global_batch_size=1, **BF16)
    assert run_ranks(1, largest_result_of_a_step, config, cuda="emulated")[0] < 256 * 256

"""`--offload_model` and `--offload_optimizer` on real trainers, beside a mock of the engine."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from swift_megatron.engine import offload
from swift_megatron.models.weights.full_tensors import MergedWeights
from swift_megatron.parallel.topology import join_ranks
from swift_megatron.plugins.loader import load_plugins
from swift_megatron.tasks.registry import find_task
from swift_megatron.tasks.setup import Setup
from tests.rollout.vllm.mock_engine import Engine032, install_engine
from tests.support.ranks import run_ranks
from tests.support.training import make_config, weights_of

BOTH = {"offload_model": True, "offload_optimizer": True}
BF16 = {"torch_dtype": "bfloat16"}


def on_the_gpu(trainer):
    """The kinds of tensor of which the trainer has any there."""
    learners, policy = list(trainer.learners.values()), trainer.policy.model
    models = [each.model for each in learners] + [trainer.reference] * bool(trainer.reference)
    own = {shard.parameter for shard in policy.shards + policy.lora_shards}
    weights = {shard.parameter for model in models for shard in model.shards + model.lora_shards}
    states = [
        item for each in learners for part in each.parts if part.optimizer for item in part.optimizer.state.items()
    ]
    kinds = {
        "policy": own,
        "other models": weights - own,
        "gradients": [weight.main_grad for weight in weights if weight.requires_grad],
        "masters": [master for master, _ in states if policy.dtype != torch.float32],
        "moments": [moment for _, state in states for name, moment in state.items() if name != "step"],
    }
    return {kind for kind, held in kinds.items() if any(t.is_cuda and t.untyped_storage().nbytes() for t in held)}


def poison_new_memory():
    """Memory that was just freed usually comes back with its old contents, which would hide a missing copy."""
    resize = torch.UntypedStorage.resize_
    torch.UntypedStorage.resize_ = lambda storage, size: resize(storage, size).fill_(255)


def train_on_rank(config):
    offload.SLAB_BYTES = 1 << 14
    poison_new_memory()
    load_plugins(config.external_plugins)
    setup = Setup.prepare(config, dist.get_world_size())
    trainer, seen = find_task(config.task).trainer_class()(setup), {}
    install_engine(observe=lambda call: seen.update({call: on_the_gpu(trainer)}))
    trainer.load(join_ranks(setup.layout, 180), Path(config.output_dir))
    for _ in range(config.train_iters):
        trainer.policy.sync_params()
        current = {name: tensor.cpu() for name, tensor in MergedWeights(trainer.policy.model).stream()}
        assert trainer.train_step().grad_norm > 0
        torch.testing.assert_close(Engine032.latest.sampled_with[-1], current, rtol=0, atol=0)
    return seen, weights_of(trainer)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


CASES = {
    "bf16": ("grpo", 1, BF16 | BOTH, {"policy"}, set()),
    "fp32 weights are their own masters": slow(
        "grpo", 1, {"offload_optimizer": True}, *[{"policy", "other models", "gradients"}] * 2
    ),
    "the model alone": slow(
        "grpo", 1, BF16 | {"offload_model": True}, {"policy", "masters", "moments"}, {"masters", "moments"}
    ),
    "lora shares weights": slow("ppo", 1, BF16 | BOTH | {"tuner_type": "lora", "sleep_level": 2}, {"policy"}, set()),
    "overlapped gather": slow(
        "ppo", 2, BF16 | BOTH | {"overlap_param_gather": True, "overlap_grad_reduce": True}, {"policy"}, set()
    ),
    "no param buffer": slow(
        "grpo", 2, BF16 | BOTH | {"use_distributed_optimizer": False, "optimizer": "sgd", "tp": 2}, {"policy"}, set()
    ),
    "moments on the host already": slow("grpo", 1, BOTH | {"optimizer_cpu_offload": True}, {"policy"}, set()),
    "muon": slow("grpo", 2, BF16 | BOTH | {"optimizer": "dist_muon"}, {"policy"}, set()),
    "experts": slow("grpo", 2, BF16 | BOTH | {"ep": 2}, {"policy"}, set()),
}


@pytest.mark.gpu
@pytest.mark.parametrize(("task", "world", "flags", "loading", "sampling"), CASES.values(), ids=CASES)
@pytest.mark.medium
def test_offloading_frees_what_it_names_in_time_and_changes_no_bit(
    task, world, flags, loading, sampling, tiny_model, dataset
):
    model = tiny_model("qwen3_moe" if "ep" in flags else "llama", num_hidden_layers=2)
    defaults = {"use_vllm": True, "sleep_level": 1, "train_iters": 2, "micro_batch_size": 4}
    defaults |= {"beta": 0.1} if task == "grpo" else {"num_ppo_epochs": 1}
    config = make_config(task, model, dataset(task), **defaults | flags)
    resident = config.replace(offload_model=False, offload_optimizer=False)
    offloaded, plain = (run_ranks(world, train_on_rank, each, cuda="emulated") for each in (config, resident))
    for (seen, weights), (plain_seen, plain_weights) in zip(offloaded, plain, strict=True):
        torch.testing.assert_close(weights, plain_weights, rtol=0, atol=0)
        assert seen["wake weights"] == seen["reload_weights"] == loading
        assert seen["start"] == seen["wake kv_cache"] == seen["generate"] == seen["sleep"] == sampling
        assert plain_seen["generate"] > sampling

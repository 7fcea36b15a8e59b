"""What the engine's tests run on ranks."""

import math
import sys
from unittest import mock

import torch

from swift_megatron.cpu import matmul as cpu_matmul
from swift_megatron.engine.gradients import full_gradients
from swift_megatron.parallel.megatron_patches import adapt_megatron
from swift_megatron.utils.metrics import maximum, mean, minimum
from tests.models.support import run_on_rank
from tests.support.training import log_line, start_trainer, weights_of


def torch_names():
    owners = (torch, torch.cuda, torch.Tensor, torch.distributed, torch.nn.functional)
    return {(owner.__name__, name): id(item) for owner in owners for name, item in vars(owner).items()}


def adapt_and_compare(device_type):
    before = torch_names()
    adapt_megatron(device_type)
    changed = [key for key, item in torch_names().items() if before.get(key, item) != item]
    stand_ins = {
        name.partition(".")[0]
        for name, module in list(sys.modules.items())
        if type(vars(module).get("torch")).__name__ == "_StandIn"
    }
    return changed, stand_ins


def poisoned_step(config):
    trainer = start_trainer(config)
    before, prepare = weights_of(trainer), trainer.policy.update

    def update(step):
        if torch.distributed.get_rank() == 0:
            trainer.policy.model.trainable_shards[-1].parameter.main_grad.fill_(torch.nan)
        return prepare(step)

    trainer.policy.update = update
    skipped = trainer.train_step()
    unchanged = all(torch.equal(tensor, before[name]) for name, tensor in weights_of(trainer).items())
    trainer.policy.update = prepare
    return skipped.grad_norm, unchanged, trainer.train_step().grad_norm


def scales_after_an_experts_overflow(config):
    trainer = start_trainer(config)
    prepare = trainer.policy.update

    def update(step):
        next(trainer.policy.model.chunks[0].decoder.layers[0].mlp.experts.parameters()).main_grad.fill_(torch.inf)
        return prepare(step)

    trainer.policy.update = update
    first = float(trainer.policy.loss_scale)
    while trainer.step < trainer.total_steps:
        trainer.train_step()
    return first, [float(part.get_loss_scale()) for part in trainer.policy.parts]


def learning_rates(config):
    trainer = start_trainer(config)
    return [trainer.train_step().learning_rate for _ in range(trainer.total_steps)]


def moment_dtypes(config):
    trainer = start_trainer(config)
    trainer.train_step()
    states = [state for part in trainer.policy.parts for state in part.optimizer.state.values()]
    return {(state["exp_avg"].dtype, state["exp_avg_sq"].dtype, state["exp_avg"].device.type) for state in states}


def uneven_metrics(config):
    trainer = start_trainer(config)
    values = torch.tensor([[1.0, 2.0, 6.0], [11.0]][torch.distributed.get_rank()])
    trainer.metrics.add(
        {"mean": mean(values), "max": maximum(values), "min": minimum(values), "none": mean(values[:0])}
    )
    trainer.metrics.add({f"rank{torch.distributed.get_rank()}": mean(values, values > 1)})
    return log_line(trainer, trainer.metrics)


def gradients_and_live_bytes(config):
    """The first step's gradients, and the bytes that backward's saved tensors hold when it begins."""
    trainer = start_trainer(config)
    saved, live, step_loss = [], [], trainer.step_loss

    def measured(*args):
        storages = {id(storage): storage for storage in (tensor.untyped_storage() for tensor in saved)}
        live.append(sum(storage.nbytes() for storage in storages.values()))
        return step_loss(*args)

    def keep(tensor):
        if not isinstance(tensor, torch.nn.Parameter):
            saved.append(tensor)
        return tensor

    trainer.step_loss = measured
    trainer.policy.update = lambda step: dict(full_gradients(trainer.policy))
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        return trainer.train_step(), live[0]


def run_with_products_by(mkl, config):
    """The run, and how many blocks of weights' gradients went through oneDNN."""
    with (
        mock.patch.object(cpu_matmul, "_MKL_FROM_ROWS", 0 if mkl else math.inf),
        mock.patch.object(cpu_matmul, "_transposed", wraps=cpu_matmul._transposed) as transposed,
    ):
        return run_on_rank(config), transposed.call_count


def gradient_of_a_frequent_token(dtype, times):
    """Beside a tied head's dense gradient, which autograd adds it to."""
    from megatron.core.tensor_parallel import layers

    adapt_megatron("cpu")
    table = torch.ones(3, 2, dtype=dtype, requires_grad=True)
    rows = layers.F.embedding(torch.ones(1, times, dtype=torch.int64), table)
    (rows.float().sum() + (table * 32).float().sum()).backward()
    return table.grad[:, 0].tolist()

"""A learner's state as blocks and counters."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from swift_megatron.checkpoint.blocks import TensorBlock, flat_blocks, stored_name, weight_blocks, writes_copy
from swift_megatron.engine.learner import Learner
from swift_megatron.engine.shares import shares_of
from swift_megatron.errors import CheckpointError
from swift_megatron.models.files.shard_files import Shards
from swift_megatron.parallel.collectives import gather_objects


def optimizer_blocks(role: str, learner: Learner) -> Iterator[TensorBlock]:
    """fp32 master weights, where they are not the weights themselves, and the optimizer's moments."""
    model, config = learner.model, learner.config
    shares = {
        parameter: (master, first, part.optimizer.state[master])
        for part in _working_parts(learner)
        for parameter, master, first in shares_of(part)
    }
    for shard in model.trainable_shards:
        if shard.parameter not in shares:
            continue
        master, first, state = shares[shard.parameter]
        if config.optimizer == "sgd" and config.sgd_momentum and state.get("momentum_buffer") is None:
            # torch creates it at the first step. Zeros give that step the same result.
            state["momentum_buffer"] = torch.zeros_like(master)
        slots = {name: tensor for name, tensor in state.items() if name != "step" and tensor is not None}
        if shard.parameter.dtype != torch.float32:
            slots["master"] = master
        written = not shard.duplicate if config.use_distributed_optimizer else writes_copy(model, shard)
        for slot, tensor in slots.items():
            key = f"{role}/{slot}/{stored_name(model, shard)}"
            yield from flat_blocks(key, shard, tensor.detach().view(-1), first, written)


def optimizer_counters(learner: Learner) -> dict[str, Any]:
    """Collective, since a rank may hold no share of any parameter."""
    updates = next((int(state["step"]) for state in _states(learner) if "step" in state), 0)
    scaler = next(iter(_scalers(learner)), None)
    loss_scale = scaler and {name: float(value) for name, value in scaler.state_dict().items()}
    return {"updates": max(gather_objects(updates)), "loss_scale": loss_scale}


@torch.no_grad()
def restore_learner(role: str, learner: Learner, shards: Shards, counters: dict[str, Any] | None) -> None:
    """Without `counters` the optimizer stays fresh, and its master weights follow the restored ones."""
    fill_blocks(weight_blocks(role, learner.model), shards)
    for part in _working_parts(learner):
        part.reload_model_params()
    if counters is None:
        return
    fill_blocks(optimizer_blocks(role, learner), shards)
    for state in _states(learner):
        if "step" in state:
            state["step"].fill_(counters["updates"])
    for scaler in _scalers(learner):
        stored = counters["loss_scale"]
        scaler.scale.fill_(stored["scale"])
        scaler._growth_tracker = int(stored["growth_tracker"])
        scaler._hysteresis_tracker = int(stored["hysteresis_tracker"])


def fill_blocks(blocks: Iterable[TensorBlock], shards: Shards) -> None:
    for block in blocks:
        if shards.shapes.get(block.key) != block.shape:
            raise CheckpointError(
                f"{shards.folder} has no tensor {block.key} of shape {block.shape}, so it does not belong to this "
                "command. Use the flags that it was saved with."
            )
        shards.read_into(block.data, block.key, block.offset)


def _working_parts(learner: Learner) -> list[Any]:
    return [part for part in learner.parts if not part.is_stub_optimizer]


def _states(learner: Learner) -> list[dict[str, Any]]:
    return [state for part in _working_parts(learner) for state in part.optimizer.state.values()]


def _scalers(learner: Learner) -> list[Any]:
    return [part.grad_scaler for part in learner.parts if getattr(part, "grad_scaler", None)]

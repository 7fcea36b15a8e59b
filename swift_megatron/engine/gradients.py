"""A step's gradients as whole Hugging Face tensors, for comparing one layout or library with another."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from swift_megatron.engine.learner import Learner
from swift_megatron.models.weights.full_tensors import FullTensorGather
from swift_megatron.parallel.collectives import gather_rows


def full_gradients(learner: Learner) -> Iterator[tuple[str, Tensor]]:
    """Collective. Call it between backward and `update`, which clips the gradients in place."""
    if learner.config.use_distributed_optimizer:
        for chunk in learner.chunks:
            for buffer in chunk.buffers + chunk.expert_parallel_buffers:
                for bucket in buffer.buckets:
                    _complete(bucket.grad_data, buffer.data_parallel_group)
    tensors = FullTensorGather(learner.model.trainable_shards, learner.model.topology)
    for name, scaled in tensors.stream_of(lambda shard: vars(shard.parameter)["main_grad"][shard.rows], torch.float32):
        yield name, scaled.div_(learner.loss_scale)


def _complete(bucket: Tensor, group: dist.ProcessGroup) -> None:
    """The distributed optimizer leaves each rank the sum for its own share of a bucket only."""
    if group.size() > 1:
        bucket.copy_(gather_rows(bucket.chunk(group.size())[group.rank()], group).flatten())

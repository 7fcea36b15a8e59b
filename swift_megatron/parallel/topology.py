"""This process's device and its place among the ranks."""

import functools
import itertools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel

from swift_megatron.cpu.allocator import keep_freed_memory
from swift_megatron.parallel.layout import Layout
from swift_megatron.parallel.megatron_patches import adapt_megatron
from swift_megatron.parallel.same_command import require_same_command

_runs = itertools.count()


@dataclass(frozen=True)
class Topology:
    """Megatron's process groups. Each knows its own `rank()` and `size()`.

    Attributes:
        model_parallel, expert_model_parallel: The ranks that hold different shards of dense weights, and of experts.
        host: All ranks over Gloo, for small messages of the main thread that must not wait for the device.
    """

    layout: Layout
    device: torch.device
    tp: dist.ProcessGroup
    pp: dist.ProcessGroup
    cp: dist.ProcessGroup
    dp: dist.ProcessGroup
    etp: dist.ProcessGroup
    dp_cp: dist.ProcessGroup
    expert_dp: dist.ProcessGroup
    model_parallel: dist.ProcessGroup
    expert_model_parallel: dist.ProcessGroup
    host: dist.ProcessGroup

    @property
    def is_main(self) -> bool:
        return dist.get_rank() == 0

    @property
    def is_last_stage(self) -> bool:
        return self.pp.rank() == self.layout.pp - 1

    @property
    def is_replica_leader(self) -> bool:
        """Whether this is the one rank of its data-parallel replica that reports what all of them computed."""
        return self.is_last_stage and self.tp.rank() == 0 and self.cp.rank() == 0

    def seed_step(self, seed: int, step: int) -> None:
        """Derive dropout's random state from the step, so that a resumed run needs no saved generator."""
        tensor_parallel.model_parallel_cuda_manual_seed(self.step_seed(seed, step))

    def step_seed(self, seed: int, step: int) -> int:
        return int(np.random.SeedSequence([seed, step, self.dp_cp.rank(), self.pp.rank()]).generate_state(1)[0])


def join_ranks(layout: Layout, timeout_seconds: int, command: Mapping[str, str] | None = None) -> Topology:
    """Start NCCL on a GPU or Gloo without one, unless already started, and build the groups of `layout`.

    `command` is compared first, since ranks with different layouts would wait for different groups.
    """
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    else:
        keep_freed_memory()
    adapt_megatron(device.type)
    timeout = timedelta(seconds=timeout_seconds)
    if not dist.is_initialized():
        backend = "nccl" if device.type == "cuda" else "gloo"
        if layout.world == 1:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
        else:
            store, rank, world = _rendezvous(timeout)
            own = dist.PrefixStore(f"run{next(_runs)}", store)
            dist.init_process_group(backend, store=own, rank=rank, world_size=world, timeout=timeout)
    host: Any = dist.new_group(backend="gloo", timeout=timeout)
    if command and layout.world > 1:
        require_same_command(command, host)
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        virtual_pipeline_model_parallel_size=layout.vpp if layout.vpp > 1 else None,
        context_parallel_size=layout.cp,
        expert_model_parallel_size=layout.ep,
        expert_tensor_parallel_size=layout.etp,
        distributed_timeout_minutes=timeout_seconds / 60,
        # They serve only Megatron's own format of optimizer state, which checkpoints here do not use.
        create_gloo_process_groups=False,
    )
    topology = Topology(
        layout,
        device,
        tp=parallel_state.get_tensor_model_parallel_group(),
        pp=parallel_state.get_pipeline_model_parallel_group(),
        cp=parallel_state.get_context_parallel_group(),
        dp=parallel_state.get_data_parallel_group(),
        etp=parallel_state.get_expert_tensor_parallel_group(),
        dp_cp=parallel_state.get_data_parallel_group(with_context_parallel=True),
        expert_dp=parallel_state.get_expert_data_parallel_group(),
        model_parallel=parallel_state.get_model_parallel_group(),
        expert_model_parallel=parallel_state.get_expert_tensor_model_pipeline_parallel_group(),
        host=host,
    )
    # NCCL needs a group's first operation to involve all its ranks, which a pipeline's first send does not.
    dist.all_reduce(torch.zeros(1, device=device), group=topology.pp)
    topology.seed_step(0, 0)
    return topology


@functools.cache
def _rendezvous(timeout: timedelta) -> tuple[dist.Store, int, int]:
    """torchrun's store outlives a run. A later run in this process needs its own keys, or reads stale addresses."""
    return next(dist.rendezvous("env://", timeout=timeout))

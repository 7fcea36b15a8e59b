"""Gloo under the name NCCL, with NCCL's demands on a collective's tensors."""

import functools

import torch
import torch.distributed as dist
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.distributed import distributed_c10d

from tests.support.emulator import counts
from tests.support.emulator.placement import DeviceFault, on_device, state, tensors_in

_nccl_groups = set()


def _is_nccl(group):
    return (group or dist.group.WORLD).group_name in _nccl_groups


def run(func, args, kwargs):
    name, tensors = func._opname, tensors_in(args)
    group = next(dist.ProcessGroup.unbox(each) for each in args if isinstance(each, torch.ScriptObject))
    if not _is_nccl(group):
        if any(map(on_device, tensors)):
            counts.sync(f"Gloo's {name}")
        return func(*args, **kwargs)
    if name == "barrier":
        counts.sync("barrier")
    elif not all(map(on_device, tensors)):
        raise DeviceFault(f"NCCL's {name} got a tensor on the host.")
    elif not all(map(is_non_overlapping_and_dense_or_false, tensors)):
        raise DeviceFault(f"NCCL's {name} got a tensor with gaps.")
    if state.graph is not None:
        return state.graph.record(functools.partial(_finished, func), args, kwargs, tensors)
    counts.count("collectives", name)
    return _finished(func, *args, **kwargs) if "reduce_scatter" in name else func(*args, **kwargs)


def _finished(func, *args, **kwargs):
    """Gloo's reduce-scatter copies from a buffer of its own in every `wait`, so the caller gets a work that is done."""
    result = func(*args, **kwargs)
    dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
    future = torch.futures.Future()
    future.set_result([])
    done = torch._C._distributed_c10d._create_work_from_future(future).boxed()
    return (*result[:-1], done) if isinstance(result, tuple) else done


def install():
    init_process_group, new_group, get_backend = dist.init_process_group, dist.new_group, dist.get_backend
    all_gather, batch_isend_irecv = dist.all_gather, dist.batch_isend_irecv

    def init_on_gloo(backend=None, *args, device_id=None, **kwargs):
        init_process_group("gloo", *args, **kwargs)
        if backend != "gloo":
            _nccl_groups.add(dist.group.WORLD.group_name)

    def new_group_on_gloo(ranks=None, timeout=None, backend=None, pg_options=None, device_id=None, **kwargs):
        group = new_group(ranks, timeout, "gloo", **kwargs)
        if isinstance(group, dist.ProcessGroup) and (backend == "nccl" or backend is None and _is_nccl(None)):
            _nccl_groups.add(group.group_name)
        return group

    def all_gather_of_any_sizes(outputs, own, group=None, **kwargs):
        if all(output.shape == own.shape for output in outputs):
            return all_gather(outputs, own, group, **kwargs)
        outputs[dist.get_rank(group)].copy_(own)
        for rank, output in enumerate(outputs):
            dist.broadcast(output, group=group, group_src=rank)

    def batch_on_gloo(operations):
        # It would look for the backend of the tensors' device.
        with torch._C.DisableTorchFunction():
            return batch_isend_irecv(operations)

    dist.init_process_group, dist.new_group = init_on_gloo, new_group_on_gloo
    dist.all_gather, dist.batch_isend_irecv = all_gather_of_any_sizes, batch_on_gloo
    dist.get_backend = lambda group=None: "nccl" if _is_nccl(group) else get_backend(group)
    distributed_c10d._get_object_coll_device = lambda group=None: "cuda" if _is_nccl(group) else "cpu"
    torch.cuda.nccl.version = lambda: (2, 29, 0)

"""One polling thread for all of a rank's Gloo groups."""

import torch.distributed as dist
from torch.distributed import distributed_c10d


def share_one_device():
    """Each group would open its own device, whose thread wakes 100 times a second. Megatron makes about 20 groups."""
    device = dist.ProcessGroupGloo.create_default_device()

    class OnSharedDevice(dist.ProcessGroupGloo):
        def __init__(self, store, rank, size, timeout, **defaults):
            options = self._Options()
            options._devices, options._timeout = [device], timeout
            super().__init__(store, rank, size, options)

    distributed_c10d.ProcessGroupGloo = OnSharedDevice

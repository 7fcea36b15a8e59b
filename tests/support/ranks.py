"""Runs a function on real ranks. Each is forked from a server that has already paid for the imports."""

import multiprocessing
import os
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

from tests.support.cards import ONLY_CARDS, card_environment, choose_device
from tests.support.gloo import share_one_device

_FORKED = multiprocessing.get_context("forkserver")
_FORKED.set_forkserver_preload(["tests.support.preload"])
# Unless only cards are used, the fork server has put Triton in its interpreter, for the emulator.
_SPAWNED = multiprocessing.get_context("spawn")


def _rank_main(rank, world, folder, environment, device, function, args):
    os.environ.update(environment, RANK=str(rank), WORLD_SIZE=str(world))
    from tests.support import emulator

    torch.set_num_threads(1)
    share_one_device()
    try:
        if device == "emulator":
            emulator.install()
        if device != "cpu":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        backend = "gloo" if device == "cpu" else "nccl"
        dist.init_process_group(backend, f"file://{folder}/store", timedelta(seconds=180), world_size=world, rank=rank)
        outcome = True, function(*args)
        dist.barrier()
    except BaseException as error:
        error.add_note(f"On rank {rank}:\n{traceback.format_exc()}")
        outcome = False, error
    # Megatron 0.21 makes torch refuse a tensor in a plain pickle.
    torch.save(outcome, Path(folder, str(rank)))
    os._exit(0 if outcome[0] else 1)


def run_ranks(world, function, *args, cuda=False):
    """Each rank's result of `function(*args)`. The first rank to raise has its error raised here.

    With `cuda` the ranks take the CUDA branch: on cards if there are any, and otherwise in the emulator.
    """
    device = choose_device(world, cuda)
    context = _SPAWNED if device == "card" and not os.environ.get(ONLY_CARDS) else _FORKED
    with tempfile.TemporaryDirectory() as folder:
        environment = dict(os.environ, SWIFT_MEGATRON_LAUNCH_ID=Path(folder).name)
        ranks = []
        for rank in range(world):
            own = {"CUDA_VISIBLE_DEVICES": "", "LOCAL_RANK": str(rank)}
            own = environment | (card_environment(rank, world) if device == "card" else own)
            ranks.append(context.Process(target=_rank_main, args=(rank, world, folder, own, device, function, args)))
        try:
            for process in ranks:
                process.start()
            waiting = {process.sentinel: rank for rank, process in enumerate(ranks)}
            results = {}
            while waiting:
                for sentinel in wait(list(waiting)):
                    rank = waiting.pop(sentinel)
                    succeeded, results[rank] = torch.load(Path(folder, str(rank)), weights_only=False)
                    if not succeeded:
                        raise results[rank]
            return [results[rank] for rank in range(world)]
        finally:
            for process in ranks:
                if process.pid is not None:
                    process.kill()
                    process.join()

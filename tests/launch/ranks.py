"""What the launcher tests run in each rank: `main([scenario, folder])`. Only some scenarios import torch."""

import json
import os
import signal
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

from swift_megatron.cpu import allocator
from swift_megatron.errors import DataError

RANK = int(os.environ.get("RANK", 0))


def main(argv):
    folder = Path(argv[1])
    child = subprocess.Popen(["sleep", "600"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    (folder / f"pids{RANK}").write_text(f"{os.getpid()} {os.getppid()} {child.pid}")
    return globals()[argv[0]](folder, *argv[2:])


def join_group(seconds=600):
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    group = dist.new_group(timeout=timedelta(seconds=seconds))

    def all_reduce():
        value = torch.tensor(RANK + 1)
        dist.all_reduce(value, group=group)
        return int(value)

    all_reduce()
    return all_reduce


def wait_for(path):
    while not path.exists():
        time.sleep(0.02)


def succeed(folder, *arguments):
    import torch.distributed as dist

    report = {
        "sum": join_group()(),
        "arguments": arguments,
        "environment": dict(os.environ),
        "owns_allocator": allocator._claimed,
        "stdin": sys.stdin.read(),
    }
    (folder / f"report{RANK}").write_text(json.dumps(report))
    dist.destroy_process_group()


def fail_after_the_peers_notice(folder):
    """Rank 1 drops its connections first, so the peer's error is the earlier one."""
    import torch.distributed as dist

    signal.signal(signal.SIGTERM, lambda *_: None)
    all_reduce = join_group()
    if RANK == 0:
        try:
            all_reduce()
        finally:
            (folder / "noticed").touch()
    del all_reduce
    dist.destroy_process_group()
    wait_for(folder / "noticed")
    time.sleep(0.3)
    raise DataError("rows.jsonl line 7 is broken.")


def fail_during_a_collective(folder):
    signal.signal(signal.SIGTERM, lambda *_: None)
    all_reduce = join_group()
    if RANK == 1:
        raise ZeroDivisionError("the real bug")
    all_reduce()


def fail_everywhere(folder):
    raise DataError("No usable rows.")


def fail_unseen(folder, culprit):
    """The peers sit in no collective that could tell them, as with NCCL."""
    signal.signal(signal.SIGTERM, lambda *_: None)
    wait_for(folder / f"pids{1 - RANK}")
    if int(culprit) == RANK:
        raise DataError("rows.jsonl line 7 is broken.")
    time.sleep(600)


def return_a_status(folder):
    return 3 if RANK == 0 else 0


def stall(folder):
    all_reduce = join_group(seconds=3)
    if RANK == 1:
        time.sleep(600)
    all_reduce()


def save_when_signalled(folder):
    received = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: received.append(signal.Signals(number).name))
    (folder / f"ready{RANK}").touch()
    while not received:
        time.sleep(0.02)
    (folder / f"saving{RANK}").touch()
    wait_for(folder / "disk")
    (folder / f"saved{RANK}").write_text(" ".join(received))

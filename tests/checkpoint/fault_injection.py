"""Kills a two-rank DPO run with SIGKILL at seeded moments, and checks that the same command then finishes it exactly.

    python -m tests.checkpoint.fault_injection [--kills 30] [--launched 3] [--seed 0]

The ranks are frozen just before each kill, so the folder shows for certain whether it fell inside a save.
"""

import argparse
import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil

from swift_megatron.config import parse_train_args
from swift_megatron.training.run import run_training
from tests.checkpoint.support import SMALL, assert_same_checkpoint, log, names
from tests.support.ranks import run_ranks

ROOT = Path(__file__).parents[2]
STEPS = 8

FILES_IN_A_SAVE = 14


def command(model, rows, folder, *flags):
    words = f"""
        rlhf --rlhf_type dpo --torch_dtype bfloat16 --global_batch_size 4 --train_iters {STEPS} --lr 1e-3 --save_steps 2
        --save_total_limit 1 --logging_steps 1 --report_to none --add_version false --resume_from_checkpoint auto
    """
    return [*words.split(), "--model", str(model), "--dataset", str(rows), "--output_dir", str(folder), *flags]


def _forked_rank(argv, scratch):
    Path(scratch, f"pid{os.environ['RANK']}").write_text(str(os.getpid()))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    run_training(parse_train_args(argv[0], argv[1:]).config)


class Forked:
    """Two ranks from the tests' fork server, which spares each the imports."""

    def __init__(self, argv, scratch):
        self.scratch = scratch
        self.outcome = ThreadPoolExecutor(1).submit(run_ranks, 2, _forked_rank, argv, scratch)

    def running(self):
        return not self.outcome.done()

    def ranks(self):
        return [psutil.Process(int((self.scratch / f"pid{rank}").read_text())) for rank in (0, 1)]

    everything = ranks

    def wait(self):
        error = self.outcome.exception()
        return error is not None, repr(error)


class Launched:
    """The command as a user runs it."""

    def __init__(self, argv, scratch):
        environment = os.environ | {"NPROC_PER_NODE": "2", "OMP_NUM_THREADS": "1", "TMPDIR": str(scratch)}
        self.process = psutil.Popen(
            [sys.executable, "-m", "swift_megatron", *argv],
            cwd=ROOT,
            env=environment | {"CUDA_VISIBLE_DEVICES": ""},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )

    def running(self):
        return self.process.poll() is None

    def ranks(self):
        ranks = [child for child in self.everything() if "swift_megatron.launch.worker" in child.cmdline()]
        return sorted(ranks, key=lambda rank: rank.environ()["RANK"])

    def everything(self):
        return [self.process, *self.process.children(recursive=True)]

    def wait(self):
        stderr = self.process.communicate(timeout=500)[1]
        return self.process.returncode, stderr


def wait_until(run, condition):
    while not condition():
        assert run.running(), f"The run ended early: {run.wait()}"
        time.sleep(0.002)


def logged_steps(folder):
    path = folder / "logging.jsonl"
    return path.read_text().count("\n") if path.exists() else 0


@dataclass(frozen=True)
class Moment:
    """`delay` seconds after `step` is logged or, with `files`, once that step's save has written so many files."""

    step: int
    files: int | None
    delay: float
    victim: int | None
    async_save: bool

    @classmethod
    def draw(cls, rng, in_save):
        step = rng.choice(range(2, STEPS, 2)) if in_save else rng.randrange(STEPS - 2)
        files, delay = (rng.randint(1, FILES_IN_A_SAVE), 0.0) if in_save else (None, rng.uniform(0, 0.03))
        return cls(step, files, delay, rng.choice([0, 1, None]), rng.random() < 0.3)

    def reached(self, folder):
        if self.files is None:
            return logged_steps(folder) >= self.step
        written = sum(len(files) for _, _, files in os.walk(folder / f".checkpoint-{self.step}.partial"))
        saved = [int(name.removeprefix("checkpoint-")) for name in names(folder) if name.startswith("checkpoint-")]
        return written >= self.files or max(saved, default=0) >= self.step


def kill_at(moment, run, folder):
    """Returns whether a save was under way."""
    wait_until(run, (folder / "args.json").exists)
    ranks, victims = run.ranks(), run.everything()
    wait_until(run, lambda: moment.reached(folder))
    time.sleep(moment.delay)
    for rank in ranks:
        rank.suspend()
    wait_until(run, lambda: all(rank.status() == psutil.STATUS_STOPPED for rank in ranks))
    in_save = any(name.endswith(".partial") for name in names(folder))
    for process in victims if moment.victim is None else [ranks[moment.victim]]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGKILL)
    for rank in ranks:
        with contextlib.suppress(psutil.NoSuchProcess):
            rank.resume()
    assert run.wait()[0], "A killed run reported success."
    return in_save


def inject_faults(model, rows, scratch, kills, launched, seed):
    """Returns how many kills fell inside a save. Raises unless every run ended as the unbroken one."""
    whole, rng, in_saves = scratch / "unbroken", random.Random(seed), 0
    failed, why = Forked(command(model, rows, whole), scratch).wait()
    assert not failed, why
    for number in range(kills):
        moment, folder = Moment.draw(rng, in_save=number % 5 < 3), scratch / f"killed{number}"
        start = Launched if number >= kills - launched else Forked
        argv = command(model, rows, folder, "--async_save", str(moment.async_save))
        in_save = kill_at(moment, start(argv, scratch), folder)
        left = names(folder)
        failed, why = start(argv, scratch).wait()
        assert not failed, f"{moment}: {why}"
        assert_same_checkpoint(folder / f"checkpoint-{STEPS}", whole / f"checkpoint-{STEPS}")
        assert log(folder) == log(whole), moment
        assert [name for name in names(folder) if "checkpoint" in name] == [f"checkpoint-{STEPS}"]
        in_saves += in_save
        print(f"{number + 1:>2} {start.__name__:<8} {moment} inside a save: {in_save}; left {left}", flush=True)
    return in_saves


def main():
    from tests.support.models import make_rows, save_tiny_model, write_rows

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--launched", type=int, default=3, help="how many of them go through the real launcher")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ["SWIFT_MEGATRON_CACHE"] = str(scratch / "cache")
        model = save_tiny_model(scratch / "model", **SMALL)
        rows = write_rows(scratch / "rows.jsonl", make_rows("dpo", 10))
        in_saves = inject_faults(model, rows, scratch, args.kills, args.launched, args.seed)
    print(f"All {args.kills} killed runs ended bit-identical to the unbroken one; {in_saves} kills were inside a save.")
    return 0 if 3 * in_saves >= args.kills else 1


if __name__ == "__main__":
    sys.exit(main())

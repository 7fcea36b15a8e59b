from swift_megatron import TrainConfig
from swift_megatron import train as train_here
from tests.support.ranks import run_ranks

SHORT = {"train_iters": 2, "global_batch_size": 4, "lr": 2e-3, "report_to": [], "add_version": False}


def _train(flags):
    return train_here(TrainConfig(**flags))


def train(folder, task="sft", **flags):
    """The folder of a run of two steps."""
    return run_ranks(1, _train, SHORT | {"task": task, "output_dir": folder / "run"} | flags)[0]


def files_of(folder):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in [folder, *folder.rglob("*")]
    }

import os
import platform
import sys

import pytest
import torch

import swift_megatron
from swift_megatron.cli.main import main
from swift_megatron.cpu.allocator import use_small_pages
from tests.support.ranks import run_ranks
from tests.support.training import make_config

VARIABLES = {"GLIBC_TUNABLES", "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"}
FUNCTIONS = {"mallopt", "madvise"}
pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the settings are glibc's")


def memory_settings_after(config, as_command):
    """The functions of libc that a run looked up, and the variables that it set."""
    looked_up = set()
    sys.addaudithook(lambda event, arguments: looked_up.add(arguments[1]) if event == "ctypes.dlsym" else None)
    for name in VARIABLES:
        os.environ.pop(name, None)
    if as_command:
        sys.argv = ["megatron", "sft", "--model", config.model, "--dataset", *config.dataset, "--train_iters", "1"]
        sys.argv += ["--output_dir", config.output_dir, "--save_strategy", "no", "--report_to", "none"]
        assert main() == 0
    else:
        swift_megatron.train(config)
    cache = torch.empty(1 << 20)
    use_small_pages(cache.data_ptr(), cache.nbytes)
    return looked_up & FUNCTIONS | os.environ.keys() & VARIABLES


# The launcher gives a rank GLIBC_TUNABLES; it is too late to set once the process runs.
@pytest.mark.parametrize(
    ("as_command", "expected"),
    [(False, set()), pytest.param(True, FUNCTIONS | VARIABLES - {"GLIBC_TUNABLES"}, marks=pytest.mark.slow)],
)
def test_only_the_command_changes_its_process_memory_settings(as_command, expected, tiny_model, dataset, tmp_path):
    flags = {"train_iters": 1, "save_strategy": "no", "output_dir": str(tmp_path / "run")}
    config = make_config("sft", tiny_model(), dataset("sft"), **flags)
    assert run_ranks(1, memory_settings_after, config, as_command) == [expected]

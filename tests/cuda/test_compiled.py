import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

from swift_megatron.utils import compiled
from tests.cuda import inductor
from tests.cuda.support import BF16
from tests.layouts.support import task_config
from tests.support import emulator
from tests.support.ranks import run_ranks
from tests.support.training import assert_same_run, trace_on_rank, train


def frames_compiled(configs):
    from torch._dynamo.utils import counters

    torch._dynamo.config.fail_on_recompile_limit_hit = True
    with emulator.tracing():
        for config in configs:
            trace_on_rank(config)
    return counters["stats"]["unique_graphs"], dict(counters["graph_break"])


@pytest.mark.gpu
@pytest.mark.slow
def test_no_function_passes_dynamos_limit_of_recompiles(tiny_model, dataset):
    model, flags = tiny_model("qwen3", num_hidden_layers=1), BF16 | {"max_tokens_per_microbatch": 96}
    configs = [task_config(task, model, dataset, **flags) for task in ("dpo", "sft", "grpo")]
    configs.append(task_config("dpo", tiny_model("qwen3_moe", num_hidden_layers=1), dataset, **flags))
    [(graphs, breaks)] = run_ranks(1, frames_compiled, configs, cuda="emulated")
    assert graphs > 8 and not breaks


@pytest.mark.slow
@pytest.mark.skipif(not torch.version.cuda, reason="needs torch's CUDA build, as `make test-versions` has")
def test_inductor_builds_each_function_for_an_h100_and_stores_no_fp32_logits():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run(
        [sys.executable, "-m", "tests.cuda.inductor"], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]
    report = json.loads(result.stdout.splitlines()[-1])
    assert all(kernels > 0 for kernels, _ in report.values())
    assert report["block_gradient"] == [1, 2 * inductor.TOKENS * inductor.VOCABULARY]
    assert report["_block_loss_gradient"] == report["block_gradient"] and report["_block_terms"][1] < 1 << 20
    assert report["block_statistics"][1] < 1 << 20 and report["_add_for_busy_experts"][1] < 1 << 20


def trace_without_a_compiler(config):
    def refuse(*arguments, **options):
        raise AssertionError("Nothing can be compiled here.")

    torch.compile = lambda *arguments, **options: refuse
    compiled.missing_toolchain, warnings = lambda: "a C compiler (gcc or clang)", []
    return trace_on_rank(config, lambda trainer: warnings.extend(trainer.warnings)), warnings


@pytest.mark.gpu
def test_without_a_c_compiler_a_run_says_so_and_trains_unfused(tiny_model, dataset):
    config = task_config(
        "dpo", tiny_model("qwen2_moe", num_hidden_layers=1), dataset, micro_batch_size=8, train_iters=1
    )
    [(trace, warnings)] = run_ranks(1, trace_without_a_compiler, config, cuda=True)
    assert [each for each in warnings if "Fused kernels need a C compiler" in each]
    assert_same_run(trace, train(config))


@pytest.mark.parametrize(
    ("triton", "programs", "variable", "headers", "expected"),
    [
        (True, {"clang"}, None, True, None),
        (True, {"icx"}, "icx", True, None),
        (True, {"gcc"}, "icx", True, "a C compiler (icx)"),
        (True, set(), None, True, "a C compiler (gcc or clang)"),
        (True, {"gcc"}, None, False, "Python's C headers (python3-dev)"),
        (False, {"gcc"}, None, True, "the triton package"),
    ],
)
def test_what_is_missing_is_named(triton, programs, variable, headers, expected, monkeypatch, tmp_path):
    monkeypatch.setattr(compiled.importlib.util, "find_spec", lambda name: triton or None)
    monkeypatch.setattr(shutil, "which", programs.__contains__)
    monkeypatch.setattr(compiled.os, "environ", {"CC": variable} if variable else {})
    monkeypatch.setattr(compiled.sysconfig, "get_path", lambda *names: str(tmp_path))
    if headers:
        (tmp_path / "Python.h").touch()
    assert compiled.missing_toolchain.__wrapped__() == expected

import os
import subprocess
import sys

import pytest

from swift_megatron.cpu.allocator import allocator_environment

SHORT_COMPLETIONS_IN_A_LONG_CACHE = """
from types import SimpleNamespace as Has
import psutil, torch
from swift_megatron.cpu.allocator import claim_process; claim_process()
from swift_megatron.models.blocks.cache import KVSpec
from swift_megatron.rollout.engines.built_in.kv_cache import KVCache

model = Has(
    chunks=[Has(decoder=Has(layers=[Has(layer_number=1 + each) for each in range(8)]))],
    architecture=Has(caches=lambda layers: dict.fromkeys(layers, KVSpec(4, 64))),
    topology=Has(layout=Has(tp=1), device=torch.device("cpu")),
    dtype=torch.float32,
)
before = psutil.Process().memory_info().rss
cache = KVCache(model, slots=16, length=1024)
cache.reach(64)
print((psutil.Process().memory_info().rss - before) >> 20)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="huge pages are asked of glibc")
def test_positions_that_no_completion_reaches_take_no_memory(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [sys.executable, "-c", SHORT_COMPLETIONS_IN_A_LONG_CACHE]
    resident_mib = int(subprocess.check_output(command, env=os.environ | allocator_environment()))
    # The cache reserves 256 MiB, and a sixteenth of it is used.
    assert 16 <= resident_mib < 64

import sys
import textwrap

import pytest

from swift_megatron.envs.swift import names
from swift_megatron.plugins import loader

HEADER = """
import asyncio, copy, threading
from swift.infer_engine.protocol import RequestConfig, RolloutInferRequest, RolloutOutput
from swift.rollout.gym_env import Env, envs
from swift.rollout.multi_turn import GYMScheduler, MultiTurnScheduler, OpenEnvScheduler, multi_turns
"""


@pytest.fixture(autouse=True)
def _forget_plugins(monkeypatch):
    monkeypatch.setattr(loader, "_loaded", {})
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield
    for table, built_in in (names.multi_turns, names.BUILT_IN_SCHEDULERS), (names.envs, names.BUILT_IN_ENVS):
        table.clear()
        table.update(built_in)
    for name in [name for name in sys.modules if name.partition(".")[0] == "swift"]:
        del sys.modules[name]


@pytest.fixture
def plugin(tmp_path):
    """Loads the source, behind the usual imports, and returns its module."""

    def plugin(source, header=HEADER):
        path = tmp_path / "plugin.py"
        path.write_text(header + textwrap.dedent(source))
        loader.load_plugins([str(path)])
        return loader._loaded[path.resolve()]

    return plugin

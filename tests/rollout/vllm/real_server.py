"""A real `vllm serve` on loopback, and a training run against it."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import pytest

from swift_megatron.rollout.engines.vllm.client import Client
from tests.rollout.vllm.real_engine import VLLM_ENV
from tests.rollout.vllm.support import free_port

VLLM = os.environ.get("SWIFT_MEGATRON_VLLM")
NEEDS_VLLM = [
    pytest.mark.slow,
    pytest.mark.timeout(1200),
    pytest.mark.skipif(not VLLM, reason="SWIFT_MEGATRON_VLLM does not name a vllm executable"),
]


class RealServer:
    def __init__(self, folder, options=()):
        self.folder, self.port, self._options = folder, free_port(), options
        self.url, self._log = f"http://127.0.0.1:{self.port}", folder.with_suffix(f".{self.port}.log")

    def start(self, developer_mode=True):
        command = [VLLM, "serve", str(self.folder), "--host", "127.0.0.1", "--port", str(self.port)]
        command += ["--dtype", "float32", "--logprobs-mode", "processed_logprobs", "--enforce-eager"]
        command += ["--max-num-seqs", "16", "--gpu-memory-utilization", "0.2", "--block-size", "32"]
        command += ["--enable-prompt-tokens-details", *self._options]
        env = {**os.environ, **VLLM_ENV, "VLLM_SERVER_DEV_MODE": str(int(developer_mode))}
        with self._log.open("a") as output:
            self._process = subprocess.Popen(
                command, env=env, stdout=output, stderr=subprocess.STDOUT, start_new_session=True
            )

    def wait_until_up(self):
        while not Client(self.url, 2).wait_until_up(time.monotonic() + 2):
            assert self._process.poll() is None, self._log.read_text()[-4000:]

    def kill(self):
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


@contextmanager
def serving(folder, developer_mode=True, options=()):
    server = RealServer(folder, options)
    server.start(developer_mode)
    try:
        server.wait_until_up()
        yield server
    finally:
        server.kill()


def train(model_folder, servers, work, reward, rows=8, status=0, **flags):
    """GRPO with the function `low_ids` of the source `reward`. Returns what it printed, and the steps' log lines."""
    prompts = [{"messages": [{"role": "user", "content": f"hello {row}"}], "row": row} for row in range(rows)]
    (work / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in prompts))
    (work / "reward.py").write_text(reward)
    flags = {
        "rlhf_type": "grpo",
        "model": model_folder,
        "torch_dtype": "float32",
        "dataset": work / "prompts.jsonl",
        "external_plugins": work / "reward.py",
        "reward_funcs": "low_ids",
        "use_vllm": "true",
        "num_generations": 4,
        "micro_batch_size": 2,
        "global_batch_size": 8,
        "max_length": 64,
        "max_completion_length": 16,
        "temperature": 0.7,
        "lr": 1e-2,
        "lr_decay_style": "constant",
        "train_iters": 3,
        "logging_steps": 1,
        "log_rollout_offpolicy_metrics": "true",
        "add_version": "false",
        "output_dir": work / "output",
    } | flags
    words = [word for name, value in flags.items() for word in (f"--{name}", str(value))]
    words += ["--vllm_server_base_url", *(server.url for server in servers)]
    command = [sys.executable, "-m", "swift_megatron", "rlhf", *words]
    run = subprocess.run(command, env={**os.environ, **VLLM_ENV}, capture_output=True, text=True)
    assert run.returncode == status, run.stdout[-2000:] + run.stderr[-4000:]
    lines = [json.loads(line) for line in (work / "output" / "logging.jsonl").read_text().splitlines()]
    return run.stdout + run.stderr, [line for line in lines if "rollout_correction/k3_kl" in line]

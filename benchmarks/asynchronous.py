"""How much of a GRPO step `--async_generate` hides: a reward's waiting, or a vLLM server's sampling."""

import argparse
import contextlib
import os
import signal
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import waiting_reward
from benchmarks.measure import measure_ours, print_table
from benchmarks.workloads import random_model, random_rows, task_flags

_SHAPE = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4, "num_hidden_layers": 4}
_PROMPTS = 2
_HEADER = ["Case", "Synchronous step, s", "Of that, can overlap, s", "Asynchronous step, s", "Speed-up", "Ideal"]


def steady(flags: dict[str, Any], *keys: str) -> list[float]:
    """Each key's mean. The first steps fill the queue and the last only empties it, so they are left out."""
    lines = measure_ours("grpo", flags).lines[1:-1]
    return [statistics.mean(line[key] for line in lines) for key in keys]


def compare(name: str, flags: dict[str, Any], *overlapping: str) -> list[object]:
    """Ideally a step takes as long as the longer of the phases that overlap and the rest."""
    before, *phases = steady(flags, "step_time", *overlapping)
    after, waited = steady(flags | {"async_generate": True}, "step_time", "wait_time/trainer")
    print(f"{name}: the trainer still waits {waited:.2f} s a step", flush=True)
    return [name, before, sum(phases), after, before / after, before / max(sum(phases), before - sum(phases))]


def with_waiting_reward(flags: dict[str, Any]) -> list[object]:
    [rest] = steady(flags | {"train_iters": 6}, "step_time")
    os.environ[waiting_reward.SECONDS] = str(rest)
    try:
        return compare("A reward that waits", flags, "time/rewards")
    finally:
        del os.environ[waiting_reward.SECONDS]


def with_server(flags: dict[str, Any], vllm: str, folder: Path) -> list[object]:
    cores = sorted(os.sched_getaffinity(0))
    with serving(vllm, flags["model"], cores[-1], folder / "vllm.log") as url:
        # The trainer's process inherits this core.
        os.sched_setaffinity(0, cores[:1])
        try:
            server = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": [url]}
            return compare("A vLLM server", flags | server, "time/sampling")
        finally:
            os.sched_setaffinity(0, cores)


@contextlib.contextmanager
def serving(vllm: str, model: str, core: int, log: Path) -> Iterator[str]:
    # It brings in Megatron, which the other case need not wait for.
    from swift_megatron.rollout.engines.vllm.client import Client

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["taskset", "-c", str(core), vllm, "serve", model, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--dtype", "float32", "--logprobs-mode", "processed_logprobs", "--generation-config", "vllm"]
    command += ["--enforce-eager", "--max-model-len", "1024", "--gpu-memory-utilization", "0.2"]
    environment = os.environ | {"VLLM_SERVER_DEV_MODE": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
    environment |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": str(core), "HF_HUB_OFFLINE": "1"}
    with log.open("w") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)
    try:
        while not Client(url := f"http://127.0.0.1:{port}", 2).wait_until_up(time.monotonic() + 2):
            if process.poll() is not None:
                raise RuntimeError(f"vLLM did not start:\n{log.read_text()[-3000:]}")
        yield url
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", help="a `vllm` executable, to measure a server in place of a reward that waits")
    parser.add_argument("--steps", type=int, default=11)
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--completion-tokens", type=int, default=32)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        rows = random_rows("grpo", _PROMPTS * arguments.steps, arguments.prompt_tokens, 0)
        flags = task_flags("grpo", rows, _PROMPTS, Path(name), arguments.completion_tokens)
        flags |= {"model": random_model(Path(name, "model"), vocab_size=2048, **_SHAPE), "torch_dtype": "float32"}
        flags |= {"external_plugins": [waiting_reward.__file__], "reward_funcs": ["waiting"], "micro_batch_size": 8}
        row = with_server(flags, arguments.vllm, Path(name)) if arguments.vllm else with_waiting_reward(flags)
    print_table(_HEADER, [row])


if __name__ == "__main__":
    main()

"""A real vLLM reads images as training does, and follows the tower's weights."""

import asyncio
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from swift_megatron.rollout.engines.vllm.client import Client
from swift_megatron.rollout.engines.vllm.prompt_logprobs import prompt_logprobs
from tests.rollout.vllm.real_engine import VLLM_ENV
from tests.rollout.vllm.real_server import NEEDS_VLLM, VLLM, serving
from tests.rollout.vllm.support import free_port, vllm_config
from tests.support.ranks import run_ranks
from tests.support.training import make_config, train
from tests.vision.real_vllm import assert_follows_the_tower, logprobs, prompts_with_images
from tests.vision.support import Oracle

pytestmark = NEEDS_VLLM


@pytest.fixture(scope="module")
def folder(vision_model):
    """vLLM's CPU attention needs heads of 32."""
    return vision_model(hidden_size=64, num_attention_heads=2, num_hidden_layers=2)


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, options=["--enable-scale-out"]) as started:
        yield started


def test_a_server_scores_prompts_with_images_as_a_teacher(server, folder, tmp_path):
    images, rows = prompts_with_images(vllm_config(), folder, tmp_path)
    row, answer = rows[1], np.array([40, 41, 42], np.int32)
    tokens = np.concatenate([row.prompt, answer])
    asked = prompt_logprobs(
        Client(server.url, 240), tokens, range(len(row.prompt), len(tokens)), 0, (images, row.images)
    )
    assert asyncio.run(asked)[1][:, 0] == pytest.approx(logprobs(Oracle(folder), row, answer), abs=1e-4)


def test_a_server_follows_the_tower(server, folder, tmp_path):
    run_ranks(1, assert_follows_the_tower, vllm_config(vllm_server_base_url=[server.url]), folder, tmp_path)


def test_grpo_trains_a_tower_against_a_server(server, folder, image_dataset, tmp_path):
    flags = {"use_vllm": True, "vllm_server_base_url": [server.url], "log_rollout_offpolicy_metrics": True}
    flags |= {"freeze_vit": False, "freeze_aligner": False, "freeze_llm": True, "lr": 0.05, "output_dir": str(tmp_path)}
    for line in train(make_config("grpo", folder, image_dataset("grpo", (1, 2)), **flags)).lines:
        # What is left is the share of the banned ids, which vLLM leaves out of its log-probs.
        assert line["grad_norm"] and line["rollout_correction/log_ppl_abs_diff"] < 0.03


def test_a_colocated_engine_follows_the_tower(folder, tmp_path):
    command = [str(Path(VLLM).with_name("python")), "-m", "torch.distributed.run", "--nproc-per-node", "1"]
    command += ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    command += ["-m", "tests.vision.real_vllm", str(folder), str(tmp_path)]
    env = {**os.environ, **VLLM_ENV, "VLLM_CPU_OMP_THREADS_BIND": "nobind", "GLOO_SOCKET_IFNAME": "lo"}
    run = subprocess.run(command, cwd=Path(__file__).parents[2], env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-4000:] + run.stderr[-8000:]

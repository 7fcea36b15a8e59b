"""The real command on two nodes, both on loopback."""

import json
import os
import subprocess
import sys

import pytest
from safetensors.torch import load_file

from swift_megatron.launch.cluster import free_port
from tests.support.training import TOLERANCE, assert_same_tensors, make_config, train


@pytest.mark.slow
def test_two_nodes_train_as_one_does(tiny_model, dataset, tmp_path):
    config = make_config(
        "dpo", tiny_model(), dataset("dpo"), pp=2, micro_batch_size=2, output_dir=str(tmp_path / "run")
    )
    flags = config.model_dump(exclude_unset=True)
    flags["rlhf_type"] = flags.pop("task")
    (tmp_path / "flags.json").write_text(json.dumps(flags))
    cluster = {"NNODES": "2", "NPROC_PER_NODE": "1", "MASTER_ADDR": "127.0.0.1", "CUDA_VISIBLE_DEVICES": ""}
    cluster["MASTER_PORT"] = str(free_port())
    command = [sys.executable, "-m", "swift_megatron", "rlhf", str(tmp_path / "flags.json")]
    nodes = [subprocess.Popen(command, env=os.environ | cluster | {"NODE_RANK": rank}) for rank in "01"]
    try:
        assert [node.wait(timeout=400) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()

    one_node = train(config.replace(output_dir=str(tmp_path / "unused")))
    lines = map(json.loads, (tmp_path / "run" / "logging.jsonl").read_text().splitlines())
    for line, expected in zip([line for line in lines if "loss" in line], one_node.lines, strict=True):
        assert {key: line[key] for key in expected} == pytest.approx(expected, rel=TOLERANCE, abs=1e-6)
    assert_same_tensors(load_file(tmp_path / "run" / "checkpoint-3" / "model.safetensors"), one_node.weights, 1e-6)

"""vLLM's side of `--router_replay_mode R3`."""

import base64
import io
from dataclasses import replace

import numpy as np
import pytest

from swift_megatron.errors import ConfigError, RunError
from swift_megatron.models.routed_layers import RoutedLayers
from swift_megatron.rollout.engines.vllm import check_vllm
from swift_megatron.rollout.engines.vllm.routing import read_routed_experts
from tests.rollout.vllm.mock_server import choice
from tests.rollout.vllm.support import PARAMS, all_at_once, play, turn, vllm_config

ROUTED = RoutedLayers(layers=(0, 2), num_layers=3, num_experts=8, top_k=2)
SENT = np.array([[[token, 7], [0, 0], [6, token]] for token in range(4)], np.uint8)


def as_sent(indices):
    file = io.BytesIO()
    np.save(file, indices)
    return base64.b64encode(file.getvalue()).decode()


def test_a_turn_asks_only_for_the_experts_that_its_episode_lacks(mock, connect):
    mock.aux_output_config["enable_return_routed_experts"] = True
    sampler = connect(mock, router_replay_mode="R3")
    sampler.sync()
    mock.script["/v1/completions"].append((200, {"choices": [choice([5, 5, 5]) | {"routed_experts": as_sent(SENT)}]}))

    (output,) = play(sampler, all_at_once(replace(turn([1] * 6), routed_from=4)), replace(PARAMS, routing=ROUTED))

    assert mock.bodies("/v1/completions")[0]["routed_experts_prompt_start"] == 4
    assert output.routed_experts.indices.tolist() == [[[token, 7], [token, 6]] for token in range(4)]
    assert len(output.first(1, truncated=False).routed_experts.indices) == 2


def test_a_server_without_the_option_is_refused_and_r2_does_not_need_it(one_rank, mock):
    with pytest.raises(ConfigError, match="(?s)does not return the routed experts.*--enable-return-routed-experts"):
        check_vllm(vllm_config(vllm_server_base_url=[mock.url], router_replay_mode="R3"))
    assert check_vllm(vllm_config(vllm_server_base_url=[mock.url], router_replay_mode="R2")) == 16


def test_a_colocated_engine_needs_its_prefix_cache():
    with pytest.raises(ConfigError, match="only with prefix caching"):
        vllm_config(router_replay_mode="R3", vllm_enable_prefix_caching=False)


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (None, "no routed experts"),
        ("", "cannot be read"),
        ("bm90IGFuIGFycmF5", "cannot be read"),
        (SENT[1:], "the shape"),
        (SENT.astype(np.float32), "needs integers"),
        (SENT + 1, "different ones of 8"),
        (0 * SENT, "different ones of 8"),
    ],
)
def test_experts_that_cannot_be_the_completions_are_refused(returned, message):
    with pytest.raises(RunError, match=message):
        read_routed_experts(returned, ROUTED, 4)

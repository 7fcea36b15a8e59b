"""vLLM builds the model that the run trains, and gets its weights in the form of the source."""

import json
import shlex

import pytest

from swift_megatron.errors import ConfigError
from swift_megatron.models.files.rope_scaling import RopeScaling
from swift_megatron.models.source import ModelSource
from swift_megatron.models.weights.full_tensors import MergedWeights
from swift_megatron.rollout.engines.vllm import check_vllm, create_vllm_sampler, served_folder
from tests.checkpoint.support import assert_identical
from tests.models.files.support import save_wrapper, stored
from tests.models.support import changed
from tests.models.test_full_tensors import load_on_rank
from tests.rollout.vllm.mock_engine import Engine032, install_engine
from tests.rollout.vllm.support import IdleTrainer, vllm_config
from tests.support.ranks import run_ranks
from tests.support.training import make_config

YARN = {"rope_scaling": "yarn", "max_model_len": 1024}


def outline(folder, config):
    return ModelSource.outline(str(folder), "--model", scaling=RopeScaling.of(config))


def test_a_server_needs_the_runs_rope_and_is_told_how_to_get_it(one_rank, mock, tiny_model):
    config = vllm_config(vllm_server_base_url=[mock.url], **YARN)
    mock.model_config["hf_overrides"] = {}
    with pytest.raises(ConfigError, match="does not have the rope of --rope_scaling") as refusal:
        check_vllm(config, outline(tiny_model(), config))
    command = shlex.split(str(refusal.value).splitlines()[-1])
    mock.model_config["hf_overrides"] = json.loads(command[command.index("--hf-overrides") + 1])
    assert mock.model_config["hf_overrides"]["rope_parameters"]["factor"] == 2
    assert check_vllm(config, outline(tiny_model(), config)) == 16


def test_a_server_of_the_quantised_source_is_refused(one_rank, mock, tiny_model, tmp_path):
    config = vllm_config(vllm_server_base_url=[mock.url])
    source = outline(changed(tiny_model(), tmp_path / "fp8", quantization_config={"quant_method": "fp8"}), config)
    mock.model_config["quantization"] = "fp8"
    with pytest.raises(ConfigError, match="(?s)serves fp8 weights.*megatron export.*vllm serve dequantised-model"):
        check_vllm(config, source)
    mock.model_config["quantization"] = None
    assert check_vllm(config, source) == 16


def colocate_on_rank(training, work_dir):
    install_engine()
    model, config = load_on_rank(training), vllm_config(**YARN)
    folder = served_folder(config, model.source, work_dir)
    create_vllm_sampler(config, MergedWeights(model), IdleTrainer(), folder, work_dir, 12).sync()
    return Engine032.latest.options, {name: tensor.cpu() for name, tensor in Engine032.latest.weights.items()}


@pytest.mark.slow
@pytest.mark.gpu
def test_a_colocated_engine_gets_the_runs_config_and_the_text_model(tiny_model, dataset, tmp_path):
    plain = save_wrapper(tmp_path / "plain", "qwen3_vl_moe", tiny_model)
    folder = changed(plain, tmp_path / "fp8", quantization_config={"quant_method": "fp8"})
    training = make_config("sft", folder, dataset("sft"), **YARN)
    ((options, weights),) = run_ranks(1, colocate_on_rank, training, tmp_path, cuda=True)
    assert options.items() >= {"load_format": "dummy", "language_model_only": True}.items()
    assert options["model"] == str(tmp_path / "vllm-model")
    config = json.loads((tmp_path / "vllm-model/config.json").read_text())
    assert "quantization_config" not in config and config["text_config"]["rope_parameters"]["rope_type"] == "yarn"
    assert_identical(weights, {name: tensor for name, tensor in stored(plain).items() if "visual" not in name})

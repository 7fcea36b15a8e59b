"""`--rope_scaling` edits the config that the policy, the reference and the saved model share."""

import json
from types import SimpleNamespace

import pytest
from transformers import AutoConfig

from swift_megatron.checkpoint.adapter_origin import AdapterOrigin
from swift_megatron.checkpoint.changes import compare_flags
from swift_megatron.checkpoint.convert import ExportInput
from swift_megatron.errors import CheckpointError, ConfigError
from swift_megatron.models.files.rope_scaling import RopeScaling, scaled_rope
from swift_megatron.models.source import ModelSource
from swift_megatron.tasks.setup import Setup
from tests.models import oracle
from tests.models.support import changed, run
from tests.support.training import make_config

ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 512, "rope_theta": 10000.0}


def scaled(folder, **flags):
    scaling = RopeScaling.of(make_config("sft", folder, "rows.jsonl", **flags))
    return ModelSource.find(str(folder), "--model", scaling=scaling)


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize(
    ("flags", "rope", "positions"),
    [
        ({"rope_scaling": "yarn", "max_model_len": 1600}, YARN, 2048),
        ({"rope_scaling": '{"type": "yarn", "factor": 4}'}, YARN, 2048),
        ({"rope_scaling": "linear", "max_model_len": 1025}, {"rope_type": "linear", "factor": 3.0}, 1536),
        ({"rope_scaling": "dynamic", "max_model_len": 1024}, {"rope_type": "dynamic", "factor": 2.0}, 512),
    ],
)
def test_the_factor_follows_from_the_length_and_is_not_applied_twice(
    flags, rope, positions, legacy, tiny_model, tmp_path
):
    keys = {"drop": ["rope_parameters"], "rope_theta": 10000.0} if legacy else {}
    folder = changed(tiny_model(), tmp_path / "model", **keys)
    for _ in range(2):
        source = scaled(folder, **flags)
        source.description.copy_to(folder, "config.json")
        for config in (source.architecture.hf_config, AutoConfig.from_pretrained(folder)):
            assert config.rope_parameters == {"rope_theta": 10000.0} | rope
            assert config.max_position_embeddings == positions
        assert ("rope_parameters" in json.loads((folder / "config.json").read_text())) != legacy


def test_a_config_that_names_its_rope_by_the_older_key_keeps_that_key(tiny_model, tmp_path):
    older = {"rope_theta": 10000.0, "rope_scaling": {"type": "yarn", "factor": 2.0, ORIGINAL: 512}}
    source = scaled(
        changed(tiny_model(), tmp_path / "model", ["rope_parameters"], **older), rope_scaling='{"factor": 4}'
    )
    assert source.description.json("config.json")["rope_scaling"].items() >= {"type": "yarn", "factor": 4}.items()
    assert source.config.rope_parameters.items() >= YARN.items()


def test_a_reward_model_keeps_its_rope(tiny_model):
    config = make_config("grpo", tiny_model(), "rows.jsonl", rope_scaling="yarn", max_model_len=2048)
    sources = [Setup.find_source(config, str(tiny_model()), flag) for flag in ("--critic_model", "--reward_model")]
    assert [source.config.rope_parameters["rope_type"] for source in sources] == ["yarn", "default"]


def test_layers_with_a_window_keep_their_rope(tiny_model):
    before, after = (
        scaled(tiny_model("gemma3_text"), **flags).config for flags in ({}, {"rope_scaling": '{"factor": 8}'})
    )
    assert after.rope_parameters["sliding_attention"] == before.rope_parameters["sliding_attention"]
    assert scaled_rope(after) == scaled_rope(before) | {"factor": 8}
    assert after.max_position_embeddings == 2 * before.max_position_embeddings


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"rope_scaling": "yarn"}, "needs a factor. Give --max_model_len"),
        ({"max_model_len": 1024}, "only chooses the factor of a --rope_scaling"),
        ({"rope_scaling": "ntk"}, "give yarn, linear, dynamic or a JSON object"),
        ({"rope_scaling": '{"factor": 2}'}, "names no scaling"),
        ({"rope_scaling": '{"type": "yarn", "factor": "2"}'}, "factor must be a number"),
        ({"rope_scaling": '{"type": "yarn", "factor": 2}', "max_model_len": 1025}, "above the 1024 tokens"),
        ({"rope_scaling": '{"type": "llama3", "factor": 2}'}, "does not fit a llama config.*freq_factor"),
    ],
)
def test_a_scaling_that_cannot_work_is_refused(flags, message, tiny_model):
    with pytest.raises(ConfigError, match=message):
        scaled(tiny_model(), **flags)


@pytest.mark.slow
def test_policy_reference_and_saved_model_share_it(tiny_model, dataset, tmp_path):
    flags = {"rope_scaling": "yarn", "max_model_len": 2048, "train_iters": 1, "ref_model": str(tiny_model(seed=1))}
    config = make_config("dpo", tiny_model(), dataset("dpo"), **flags)
    setup = Setup.prepare(config, 1)
    assert setup.reference().architecture.hf_config.rope_parameters == YARN
    assert setup.source.fingerprint() != scaled(tiny_model()).fingerprint()
    result = run(config, tmp_path)
    by_hand = changed(tiny_model(), tmp_path / "by_hand", rope_parameters=YARN, max_position_embeddings=2048)
    oracle.assert_gives(oracle.load(by_hand), result.steps[0], result.before)
    oracle.assert_gives(oracle.load(tmp_path / "model"), result.steps[0], result.after)


def test_a_resume_without_it_is_refused_by_the_flags_name(tiny_model, tmp_path):
    config = make_config("sft", tiny_model(), "rows.jsonl")
    flags = config.model_dump(mode="json") | {"rope_scaling": "yarn", "max_model_len": 2048}
    saved = SimpleNamespace(folder=tmp_path, state={"flags": flags, "trainer": {}, "optimizers": ["policy"]})
    with pytest.raises(CheckpointError, match="--rope_scaling yarn"):
        compare_flags(config, saved)


def test_an_adapters_scaling_is_named_and_hides_no_flag(tiny_model, tmp_path, monkeypatch):
    base = scaled(tiny_model(), rope_scaling="yarn", max_model_len=2048)
    origin = AdapterOrigin(base.lasting_name, "float32", base.fingerprint(), "yarn", 2048)
    assert origin.mismatch(base) is None
    assert "--rope_scaling yarn --max_model_len 2048" in origin.mismatch(scaled(tiny_model()))
    monkeypatch.setattr(AdapterOrigin, "read", lambda _: origin)
    with pytest.raises(ConfigError, match="--max_model_len only chooses the factor"):
        ExportInput.find(make_config("sft", tiny_model(), "rows.jsonl", max_model_len=4096), tmp_path)

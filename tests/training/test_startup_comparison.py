"""A small copy of a registered family, or of transformers' layers split over ranks, is compared before a run."""

import json

import pytest
import torch

from swift_megatron import ModelFamily, register_model_family
from swift_megatron.errors import ModelError
from swift_megatron.models.model import ShardedModel
from swift_megatron.training.run import run_training
from tests.support.ranks import run_ranks
from tests.support.shrunken import save_shrunken
from tests.support.training import make_config, ranks_needed

pytestmark = pytest.mark.slow
WINDOWED = {"ministral": {"sliding_window": True}}


def _train_on_rank(config, families, fault):
    """The log or the refusal, the models that were built, and the random state afterwards."""
    for model_type, fields in families.items():
        register_model_family(model_type, ModelFamily(**fields))
    built, build = [], ShardedModel.__init__

    def noting(self, source, *args, **options):
        built.append(source.name)
        build(self, source, *args, **options)
        if fault:
            fault(self)

    ShardedModel.__init__ = noting
    torch.manual_seed(0)
    try:
        folder = run_training(config)
    except ModelError as error:
        return str(error), built, None
    lines = map(json.loads, (folder / "logging.jsonl").read_text().splitlines())
    return [(line["loss"], line["grad_norm"]) for line in lines if "loss" in line], built, torch.get_rng_state()


def train(task, model, dataset, folder, families, dp=1, fault=None, cuda=False, **flags):
    config = make_config(task, model, dataset(task), output_dir=str(folder), train_iters=1, **flags)
    return run_ranks(ranks_needed(config, dp), _train_on_rank, config, families, fault, cuda=cuda)[0]


@pytest.mark.parametrize(("model_type", "key"), [("granite", "attention_multiplier"), ("smollm3", "no_rope_layers")])
def test_a_family_that_is_not_the_models_is_refused_before_its_weights_load(model_type, key, dataset, tmp_path):
    model = save_shrunken(tmp_path, model_type)
    message, built, _ = train("sft", model, dataset, tmp_path / "out", {model_type: {}})
    assert "log-probs differ" in message and key in message and "Remove that call" in message
    assert str(model) not in built and not (tmp_path / "out").exists()


def test_a_window_that_the_family_forgets_shows_though_the_models_is_long(dataset, tmp_path):
    model = save_shrunken(tmp_path, "ministral", sliding_window=4096)
    assert "log-probs differ" in train("sft", model, dataset, tmp_path / "out", {"ministral": {}})[0]


def test_a_reference_is_compared_too(tiny_model, dataset, tmp_path):
    reference = save_shrunken(tmp_path, "granite")
    message, _, _ = train("dpo", tiny_model(), dataset, tmp_path / "out", {"granite": {}}, ref_model=str(reference))
    assert message.startswith(f"{reference} would train wrongly")


@pytest.mark.parametrize("layout", [{"tp": 2, "sp": True, "pp": 2, "vpp": 2}, {"cp": 2, "dp": 2}])
def test_a_right_family_passes_and_leaves_the_run_as_it_was(layout, tiny_model, dataset, tmp_path):
    model = tiny_model("mistral", attention_dropout=0.2 * ("cp" not in layout))
    plain = train("sft", model, dataset, tmp_path / "plain", {}, **layout)
    compared = train("sft", model, dataset, tmp_path / "compared", {"mistral": {"sliding_window": True}}, **layout)
    assert len(compared[1]) == len(plain[1]) + 1
    assert compared[0] == plain[0] and compared[2].equal(plain[2])


@pytest.mark.gpu
def test_a_right_family_passes_on_cuda(dataset, tmp_path):
    log, built, _ = train("sft", save_shrunken(tmp_path, "ministral"), dataset, tmp_path / "out", WINDOWED, cuda=True)
    assert len(log) == 1 and len(built) == 2


def halve_a_gradient(model):
    for shard in model.shards:
        if shard.name == "model.layers.3.input_layernorm.weight":
            shard.parameter.register_hook(lambda grad: grad / 2)


def test_a_wrong_gradient_in_transformers_layers_on_two_stages_is_refused(dataset, tmp_path):
    model = save_shrunken(tmp_path, "arcee")
    log, built, _ = train("sft", model, dataset, tmp_path / "right", {}, pp=2)
    assert len(log) == 1 and len(built) == 2
    message, _, _ = train("sft", model, dataset, tmp_path / "wrong", {}, fault=halve_a_gradient, pp=2)
    assert "in the layout PP2" in message and "layers.3.input_layernorm.weight differs" in message


def test_a_critic_is_compared_too(tiny_model, dataset, tmp_path):
    critic = save_shrunken(tmp_path, "granite")
    message, _, _ = train("ppo", tiny_model(), dataset, tmp_path / "out", {"granite": {}}, critic_model=str(critic))
    assert message.startswith(f"{critic} would train wrongly")

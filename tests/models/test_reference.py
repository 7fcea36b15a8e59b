"""Under LoRA the reference shares the frozen weights, and no training moves it."""

import math

import numpy as np
import pytest
from peft import PeftModel

from swift_megatron.errors import ConfigError
from swift_megatron.tasks.setup import Setup
from swift_megatron.trainers.dpo import MegatronDPOTrainer
from tests.models import oracle
from tests.models.support import reference_on_rank, run
from tests.support.ranks import run_ranks
from tests.support.training import make_config, ranks_needed

slow = pytest.mark.slow
LORA = {"tuner_type": "lora", "lr": 1e-2, "train_iters": 2, "micro_batch_size": 4}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def train_dpo(model, dataset, **flags):
    config = make_config("dpo", model, dataset("dpo"), **LORA | flags)
    results = run_ranks(ranks_needed(config), reference_on_rank, config)
    trace, samples, reference, policy, _ = results[0]
    assert np.abs(policy - reference).max() > 0.05
    return trace, samples, reference, set().union(*(result[-1] for result in results))


@pytest.mark.parametrize(
    ("family", "flags", "copied"),
    [
        ("llama", {"modules_to_save": ["embed_tokens"]}, {EMBEDDING}),
        pytest.param("llama", {"pp": 2, "vpp": 2}, set(), marks=slow),
        pytest.param("llama", {"modules_to_save": ["lm_head"], "pp": 2}, {HEAD}, marks=slow),
        pytest.param("llama", {"target_modules": ["lm_head", "v_proj"], "tp": 2}, set(), marks=slow),
        pytest.param(
            "qwen2_moe", {"modules_to_save": ["embed_tokens", "lm_head"], "ep": 2}, {EMBEDDING, HEAD}, marks=slow
        ),
    ],
)
def test_the_reference_copies_only_what_is_trained_in_full(family, flags, copied, tiny_model, dataset):
    trace, samples, reference, own = train_dpo(tiny_model(family), dataset, **flags)
    assert trace.lines[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    oracle.assert_gives(oracle.load(tiny_model(family)), samples, reference)
    assert own == copied


@slow
@pytest.mark.parametrize("layout", [{}, {"pp": 2}], ids=str)
def test_a_tied_reference_does_not_follow_a_policy_whose_ends_have_parted(layout, tiny_model, dataset):
    model = tiny_model()
    _, samples, reference, _ = train_dpo(
        model, dataset, ref_model=str(model), modules_to_save=["embed_tokens"], **layout
    )
    oracle.assert_gives(oracle.load(model), samples, reference)


@pytest.fixture(scope="module")
def sft_adapter(tiny_model, dataset, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sft")
    run(make_config("sft", tiny_model(), dataset("sft"), modules_to_save=["embed_tokens"], **LORA), folder)
    return str(folder / "adapter")


@pytest.mark.parametrize("flag", ["adapters", pytest.param("ref_adapters", marks=slow)])
@pytest.mark.slow
def test_a_given_adapter_is_the_reference_even_with_trained_embeddings(flag, sft_adapter, tiny_model, dataset):
    trace, samples, reference, own = train_dpo(tiny_model(), dataset, **{flag: [sft_adapter]})
    oracle.assert_gives(PeftModel.from_pretrained(oracle.load(tiny_model()), sft_adapter), samples, reference)
    assert (trace.lines[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)) == (flag == "adapters")
    assert own - {HEAD} == {EMBEDDING}


def test_a_pipeline_refuses_an_inline_reference_of_another_width(tiny_model, dataset):
    flags = {"ref_model": str(tiny_model(hidden_size=16)), "reference_pass": "inline", "pp": 2}
    with pytest.raises(ConfigError, match="32 wide and the reference's 16"):
        MegatronDPOTrainer(Setup.prepare(make_config("dpo", tiny_model(), dataset("dpo"), **flags), 2))

"""`megatron check` and `megatron verify` follow the families whose tensors or arithmetic are least like Llama's."""

import pytest

from swift_megatron.check.plan import Plan
from tests.check.measure import held_on_rank
from tests.support.ranks import run_ranks
from tests.support.training import make_config
from tests.verify.support import assert_agrees, run_verify

pytestmark = pytest.mark.slow


def test_check_plans_the_state_that_a_run_holds(tiny_model, dataset):
    lora = {"tuner_type": "lora", "tp": 2, "sp": True}
    cases = [
        ("gemma4_text", {"pp": 2}),
        ("gemma4_text", lora),
        ("gemma4_text-moe", {"ep": 2}),
        ("phi3", lora),
        ("olmo3", {"tp": 2}),
        ("granite", {}),
    ]
    configs = [make_config("sft", tiny_model(family), dataset("sft"), **flags) for family, flags in cases]
    for case, config, *ranks in zip(cases, configs, *run_ranks(2, held_on_rank, configs), strict=True):
        plan = Plan.of(config, 2, on_gpu=False)
        for stage, planned in enumerate(plan.memory.stages(config, plan.layout)):
            for key in ("weights", "gradients", "optimizer"):
                assert getattr(planned, key) == max(rank[key] for rank in ranks if rank["stage"] == stage), (case, key)


@pytest.mark.parametrize(
    ("family", "keys", "layers"),
    [
        ("gemma4_text", {}, 3),
        ("gemma4_text-moe", {}, None),
        ("phi3", {"resid_pdrop": 0.2, "original_max_position_embeddings": 24}, None),
    ],
)
def test_verify_agrees_with_transformers(family, keys, layers, tiny_model, dataset):
    config = make_config("sft", tiny_model(family, **keys), dataset("sft"), share_prompts=False, max_length=100)
    assert_agrees(run_verify(config, layers=layers))

import pytest

from swift_megatron.check.plan import Plan
from tests.check.measure import held_on_rank
from tests.support.ranks import run_ranks
from tests.support.training import make_config
from tests.verify.support import assert_agrees, run_verify

pytestmark = pytest.mark.slow


def test_check_counts_the_bytes_of_real_runs(tiny_model, published, dataset):
    cases = [
        (tiny_model("qwen3_5_text", tie_word_embeddings=True), {"pp": 2, "mtp_num_layers": 2, "optimizer": "muon"}),
        (published("glm4_moe"), {"ep": 2, "mtp_num_layers": 1, "tuner_type": "lora", "packing": True}),
    ]
    configs = [make_config("sft", model, dataset("sft"), torch_dtype="bfloat16", **flags) for model, flags in cases]
    for config, *ranks in zip(configs, *run_ranks(2, held_on_rank, configs), strict=True):
        plan = Plan.of(config, 2, on_gpu=False)
        for stage, memory in enumerate(plan.memory.stages(config, plan.layout)):
            for key in ("weights", "gradients", "optimizer"):
                assert getattr(memory, key) == max(rank[key] for rank in ranks if rank["stage"] == stage), key


def test_verify_compares_the_main_model_and_says_so(published, dataset):
    flags = {"mtp_num_layers": 1, "pp": 2, "pipeline_model_parallel_layout": "Ettt|tmL"}
    verdict = run_verify(make_config("sft", published("glm4_moe"), dataset("sft"), **flags), steps=1)
    assert_agrees(verdict)
    assert any("multi-token-prediction layers are left out" in note for note in verdict.notes)

"""A teacher beside freezing, Muon, DoRA, listed stages, fp16 and a moving reference."""

import pytest

from tests.checkpoint.support import SMALL, log, resumable
from tests.checkpoint.test_resume import check_resumes
from tests.support.training import assert_same_run
from tests.trainers.gkd.runs import TEACHER, train_each

pytestmark = pytest.mark.slow
MUON = {"optimizer": "muon", "muon_fp32_matmul_prec": "highest", "lr": 1e-3}
FROZEN = {"freeze_parameters": ["model.embed_tokens", "model.layers.0.", "model.layers.1."]}
DORA = {"tuner_type": "lora", "use_dora": True, "target_modules": ["all-linear", "lm_head"]}


def test_listed_stages_give_the_numbers_of_one_rank(gkd, tiny_model, dataset):
    def configs(**layout):
        flags = {"val_dataset": [str(dataset("gkd", 3, 1))], "sft_alpha": 0.5, "train_iters": 2, **layout}
        model = tiny_model(num_hidden_layers=4)
        return [gkd(model, **MUON, **FROZEN, **flags), gkd(model, **DORA, seq_kd=True, **flags)]

    listed = train_each(configs(pp=2, pipeline_model_parallel_layout="Et|t|tt|L"))
    for (actual, _), (expected, _) in zip(listed, train_each(configs()), strict=True):
        assert expected.evaluation["jsd_loss"] > 0
        assert_same_run(actual, expected)


def test_the_loss_scale_of_fp16_cancels(gkd):
    configs = [gkd(torch_dtype=dtype, train_iters=1, sft_alpha=0.5) for dtype in ("float16", "float32")]
    half, full = (trace.lines[0] for trace, _ in train_each(configs))
    for key in ("loss", "grad_norm"):
        # Ten units in fp16's last place. A scale that did not cancel would be a factor of 16.
        assert half[key] == pytest.approx(full[key], rel=10 * 2**-10)


def test_grpo_with_a_teacher_and_a_moving_reference_resumes_exactly(tiny_model, dataset, tmp_path):
    flags = {"teacher_model": str(tiny_model("qwen3", 1, **TEACHER)), "steps_per_generation": 2, **DORA}
    flags |= {"sync_ref_model": True, "ref_model_sync_steps": 2, "ref_model_mixup_alpha": 1.0, "lr": 1e-2}
    flags |= {"lora_dropout": 0.0}
    model, rows = tiny_model(**SMALL), dataset("grpo")
    lines = log(check_resumes(lambda folder: resumable("grpo", model, rows, folder, **flags), tmp_path, [(3,)]))
    # Each rollout starts with a reference that has just copied the policy, and a teacher that has not.
    assert all(line["kl"] < 1e-9 < line["teacher_kl"] for line in lines[::2]) and lines[3]["kl"] > 1e-6

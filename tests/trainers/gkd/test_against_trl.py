"""GKD's loss and gradients are those of TRL's `generalized_jsd_loss` on transformers' logits."""

import numpy as np
import pytest

from swift_megatron.tasks.setup import Setup
from tests.support.models import make_rows, write_rows
from tests.support.tokenizer import tiny_tokenizer
from tests.support.training import assert_same_tensors
from tests.trainers.gkd.runs import TEACHER, answer_logits, follow, load, train_each, trl_loss

TP_PP_CP = {"tp": 2, "pp": 2, "cp": 2}
LAYOUTS = [
    pytest.param({}, id="one rank", marks=pytest.mark.medium),
    pytest.param(TP_PP_CP, marks=pytest.mark.slow, id="tp-pp-cp"),
]


def assert_follows_trl(config, trace, steps, **options):
    on_policy = [step for step, line in enumerate(trace.lines) if line["on_policy"]]
    expected = follow(config, steps, on_policy=on_policy, **options)
    for line, gradients, (loss, wanted) in zip(trace.lines, trace.gradients, expected, strict=True):
        assert line["loss"] == pytest.approx(loss, rel=1e-4)
        assert_same_tensors(gradients, wanted)


def chat_ids(text):
    turns = [{"role": "user", "content": text}]
    return tiny_tokenizer().apply_chat_template(turns, add_generation_prompt=True, return_dict=False)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_beta_on_the_datasets_answers_and_the_students(gkd, layout):
    configs = [gkd(beta=beta, **layout) for beta in (0, 0.3, 1)]
    rows = make_rows("gkd")
    for config, (trace, steps) in zip(configs, train_each(configs), strict=True):
        assert [line["on_policy"] for line in trace.lines] == [0, 1, 1]
        assert_follows_trl(config, trace, steps)
        for sample, row in zip([each for step in steps for each in step], rows, strict=True):
            assert sample.prompt.tolist() == chat_ids(row["prompt"][0]["content"])
        answers = [tiny_tokenizer().decode(each.completions[0].tokens, skip_special_tokens=True) for each in steps[0]]
        assert answers == [row["completion"][0]["content"] for row in rows[:8]]
        assert "completions/mean_length" not in trace.lines[0] and trace.lines[1]["completions/max_length"] <= 6


@pytest.mark.parametrize("layout", LAYOUTS)
def test_top_k_an_sft_term_and_self_distillation(gkd, layout, tmp_path):
    rows = [row | {"teacher_prompt": "hint" * (n % 5) + "b"} for n, row in enumerate(make_rows("gkd"))]
    path = write_rows(tmp_path / "hinted.jsonl", rows)
    plain = gkd(gkd_logits_topk=5, sft_alpha=0.7, temperature=1.3, **layout)
    own = gkd(rows=path, teacher_model=None, steps_per_generation=2, train_iters=4, global_batch_size=4, **layout)
    (trace, steps), (own_trace, own_steps) = train_each([plain, own])
    assert_follows_trl(plain, trace, steps)
    first, second = trace.lines[:2]
    assert first["loss"] == pytest.approx(first["jsd_loss"] + 0.7 * first["sft_loss"]) and "sft_loss" not in second
    assert [line["on_policy"] for line in own_trace.lines] == [0, 0, 1, 1]
    hints = lambda samples: [chat_ids(rows[each.row]["teacher_prompt"]) for each in samples]  # noqa: E731
    assert_follows_trl(own, own_trace, own_steps, teacher_prompts=hints)


@pytest.mark.medium
def test_seq_kd_trains_on_what_the_teacher_writes(gkd, dataset):
    config = gkd(rows=dataset("grpo"), seq_kd=True, lmbda=0, top_k=1, sft_alpha=0.5, train_iters=2)
    ((trace, steps),) = train_each([config])
    assert_follows_trl(config, trace, steps)
    for samples in steps:
        likeliest = answer_logits(load(config.teacher_model), samples)[:, : len(tiny_tokenizer())].argmax(-1)
        assert likeliest.tolist() == np.concatenate([each.completions[0].tokens for each in samples]).tolist()


@pytest.mark.medium
def test_under_lora_the_students_own_name_is_its_base_and_evaluation_has_a_standard_error(gkd, dataset, tmp_path):
    model = str(gkd().model)
    rows = write_rows(tmp_path / "rows.jsonl", [row | {"teacher_prompt": "abc"} for row in make_rows("gkd")])
    lora = gkd(rows=rows, teacher_model=model, tuner_type="lora", lmbda=0, lr=1.0, lora_rank=4, lora_alpha=8)
    still = gkd(lr=0.0, train_iters=1, val_dataset=[str(dataset("gkd", 7, 1))])
    (trace, steps), (evaluated, _) = train_each([lora, still])

    # At the last weights but one the teacher is still the base, which the student's present weights are not.
    student, before = load(model), lora.replace(train_iters=2)
    ((earlier, _),) = train_each([before])
    for name, a in earlier.weights.items():
        if ".lora_A." in name:
            weight = student.get_parameter(name.removeprefix("base_model.model.").replace(".lora_A.", "."))
            weight.data += 2 * earlier.weights[name.replace("lora_A", "lora_B")] @ a
    hints = [chat_ids("abc")] * 8
    base, present = (trl_loss(student, each, steps[2], lora, hints).item() for each in (load(model), student))
    assert trace.lines[2]["loss"] == pytest.approx(base, rel=1e-4) and base != pytest.approx(present, rel=1e-2)

    held_out, student, teacher = list(Setup.prepare(still, 1).data.val), load(model), load(still.teacher_model)
    tokens = np.array([np.count_nonzero(each.completions[0].weights) for each in held_out])
    sums = tokens * [trl_loss(student, teacher, [each], still).item() for each in held_out]
    mean = sums.sum() / tokens.sum()
    error = np.std(sums - mean * tokens, ddof=1) / np.sqrt(7) / tokens.mean()
    expected = {"loss": mean, "jsd_loss": mean, "jsd_loss_stderr": error, "on_policy": 0}
    assert evaluated.evaluation == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("student", "teacher", "flags"),
    [
        ("qwen3_moe", "llama", {"ep": 2}),
        (
            "llama",
            "qwen3_moe",
            {"pp": 2, "decoder_first_pipeline_num_layers": 3, "decoder_last_pipeline_num_layers": 1},
        ),
        ("llama", "gemma3_text", {"tp": 2, "sp": True, "seq_kd": True}),
    ],
)
def test_a_teacher_need_not_fit_the_students_experts_or_stage_sizes(gkd, tiny_model, student, teacher, flags):
    config = gkd(tiny_model(student), teacher_model=str(tiny_model(teacher, 1, **TEACHER)), train_iters=1, **flags)
    ((trace, steps),) = train_each([config])
    expected = trl_loss(load(config.model), load(config.teacher_model), steps[0], config)
    assert trace.lines[0]["loss"] == pytest.approx(expected.item(), rel=1e-4)


def watch_offloading(trainer):
    update = trainer.policy.update

    def checked(step):
        weights = trainer.teacher._model.chunks[0].decoder.parameters()
        assert not any(each.untyped_storage().nbytes() for each in weights)
        return update(step)

    trainer.policy.update = checked


@pytest.mark.medium
@pytest.mark.gpu
def test_an_offloaded_teacher_on_cuda(gkd):
    configs = [gkd(offload_teacher_model=True, sft_alpha=0.5, seq_kd=seq_kd) for seq_kd in (False, True)]
    for config, (trace, steps) in zip(configs, train_each(configs, change=watch_offloading, cuda=True), strict=True):
        assert_follows_trl(config, trace, steps)

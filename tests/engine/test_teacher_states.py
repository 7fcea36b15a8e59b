import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from swift_megatron.ops.divergence import Divergence
from tests.engine.teacher_cases import SETTINGS, trace_and_samples, waits_in_a_step, with_hint
from tests.ops.divergence_cases import formula
from tests.support.ranks import run_ranks
from tests.support.training import assert_same_tensors, make_config, ranks_needed

medium, slow = pytest.mark.medium, pytest.mark.slow
# Wider and deeper than the student, with more ids. Gemma caps its logits, and Phi is hosted and has a head with a bias.
TEACHER = {"hidden_size": 48, "num_hidden_layers": 8, "vocab_size": 352}


def by_transformers(student_folder, teacher_folder, samples):
    student, teacher = (
        AutoModelForCausalLM.from_pretrained(each, attn_implementation="eager")
        for each in (student_folder, teacher_folder)
    )
    assert student.config.vocab_size < teacher.config.vocab_size

    def logits(model, sample):
        [completion] = sample.completions
        tokens = torch.tensor(np.concatenate([sample.prompt, completion.tokens[:-1]]), dtype=torch.int64)
        return model(tokens[None]).logits[0, len(sample.prompt) - 1 :][completion.weights != 0].double()

    own = torch.cat([logits(student, each) for each in samples])
    theirs = torch.cat([logits(teacher, with_hint(each)) for each in samples]).detach()[:, : own.shape[1]]
    targets = np.concatenate([each.tokens[each.weights != 0] for sample in samples for each in sample.completions])
    divergence = formula(own, theirs, SETTINGS.beta, SETTINGS.temperature).mean()
    loss = divergence + SETTINGS.sft_alpha * F.cross_entropy(own, torch.tensor(targets, dtype=torch.int64))
    loss.backward()
    return {"loss": loss.item(), "divergence": divergence.item()}, {
        name: each.grad for name, each in student.named_parameters()
    }


def check(student, teacher, rows, flags, dp=1, offload=False):
    config = make_config("sft", student, rows, train_iters=2, **{"micro_batch_size": 2} | flags)
    trace, samples = run_ranks(ranks_needed(config, dp), trace_and_samples, config, teacher, offload, cuda=offload)[0]
    line, gradients = by_transformers(student, teacher, samples)
    assert {key: trace.lines[0][key] for key in line} == pytest.approx(line, rel=1e-5)
    assert_same_tensors(trace.gradients[0], gradients)
    assert trace.lines[1]["grad_norm"] > 0


@pytest.mark.parametrize(
    ("family", "dp", "flags"),
    [
        pytest.param("gemma3_text", 1, {"tp": 2, "sp": True, "cp": 2}, marks=medium),
        pytest.param("gemma3_text", 1, {"pp": 2, "vpp": 2, "overlap_grad_reduce": True}, marks=slow),
        pytest.param("gemma3_text", 2, {"tp": 2, "max_tokens_per_microbatch": 2048}, marks=slow),
        pytest.param("gemma3_text", 2, {"pp": 2, "global_batch_size": 1, "max_tokens_per_microbatch": 64}, marks=slow),
        pytest.param("phi", 1, {"pp": 2}, marks=slow),
    ],
    ids=str,
)
def test_a_teacher_of_another_shape_with_its_own_prompts_matches_transformers(family, dp, flags, tiny_model, dataset):
    check(tiny_model(), tiny_model(family, 1, **TEACHER), dataset("sft"), flags, dp)


@pytest.mark.gpu
@slow
@pytest.mark.parametrize("flags", [{}, {"tp": 2, "pp": 2, "vpp": 2}], ids=str)
def test_the_student_trains_while_all_of_the_teacher_but_its_head_is_offloaded(flags, tiny_model, dataset):
    check(tiny_model(), tiny_model("gemma3_text", 1, **TEACHER), dataset("sft"), flags, offload=True)


@pytest.mark.gpu
@slow
@pytest.mark.parametrize("top_k", [None, 5])
def test_the_teachers_pass_and_the_loss_never_wait_for_the_device(top_k, tiny_model, dataset):
    config = make_config("sft", tiny_model(), dataset("sft"), tp=2, micro_batch_size=4, torch_dtype="bfloat16")
    teacher, settings = tiny_model("gemma3_text", 1, **TEACHER), Divergence(0.3, 0.9, top_k, 0.2)
    assert run_ranks(2, waits_in_a_step, config, teacher, settings, cuda="emulated") == [[], []]

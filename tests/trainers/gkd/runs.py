"""GKD on real ranks, and the same steps with transformers and TRL."""

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from tests.support.ranks import run_ranks
from tests.support.training import ranks_needed, trace_on_rank

# Another family, width and depth, and a vocabulary that is padded further.
TEACHER = {"hidden_size": 48, "num_hidden_layers": 3, "intermediate_size": 40, "vocab_size": 400}


def _trace(config, change):
    steps = []

    def prepare(trainer):
        optimize = trainer.optimize

        def watched(step_batch):
            steps.append(step_batch.gather(step_batch.samples))
            return optimize(step_batch)

        trainer.optimize = watched
        if change:
            change(trainer)

    return trace_on_rank(config, prepare), steps


def _trace_each(configs, change):
    return [_trace(config, change) for config in configs]


def train_each(configs, dp=1, change=None, cuda=False):
    """For each config a trace, and the samples of each step."""
    return run_ranks(ranks_needed(configs[0], dp), _trace_each, configs, change, cuda=cuda)[0]


def answer_logits(model, samples, prompts=None):
    """[scored tokens, vocabulary], with each sequence read alone."""
    parts = []
    for sample, prompt in zip(samples, prompts or [each.prompt for each in samples], strict=True):
        (completion,) = sample.completions
        for sequence, own in completion.sequences(np.array(prompt)):
            weights = completion.weights[own]
            before = len(sequence) - len(weights) + np.flatnonzero(weights) - 1
            parts.append(model(torch.tensor(sequence, dtype=torch.int64)[None]).logits[0, before])
    return torch.cat(parts)


def trl_loss(student, teacher, samples, config, teacher_prompts=None, sft_alpha=0.0):
    from trl.experimental.gkd import GKDTrainer

    logits = answer_logits(student, samples)
    with torch.no_grad():
        target = answer_logits(teacher, samples, teacher_prompts)[:, : logits.shape[1]]
    answers = [each.completions[0] for each in samples]
    labels = torch.tensor(np.concatenate([each.tokens[each.weights != 0] for each in answers]), dtype=torch.int64)
    compared = logits
    if config.gkd_logits_topk:
        target, ids = target.topk(config.gkd_logits_topk)
        compared = logits.gather(1, ids)
    loss = GKDTrainer.generalized_jsd_loss(compared[None], target[None], labels[None], config.beta, config.temperature)
    return loss + sft_alpha * F.cross_entropy(logits, labels)


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def follow(config, steps, teacher_prompts=lambda samples: None, on_policy=()):
    """TRL's loss and gradients of each step, for a run with plain SGD. Without a teacher, the student is its own."""
    student = load(config.model)
    teacher = load(config.teacher_model) if config.teacher_model else student
    optimizer = torch.optim.SGD(student.parameters(), lr=config.lr)
    for step, samples in enumerate(steps):
        optimizer.zero_grad()
        sft_alpha = 0.0 if step in on_policy else config.sft_alpha
        loss = trl_loss(student, teacher, samples, config, teacher_prompts(samples), sft_alpha)
        loss.backward()
        yield loss.item(), {name: each.grad.clone() for name, each in student.named_parameters()}
        optimizer.step()

"""Log-probs from plain transformers in float64, one row at a time, for losses written out as formulas."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.tokenizer import tiny_tokenizer
from tests.support.training import TOLERANCE, assert_same_tensors

_TOKENIZER = tiny_tokenizer()


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)


def answer_logprobs(model, prompt, answer):
    """Of the answer's text and its end token, and not of the newline that the template writes after that."""
    start = _TOKENIZER.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)
    rest = [*_TOKENIZER.encode(answer[0]["content"]), _TOKENIZER.eos_token_id]
    logits = model(torch.tensor([start + rest])).logits[0, len(start) - 1 : -1]
    return logits.log_softmax(-1)[range(len(rest)), rest]


def sums_and_lengths(model, rows, column):
    logprobs = [answer_logprobs(model, row["prompt"], row[column]) for row in rows]
    return torch.stack([each.sum() for each in logprobs]), torch.tensor([len(each) for each in logprobs])


def log_ratios(model, reference, rows, column="completion"):
    return sums_and_lengths(model, rows, column)[0] - sums_and_lengths(reference, rows, column)[0].detach()


def mismatched(rows):
    return [row | {"completion": rows[place - 1]["completion"]} for place, row in enumerate(rows)]


def kto_formula(ratios, baselines, rows, beta=0.1):
    signs = torch.tensor([1.0 if row["label"] else -1.0 for row in rows])
    return (1 - torch.sigmoid(beta * signs * (ratios - baselines))).mean()


def assert_first_step_is(trace, loss, model):
    assert trace.lines[0]["loss"] == pytest.approx(loss.item(), rel=TOLERANCE)
    names, parameters = zip(*model.named_parameters(), strict=True)
    assert_same_tensors(trace.gradients[0], dict(zip(names, torch.autograd.grad(loss, parameters), strict=True)))

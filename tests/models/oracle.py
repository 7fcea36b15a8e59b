"""The same quantities from plain transformers, one unpadded sequence at a time."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion


def load(folder, dtype=torch.float32):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def sequences(samples):
    """Each sequence's ids, and which of the ids after the first are scored."""
    for sample in samples:
        for each in sample.completions:
            for ids, part in each.sequences(sample.prompt):
                scored = np.concatenate([np.zeros(len(ids) - len(each.tokens[part]), bool), each.weights[part] != 0])
                if len(ids) > 1:
                    yield torch.tensor(ids).long(), torch.tensor(scored[1:])


def logprobs(model, samples):
    return torch.cat(
        [
            model(input_ids=ids[None, :-1]).logits[0].float().log_softmax(-1).gather(1, ids[1:, None])[scored, 0]
            for ids, scored in sequences(samples)
        ]
    )


def gradients(model):
    """Under the names in a checkpoint, which keeps each expert apart."""
    fused = {
        name: torch.zeros_like(weight) if weight.grad is None else weight.grad
        for name, weight in model.named_parameters()
    }
    return revert_weight_conversion(model, fused)


@torch.no_grad()
def assert_gives(model, samples, expected, tolerance=2e-5):
    np.testing.assert_allclose(logprobs(model, samples), expected, rtol=0, atol=tolerance)

"""From logits to tokens. A draw inverts the distribution at a given uniform number, so no generator is involved."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from swift_megatron.rollout.built_in.lanes import Answer
from swift_megatron.rollout.interface import SamplingParams


def draw(logits: Tensor, answers: Sequence[Answer], params: SamplingParams) -> tuple[Tensor, Tensor]:
    """Each answer's next token, and its log-prob after temperature alone, for [n, vocabulary] fp32 logits."""
    logits = logits / (params.temperature or 1.0)
    scores = logits[:, : params.vocab_size]
    if params.repetition_penalty != 1:
        scores = _penalised(scores, answers, params.repetition_penalty)
    if params.temperature == 0:
        tokens = scores.argmax(1, keepdim=True)
    else:
        uniforms = [[answer.uniforms[len(answer.tokens)]] for answer in answers]
        tokens = _sample(scores, torch.tensor(uniforms, dtype=torch.float64, device=logits.device), params)
    return tokens[:, 0], logits.log_softmax(1).gather(1, tokens)[:, 0]


def _penalised(scores: Tensor, answers: Sequence[Answer], penalty: float) -> Tensor:
    texts = [np.concatenate([answer.share.request.prompt, np.array(answer.tokens, np.int64)]) for answer in answers]
    # A text is padded with repeats of itself, which change nothing.
    longest = max(map(len, texts))
    seen = torch.from_numpy(np.stack([np.resize(text, longest) for text in texts])).to(scores.device)
    values = scores.gather(1, seen)
    return scores.scatter(1, seen, torch.where(values < 0, values * penalty, values / penalty))


def _sample(scores: Tensor, uniforms: Tensor, params: SamplingParams) -> Tensor:
    ids = None
    if 0 < params.top_k < scores.shape[1]:
        scores, ids = scores.topk(params.top_k)
    probs = scores.softmax(1)
    if params.top_p < 1:
        if ids is None:
            # Tokens below this floor hold less than 1 - top_p together, so they need no sorting.
            floor = (1 - params.top_p) / probs.shape[1]
            probs, ids = probs.topk(max(1, int((probs >= floor).sum(1).max())))
        probs = probs.masked_fill(probs.cumsum(1, dtype=torch.float64) - probs >= params.top_p, 0)
    cumulative = probs.cumsum(1, dtype=torch.float64)
    # Only NaN can fall past the end; its log-prob then stops the run.
    picks = torch.searchsorted(cumulative, uniforms * cumulative[:, -1:]).clamp_(max=probs.shape[1] - 1)
    return picks if ids is None else ids.gather(1, picks)

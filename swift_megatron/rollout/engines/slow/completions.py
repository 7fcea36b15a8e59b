"""From the last hidden state of each unfinished completion to its next token."""

from collections.abc import Iterable, Sequence

import numpy as np
from torch import Tensor

from swift_megatron.models.model import ShardedModel
from swift_megatron.rollout.engines.built_in.passes import sample_from_hidden
from swift_megatron.rollout.engines.built_in.scheduler import PartialCompletion, RequestPart
from swift_megatron.rollout.engines.built_in.state import token_history
from swift_megatron.rollout.engines.interface import SamplingParams
from swift_megatron.utils.transfer import to_device


def start_completions(shares: Iterable[RequestPart], params: SamplingParams) -> list[PartialCompletion]:
    return [PartialCompletion.start(share, member, params) for share in shares for member in share.members]


def next_tokens(
    model: ShardedModel, hidden: Tensor, completions: Sequence[PartialCompletion], params: SamplingParams
) -> Tensor:
    """[2, n] tokens and their log-probs, from [n, hidden] states. Collective over TP."""
    uniforms = to_device(np.array([each.uniforms[len(each.tokens)] for each in completions]), hidden.device)
    history = None
    if params.repetition_penalty != 1:
        longest = max(len(each.share.request.prompt) + len(each.tokens) for each in completions)
        history = to_device(token_history(completions, len(completions), longest, spare=0), hidden.device)
    return sample_from_hidden(model, hidden, uniforms, history, params)


def extend(completions: Sequence[PartialCompletion], samples: Tensor, params: SamplingParams) -> None:
    for completion, token, logprob in zip(completions, *samples.tolist(), strict=True):
        completion.extend([int(token)], [logprob], params)

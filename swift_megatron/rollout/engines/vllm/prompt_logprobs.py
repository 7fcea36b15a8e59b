"""The log-probs that a stock `vllm serve` gives to tokens which it is sent. They are always at temperature 1."""

import asyncio
from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swift_megatron.errors import RunError
from swift_megatron.rollout.engines.vllm.client import Client
from swift_megatron.rollout.engines.vllm.images import GENERATE, VllmImages
from swift_megatron.types import Floats, Image, Tokens

_COMPLETIONS, _DETOKENIZE, _MODELS = "/v1/completions", "/detokenize", "/v1/models"
_IDS_PER_REQUEST = 8192
_QUOTED_CHARACTERS = 40
# Rounding may lift a log-prob this far above 0.
_LARGEST_LOGPROB = 1e-3


async def prompt_logprobs(
    client: Client,
    tokens: Tokens,
    places: Sequence[int],
    k: int,
    shown: tuple[VllmImages, Sequence[Image]] | None = None,
) -> tuple[NDArray[np.int64], Floats]:
    """[places, k] ids and log-probs of the likeliest tokens there. A `k` of 0 gives [places, 1] of the sent ones.

    `shown` has the images among the tokens, if there are any.
    """
    ids, options = tokens.tolist(), {"prompt_logprobs": k, "max_tokens": 1, "temperature": 0}
    path = GENERATE if shown else _COMPLETIONS
    if shown:
        sender, images = shown
        reply = await client.call("POST", path, await asyncio.to_thread(sender.for_server, tokens, images, options))
        sender.require_same(tokens, client.field(reply, path, "prompt_token_ids"))
    else:
        reply = await client.call("POST", path, {"prompt": ids, **options})
    try:
        positions = (reply if shown else reply["choices"][0])["prompt_logprobs"]
        if len(positions) != len(ids):
            raise ValueError
        rows = [_entries(positions[place], str(ids[place]), k) for place in places]
        table = np.array(rows, np.float64).reshape(len(places), max(k, 1), 2)
    except (LookupError, TypeError, ValueError, AttributeError):
        raise RunError(
            f"the response from {client.url}{path} lacks the prompt_logprobs of the tokens that were sent. "
            "Run a stock `vllm serve`, 0.32 or later."
        ) from None
    if not (table[..., 1] <= _LARGEST_LOGPROB).all():
        raise RunError(
            f"{client.url} returned a log-prob that is above 0 or not a number. Start it without a --logprobs-mode "
            "that gives logits, and in a --dtype in which the model does not overflow."
        )
    return table[..., 0].astype(np.int64), table[..., 1].astype(np.float32)


def served_model(client: Client) -> tuple[str, int]:
    """Its name, and the most tokens that it holds in a sequence."""
    models = client.field(client.get(_MODELS), _MODELS, "data")
    first = models[0] if isinstance(models, list) and models else None
    return str(client.field(first, _MODELS, "id")), int(client.field(first, _MODELS, "max_model_len"))


def tokenizer_difference(client: Client, tokenizer: Any, size: int) -> str | None:
    """Where the server reads one of the first `size` ids as another text than `tokenizer` does, if it does anywhere."""
    for start in range(0, size, _IDS_PER_REQUEST):
        ids = list(range(start, min(size, start + _IDS_PER_REQUEST)))
        theirs = str(client.field(client.post(_DETOKENIZE, {"tokens": ids}), _DETOKENIZE, "prompt"))
        # Releases of transformers differ in whether they take the space off before punctuation.
        ours = [tokenizer.decode(ids, clean_up_tokenization_spaces=clean) for clean in (False, True)]
        if theirs not in ours:
            same = len(commonprefix([theirs, ours[0]]))
            theirs, own = (text[same : same + _QUOTED_CHARACTERS] for text in (theirs, ours[0]))
            return f"among the ids {start} to {ids[-1]} it reads {theirs!r} in place of {own!r}"
    return None


def _entries(position: dict[str, Any], own: str, k: int) -> list[tuple[int, float]]:
    # vLLM always adds the token itself, so there are k + 1 entries where that is not among the likeliest.
    ids = [each for each in position if len(position) == k or each != own] if k else [own]
    return [(int(each), position[each]["logprob"]) for each in ids]

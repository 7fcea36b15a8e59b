"""The keywords that rewards are called with: ms-swift's for its classes, TRL's for plain functions."""

import copy
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from swift_megatron.rewards.registry import Convention
from swift_megatron.types import OWN_RESPONSE_PREFIX, RESPONSE_PREFIX, CompletionOutput, Sample

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class TrainerState:
    """The run's progress, under the names that transformers gives it."""

    global_step: int
    max_steps: int


@dataclass(frozen=True)
class RewardInput:
    """A completion and the row that it was sampled for."""

    sample: Sample
    completion: CompletionOutput


class Keywords:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        self._special_ids = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}

    def build(self, convention: Convention, inputs: Sequence[RewardInput], state: TrainerState) -> dict[str, Any]:
        """A list for each keyword, aligned with `inputs`, holding None where a row lacks the column."""
        rows = [self._swift_row(item) if convention == "swift" else self._trl_row(item) for item in inputs]
        names = dict.fromkeys(name for row in rows for name in row)
        return {name: [row.get(name) for row in rows] for name in names} | {"trainer_state": state}

    def _swift_row(self, item: RewardInput) -> dict[str, Any]:
        columns, tokens, truncated = _columns(item), item.completion.tokens.tolist(), item.completion.truncated
        # Only the end token is left out: tags such as <answer> may be special tokens too.
        ended = not truncated and tokens and tokens[-1] in self._special_ids
        text = item.sample.columns.get(RESPONSE_PREFIX, "") + self._tokenizer.decode(tokens[:-1] if ended else tokens)
        return columns | {
            "completions": text,
            "messages": [*columns.get("messages", ()), {"role": "assistant", "content": text}],
            "response_token_ids": tokens,
            "finish_reason": "length" if truncated else "stop",
            "is_truncated": truncated,
            "prompt_id": f"prompt_{item.sample.row}",
            "request_id": uuid.uuid4().hex,
            "rollout_infos": {},
        }

    def _trl_row(self, item: RewardInput) -> dict[str, Any]:
        columns, tokens = _columns(item), item.completion.tokens.tolist()
        prompt = columns.pop("prompt", None)
        text = self._tokenizer.decode(tokens, skip_special_tokens=True)
        return columns | {
            "prompts": prompt,
            "completions": [{"role": "assistant", "content": text}] if isinstance(prompt, list) else text,
            "completion_ids": tokens,
        }


def _columns(item: RewardInput) -> dict[str, Any]:
    # A copy, so that a reward that edits its input changes nothing for the rest of the group or for other rewards.
    return {
        RESPONSE_PREFIX if name == OWN_RESPONSE_PREFIX else name: value
        for name, value in copy.deepcopy(dict(item.sample.columns)).items()
        if name != RESPONSE_PREFIX
    }

"""The keywords that rewards are called with: ms-swift's for its classes, TRL's for plain functions."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from swift_megatron.rewards.registry import Convention
from swift_megatron.types import RESPONSE_PREFIX, CompletionOutput, Sample, Transcript, row_columns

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
    transcript: Transcript | None = None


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
        columns, tokens, truncated = (
            row_columns(item.sample),
            item.completion.tokens.tolist(),
            item.completion.truncated,
        )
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
        columns, tokens = row_columns(item.sample), item.completion.tokens.tolist()
        prompt = columns.pop("prompt", None)
        text = self._tokenizer.decode(tokens, skip_special_tokens=True)
        return columns | {
            "prompts": prompt,
            "completions": [{"role": "assistant", "content": text}] if isinstance(prompt, list) else text,
            "completion_ids": tokens,
        }

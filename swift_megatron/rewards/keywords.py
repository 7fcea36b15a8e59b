"""The keywords that rewards are called with: ms-swift's for its classes, TRL's for plain functions."""

import copy
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from swift_megatron.data.images.for_plugins import as_in_swift, as_in_trl
from swift_megatron.data.images.processor import image_processor_of
from swift_megatron.rewards.registry import Convention
from swift_megatron.types import RESPONSE_PREFIX, CompletionOutput, Sample, Tokens, Transcript, row_columns

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class TrainerState:
    """The run's progress, under the names that transformers gives it."""

    global_step: int
    max_steps: int


@dataclass(frozen=True)
class RewardInput:
    """A completion and the row that it was sampled for. An episode's holds its observations too."""

    sample: Sample
    completion: CompletionOutput
    transcript: Transcript | None = None


class Keywords:
    """`scheduled` says that an ms-swift scheduler writes the messages, and `environments` that episodes have one."""

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", *, scheduled: bool = False, environments: bool = False
    ) -> None:
        self._tokenizer, self._scheduled, self._environments = tokenizer, scheduled, environments
        self._image_processor = image_processor_of(tokenizer)
        self._special_ids = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}

    def build(self, convention: Convention, inputs: Sequence[RewardInput], state: TrainerState) -> dict[str, Any]:
        """A list for each keyword, aligned with `inputs`, holding None where a row lacks the column."""
        rows = [self._swift_row(item) if convention == "swift" else self._trl_row(item) for item in inputs]
        if self._image_processor:
            rows = [self._with_images(row, item, convention) for row, item in zip(rows, inputs, strict=True)]
        names = dict.fromkeys(name for row in rows for name in row)
        keywords: dict[str, Any] = {name: [row.get(name) for row in rows] for name in names}
        if convention == "swift" and any(item.transcript for item in inputs):
            # ms-swift may split an episode into several rows, and lists them here.
            keywords["trajectory_inputs"] = {row["request_id"]: [row] for row in rows}
        return keywords | {"trainer_state": state}

    def _with_images(self, row: dict[str, Any], item: RewardInput, convention: Convention) -> dict[str, Any]:
        assert self._image_processor
        images = (*item.sample.images, *(item.transcript.images if item.transcript else ()))
        if not images:
            return {"images": []} | row
        if convention == "swift":
            return as_in_swift(row, images)
        return as_in_trl({"images": []} | row, images, self._image_processor)

    def _swift_row(self, item: RewardInput) -> dict[str, Any]:
        columns, truncated = row_columns(item.sample), item.completion.truncated
        columns |= {
            "finish_reason": "length" if truncated else "stop",
            "is_truncated": truncated,
            "prompt_id": f"prompt_{item.sample.row}",
            "request_id": uuid.uuid4().hex,
        }
        if episode := item.transcript:
            return columns | {
                "completions": self._last_answer(item, episode),
                "messages": copy.deepcopy(episode.messages),
                "response_token_ids": [turn.tolist() for turn in episode.turns],
                "rollout_infos": {"num_turns": len(episode.turns), **episode.infos},
            }
        text = item.sample.columns.get(RESPONSE_PREFIX, "") + self._text(item.completion.tokens, truncated)
        return columns | {
            "completions": text,
            "messages": [*columns.get("messages", ()), {"role": "assistant", "content": text}],
            "response_token_ids": item.completion.tokens.tolist(),
            "rollout_infos": {},
        }

    def _last_answer(self, item: RewardInput, episode: Transcript) -> str:
        """With its reasoning and its tool calls, which the other styles' messages hold apart from `content`."""
        if self._scheduled:
            answers = [each.get("content") for each in episode.messages if each.get("role") == "assistant"]
            if answers and isinstance(answers[-1], str):
                return answers[-1]
        opening, prompt = item.sample.columns.get(RESPONSE_PREFIX, ""), item.sample.columns.get("prompt")
        if len(episode.turns) > 1 and isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant":
            opening = opening.removesuffix(prompt[-1]["content"])  # A prefill opens the first turn only.
        # An episode may be truncated although its last turn is whole.
        return opening + self._text(episode.turns[-1], truncated=False)

    def _text(self, sampled: Tokens, truncated: bool) -> str:
        # Only the end token is left out: tags such as <answer> may be special tokens too.
        tokens = sampled.tolist()
        ended = not truncated and tokens and tokens[-1] in self._special_ids
        return str(self._tokenizer.decode(tokens[:-1] if ended else tokens))

    def _trl_row(self, item: RewardInput) -> dict[str, Any]:
        columns, tokens = row_columns(item.sample), item.completion.tokens.tolist()
        prompt = columns.pop("prompt", None)
        completion: Any
        if episode := item.transcript:
            messages = copy.deepcopy(episode.messages)
            prompt, completion = messages[: episode.prompt_length], messages[episode.prompt_length :]
            columns["messages"] = copy.deepcopy(prompt)
            if self._environments:
                columns["environments"] = episode.environment
        else:
            text = self._tokenizer.decode(tokens, skip_special_tokens=True)
            completion = [{"role": "assistant", "content": text}] if isinstance(prompt, list) else text
        return columns | {"prompts": prompt, "completions": completion, "completion_ids": tokens}

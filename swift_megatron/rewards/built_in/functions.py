"""The rewards that `--reward_funcs` knows without a plugin. Their class names are their names in the logs."""

import importlib.util
import math
import re
from collections.abc import Sequence
from typing import Any

from swift_megatron.config import TrainConfig
from swift_megatron.errors import ConfigError
from swift_megatron.rewards.built_in.answers import final_answer, is_blank, is_words, same_label, same_text
from swift_megatron.rewards.built_in.math_grader import MathGrader
from swift_megatron.rewards.orm import ORM

_GRADER = MathGrader()


def _sampled_length(ids: Sequence[Any]) -> int:
    """An episode has a list of ids for each turn."""
    return sum(len(each) if isinstance(each, Sequence) else 1 for each in ids)


class MathAccuracy(ORM):
    """1 when the answer equals `solution`, else 0. A row without a solution is not scored."""

    def __init__(self, args: TrainConfig | None = None) -> None:
        super().__init__(args)
        if importlib.util.find_spec("math_verify") is None:
            raise ConfigError(
                "The accuracy and cosine rewards need math-verify, which is not installed. "
                "Run `pip install math-verify`."
            )

    def __call__(self, completions: Sequence[str], solution: Sequence[Any], **kwargs: Any) -> list[float | None]:
        return [self._value(text, gold) for text, gold in zip(completions, solution, strict=True)]

    @staticmethod
    def _value(text: str, solution: Any) -> float | None:
        missing = solution is None or (isinstance(solution, float) and math.isnan(solution))
        if missing or (isinstance(solution, list) and not solution) or is_blank(gold := final_answer(str(solution))):
            return None
        if not (answer := final_answer(text)):
            return 0.0
        if is_words(gold):
            return float(same_text(gold, answer))
        if (verdict := same_label(gold, answer)) is None:
            verdict = _GRADER.equal(gold, answer)
        return float(same_text(gold, answer) if verdict is None else verdict)


class Format(ORM):
    """1 when the whole text is `<think>...</think>`, optional whitespace and `<answer>...</answer>`."""

    def __call__(self, completions: Sequence[str], **kwargs: Any) -> list[float]:
        pattern = r"<think>(?>.*?</think>\s*<answer>).*</answer>"
        return [float(re.fullmatch(pattern, text, re.DOTALL) is not None) for text in completions]


class CosineReward(ORM):
    """Moves along half a cosine with the length, so that short right answers and long wrong ones do better."""

    def __init__(self, args: TrainConfig) -> None:
        super().__init__(args)
        self._accuracy = MathAccuracy(args)
        self._max_length = args.cosine_max_len
        self._correct = (args.cosine_min_len_value_correct, args.cosine_max_len_value_correct)
        self._wrong = (args.cosine_min_len_value_wrong, args.cosine_max_len_value_wrong)

    def __call__(
        self,
        completions: Sequence[str],
        solution: Sequence[Any],
        response_token_ids: Sequence[Sequence[Any]],
        **kwargs: Any,
    ) -> list[float | None]:
        return [
            None if correct is None else self._value(bool(correct), _sampled_length(tokens))
            for correct, tokens in zip(self._accuracy(completions, solution), response_token_ids, strict=True)
        ]

    def _value(self, correct: bool, length: int) -> float:
        shortest, longest = self._correct if correct else self._wrong
        # Past the limit the cosine would turn back and pay for ever longer answers.
        progress = min(length / self._max_length, 1.0)
        return shortest + (longest - shortest) * (1 - math.cos(math.pi * progress)) / 2


class RepetitionPenalty(ORM):
    """The largest penalty times the share of lower-cased word n-grams that are repeats."""

    def __init__(self, args: TrainConfig) -> None:
        super().__init__(args)
        self._size = args.repetition_n_grams
        self._max_penalty = args.repetition_max_penalty

    def __call__(self, completions: Sequence[str], **kwargs: Any) -> list[float]:
        return [self._value(text.lower().split()) for text in completions]

    def _value(self, words: list[str]) -> float:
        grams = [tuple(words[start : start + self._size]) for start in range(len(words) - self._size + 1)]
        repeats = len(grams) - len(set(grams))
        return self._max_penalty * repeats / len(grams) if repeats else 0.0


class SoftOverlong(ORM):
    """Falls from 0 to -1 over the last `soft_cache_length` tokens before the limit (DAPO, Yu et al., 2025)."""

    def __init__(self, args: TrainConfig) -> None:
        super().__init__(args)
        if args.soft_cache_length is None:
            raise ConfigError("SoftOverlong needs --soft_cache_length: the tokens over which it falls from 0 to -1.")
        self._ramp = args.soft_cache_length
        self._free_length = args.soft_max_length - self._ramp

    def __call__(
        self, completions: Sequence[str], response_token_ids: Sequence[Sequence[Any]], **kwargs: Any
    ) -> list[float]:
        return [min(0.0, (self._free_length - _sampled_length(tokens)) / self._ramp) for tokens in response_token_ids]


BUILT_IN: dict[str, type[ORM]] = {
    "accuracy": MathAccuracy,
    "format": Format,
    "cosine": CosineReward,
    "repetition": RepetitionPenalty,
    "soft_overlong": SoftOverlong,
}

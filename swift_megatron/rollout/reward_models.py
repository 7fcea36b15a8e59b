"""A reward model as a source of rewards."""

from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swift_megatron.data.chat.control_tokens import RESERVED, ControlTokens
from swift_megatron.data.chat.history import map_strings
from swift_megatron.data.chat.template import Template
from swift_megatron.data.formats.media import mark_of
from swift_megatron.data.formats.turns import BadRow
from swift_megatron.data.images.for_plugins import with_images_as_text
from swift_megatron.data.images.processor import ImageProcessor
from swift_megatron.data.io.readers import place_of
from swift_megatron.data.tokenize.tokens import added_ids
from swift_megatron.engine.batching.step_batch import StepBatch
from swift_megatron.engine.pipeline import Pipeline
from swift_megatron.engine.scoring import Forward, scored_at_end
from swift_megatron.errors import ModelError
from swift_megatron.models.model import ShardedModel
from swift_megatron.tasks.reward_model_files import find_reward_model
from swift_megatron.tasks.setup import Setup
from swift_megatron.types import Completion, Image, Sample, Tokens, Transcript, locate_images


class RewardModel:
    """It reads each conversation as text, through its own template and tokenizer, which need not be the policy's.

    It sees images through its own processor. One without a tower reads the text round them.
    """

    def __init__(self, name: str, setup: Setup) -> None:
        self.name, self.config = name, setup.config
        self.source, self.tokenizer = find_reward_model(name, setup)
        vision = self.source.architecture.vision
        self._processor: ImageProcessor | None = vision.processor if vision else None
        # A group's completions come one after another.
        self._describe = lru_cache(maxsize=64)(self._own_image)

    def score(
        self, model: ShardedModel, pipeline: Pipeline, prompts: Sequence[Sample], texts: Sequence[str | Transcript]
    ) -> NDArray[np.float64]:
        step_batch = StepBatch([self.sample(prompt, text)] for prompt, text in zip(prompts, texts, strict=True))
        scored = pipeline.compute_token_values(model.chunks, step_batch, "score", Forward.values).completions
        return np.array([each.token_values["score"][-1] for each in scored], dtype=np.float64)

    def sample(self, prompt: Sample, completion: str | Transcript) -> Sample:
        """The whole conversation in this model's ids, scored at its last token."""
        if isinstance(completion, Transcript):
            whole = [self._escaped(each, prompt) for each in completion.messages]
            turns = whole[: max(1, completion.prompt_length)]
        else:
            turns = prompt.columns["messages"]
            whole = [*turns, {"role": "assistant", "content": completion}]
        shown: dict[Image, Image] = {}
        if given := (*prompt.images, *(completion.images if isinstance(completion, Transcript) else ())):
            whole = with_images_as_text(whole, given, partial(self._mark, shown, prompt))[0]
            turns = whole[: len(turns)]
        if plain := not self.config.use_chat_template:
            texts = ["".join(turn["content"] for turn in chat) for chat in (turns, whole)]
            texts[1] += self.tokenizer.eos_token or ""
        else:
            texts = [self._render(chat, prompt) for chat in (turns, whole)]
        if shown or (isinstance(completion, Transcript) and RESERVED in texts[1]):
            before, after = added_ids(self.tokenizer.backend_tokenizer) if plain else ((), ())
            start, tokens = ([*before, *self._encode(text, shown.values()), *after] for text in texts)
        else:
            start, tokens = self.tokenizer(texts, add_special_tokens=plain)["input_ids"]
        # Any cut gives the same score; this one lets a group's completions share their prompt.
        cut = max(1, min(len(start), len(tokens)))
        ids = np.array(tokens, dtype=np.int32)
        located = list(locate_images(ids, list(shown.values())))
        cut = next((int(places[-1]) + 1 for _, places in located if places[0] < cut <= places[-1]), cut)
        rest = scored_at_end(Completion(ids[cut:], np.zeros(0, np.float32)))
        return Sample(prompt.row, ids[:cut], (rest,), images=tuple(dict.fromkeys(image for image, _ in located)))

    def _mark(self, shown: dict[Image, Image], prompt: Sample, image: Image) -> str:
        if self._processor is None:
            return ""
        try:
            return mark_of(shown.setdefault(image, self._describe(image)))
        except BadRow as error:
            raise ModelError(
                f"--reward_model {self.name} cannot read an image of {place_of(prompt)}: {error.reason} "
                f"({error.detail}). Change the image, or give another reward model."
            ) from None

    def _own_image(self, image: Image) -> Image:
        assert self._processor
        return self._processor.describe(image.source)

    def _encode(self, escaped: str, images: Iterable[Image]) -> Tokens:
        if self._processor is None:
            return self._controls.encode(escaped)
        placeholder = self._processor.family.placeholder
        escaped = escaped.replace(placeholder, self._controls.escape(placeholder))
        return self._processor.encode(escaped, images, self._controls.encode)

    @cached_property
    def _template(self) -> Template:
        return Template(self.tokenizer, self.tokenizer.get_chat_template())

    @cached_property
    def _controls(self) -> ControlTokens:
        return ControlTokens(self.tokenizer, str(self.tokenizer.chat_template or ""))

    def _escaped(self, message: dict[str, Any], prompt: Sample) -> dict[str, Any]:
        """Or an observation could end its own message, and forge an answer for this model to score."""
        is_trusted = message.get("role") == "assistant" or message in prompt.columns.get("messages", ())
        return message if is_trusted else map_strings(self._controls.escape, message)

    def _render(self, messages: list[dict[str, Any]], prompt: Sample) -> str:
        try:
            if not self.source.cannot_see:
                return self._template.render(messages)
            return self.tokenizer.apply_chat_template(messages, tokenize=False)
        except Exception as error:  # A template is a program: it raises whatever its expressions raise.
            cause = error.detail if isinstance(error, BadRow) else error
            raise ModelError(
                f"The chat template of --reward_model {self.name} refuses {place_of(prompt)}: {cause}. "
                "Change the row's turns, or give another reward model."
            ) from None

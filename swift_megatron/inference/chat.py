"""One rank's part in `megatron infer`."""

import dataclasses
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from swift_megatron.data.chat.dialogue import Dialogues
from swift_megatron.errors import ConfigError, DataError, RunError
from swift_megatron.inference.chat_flags import ChatCommand, ChatFlags
from swift_megatron.inference.conversation import IMAGE_TAG, Conversation, Question
from swift_megatron.inference.loading import joined_ranks, load_frozen, prepare
from swift_megatron.inference.screen import Screen
from swift_megatron.models.files.description import GENERATION_CONFIG
from swift_megatron.reporting.jsonl import append_records
from swift_megatron.rollout.engines.interface import SamplingParams
from swift_megatron.rollout.sampling_params import sampling_params
from swift_megatron.tasks.setup import Setup
from swift_megatron.types import TurnRequest
from swift_megatron.utils.system import DISK_REMEDY, os_errors_as

if TYPE_CHECKING:
    from swift_megatron.inference.replies import Replies

# The words are those of `swift infer`.
_INSTRUCTIONS = """\
Type a message. `clear` forgets the conversation, `reset-system` also asks for a new system prompt, and `multi-line`
takes messages that end with # (until `single-line`). Ctrl-C stops a reply; `exit` or Ctrl-D leaves."""


def run_chat(command: ChatCommand, screen: Screen | None) -> None:
    """Only rank 0 has a `screen`."""
    setup = prepare(command.config)
    conversation = _conversation(setup, command.chat)
    params, notes = _sampling(setup, command.chat, conversation.context)
    if screen:
        command.check_result_path()
    with joined_ranks(setup) as topology:
        from swift_megatron.inference.replies import Replies

        model, warnings = load_frozen(setup, topology)
        replies = Replies(model, setup.config, params)
        if screen is None:
            replies.follow()
            return
        for note in (*command.notes, *notes, *setup.data.report.warnings, *warnings):
            screen.note(f"Note: {note}")
        _Chat(setup, command.chat, params, conversation, replies, screen).run()
        replies.close()


def _conversation(setup: Setup, flags: ChatFlags) -> Conversation:
    config, architecture = setup.config, setup.source.architecture
    processor, tokenizer = architecture.vision.processor if architecture.vision else None, setup.tokenizer
    # Older folders keep the template for images apart. An adapter's tokenizer has the one that it was trained with.
    is_own = processor and Path(tokenizer.name_or_path) == processor.folder and not config.chat_template
    if processor and processor.chat_template and is_own:
        tokenizer.chat_template = tokenizer.untrained_chat_template = processor.chat_template
    if config.use_chat_template and not setup.tokenizer.chat_template:
        raise ConfigError(
            f"{setup.source.name} has no chat template. Give one with --chat_template, or pass --use_chat_template "
            "false to have it continue plain text."
        )
    context = flags.max_length or min(filter(None, (architecture.max_positions, architecture.length_limit)))
    architecture.check_length(context, f"--max_length {context} allows", sampled=True)
    dialogues = Dialogues(config, setup.tokenizer)
    # The conversation's own can be changed.
    system, dialogues.system = dialogues.system, None
    return Conversation(dialogues, system, context, flags.max_new_tokens)


def _sampling(setup: Setup, flags: ChatFlags, context: int) -> tuple[SamplingParams, list[str]]:
    """As in transformers, a model is greedy unless its generation config says `do_sample`."""
    own = setup.source.description.json(GENERATION_CONFIG)
    defaults = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
    settings = {name: own[name] for name in defaults if own.get(name) is not None}
    if not own.get("do_sample"):
        settings["temperature"] = 0.0
    given = flags.model_dump(include=set(defaults), exclude_none=True)
    try:
        settings = ChatFlags(**defaults | settings | given).model_dump(include=set(defaults))
    except ValueError:
        raise ConfigError(
            f"The {GENERATION_CONFIG} of {setup.source.name} has settings that cannot be sampled with: {settings}. "
            "Give your own as flags."
        ) from None
    params = dataclasses.replace(sampling_params(setup), max_tokens=flags.max_new_tokens or context, **settings)
    if params.temperature:
        return params, ["Sampling with " + " ".join(f"--{name} {value:g}" for name, value in settings.items())]
    idle = [name for name in ("top_k", "top_p") if name in given]
    return params, [f"--{name}: no effect: replies are greedy without a --temperature above 0." for name in idle]


class _Chat:
    """Rank 0's loop."""

    def __init__(
        self,
        setup: Setup,
        flags: ChatFlags,
        params: SamplingParams,
        conversation: Conversation,
        replies: "Replies",
        screen: Screen,
    ) -> None:
        self._setup, self._flags, self._params = setup, flags, params
        self._conversation, self._replies, self._screen = conversation, replies, screen
        self._typed, self._multi_line, self._first_system = screen.is_typed(), False, conversation.system

    def run(self) -> None:
        if self._typed:
            sees = self._setup.source.architecture.vision
            self._screen.note(_INSTRUCTIONS + f" {IMAGE_TAG} in a message asks for a file." * bool(sees))
        for number, text in enumerate(self._messages()):
            try:
                question = self._conversation.ask(text, self._read_images(text))
            except DataError as error:
                # In a pipe, the later replies would no longer line up with their messages.
                if not self._typed:
                    raise DataError(f"Message {number + 1}: {error}") from None
                self._screen.note(str(error))
            else:
                self._reply(question, number)

    def _messages(self) -> Iterator[str]:
        """Carries out the commands between them."""
        conversation = self._conversation
        while (text := self._read("")) is not None and (word := text.strip().lower()) not in ("exit", "quit"):
            if word == "clear":
                conversation.reset(conversation.system)
            elif word == "reset-system":
                if (system := self._read("[system]")) is None:
                    return
                conversation.reset(self._first_system if system.strip() == "default-system" else system)
            elif word in ("multi-line", "single-line"):
                self._multi_line = word == "multi-line"
            elif word:
                yield text

    def _read(self, mark: str) -> str | None:
        if not self._multi_line:
            return self._screen.read(f"<<<{mark} ")
        lines: list[str] = []
        while (line := self._screen.read("" if lines else f"<<<{mark}[end with #] ")) is not None:
            lines.append(line.removesuffix("#"))
            if line.endswith("#"):
                break
        return "\n".join(lines) if lines else None

    def _read_images(self, text: str) -> list[Path]:
        """A line for each tag. To a model without a tower, the tag is text."""
        count = text.count(IMAGE_TAG) if self._setup.source.architecture.vision else 0
        paths = [(self._screen.read("<<<[path of the image] ") or "").strip() for _ in range(count)]
        return [Path(os.path.expanduser(path)) for path in paths]

    def _reply(self, question: Question, number: int) -> None:
        screen, context = self._screen, self._conversation.context
        if question.forgotten:
            screen.note(f"Note: {question.forgotten} early exchange(s) are forgotten, to fit {context:,} tokens.")
        seed = int(np.random.SeedSequence([self._setup.config.seed, number]).generate_state(1)[0])
        text = _GrowingText(self._setup.tokenizer, self._params.eos_ids, question.prompt.opening)
        output, stopped = self._replies.sample(
            TurnRequest(0, 0, question.prompt.tokens, question.room, seed, images=question.prompt.images),
            lambda tokens: screen.write(text.added(tokens) if self._flags.stream else ""),
        )
        screen.write(text.added(output.tokens.tolist(), last=True) + "\n" * (1 + self._typed))
        if stopped and not len(output.tokens):
            return
        if output.truncated and not stopped:
            by_flag = question.room == self._flags.max_new_tokens
            limit = f"--max_new_tokens {question.room}" if by_flag else f"the context of {context:,} tokens"
            screen.note(f"Note: the reply was cut off by {limit}.")
        reply = self._conversation.answer(question, output)
        if path := self._flags.result_path:
            reason = "abort" if stopped else "length" if output.truncated else "stop"
            messages = json.loads(json.dumps(self._conversation.messages, default=os.fspath))
            record = {"response": reply, "finish_reason": reason, "messages": messages}
            with os_errors_as(RunError, f"Could not write --result_path {path}", DISK_REMEDY):
                append_records(Path(path).expanduser(), [record])


class _GrowingText:
    """A reply's text in pieces, from its `opening` on and without its end token."""

    def __init__(self, tokenizer: Any, end_ids: Sequence[int], opening: str) -> None:
        self._decode, self._opening = tokenizer.backend_tokenizer.decode, opening
        # An end token that is not special is a stop word, which a reply keeps.
        tokens = tokenizer.added_tokens_decoder
        self._end_ids = {each for each in end_ids if each in tokens and tokens[each].special} | {tokenizer.eos_token_id}
        self._start = self._shown = 0

    def added(self, tokens: Sequence[int], *, last: bool = False) -> str:
        tokens = tokens[:-1] if tokens and tokens[-1] in self._end_ids else tokens
        # A token's text depends on the one before it, so the previous piece is decoded along.
        before, now = (
            self._decode(list(tokens[self._start : stop]), skip_special_tokens=False) for stop in (self._shown, None)
        )
        # The next token may finish a character.
        if not last and (len(now) <= len(before) or now.endswith("\ufffd")):
            return ""
        self._start, self._shown = self._shown, len(tokens)
        opening, self._opening = self._opening, ""
        return opening + now[len(before) :]

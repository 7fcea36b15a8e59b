"""The command line of `megatron infer`. Imports no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field

from swift_megatron.config import TrainConfig
from swift_megatron.config.command_line.arguments import Arguments
from swift_megatron.config.fields import FlagGroup, flag
from swift_megatron.errors import ConfigError, ModelError
from swift_megatron.inference.flags import (
    MODEL_SECTIONS,
    CommandFlags,
    find_trained,
    resolve,
    take_group,
    training_flags,
    with_inherited,
)
from swift_megatron.utils.system import DISK_REMEDY, os_errors_as

_OWN = "Unset means the model's generation_config.json."


class ChatFlags(FlagGroup):
    title = "Chat"

    temperature: float | None = flag(None, f"Divides the logits; 0 is greedy. {_OWN}", ge=0)
    top_p: float | None = flag(None, f"Sample from the likeliest tokens that hold this much. {_OWN}", gt=0, le=1)
    top_k: int | None = flag(None, f"Sample from this many tokens; -1 or 0 means all. {_OWN}", ge=-1)
    repetition_penalty: float | None = flag(None, f"Above 1, makes tokens already seen less likely. {_OWN}", gt=0)
    max_new_tokens: int | None = flag(None, "Most tokens in a reply; unset means what the context has left.", ge=1)
    max_length: int | None = flag(None, "Most tokens in the conversation; unset means the model's limit.", ge=2)
    stop_words: list[Annotated[str, Field(min_length=1)]] = flag([], "Texts that end a reply, which keeps them.")
    stream: bool = flag(True, "Show a reply while it is being written.")
    result_path: str | None = flag(None, "A JSON Lines file to which each reply is added, with its conversation.")


_EVALUATE = "`megatron eval` runs a model on a dataset"
_SERVE = "It samples from Megatron's own model. For vLLM, run `vllm serve` and `vllm chat`"
CHAT_FLAGS = CommandFlags(
    "infer",
    {ChatFlags.title: ChatFlags.model_fields | training_flags("seed max_pixels"), **MODEL_SECTIONS},
    without_effect={
        "infer_backend": "Megatron's own model samples",
        "merge_lora": "an adapter runs beside its base model; `megatron export` merges the two",
        "max_batch_size": "there is one conversation",
    },
    advice={
        **dict.fromkeys(("*dataset*", "load_data_args", "reward_*", "metric"), _EVALUATE),
        **dict.fromkeys(("use_vllm", "vllm_*"), _SERVE),
        "num_beams": "There is no beam search; --temperature 0 is greedy",
        "do_sample": "Use --temperature, where 0 is greedy",
        "output_dir": "--result_path saves the replies",
    },
    spellings={"max_completion_length": "max_new_tokens"},
)


@dataclass(frozen=True)
class ChatCommand:
    config: TrainConfig
    chat: ChatFlags
    notes: list[str]

    @classmethod
    def parse(cls, arguments: Arguments) -> "ChatCommand":
        flags, notes = CHAT_FLAGS.checked(arguments)
        chat = take_group(ChatFlags, flags)
        trained = find_trained(flags)
        if trained.scorer:
            raise ModelError(
                f"{trained.name} is a reward model or a classifier, which writes no text. `megatron eval` scores it."
            )
        # A chat's stop words are its own, whichever tasks take them.
        stop_words = trained.flags.pop("stop_words", [])
        flags, inherited = with_inherited(flags, trained, "sft")
        parsed = resolve("sft", flags)
        stop_words = chat.stop_words if "stop_words" in chat.model_fields_set else stop_words
        config = parsed.config.model_copy(update={"stop_words": stop_words})
        return cls(config, chat, [*inherited, *notes, *parsed.flag_notes])

    def check_result_path(self) -> None:
        if self.chat.result_path is not None:
            path = Path(self.chat.result_path).expanduser()
            with os_errors_as(ConfigError, f"--result_path {path} cannot be written", DISK_REMEDY):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.open("ab").close()

"""Flags for reading and tokenising datasets."""

from typing import Annotated, Literal

from pydantic import Field

from swift_megatron.config.fields import FlagGroup, also_in_generation, derived, flag
from swift_megatron.config.tasks import ONLINE, task_spec


class DataFlags(FlagGroup):
    title = "Data"

    dataset: list[str] = flag([], "Training files, folders or hub ids, each as name[:subset][#rows].")
    val_dataset: list[str] = flag([], "Validation data, written the same way.")
    split_dataset_ratio: float = flag(0.0, "Share of --dataset held out when there is no --val_dataset.", ge=0, lt=1)
    interleave_prob: list[Annotated[float, Field(ge=0)]] = flag(
        [], "Mix the datasets: a weight for each --dataset, which sets its share of the training rows."
    )
    stopping_strategy: Literal["first_exhausted", "all_exhausted", "all_exhausted_without_replacement"] = flag(
        "first_exhausted",
        "A mix's epoch ends when the first dataset runs out, or when the last does, while the others are repeated "
        "or (without replacement) wait.",
    )
    columns: dict[str, str] = flag({}, "Renames columns, from the file's name to ours.")
    max_length: int | None = flag(None, "Most tokens in a row; unset means the model's limit.", ge=2)
    truncation_strategy: Literal["delete", "left", "right", "split"] = derived(
        lambda c: "left" if task_spec(c["task"]).online else "delete",
        "delete; left for grpo, ppo and gkd",
        "What happens to a longer row: dropped, cut on one side, or (pt only) split into several.",
    )
    packing: bool = flag(False, "Pack rows up to --packing_length; batch sizes then count packs.")
    packing_length: int | None = derived(lambda c: c["max_length"], "--max_length", "Most tokens in a pack.", ge=2)
    use_chat_template: bool = flag(True, "Render rows with the chat template; false joins the strings and adds EOS.")
    chat_template: str | None = flag(
        None, "Chat template to train with and save in place of the model's: a Jinja file, or a model that has one."
    )
    response_prefix: str | None = flag(
        None,
        "Text with which the generation prompt opens each completion, in place of the template's own, such as <think>.",
    )
    split_answers: bool | None = flag(
        None,
        "Train an earlier assistant turn on its own branch of a prefix tree where the template rewrites it later. "
        "Unset: if its prompt or end token changes; true: also if it loses its reasoning; false: never.",
        tasks=("sft",),
    )
    stop_words: list[Annotated[str, Field(min_length=1)]] = also_in_generation(
        flag([], "Texts that end a completion, besides the end tokens. The completion keeps them.", tasks=ONLINE)
    )
    system: str | None = flag(None, "System prompt for rows that have none, or a .txt file that holds it.")
    loss_scale: str = derived(
        lambda c: task_spec(c["task"]).default_loss_scale,
        "default for sft and multi-turn episodes; all for pt; else last_round",
        "Tokens to train: default (every assistant turn), last_round or all. Add +ignore_empty_think to skip "
        "empty thinking, +hermes or +react to double the weight of tool calls, and +trailing_newline to train the "
        "template's newline after the last end token, as TRL does.",
    )
    enable_thinking: bool | None = flag(None, "The chat template's reasoning switch; unset leaves it alone.")
    preserve_thinking: bool | None = flag(
        None, "The chat template's switch that keeps the reasoning of earlier turns; unset leaves it alone."
    )
    model_name: list[str] = flag([], "Fills {{NAME}} in the rows: one name, or a Chinese and an English one.")
    model_author: list[str] = flag([], "Fills {{AUTHOR}} in the rows, in the same way.")
    max_pixels: int | None = flag(
        None, "Most pixels at which the tower sees an image; a larger one is scaled down, or has fewer tiles.", ge=1
    )
    model_kwargs: dict[str, int | float | str] = flag(
        {}, "ms-swift's environment variables for images, such as max_pixels, in place of the environment's values."
    )
    fetch_image_urls: bool = flag(False, "Download the images that rows give as http or https URLs.")
    data_seed: int = flag(42, "Seed for sampling, splitting and shuffling rows.", ge=0, lt=2**32)
    dataset_shuffle: bool = flag(True, "Shuffle the rows; false keeps the files' order throughout.")
    train_dataloader_shuffle: bool = flag(True, "Serve the rows in a new order every epoch.")
    streaming: bool = flag(False, "Read and tokenise rows as they are needed; needs --train_iters.")
    strict: bool = flag(False, "Stop at the first bad row instead of dropping it.")
    dataset_num_proc: int = flag(1, "Processes that tokenise.", ge=1)
    load_from_cache_file: bool = flag(False, "Reuse the tokenised rows of an earlier run.")

    @property
    def template_switches(self) -> dict[str, bool]:
        """The flags that are given to the chat template."""
        switches = {"enable_thinking": self.enable_thinking, "preserve_thinking": self.preserve_thinking}
        return {name: value for name, value in switches.items() if value is not None}

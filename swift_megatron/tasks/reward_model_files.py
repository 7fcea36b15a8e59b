"""Finds and checks a `--reward_model`, without Megatron, for a run and for `megatron check` alike."""

from typing import Any

from swift_megatron.data.images.processor import load_image_processor
from swift_megatron.data.tokenize.tokenizer import load_tokenizer
from swift_megatron.errors import ModelError
from swift_megatron.models.source import ModelSource
from swift_megatron.tasks.setup import Setup
from swift_megatron.tasks.towers import with_tower


def find_reward_source(name: str, setup: Setup) -> ModelSource:
    source = setup.companion(name, "--reward_model", reads_policy_tokens=False)
    if source.architecture.head != "scalar" or source.architecture.num_labels != 1:
        raise ModelError(
            f"--reward_model {name} has no scalar head. Give a sequence-classification model with one label, "
            "such as the output of --rlhf_type rm."
        )
    return source


def find_reward_model(name: str, setup: Setup) -> tuple[ModelSource, Any]:
    """The model, and its own tokenizer. In a run with images it has its tower, if it can see."""
    source = find_reward_source(name, setup)
    tokenizer = load_tokenizer(setup.config.replace(new_special_tokens=[]), source.folder)
    if setup.config.use_chat_template and not tokenizer.chat_template:
        raise ModelError(f"--reward_model {name} has no chat template. Add one, or use --use_chat_template false.")
    if setup.source.architecture.vision and not source.cannot_see:
        processor = load_image_processor(setup.config, tokenizer, source.folder)
        source = with_tower(source, "--reward_model", processor, has_images=setup.data.has_images, may_get_images=True)
    return source, tokenizer

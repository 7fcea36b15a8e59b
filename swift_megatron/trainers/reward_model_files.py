"""Finds and checks a `--reward_model`, without Megatron, for a run and for `megatron check` alike."""

from typing import Any

from swift_megatron.data.tokenizer import load_tokenizer
from swift_megatron.errors import ModelError
from swift_megatron.models.recipe import Recipe
from swift_megatron.trainers.setup import Setup


def find_reward_model(name: str, setup: Setup) -> tuple[Recipe, Any]:
    """The model, and its own tokenizer."""
    recipe = setup.companion(name, "--reward_model", reads_policy_tokens=False)
    if recipe.architecture.head != "scalar":
        raise ModelError(
            f"--reward_model {name} has no scalar head. Give a sequence-classification model with one label, "
            "such as the output of --rlhf_type rm."
        )
    tokenizer = load_tokenizer(setup.config.replace(new_special_tokens=[]), recipe.folder)
    if setup.config.use_chat_template and not tokenizer.chat_template:
        raise ModelError(f"--reward_model {name} has no chat template. Add one, or use --use_chat_template false.")
    return recipe, tokenizer

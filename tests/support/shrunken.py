"""A small random model of any type that transformers has, saved with the tests' tokenizer."""

from swift_megatron.models.shrunken import random_model, shrunken_config
from swift_megatron.verify.type_configs import default_config
from tests.support.tokenizer import tiny_tokenizer


def save_shrunken(folder, model_type, **keys):
    config = shrunken_config(default_config(model_type))
    config.get_text_config().update(keys)
    random_model(config).save_pretrained(folder / model_type)
    tiny_tokenizer().save_pretrained(folder / model_type)
    return folder / model_type

"""Small random vision-language models, rows with drawn images, and transformers as the oracle."""

import importlib
import pkgutil
import random
import re
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from swift_megatron.types import locate_images, with_placeholders
from tests.support.models import make_rows, write_rows
from tests.support.tokenizer import tiny_tokenizer

FAMILIES = [each.name for each in pkgutil.iter_modules([str(Path(__file__).with_name("families"))])]
_TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\n' }}"
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}{% for part in message['content'] %}"
    "{% if part['type'] == 'image' %}IMAGE{% else %}{{ part['text'] }}{% endif %}{% endfor %}{% endif %}"
    "{{ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_SIZES = [(40, 40), (64, 28), (30, 70)]


def vision_tokenizer(image_text, special_tokens):
    """ChatML, whose template writes `image_text` for an image part."""
    tokenizer = tiny_tokenizer(_TEMPLATE.replace("IMAGE", image_text))
    tokenizer.add_tokens(special_tokens, special_tokens=True)
    return tokenizer


def _family(name):
    return importlib.import_module(f"tests.vision.families.{name}")


@torch.no_grad()
def tiny_vision_model(folder, family="idefics3", seed=0, **options):
    """A checkpoint with its processor and template. `options` go into the text model's config."""
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(seed)
    model = AutoModelForImageTextToText.from_config(_family(family).save(folder, **options))
    for name, parameter in model.named_parameters():
        if name.endswith(("A_log", "dt_bias")):
            parameter.uniform_(-2.0, 0.0)
        elif parameter.dim() > 1:
            parameter.normal_(std=0.1)
        else:
            # Norms of all ones and biases of all zeros would hide a mixed-up tensor.
            parameter.add_(0.1 * torch.randn_like(parameter))
    getattr(_family(family), "adjust", lambda model: None)(model)
    model.save_pretrained(folder)
    return folder


def draw_image(folder, seed, size=None):
    """The path of a picture of noise. Without a `size`, the seed chooses a square, a wide or a tall one."""
    width, height = size or _SIZES[seed % len(_SIZES)]
    blocks = np.random.RandomState(seed).randint(0, 256, (5, 5, 3), np.uint8)
    path = folder / f"picture-{seed}-{width}x{height}.png"
    Image.fromarray(blocks).resize((width, height), Image.Resampling.BICUBIC).save(path)
    return str(path)


def image_rows(folder, task, counts=(1, 0, 2, 1), rows=24):
    """A dataset of `make_rows`, whose rows have these numbers of images in turn. Some images come again."""
    made, rng = make_rows(task, rows), random.Random(0)
    for index, row in enumerate(made):
        if count := counts[index % len(counts)]:
            turn = row["prompt"][0]
            turn["content"] = turn["content"][:1] + "<image>a" * count + turn["content"][1:]
            row["images"] = [draw_image(folder, rng.randrange(7)) for _ in range(count)]
    return write_rows(folder / f"{task}-{'-'.join(map(str, counts))}.jsonl", made)


class Oracle:
    """transformers' model and image processor, on one sequence at a time."""

    def __init__(self, folder, family="idefics3"):
        self.model = AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager"
        )
        self.processor = AutoImageProcessor.from_pretrained(folder, backend="pil")
        self._extra_inputs = getattr(_family(family), "extra_inputs", lambda config, ids: {})

    def inputs(self, tokens, images):
        """For a whole sequence of our ids, whose `images` have paths as their sources."""
        config = self.model.config
        ids = torch.from_numpy(with_placeholders(tokens, config.image_token_id)).long()[None]
        pictures = [Image.open(image.source).convert("RGB") for image, _ in locate_images(tokens, images)]
        pixels = dict(self.processor(images=[pictures], return_tensors="pt")) if pictures else {}
        for unread in ("rows", "cols", "num_crops", "num_soft_tokens_per_image"):
            pixels.pop(unread, None)
        return {"input_ids": ids} | pixels | self._extra_inputs(config, ids)

    def logprobs(self, sample, completion):
        """Of the scored tokens."""
        inputs = self.inputs(np.concatenate([sample.prompt, completion.tokens]), sample.images)
        logits = self.model(**inputs, use_cache=False).logits[0, len(sample.prompt) - 1 : -1]
        targets = inputs["input_ids"][0, len(sample.prompt) :, None]
        return logits.double().log_softmax(-1).gather(1, targets)[:, 0][torch.from_numpy(completion.weights != 0)]

    def sft_loss(self, samples):
        return -torch.cat([self.logprobs(each, each.completions[0]) for each in samples]).mean()

    def gradients(self):
        """Under our names, which leave out what holds the text model. An unused tensor's are zeros.

        An audio tower is never built.
        """
        return {
            re.sub(r"(?<=model\.)(language|text)_model\.", "", name).replace(".default.", "."): (
                torch.zeros_like(each) if each.grad is None else each.grad
            )
            for name, each in self.model.named_parameters()
            if each.requires_grad and "audio" not in name
        }

    def assert_gives(self, samples, logprobs):
        with torch.no_grad():
            own = torch.cat([self.logprobs(sample, each) for sample in samples for each in sample.completions])
        np.testing.assert_allclose(logprobs, own, atol=1e-4)

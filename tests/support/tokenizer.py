"""A small byte-level tokenizer with a ChatML template, built without any download."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
# Role names become single tokens, which keeps test sequences short; "hel" + "lo" merges across a boundary.
WORDS = ("user", "assistant", "system", "hello")


def tiny_tokenizer(chat_template=CHATML, size=0):
    """Pieces that no text produces fill it up to `size` ids."""
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    pieces = specials + sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [(word[:end], word[end]) for word in WORDS for end in range(1, len(word))]
    pieces += [left + right for left, right in merges]
    pieces += [f"<{index}>" for index in range(len(pieces), size)]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(specials)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|im_end|>", chat_template=chat_template
    )

"""Rows, and chat templates in the manner of three model families."""

import itertools

from tokenizers import processors

from swift_megatron.types import Completion, Sample
from tests.support.tokenizer import tiny_tokenizer

# Writes its own BOS, trims every turn and prints the date.
LLAMA_LIKE = (
    "{{ bos_token }}{% if messages[0].role == 'system' %}[{{ strftime_now('%Y') }}]{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n\n' + m.content | trim + '<|im_end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n\n' }}{% endif %}"
)
# Keeps reasoning only in the last turn, knows tools, and puts replies that follow each other in one user turn.
QWEN_LIKE = (
    "{% if tools %}{{ '<|im_start|>system\n' + tools | tojson + '<|im_end|>\n' }}{% endif %}"
    "{% for m in messages %}"
    "{% if m.role == 'tool' %}"
    "{% if loop.previtem.role != 'tool' %}{{ '<|im_start|>user' }}{% endif %}{{ '\n<reply>' + m.content + '</reply>' }}"
    "{% if loop.last or loop.nextitem.role != 'tool' %}{{ '<|im_end|>\n' }}{% endif %}"
    "{% else %}{{ '<|im_start|>' + m.role + '\n' }}"
    "{% if m.role != 'assistant' %}{{ m.content }}"
    "{% elif not loop.last %}{{ m.content.split('</think>')[-1] }}"
    "{% elif '</think>' in m.content %}{{ m.content }}"
    "{% else %}{{ '<think></think>' + m.content }}{% endif %}"
    "{% for call in m.tool_calls or [] %}{{ '<tool_call>' + call.function | tojson + '</tool_call>' }}{% endfor %}"
    "{{ '<|im_end|>\n' }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}"
    "{% if enable_thinking is false %}{{ '<think></think>' }}{% endif %}{% endif %}"
)
# Has no generation prompt, moves the system prompt to the last user turn, and refuses other roles.
MISTRAL_LIKE = (
    "{% set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}"
    "{% set turns = messages[1:] if system else messages %}{{ bos_token }}"
    "{% for m in turns %}"
    "{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('Roles must alternate') }}"
    "{% elif m.role == 'user' %}{{ '[INST] ' + (system if loop.revindex <= 2 else '') + m.content + '[/INST]' }}"
    "{% else %}{{ ' ' + m.content + eos_token }}{% endif %}"
    "{% endfor %}"
)


def tokenizer_with_bos(template):
    tokenizer = tiny_tokenizer(template)
    tokenizer.bos_token = "<|endoftext|>"
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    return tokenizer


def system(content):
    return {"role": "system", "content": content}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **keys):
    return {"role": "assistant", "content": content, **keys}


def numbered(count):
    return [{"query": f"q{index}", "response": "a" * (1 + index % 7)} for index in range(count)]


def separate(samples):
    """Each sequence of each prefix tree as a sample whose prompt ends at its first trained token."""
    for sample in samples:
        if not any(each.forks for each in sample.completions):
            yield sample
            continue
        (tree,) = sample.completions
        for sequence, part in tree.sequences(sample.prompt):
            weights = tree.weights[part][(tree.weights[part] != 0).argmax() :]
            yield Sample(sample.row, sequence[: -len(weights)], (Completion(sequence[-len(weights) :], weights),))


def ids(sample, side=0):
    return sample.prompt.tolist() + sample.completions[side].tokens.tolist()


def weighted(tokenizer, sample, side=0):
    """(text, weight) for each trained stretch of a continuation."""
    answer = sample.completions[side]
    runs = itertools.groupby(zip(answer.tokens.tolist(), answer.weights.tolist(), strict=True), lambda pair: pair[1])
    return [(tokenizer.decode([token for token, _ in run]), weight) for weight, run in runs if weight]


def trained(tokenizer, sample, side=0):
    return [text for text, _ in weighted(tokenizer, sample, side)]


def summary(data):
    return "\n".join(data.report.summary_lines())


def query_numbers(tokenizer, samples):
    """The index of each of the `numbered` rows."""
    return [int(tokenizer.decode(sample.prompt).split("\nq")[1].split("<")[0]) for sample in samples]

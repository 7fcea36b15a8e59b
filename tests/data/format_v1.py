"""Data that format 1 read or tokenised wrongly, with the digests that its checkpoints hold for it."""

import hashlib
import itertools
import json

from swift_megatron.data.cache.store import to_record
from swift_megatron.data.v1.encoder import EncoderV1
from tests.data.conftest import make_config
from tests.data.support import LLAMA_LIKE, MISTRAL_LIKE, QWEN_LIKE, assistant, system, tokenizer_with_bos, user
from tests.support.tokenizer import CHATML

STRIPS_REASONING = CHATML.replace("message['content']", "message['content'].split('</think>')[-1]")
OPENS_REASONING = STRIPS_REASONING.replace("assistant\n'", "assistant\n<think>\n'")
ROUNDS = [system("s"), user("q"), assistant("<think>\nr\n</think>\n\na"), user("p"), assistant("b")]
CALL = {"role": "tool_call", "content": json.dumps({"name": "add", "arguments": json.dumps('{"a": 1}')})}
PREFILLED = {"prompt": [user("q"), assistant("a")], "completion": [assistant(" b")]}
TABLE = 'question,answer\nq,"a\nquestion,answer,label\nx,y,1\nb"\np,b\n'


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


# Name: the template, the kind of sample, the file's name and text, and flags.
CASES = {
    "reasoning": (OPENS_REASONING, "completion", "rows.jsonl", lines({"messages": ROUNDS[:3]}), {}),
    "streamed": (OPENS_REASONING, "completion", "rows.jsonl", lines({"messages": ROUNDS[:3]}), {"streaming": True}),
    "opening": (OPENS_REASONING, "prompt", "rows.jsonl", lines({"messages": ROUNDS[:3]}), {}),
    "history": (
        MISTRAL_LIKE,
        "completion",
        "rows.jsonl",
        lines(*[{"messages": ROUNDS}] * 3),
        {"split_dataset_ratio": 0.4},
    ),
    "mask": (
        LLAMA_LIKE,
        "completion",
        "rows.jsonl",
        lines({"messages": [user("q"), assistant("a", train=0), *ROUNDS[3:]]}),
        {},
    ),
    "arguments": (QWEN_LIKE, "completion", "rows.jsonl", lines({"messages": [user("q"), CALL]}), {}),
    "prefill": (CHATML, "labelled", "rows.jsonl", lines(PREFILLED | {"label": 1}), {}),
    "word": (CHATML, "pair", "rows.jsonl", lines({"chosen": "q a birch", "rejected": "q a bike"}), {}),
    "table": (CHATML, "completion", "rows.csv", TABLE, {}),
}
# Printed by the release that wrote format 1.
DIGESTS = {
    "reasoning": "5938a4fd6d3f1d8948fce8313e3a6cfc3d0f87de1a59ff30beca6ff432add661",
    "streamed": "0dd2f54e07fc85aa6c11519ba9c1d72ca46ac15958d6992dd56956f82435f96a",
    "opening": "1f9e870bf0f9e0344f7165236c164c9b951e7627979b3b744decafc7079fda84",
    "history": "244e7a49706b50818beb0306d263d6e6b8bcf2cb8cf0e4549c83d8fb17cac81f",
    "mask": "230eb6eb72af22ac0274b17415181674ca2cded5ab44f9cfee214c8dfb4b3f38",
    "arguments": "3bd9ede5f83f5997cc9b66e381cff10132c0bb6cf20bf944df0da907e3ee8bab",
    "prefill": "6b19513c4c0733d7890607d21297f9283b42d15aa90c2680ac4ce744fd1b54b0",
    "word": "20c6707935384a6c3feb6b8325af09f97c3810cc7a13ecb1fbe709c2b1c9b3c3",
    "table": "aa0034742e1ad56c7b4819d17bc6e30666dffa46ef28db69dc0f29f145a980fb",
}


def digest_of_many_rows():
    """Each way to give a prompt with each way to give its completions, for each kind of sample."""
    call, reply = {"role": "tool_call", "content": {"name": "add", "args": {"a": 1}}}, {"role": "tool", "content": 2}
    prompts = [
        {},
        {"prompt": "q "},
        {"prompt": ROUNDS[:3]},
        {"messages": ROUNDS},
        {"query": "q", "history": [["a", "b"]]},
    ]
    prompts += [{"prompt": ROUNDS[1:2], "tools": [{"name": "add", "parameters": '{"a": 1}'}]}]
    sides = [
        "a",
        "a b",
        "<think></think> b",
        [assistant("a", weight=2)],
        [assistant("a", loss=False)],
        ROUNDS,
        ROUNDS[:3],
    ]
    sides += [
        [assistant("a"), call, reply, assistant("b")],
        [reply, assistant("c")],
        [{"role": "ipython", "content": "x"}],
    ]
    endings = [{}, {"text": "a"}, *({"completion": side, "label": 1} for side in sides)]
    endings += [{"chosen": chosen, "rejected": rejected} for chosen, rejected in itertools.pairwise(sides)]
    digest, tokenizer = hashlib.sha256(), tokenizer_with_bos(LLAMA_LIKE)
    for kind, templated in itertools.product(("text", "completion", "pair", "labelled", "prompt"), (True, False)):
        flags = {} if kind == "prompt" else {"loss_scale": "default+ignore_empty_think"}
        encoder = EncoderV1(make_config(kind, use_chat_template=templated, **flags), tokenizer, kind, 60)
        for prompt, ending in itertools.product(prompts, endings):
            outcome = encoder.encode(prompt | ending)
            digest.update(b"".join(map(to_record, outcome.samples)) + bytes([outcome.bad]))
    return digest.hexdigest()

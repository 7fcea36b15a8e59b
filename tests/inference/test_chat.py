"""`megatron infer` on real ranks, against transformers' `generate`."""

import functools
import io
import json
import shutil
import sys
import time

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoModelForCausalLM, AutoTokenizer

from swift_megatron.cli.command import read_flags
from swift_megatron.config import TrainConfig
from swift_megatron.data.chat.dialogue import Dialogues
from swift_megatron.errors import DataError, printable
from swift_megatron.inference.chat_flags import ChatCommand
from swift_megatron.inference.conversation import Conversation
from swift_megatron.types import CompletionOutput
from tests.inference.support import files_of, train
from tests.support.models import save_tiny_model
from tests.support.ranks import run_ranks
from tests.support.tokenizer import tiny_tokenizer

pytestmark = pytest.mark.medium

QUESTIONS = ["hello", "what is 2 + 3?", "and then é?"]
GREEDY = ["--max_new_tokens", "12"]


@pytest.fixture
def tiny_model(tiny_model):
    """With small weights a model would repeat one token, whatever came before."""
    return functools.partial(tiny_model, initializer_range=0.4)


class ScriptedScreen:
    """A person who types `lines`, takes `pause` seconds over each, and stops a first reply after `patience` pieces."""

    def __init__(self, lines, pause=0, patience=None, typed=True):
        self.lines, self.pause, self.patience, self.typed = list(lines), pause, patience, typed
        self.pieces, self.notes = [], []

    def is_typed(self):
        return self.typed

    def read(self, prompt):
        time.sleep(self.pause)
        self.pieces.append([])
        return self.lines.pop(0) if self.lines else None

    def write(self, text):
        self.pieces[-1].append(text)
        return len(self.pieces) == 1 and self.patience is not None and len(self.pieces[0]) >= self.patience

    def note(self, text):
        self.notes.append(text)

    @property
    def replies(self):
        return ["".join(each).removesuffix("\n" * (1 + self.typed)) for each in self.pieces if each]


def _chats(*sessions):
    from swift_megatron.inference.chat import run_chat

    for flags, screen in sessions:
        command = ChatCommand.parse(read_flags(list(map(str, flags))))
        run_chat(command, screen if torch.distributed.get_rank() == 0 else None)
    return [screen for _, screen in sessions]


def chat(flags, lines=QUESTIONS, world=1, cuda=False, **screen):
    return run_ranks(world, _chats, (flags, ScriptedScreen(lines, **screen)), cuda=cuda)[0][0]


def generated(folder, questions=QUESTIONS, history=(), most=12, model=None, **options):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model, messages, replies = model or AutoModelForCausalLM.from_pretrained(folder), list(history), []
    unknown = list(range(len(tokenizer), model.config.vocab_size))
    for question in questions:
        messages.append({"role": "user", "content": question})
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=most, do_sample=False, suppress_tokens=unknown, **options)
        tokens = tokens[0, inputs["input_ids"].shape[1] :].tolist()
        replies.append(tokenizer.decode(tokens[:-1] if tokens[-1] == tokenizer.eos_token_id else tokens))
        messages.append({"role": "assistant", "content": replies[-1]})
    return replies


def system(text):
    return [{"role": "system", "content": text}]


@pytest.mark.parametrize(
    ("family", "world", "layout"),
    [
        ("llama", 1, ""),
        ("llama", 4, "--tensor_model_parallel_size 2 --pipeline_model_parallel_size 2 --sequence_parallel"),
        ("qwen3_moe", 2, "--expert_model_parallel_size 2"),
        pytest.param("llama", 3, "", marks=pytest.mark.slow),
        pytest.param("llama", 2, "--context_parallel_size 2", marks=pytest.mark.slow),
        pytest.param(
            "llama",
            2,
            "--pipeline_model_parallel_size 2 --virtual_pipeline_model_parallel_size 2",
            marks=pytest.mark.slow,
        ),
        pytest.param("qwen3_next", 1, "", marks=pytest.mark.slow),
        pytest.param("gpt_oss", 1, "", marks=pytest.mark.slow),
    ],
)
def test_greedy_replies_are_those_of_generate_over_several_turns(tiny_model, family, world, layout):
    screen = chat(["--model", tiny_model(family), *GREEDY, *layout.split()], world=world)
    assert screen.replies == generated(tiny_model(family))
    assert len(set(screen.replies)) == len(QUESTIONS)
    assert sum(map(bool, screen.pieces[0])) > 2, "the reply was not streamed"


@pytest.mark.slow
@pytest.mark.parametrize("stages", [1, 2])
def test_a_hosted_model_streams_from_a_slow_sampler(tmp_path, stages):
    options = {"layer_types": ["conv", "full_attention"] * 2, "block_auto_adjust_ff_dim": False}
    folder = save_tiny_model(tmp_path, "lfm2", initializer_range=0.4, **options)
    screen = chat(["--model", folder, *GREEDY, "--pipeline_model_parallel_size", stages], world=stages)
    assert screen.replies == generated(folder) and len(screen.pieces[0]) > 2


@pytest.mark.gpu
def test_the_cuda_branch_gives_the_same_replies(tiny_model):
    assert chat(["--model", tiny_model(), *GREEDY], cuda=True).replies == generated(tiny_model())


def test_commands_clear_the_history_and_change_the_system_prompt(tiny_model, tmp_path):
    lines = ["hello", " Clear", "", "why", "reset-system", "Be kind.", "multi-line", "two", "lines#", "exit#", "never"]
    flags = ["--model", tiny_model(), *GREEDY, "--system", "Be brief.", "--result_path", tmp_path / "new/chat.jsonl"]
    screen = chat([*flags, "--stream", "false", "--repetition_penalty", "1.5"], lines)
    asked = [("Be brief.", "hello"), ("Be brief.", "why"), ("Be kind.", "two\nlines")]
    expected = [generated(tiny_model(), [text], system(own), repetition_penalty=1.5)[0] for own, text in asked]
    assert screen.replies == expected and screen.lines == ["never"]
    assert sum(map(bool, screen.pieces[0])) == 1
    saved = list(map(json.loads, (tmp_path / "new/chat.jsonl").read_text().splitlines()))
    assert [[turn["content"] for turn in row["messages"]] for row in saved] == [
        [*pair, reply] for pair, reply in zip(asked, expected, strict=True)
    ]


@pytest.mark.parametrize("world", [1, 2])
def test_a_stopped_reply_stays_in_the_history_as_far_as_it_was_shown(tiny_model, world):
    flags = ["--model", tiny_model(), "--max_new_tokens", "30", "--pipeline_model_parallel_size", world]
    first, *later = chat(flags, world=world, patience=3).replies
    assert [first] == generated(tiny_model(), QUESTIONS[:1], most=3)
    history = [{"role": "user", "content": QUESTIONS[0]}, {"role": "assistant", "content": first}]
    assert later == generated(tiny_model(), QUESTIONS[1:], history, most=30)


@pytest.mark.slow
def test_a_person_may_think_for_longer_than_the_ranks_timeout(tiny_model):
    flags = ["--model", tiny_model(), *GREEDY, "--tensor_model_parallel_size", "2", "--ddp_timeout", "10"]
    assert chat(flags, ["exit"], world=2, pause=12).replies == []


def test_a_full_context_forgets_early_turns_and_refuses_only_a_message_that_cannot_fit(tiny_model):
    screen = chat(["--model", tiny_model(), *GREEDY, "--max_length", "48"], ["a" * 20, "b" * 60, "c" * 20, "d" * 35])
    assert screen.replies[:2] == [generated(tiny_model(), [letter * 20])[0] for letter in "ac"]
    assert screen.replies[2:] == generated(tiny_model(), ["d" * 35], most=5)
    notes = "\n".join(screen.notes)
    assert "prompt of 68 tokens, and the context holds 48" in notes and "1 early exchange(s) are forgotten" in notes
    assert "cut off by the context of 48 tokens" in notes
    with pytest.raises(DataError, match="Message 2: .* 68 tokens"):
        chat(["--model", tiny_model(), "--max_length", "48"], ["a", "b" * 60], typed=False)


def test_sampling_follows_the_generation_config_and_the_seed(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    (folder / "generation_config.json").write_text('{"do_sample": true, "temperature": 1.5, "top_k": 20}')
    greedy = generated(tiny_model(), ["hello"])[0]
    word = next(each for each in greedy if each.isalnum())
    variants = ["", "", "--seed 1", "--temperature 0", "--top_k 1", f"--temperature 0 --stop_words {word}"]
    sessions = [(["--model", folder, *GREEDY, *each.split()], ScriptedScreen(["hello"])) for each in variants]
    first, again, other, cold, narrow, stopped = (each.replies[0] for each in run_ranks(1, _chats, *sessions)[0])
    assert first == again and len({first, other, greedy}) == 3 and cold == narrow == greedy
    assert greedy.startswith(stopped) and word in stopped and len(stopped) < len(greedy)


def test_a_run_folder_brings_its_adapter_base_and_system_prompt(tiny_model, dataset, tmp_path):
    from peft import PeftModel

    flags = {"tuner_type": "lora", "system": "Be brief.", "response_prefix": "So:", "merge_lora": True}
    run = train(tmp_path, model=tiny_model(), dataset=dataset("sft"), **flags)
    checkpoint, before = run / "checkpoint-2", files_of(run)
    variants = [["--model", run], ["--adapters", checkpoint, "--system", ""], ["--model", f"{checkpoint}-merged"]]
    sessions = [([*each, *GREEDY], ScriptedScreen(["hello"])) for each in variants]
    own, bare, merged = run_ranks(1, _chats, *sessions)[0]
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_model()), checkpoint)
    assert own.replies == ["So:" + generated(checkpoint, ["hello"], system("Be brief."), model=model)[0]]
    assert bare.replies == ["So:" + generated(checkpoint, ["hello"], model=model)[0]] != own.replies
    assert merged.replies == own.replies
    assert any("--system 'Be brief.'" in note for note in own.notes)
    assert files_of(run) == before


THINKING = (
    "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\n' }}"
    "{{ message['content'].split('</think>')[-1].lstrip('\n') + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n<think>\n' }}{% endif %}"
)


def test_reasoning_is_shown_and_the_template_decides_what_later_prompts_keep_of_it():
    tokenizer = tiny_tokenizer(THINKING)
    dialogues = Dialogues(TrainConfig(task="sft", model="any"), tokenizer)
    conversation = Conversation(dialogues, None, 512, None)
    tokens = np.array(tokenizer.encode("Two and two.\n</think>\n\nFour.<|im_end|>"), np.int32)
    reply = conversation.answer(conversation.ask("Sum?"), CompletionOutput(tokens, np.zeros(len(tokens)), False))
    assert reply == "<think>\nTwo and two.\n</think>\n\nFour."
    messages = [
        {"role": role, "content": text} for role, text in [("user", "Sum?"), ("assistant", reply), ("user", "?")]
    ]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert tokenizer.decode(conversation.ask("?").prompt.tokens) == expected and "Two" not in expected


@pytest.mark.slow
def test_an_image_tag_asks_for_a_file_and_gives_the_reply_of_generate(tmp_path):
    from transformers import AutoModelForImageTextToText, AutoProcessor

    from tests.vision.support import draw_image, tiny_vision_model

    folder, picture = tiny_vision_model(tmp_path / "model"), draw_image(tmp_path, 1)
    lines = ["<image>lost", str(tmp_path / "none.png"), "see <image> here", picture, "more"]
    screen = chat(["--model", folder, *GREEDY, "--result_path", tmp_path / "chat.jsonl"], lines)
    assert any("file is missing" in note for note in screen.notes)
    processor, model = AutoProcessor.from_pretrained(folder), AutoModelForImageTextToText.from_pretrained(folder)
    tokenizer = processor.tokenizer
    banned = [model.config.image_token_id, *range(len(tokenizer), model.config.get_text_config().vocab_size)]
    saved = list(map(json.loads, (tmp_path / "chat.jsonl").read_text().splitlines()))
    for row, reply in zip(saved, screen.replies, strict=True):
        text = processor.apply_chat_template(row["messages"][:-1], add_generation_prompt=True)
        inputs = processor(text=text, images=[Image.open(picture)], return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=12, do_sample=False, suppress_tokens=banned)
        assert reply == tokenizer.decode(tokens[0, len(inputs["input_ids"][0]) :]).removesuffix(tokenizer.eos_token)
    assert len(saved) == 2 and saved[0]["messages"][0]["content"][1] == {"type": "image", "image": picture}


def _piped(flags, text):
    from swift_megatron.cli.main import main

    sys.stdin, sys.stdout, sys.stderr = io.TextIOWrapper(io.BytesIO(text)), io.StringIO(), io.StringIO()
    return main(["infer", *map(str, flags)]), sys.stdout.getvalue(), sys.stderr.getvalue()


def test_a_pipe_gets_only_the_replies_and_no_control_character(tiny_model):
    [(status, output, _)] = run_ranks(1, _piped, ["--model", tiny_model(), "--max_new_tokens", "40"], b"hi\r\n\nx\xff")
    expected = generated(tiny_model(), ["hi", "x\ufffd"], most=40)
    assert printable("".join(expected)) != "".join(expected), "the model wrote no control character"
    assert (status, output) == (0, "".join(printable(each) + "\n" for each in expected))

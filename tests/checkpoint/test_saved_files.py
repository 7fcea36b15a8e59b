"""Whatever could read a source model reads its checkpoints alike.

With OLD_TRANSFORMERS set to a folder that holds transformers 4.57, that version is asked too.
"""

import json
import os
import shutil
import subprocess
import sys

import pytest
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from swift_megatron.config import TrainConfig
from swift_megatron.models.files.description import Description
from swift_megatron.models.files.tokenizer_files import save_tokenizer
from swift_megatron.models.source import ModelSource
from swift_megatron.tasks.setup import Setup
from swift_megatron.training.resume import Origin
from tests.checkpoint.readers import export_on_rank
from tests.checkpoint.support import resumable, run
from tests.support.ranks import run_ranks
from tests.support.tokenizer import CHATML

slow = pytest.mark.slow
ROPE = {"rope_theta": 500000.0, "rope_scaling": {"rope_type": "linear", "factor": 4.0}}
READ = """
import json, sys, transformers
assert transformers.__version__.startswith("4.57")
for folder in sys.argv[1:]:
    config = transformers.AutoConfig.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "hello 12"}])
    print(json.dumps([config.rope_theta, config.rope_scaling, chat, tokenizer.eos_token, tokenizer.encode("<owl>")]))
"""


def read(path):
    return json.loads(path.read_text())


@pytest.fixture
def source(model, tmp_path):
    """As transformers 4 writes a model."""
    folder = shutil.copytree(model, tmp_path / "source")
    config = {
        key: value for key, value in read(folder / "config.json").items() if key not in ("rope_parameters", "dtype")
    }
    (folder / "config.json").write_text(json.dumps(config | ROPE | {"torch_dtype": "bfloat16"}))
    special = {"eos_token": "<|im_end|>", "pad_token": "<|im_end|>", "additional_special_tokens": ["<|im_start|>"]}
    added = {token.pop("id"): token for token in read(folder / "tokenizer.json")["added_tokens"]}
    own = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": CHATML, "extra_special_tokens": {}}
    (folder / "tokenizer_config.json").write_text(json.dumps(special | own | {"added_tokens_decoder": added}))
    (folder / "special_tokens_map.json").write_text(json.dumps(special))
    (folder / "chat_template.jinja").unlink()
    return folder


def test_a_checkpoint_keeps_its_sources_keys(source, dataset, tmp_path):
    saved = run(resumable("sft", source, dataset("sft"), tmp_path / "run", train_iters=1)) / "checkpoint-1"
    assert read(saved / "config.json") == read(source / "config.json") | {"torch_dtype": "float32"}
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        assert read(saved / name) == read(source / name)
    rope = AutoConfig.from_pretrained(saved).rope_parameters
    assert (rope["rope_theta"], rope["factor"]) == (500000, 4)


def test_what_training_changed_in_the_tokenizer_is_saved_in_the_sources_dialect(source, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<owl>"]}, replace_extra_special_tokens=False)
    tokenizer.chat_template, tokenizer.pad_token = "{{ messages[0].content }}<owl>", "<|endoftext|>"
    save_tokenizer(tokenizer, Description.read(source), tmp_path / "saved")
    config, again = read(tmp_path / "saved/tokenizer_config.json"), AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert (config["extra_special_tokens"], config["tokenizer_class"]) == ({}, "PreTrainedTokenizerFast")
    assert config["additional_special_tokens"] == ["<|im_start|>", "<owl>"]
    assert config["chat_template"] == again.chat_template == tokenizer.chat_template
    assert again.get_vocab() == tokenizer.get_vocab() and again.pad_token == "<|endoftext|>"
    assert again.encode("a<owl>") == tokenizer.encode("a<owl>") and again.decode(again.encode("<owl>"), True) == ""


@slow
@pytest.mark.skipif("OLD_TRANSFORMERS" not in os.environ, reason="needs a folder with transformers 4.57")
def test_transformers_4_reads_the_checkpoint_as_it_reads_the_source(source, dataset, tmp_path):
    config = resumable("sft", source, dataset("sft"), tmp_path / "run", train_iters=1, new_special_tokens=["<owl>"])
    command = [sys.executable, "-c", READ, source, run(config) / "checkpoint-1"]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": os.environ["OLD_TRANSFORMERS"]})
    (*before, shards), (*after, whole) = map(json.loads, output.splitlines())
    assert before == after and before[0] == 500000 and (len(shards), len(whole)) == (5, 1)


@slow
def test_an_adapters_added_token_stays_one_token(model, dataset, tmp_path):
    flags = {"tuner_type": "lora", "new_special_tokens": ["<owl>"], "train_iters": 1}
    adapter = run(resumable("sft", model, dataset("sft"), tmp_path, **flags)) / "checkpoint-1"
    config = TrainConfig(task="dpo", model=model, ref_model=model, adapters=adapter, dataset=dataset("dpo"))
    setup = Setup.prepare(config, 1)
    assert len(setup.tokenizer.encode("<owl>")) == 1 and setup.reference().folder == model


def ignore_the_adapters_tokenizer():
    """As the first release did, which also recorded no `base`."""
    describe = Origin._describe
    ModelSource.tokenizer_source = lambda source, _: source.description
    Origin._describe = lambda origin: {key: value for key, value in describe(origin).items() if key != "base"}


@slow
def test_a_run_that_began_without_its_adapters_added_tokens_resumes_with_them(model, dataset, tmp_path):
    flags = {"tuner_type": "lora", "new_special_tokens": [f"<owl{n}>" for n in range(8)], "train_iters": 1}
    adapter = run(resumable("sft", model, dataset("sft"), tmp_path / "first", **flags)) / "checkpoint-1"
    config = resumable("dpo", model, dataset("dpo"), tmp_path / "run", adapters=[str(adapter)], train_iters=2)
    run(config, 1, prepare=ignore_the_adapters_tokenizer)
    assert len(AutoTokenizer.from_pretrained(run(config) / "checkpoint-2").encode("<owl7>")) == 1


def teach_an_end_token():
    prepare = Setup.prepare

    def prepared(config, world):
        setup = prepare(config, world)
        setup.tokenizer.trained_end_token_ids = [1]
        return setup

    Setup.prepare = prepared


@slow
@pytest.mark.parametrize("has_file", [True, False])
def test_a_taught_end_token_reaches_every_generation_config(source, dataset, tmp_path, has_file):
    (source / "generation_config.json").unlink()
    if has_file:
        GenerationConfig(eos_token_id=2, do_sample=True, temperature=0.3).save_pretrained(source)
    config = resumable("sft", source, dataset("sft"), tmp_path / "run", tuner_type="lora", merge_lora=True)
    adapter = run(config.replace(train_iters=1), prepare=teach_an_end_token) / "checkpoint-1"
    commands = [["--adapters", adapter], ["--model", f"{adapter}-merged", "--to_mcore"]]
    assert [status for status, _ in run_ranks(1, export_on_rank, commands)[0]] == [0, 0]
    for ending in ("-merged", "-hf", "-merged-mcore"):
        generation = GenerationConfig.from_pretrained(f"{adapter}{ending}")
        assert generation.eos_token_id == [2, 1] and (generation.temperature == 0.3) == has_file

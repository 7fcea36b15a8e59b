"""What `megatron infer` and `megatron eval` make of their flags, before any weights load."""

import json
import re
from pathlib import Path

import pytest

from swift_megatron.cli.command import read_flags
from swift_megatron.cli.main import main
from swift_megatron.inference.chat_flags import ChatCommand
from swift_megatron.inference.eval_flags import EvalCommand
from swift_megatron.inference.trained_model import TrainedModel
from swift_megatron.models.files.manifest import Manifest, list_files


@pytest.fixture
def run(tmp_path, monkeypatch):
    """The small files of a run's folder, of an adapter and of a reward model."""
    monkeypatch.chdir(tmp_path)
    flags = {"task": "dpo", "system": "Be brief.", "external_plugins": ["code.py"], "trust_remote_code": True}
    lora = {"peft_type": "LORA", "r": 2, "lora_alpha": 2}
    files = {
        "run/args.json": {"task": "dpo", "model": "base", "dataset": ["a.jsonl"], "val_dataset": ["b.jsonl"]},
        "run/checkpoint-3/config.json": {},
        "run/checkpoint-3/run_state.json": {"flags": flags, "trainer": {"step": 3}},
        "empty/args.json": {"task": "sft", "model": "base", "val_dataset": ["b.jsonl"]},
        "orphan/adapter_config.json": lora | {"base_model_name_or_path": str(tmp_path / "gone")},
        "scorer/config.json": {"architectures": ["LlamaForSequenceClassification"], "num_labels": 1},
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(json.dumps(content))
    checkpoint = tmp_path / "run/checkpoint-3"
    Manifest(checkpoint, list_files(checkpoint, [checkpoint / "run_state.json"])).write()
    return checkpoint


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("infer", "--model is missing"),
        ("infer --model ./nothing", "is not a folder"),
        ("infer --model run --lr 1", "--lr is a flag of training, and does not apply to `megatron infer`"),
        ("infer --model run --temprature 0", "Did you mean --temperature?"),
        ("infer --model run --temperature -1", "--temperature -1 is not valid"),
        ("infer --model run --val_dataset b.jsonl", "`megatron eval` runs a model on a dataset"),
        ("infer --model run --use_vllm", "`vllm serve`"),
        ("infer --model run --mcore_model scorer", "different values"),
        ("infer --model scorer", "writes no text"),
        ("infer --model orphan", "which is not there. Give it as --model"),
        ("eval --model run", "There are no rows to evaluate"),
        ("eval --model run --dataset a.jsonl", "There are no rows to evaluate"),
        ("eval run/args.json --optimizer sgd", "--optimizer is a flag of training"),
        ("eval run/args.json --ref_model base", "no reference"),
        ("eval run/args.json --eval_iters 0", "leaves no row"),
        ("eval run/args.json --output_dir run", "only reads"),
        ("eval run/args.json --output_dir run/checkpoint-3/results", "only reads"),
        ("eval run/args.json --reward_funcs format --temperature 0 --num_generations_eval 4", "one greedy completion"),
        ("eval run/args.json --temperature warm", "--temperature warm is not valid"),
        ("eval empty/args.json", "holds no checkpoint"),
        ("eval --model scorer --val_dataset b.jsonl --reward_funcs format", "samples nothing"),
    ],
)
def test_a_mistake_gets_one_message(run, capsys, command, cause):
    assert main(command.split()) == 2
    assert cause in capsys.readouterr().err


def test_a_checkpoint_brings_its_prompt_but_never_a_flag_that_runs_code(run):
    argv = [
        "--ckpt_dir",
        "run",
        "--stream",
        "true",
        "--infer_backend",
        "vllm",
        "--max_new_tokens",
        "2048",
        "--temperature",
        "0",
    ]
    command = ChatCommand.parse(read_flags(argv))
    assert (command.config.model, command.config.system) == ("run/checkpoint-3", "Be brief.")
    assert not command.config.external_plugins and not command.config.trust_remote_code
    assert any(note.startswith("--infer_backend: no effect") for note in command.notes)


def test_a_system_prompt_whose_file_has_gone_is_asked_for(run, capsys):
    state = run / "run_state.json"
    state.write_text(state.read_text().replace("Be brief.", "gone.txt"))
    Manifest(run, list_files(run, [state])).write()
    assert main(["infer", "--model", "run"]) == 2 and "system prompt in gone.txt" in capsys.readouterr().err
    assert ChatCommand.parse(read_flags(["--model", "run", "--system", ""])).config.system is None


def test_a_damaged_record_of_the_run_is_refused(run, capsys):
    state = run / "run_state.json"
    state.write_text(state.read_text().replace("brief", "BRIEF"))
    assert main(["infer", "--model", "run"]) == 2 and "has changed since it was written" in capsys.readouterr().err
    state.unlink()
    assert TrainedModel.find("run", None) == TrainedModel("run/checkpoint-3")


def test_an_evaluation_says_what_it_leaves_out(run):
    argv = ["run/args.json", "--top_p", "0.5"]
    command = EvalCommand.parse(argv, read_flags(argv))
    assert (command.config.task, command.config.dataset, command.trained.step) == ("sft", [], 3)
    notes = "\n".join(command.notes)
    assert "so eval_loss is that of sft" in notes and "--top_p: no effect: nothing is sampled" in notes


def repeated(flags, *typed):
    Path("run/args.json").write_text(json.dumps({"task": "sft", "model": "base", "dataset": ["a.jsonl"]} | flags))
    argv = ["run/args.json", *typed]
    return EvalCommand.parse(argv, read_flags(argv))


@pytest.mark.parametrize(("streaming", "read"), [(False, ["a.jsonl"]), (True, [])])
def test_only_stored_training_files_decide_which_validation_rows_are_drawn(run, streaming, read):
    assert repeated({"val_dataset": ["b.jsonl#4"], "streaming": streaming, "train_iters": 2}).config.dataset == read


def test_a_runs_vllm_server_gets_other_weights_only_when_asked(run):
    flags = {"task": "grpo", "val_dataset": ["b.jsonl"], "reward_funcs": ["format"], "use_vllm": True}
    flags["vllm_server_base_url"] = ["http://127.0.0.1:1"]
    command = repeated(flags)
    assert not command.config.use_vllm and any("server is left alone" in note for note in command.notes)
    asked = repeated(flags, "--use_vllm").config
    assert asked.use_vllm and asked.vllm_server_base_url == flags["vllm_server_base_url"]


@pytest.mark.parametrize(("command", "own"), [("infer", "max_new_tokens"), ("eval", "reward_funcs")])
def test_help_lists_only_what_applies(capsys, command, own):
    assert main([command, "--help"]) == 0
    listed = set(re.findall(r"^  --(\w+)", capsys.readouterr().out, re.MULTILINE))
    assert {own, "model", "adapters", "system", "temperature", "expert_model_parallel_size"} <= listed
    assert not listed & {"lr", "optimizer", "save_steps", "ref_model", "lora_rank", "recompute_granularity", "beta"}

"""`megatron eval` on real ranks, against the figures that a run logged."""

import json
import re
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from swift_megatron.cli.command import read_flags
from swift_megatron.errors import DataError, RunError
from swift_megatron.inference.eval_flags import EvalCommand
from tests.inference.support import files_of, train
from tests.support.models import make_rows, write_rows
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.medium

PLUGIN = str(Path(__file__).with_name("plugin.py"))
REWARD = {"external_plugins": PLUGIN, "reward_funcs": "divisible", "max_completion_length": 6}
REWARD_FLAGS = [word for name, value in REWARD.items() for word in (f"--{name}", value)]
TP_PP = ["--tensor_model_parallel_size", 2, "--pipeline_model_parallel_size", 2]
EXACT = {"rel": 1e-5, "abs": 1e-6}


def _evaluate(commands):
    from swift_megatron.engine import learner
    from swift_megatron.inference.eval_run import run_evaluation

    learner.Learner.__init__ = None
    return [run_evaluation(EvalCommand.parse(argv, read_flags(argv))) for argv in commands]


@pytest.fixture
def evaluate(tmp_path):
    """The folder of each command's results. None of them may build an optimizer."""

    def evaluate(*commands, world=1, cuda=False):
        commands = [list(map(str, [*each, "--output_dir", tmp_path / "eval"])) for each in commands]
        return run_ranks(world, _evaluate, commands, cuda=cuda)[0]

    return evaluate


def lines(path, step=None):
    return [line for line in map(json.loads, path.read_text().splitlines()) if step in (None, line["step"])]


def figures(folder, step=None):
    line = lines(folder / "logging.jsonl", step)[-1]
    return {key: value for key, value in line.items() if key.startswith("eval_")}


def samples(folder, step=None):
    return lines(folder / "eval_completions.jsonl", step)


def val_files(folder, task):
    return [write_rows(folder / f"{name}.jsonl", make_rows(task, 5 + seed, seed)) for seed, name in enumerate("ab", 1)]


def test_a_checkpoint_gets_the_figures_that_its_run_logged_in_any_layout(tiny_model, dataset, evaluate, tmp_path):
    val = val_files(tmp_path, "sft")
    flags = REWARD | {"predict_with_generate": True, "num_generations_eval": 4, "system": "Be brief.", "save_steps": 1}
    run = train(tmp_path, model=tiny_model(), dataset=dataset("sft"), val_dataset=val, **flags)
    before = files_of(run)
    newest, first, sampled, loss = evaluate(
        [run / "args.json"],
        [run / "args.json", "--model", run / "checkpoint-1"],
        ["--model", run, "--val_dataset", *val, *REWARD_FLAGS, "--num_generations_eval", 4],
        ["--model", run, "--val_dataset", *val],
    )
    [split] = evaluate([run / "args.json", *TP_PP], world=4)
    logged = figures(run, 2)
    assert {"eval_loss", "eval_b_loss", "eval_pass@4", "eval_a_pass@1"} <= logged.keys()
    assert 0 < logged["eval_pass@1"] < logged["eval_pass@4"]
    for folder in (newest, split):
        assert figures(folder, 2) == pytest.approx(logged, **EXACT)
        assert samples(folder) == samples(run, 2)
    assert figures(first, 1) == pytest.approx(figures(run, 1), **EXACT) and figures(run, 1) != logged
    assert figures(sampled) == pytest.approx({key: each for key, each in logged.items() if "loss" not in key}, **EXACT)
    assert figures(loss) == pytest.approx({key: each for key, each in logged.items() if "loss" in key}, **EXACT)
    assert not (loss / "eval_completions.jsonl").exists() and files_of(run) == before


def test_a_lora_checkpoint_of_grpo_gets_its_rewards_without_the_training_set(tiny_model, evaluate, tmp_path):
    rows, val = write_rows(tmp_path / "train.jsonl", make_rows("grpo")), val_files(tmp_path, "grpo")
    flags = REWARD | {"tuner_type": "lora", "num_generations": 4, "lr": 0.05, "eval_iters": 4, "temperature": 0.7}
    run = train(tmp_path, "grpo", model=tiny_model(), dataset=rows, val_dataset=val, merge_lora=False, **flags)
    rows.unlink()
    own, base = evaluate([run / "args.json"], [run / "args.json", "--model", tiny_model()], world=2)
    assert {"eval_reward", "eval_pass@4", "eval_b_reward"} <= figures(own).keys()
    assert figures(own) == pytest.approx({key: figures(run)[key] for key in figures(own)}, **EXACT)
    assert samples(own) == samples(run, 2)
    assert [row["completion"] for row in samples(base)] != [row["completion"] for row in samples(own)]


def test_without_a_reward_greedy_completions_are_saved_and_equal_generate(tiny_model, evaluate, tmp_path):
    folder, rows = tiny_model(initializer_range=0.4), make_rows("grpo", 4)
    flags = ["--model", folder, "--val_dataset", write_rows(tmp_path / "prompts.jsonl", rows), "--temperature", 0]
    [results] = evaluate([*flags, "--predict_with_generate", "--max_new_tokens", 8], world=3)
    [again] = evaluate([results / "args.json"])
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    unknown = list(range(len(tokenizer), model.config.vocab_size))
    for row, saved in zip(rows, samples(results), strict=True):
        inputs = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=8, do_sample=False, suppress_tokens=unknown)
        assert saved["completion"] == tokenizer.decode(tokens[0, len(inputs["input_ids"][0]) :], True)
    assert not any(re.search("reward|pass", key) for key in figures(results))
    assert samples(again) == samples(results)


def test_prompts_without_a_reward_are_refused_with_the_way_out(tiny_model, dataset, evaluate, tmp_path):
    with pytest.raises(DataError, match="To sample from prompts, give --reward_funcs"):
        evaluate(["--model", tiny_model(), "--val_dataset", dataset("grpo", 3)])
    assert not (tmp_path / "eval").exists()


@pytest.mark.gpu
def test_the_loss_on_the_cuda_branch_is_that_of_transformers(tiny_model, evaluate, tmp_path):
    rows = make_rows("sft", 5)
    flags = ["--model", tiny_model(), "--val_dataset", write_rows(tmp_path / "rows.jsonl", rows)]
    [results] = evaluate(flags, cuda=True)
    tokenizer, model = AutoTokenizer.from_pretrained(tiny_model()), AutoModelForCausalLM.from_pretrained(tiny_model())
    losses = []
    for row in rows:
        prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
        answer = torch.tensor(tokenizer.encode(row["completion"][0]["content"] + tokenizer.eos_token))
        logits = model(torch.tensor([[*prompt, *answer]])).logits[0, len(prompt) - 1 : -1]
        losses += torch.nn.functional.cross_entropy(logits, answer, reduction="none").tolist()
    assert figures(results) == pytest.approx({"eval_loss": sum(losses) / len(losses)}, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "rows", "flags"),
    [
        ("rm", "dpo", {"tuner_type": "lora"}),
        ("simpo", "dpo", {"simpo_gamma": 0.3}),
        ("pt", "sft", {"save_safetensors": False}),
        ("sft", "sft", {"enable_dft_loss": True, "tuner_type": "lora", "torch_dtype": "bfloat16"}),
        ("dpo", "dpo", REWARD | {"predict_with_generate": True, "eval_temperature": 0}),
        ("kto", "kto", REWARD | {"predict_with_generate": True}),
        ("ppo", "ppo", REWARD | {"num_ppo_epochs": 1}),
        ("grpo", "grpo", REWARD | {"tools": "add", "num_generations": 2}),
    ],
)
def test_every_kind_of_run_repeats_its_evaluation_of_held_out_rows(
    tiny_model, dataset, evaluate, tmp_path, task, rows, flags
):
    model = tiny_model(max_position_embeddings=1024)
    run = train(tmp_path, task, model=model, dataset=dataset(rows), split_dataset_ratio=0.25, **flags)
    [results] = evaluate([run / "args.json"])
    own = {key: value for key, value in figures(results).items() if "time" not in key}
    assert ("eval_reward" if "reward_funcs" in flags else "eval_loss") in own
    assert own == pytest.approx({key: figures(run)[key] for key in own}, **EXACT)


@pytest.mark.slow
def test_a_vllm_server_gets_the_checkpoints_weights(tiny_model, dataset, evaluate):
    from safetensors.torch import load_file

    from tests.rollout.vllm.mock_server import MockServer

    server = MockServer()
    server.model_config["max_model_len"] = 128
    flags = ["--model", tiny_model(), "--val_dataset", dataset("grpo", 3), *REWARD_FLAGS, "--temperature", 0.5]
    try:
        [results] = evaluate([*flags, "--use_vllm", "--vllm_server_base_url", server.url])
    finally:
        server.stop()
    assert len(samples(results)) == 3 and "eval_pass@1" in figures(results)
    assert [body["temperature"] for body in server.bodies("/v1/completions")[-3:]] == [0.5] * 3
    weights = load_file(tiny_model() / "model.safetensors")
    assert all(torch.equal(server.weights[name], tensor) for name, tensor in weights.items())


@pytest.mark.slow
def test_a_classifier_is_recognised_without_its_runs_flags(tiny_model, evaluate, tmp_path):
    rows = [{"messages": row["prompt"], "label": index % 3} for index, row in enumerate(make_rows("grpo", 8))]
    file = write_rows(tmp_path / "rows.jsonl", rows)
    run = train(tmp_path, model=tiny_model(), dataset=file, val_dataset=file, num_labels=3)
    for results in evaluate(["--model", run, "--val_dataset", file], [run / "args.json"]):
        assert figures(results) == pytest.approx(figures(run), **EXACT) and "eval_acc" in figures(results)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["dpo", "kto"])
def test_preference_rows_get_the_loss_of_their_good_answers(tiny_model, evaluate, tmp_path, task):
    rows = make_rows(task, 6)
    good = [
        {"prompt": row["prompt"], "completion": row.get("chosen") or row["completion"]}
        for row in rows
        if row.get("label", True)
    ]
    files = write_rows(tmp_path / "own.jsonl", rows), write_rows(tmp_path / "good.jsonl", good)
    own, plain = evaluate(*(["--model", tiny_model(), "--val_dataset", file] for file in files))
    assert figures(own) == pytest.approx(figures(plain), **EXACT)


@pytest.mark.slow
def test_a_reward_that_scores_nothing_is_a_failure_that_keeps_the_samples(tiny_model, dataset, evaluate, tmp_path):
    flags = ["--model", tiny_model(), "--val_dataset", dataset("grpo", 3), "--max_new_tokens", 3]
    with pytest.raises(RunError, match="No reward scored any completion"):
        evaluate([*flags, "--external_plugins", PLUGIN, "--reward_funcs", "silent"])
    [results] = (tmp_path / "eval").iterdir()
    assert [row["reward"] for row in samples(results)] == [None] * 3


def _on_colocated_mock(argv):
    from tests.rollout.vllm.mock_engine import Engine032, install_engine

    install_engine()
    return _evaluate([argv])[0], Engine032.latest.options["max_model_len"]


@pytest.mark.slow
@pytest.mark.gpu
def test_a_colocated_vllm_starts_beside_a_model_without_an_optimizer(tiny_model, dataset, tmp_path):
    flags = ["--model", tiny_model(), "--val_dataset", dataset("grpo", 3), *REWARD_FLAGS, "--output_dir", tmp_path]
    flags += ["--use_vllm", "--offload_model", "--sleep_level", 1]
    [(results, length)] = run_ranks(1, _on_colocated_mock, list(map(str, flags)), cuda=True)
    assert len(samples(results)) == 3 and length < 32

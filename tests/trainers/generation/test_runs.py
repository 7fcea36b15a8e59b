"""Whole runs that evaluate by generation."""

import json
import logging
import math
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.rollout.asynchronous.support import errors_of, lines, logged, run
from tests.rollout.vllm.mock_engine import install_engine
from tests.rollout.vllm.mock_server import MockServer
from tests.support.models import make_rows, write_rows
from tests.trainers.generation.support import (
    GENERATE,
    SAMPLES,
    assert_log_follows_from_samples,
    configure,
    untimed,
)

medium, slow = pytest.mark.medium, pytest.mark.slow
FOUR = {"num_generations_eval": 4}
DROPOUT = {"tuner_type": "lora", "lora_dropout": 0.2}
MULTI_TURN = {"gym_env": "quarter", "max_turns": 2, "reward_funcs": []}
AHEAD = {"async_generate": True}


def log_warnings_to(path):
    logging.getLogger("swift_megatron").addHandler(logging.FileHandler(path))


def of_training(key):
    return not key.startswith("eval_")


def assert_greedy_like_transformers(config, step):
    folder = Path(config.output_dir, f"checkpoint-{step}")
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    rows = [row for row in lines(config, SAMPLES) if row["step"] == step]
    assert len(rows) == 7
    for row in rows:
        inputs = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, return_tensors="pt")
        options = {"max_new_tokens": config.max_completion_length, "do_sample": False}
        unknown = list(range(len(tokenizer), model.config.vocab_size)) or None
        ids = model.generate(**inputs, **options, suppress_tokens=unknown)[0, inputs["input_ids"].shape[1] :]
        assert row["completion"] == tokenizer.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("task", "flags"),
    [
        pytest.param("sft", DROPOUT | {"packing": True, "max_length": 128}, marks=medium),
        pytest.param("sft", {"family": "qwen2_moe", "moe_aux_loss_coeff": 0.1}, marks=slow),
        pytest.param("dpo", {"precompute_ref_log_probs": True}, marks=slow),
        pytest.param("sft", {"family": "glm4_moe", "mtp_num_layers": 1, "streaming": True}, marks=slow),
        pytest.param("kto", {}, marks=slow),
        *(pytest.param(task, {}, marks=slow) for task in ("cpo", "simpo", "orpo", "quiet")),
        pytest.param("gkd", {"lmbda": 0.5, "max_completion_length": 5}, marks=medium),
        pytest.param("gkd", {"lmbda": 0.0}, marks=slow),
        pytest.param("gkd", {"lmbda": 0.5, "seq_kd": True, "max_completion_length": 5}, marks=slow),
    ],
    ids=str,
)
def test_generation_adds_its_keys_and_changes_no_other(small_run, task, flags):
    plain, generating = small_run("plain", task, **flags), small_run("on", task, **flags | GENERATE | FOUR)
    run(plain, generating)
    assert_log_follows_from_samples(generating)
    assert 0 < logged(generating, "eval_pass@1")[0] < logged(generating, "eval_pass@4")[0]
    assert not Path(plain.output_dir, SAMPLES).exists()
    for line, before in zip(untimed(generating), untimed(plain), strict=True):
        assert {key: value for key, value in line.items() if key in before or of_training(key)} == before


@pytest.mark.parametrize(
    ("task", "flags"),
    [
        pytest.param("grpo", {"reward_funcs": ["patchy"]}, marks=medium),
        pytest.param("ppo", {}, marks=slow),
        pytest.param("gkd", GENERATE | {"lmbda": 1.0}, marks=slow),
        pytest.param("grpo", MULTI_TURN, marks=slow),
        pytest.param("grpo", AHEAD, marks=slow),
        pytest.param("grpo", AHEAD | MULTI_TURN, marks=slow),
    ],
    ids=str,
)
def test_an_online_evaluation_has_its_own_temperature(small_run, task, flags):
    # The correction reads the sampler's log-probs, whose last bits in an episode depend on when its turns were asked.
    if task != "gkd" and "gym_env" not in flags:
        flags = flags | {"rollout_importance_sampling_mode": "sequence_mask"}
    sampled = small_run("sampled", task, **flags | FOUR)
    greedy, other_seed = (
        small_run(f"greedy-{seed}", task, eval_temperature=0, seed=seed, eval_on_start=True, **flags)
        for seed in (42, 1)
    )
    run(sampled, greedy, other_seed)
    for config in (sampled, greedy):
        assert_log_follows_from_samples(config)
        assert all(math.isfinite(loss) for loss in logged(config, "eval_loss"))
    assert untimed(greedy, of_training)[1:] == untimed(sampled, of_training)
    first, second = ([row["completion"] for row in lines(each, SAMPLES)[:7]] for each in (greedy, other_seed))
    assert first == second
    assert not any(key.startswith("eval_rollout_correction") for line in lines(greedy) for key in line)


@pytest.mark.parametrize("task", [pytest.param("sft", marks=medium), pytest.param("grpo", marks=slow)])
def test_greedy_completions_are_those_of_transformers(small_run, task):
    flags = GENERATE | {"max_completion_length": 12, "eval_temperature": 0, "lr": 1e-2}
    config = small_run("run", task, save_strategy="steps", save_steps=1, **flags)
    run(config)
    for step in (1, 2):
        assert_greedy_like_transformers(config, step)


@medium
def test_a_resumed_run_has_each_sample_once_and_keeps_the_best_pass_rate(small_run):
    flags = GENERATE | FOUR | {"train_iters": 4, "lr": 3e-2, "eval_on_start": True, "save_strategy": "steps"}
    flags |= {"save_steps": 1, "metric_for_best_model": "eval_pass@4", "resume_from_checkpoint": "auto"}
    whole, resumed = small_run("whole", "sft", **flags), small_run("resumed", "sft", **flags)
    run(whole)
    shutil.copytree(whole.output_dir, resumed.output_dir)
    moved = small_run("moved", "sft", **flags | {"resume_from_checkpoint": f"{whole.output_dir}/checkpoint-3"})
    for step in (3, 4):
        shutil.rmtree(Path(resumed.output_dir, f"checkpoint-{step}"))
    run(resumed, moved)
    assert lines(moved, SAMPLES) == lines(whole, SAMPLES)
    assert lines(resumed, SAMPLES) == lines(whole, SAMPLES) and len(lines(whole, SAMPLES)) == 5 * 7 * 4
    rates = logged(whole, "eval_pass@4")[1:]
    [state] = [
        each
        for path in Path(whole.output_dir, "checkpoint-4").rglob("*.json")
        if "loop" in (each := json.loads(path.read_text()))
    ]
    assert len(set(rates)) > 1 and state["loop"]["best_value"] == max(rates)


@slow
@pytest.mark.parametrize("task", ["dpo", "grpo"])
def test_each_dataset_has_its_own_pass_rates(small_run, tmp_path, task):
    files = [write_rows(tmp_path / f"{name}.jsonl", make_rows(task, 5, seed)) for seed, name in enumerate(("a", "b"))]
    config = small_run("run", task, held_out=files, **GENERATE | FOUR)
    run(config)
    assert_log_follows_from_samples(config)
    for file in files:
        assert_log_follows_from_samples(config, str(file), f"eval_{file.stem}_")


@slow
def test_rewards_read_the_gold_and_a_missing_column_is_refused(small_run, dataset):
    config = small_run(
        "run", "dpo", **GENERATE | {"reward_funcs": ["gold_length", "quarter"], "reward_weights": [2, 0]}
    )
    goldless = [write_rows(dataset("kto").with_name("bad.jsonl"), [{"prompt": "a", "completion": "b", "label": False}])]
    refused = small_run("refused", "kto", held_out=goldless, **GENERATE | {"reward_funcs": ["gold_length"]})
    success, error = errors_of(config, refused)
    assert success is None and "needs a `solution` column" in error
    chosen = [row["chosen"][0]["content"] for row in make_rows("dpo", 7, 1)]
    assert [(row["gold"], row["reward"]) for row in lines(config, SAMPLES)[:7]] == [(x, 2 * len(x)) for x in chosen]


@slow
def test_a_reward_model_scores_the_completions(small_run, tiny_model, tmp_path):
    from transformers import AutoModelForSequenceClassification

    tokenizer = AutoTokenizer.from_pretrained(tiny_model())
    scorer = AutoModelForSequenceClassification.from_pretrained(tiny_model(), num_labels=1)
    for part in (tokenizer, scorer):
        part.save_pretrained(tmp_path / "scorer")
    config = small_run("run", "sft", **GENERATE | {"reward_funcs": [], "reward_model": [str(tmp_path / "scorer")]})
    run(config)
    for row in lines(config, SAMPLES):
        turns = [*row["prompt"], {"role": "assistant", "content": row["completion"]}]
        with torch.no_grad():
            states = scorer.model(**tokenizer.apply_chat_template(turns, return_tensors="pt")).last_hidden_state
            assert row["reward"] == pytest.approx(scorer.score(states[0, -1]).item(), abs=1e-4)


@slow
def test_a_vllm_server_gets_the_trained_weights_and_the_evaluations_temperature(small_run):
    from safetensors.torch import load_file

    server = MockServer()
    server.model_config["max_model_len"] = 128
    try:
        flags = {"use_vllm": True, "vllm_server_base_url": [server.url], "eval_temperature": 0.5}
        config = small_run("run", "sft", save_strategy="steps", **GENERATE | FOUR | flags)
        run(config)
    finally:
        server.stop()
    assert_log_follows_from_samples(config)
    assert [body["temperature"] for body in server.bodies("/v1/completions")[-14:]] == [0.5] * 14
    trained = load_file(next(Path(config.output_dir, "checkpoint-2").glob("*.safetensors")))
    assert trained and all(torch.equal(server.weights[name], tensor) for name, tensor in trained.items())


@slow
def test_greedy_completions_of_prompts_with_images_are_those_of_transformers(tmp_path):
    from swift_megatron.config.train_config import with_plugins
    from swift_megatron.tasks.setup import Setup
    from tests.vision.support import Oracle, image_rows, tiny_vision_model

    model, rows = tiny_vision_model(tmp_path / "model"), image_rows(tmp_path, "sft", rows=8)
    config = configure("sft", model, rows, [rows], tmp_path / "run", eval_temperature=0, eval_on_start=True, **GENERATE)
    run(config)
    setup, oracle = Setup.prepare(with_plugins(config), 1), Oracle(model)
    banned = [oracle.model.config.image_token_id, *range(len(setup.tokenizer), setup.source.architecture.vocab_size)]
    assert [bool(each.images) for each in setup.val_prompts] == [True, False, True, True] * 2
    for prompt, row in zip(setup.val_prompts, lines(config, SAMPLES)[:8], strict=True):
        inputs = oracle.inputs(prompt.prompt, prompt.images)
        ids = oracle.model.generate(**inputs, max_new_tokens=5, do_sample=False, suppress_tokens=banned)
        assert row["completion"] == setup.tokenizer.decode(ids[0, len(prompt.prompt) :], skip_special_tokens=True)


@slow
@pytest.mark.gpu
def test_the_cuda_branch_generates_and_trains_alike(small_run):
    plain, generating = small_run("plain", "sft"), small_run("on", "sft", **GENERATE | FOUR)
    run(plain, generating, cuda=True)
    assert_log_follows_from_samples(generating)
    assert logged(generating, "loss") == pytest.approx(logged(plain, "loss"), rel=1e-5)


@slow
@pytest.mark.gpu
def test_a_colocated_vllm_that_takes_the_trainers_memory_changes_no_loss(small_run):
    flags = {"use_vllm": True, "sleep_level": 1, "offload_model": True, "offload_optimizer": True}
    plain, generating = small_run("plain", "dpo"), small_run("on", "dpo", **GENERATE | FOUR | flags)
    run(plain, generating, prepare=install_engine, cuda=True)
    assert_log_follows_from_samples(generating)
    for key in ("loss", "eval_loss"):
        assert logged(generating, key) == pytest.approx(logged(plain, key), rel=1e-5)


@slow
def test_a_reward_that_fails_saves_the_step_and_one_that_scores_nothing_is_named(small_run):
    failing = small_run("failing", "sft", save_strategy="steps", **GENERATE | {"reward_funcs": ["broken"]})
    silent = small_run("silent", "sft", **GENERATE | {"reward_funcs": ["silent"]})
    error, success = errors_of(failing, silent, prepare=partial(log_warnings_to, Path(silent.output_dir + ".log")))
    assert success is None and "The reward broken failed" in error and Path(failing.output_dir, "checkpoint-1").exists()
    assert not logged(silent, "eval_pass@1") and {row["reward"] for row in lines(silent, SAMPLES)} == {None}
    assert "No reward scored any completion" in Path(silent.output_dir + ".log").read_text()

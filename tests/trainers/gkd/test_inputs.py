"""What is read, and what is refused, before any weights load."""

import json
import re
import runpy
import shutil

import pytest

from swift_megatron.cli.main import main
from swift_megatron.config import parse_train_args
from swift_megatron.errors import ConfigError, DataError, ModelError
from swift_megatron.models.files import locate
from swift_megatron.tasks.setup import Setup
from swift_megatron.types import as_bare_prompt, as_teacher_reads, row_columns
from tests.examples.commands import ROOT
from tests.support.models import make_rows, write_rows
from tests.support.tokenizer import tiny_tokenizer
from tests.support.training import make_config

EVALUATIONS = [(0, 0.9, 0.04), (2, 0.7, 0.01), (4, 0.5, 0.03)]


def parsed(words):
    return parse_train_args("rlhf", f"--rlhf_type gkd --model m --dataset d {words}".split())


def test_the_defaults_are_those_of_ms_swift():
    c = parsed("--teacher_model t --teacher_model_type qwen3").config
    assert (c.beta, c.lmbda, c.temperature, c.sft_alpha, c.num_generations) == (0.5, 0.5, 0.9, 0, 1)
    assert (c.gkd_logits_topk, c.seq_kd, c.offload_teacher_model, c.roles) == (None, False, False, ("teacher",))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--beta 1.5", "Give 0 to 1"),
        ("--lmbda 2", "--lmbda"),
        ("--seq_kd true", "needs a --teacher_model"),
        ("--teacher_model_revision main", "needs a --teacher_model"),
        ("--gkd_logits_topk 1", "at least 2"),
        ("--num_generations 4", "repeat each of the dataset's answers"),
        ("--lmbda 0 --multi_turn_scheduler math_tip_trick", "no episode would be played"),
        ("--reward_funcs format", "it is a flag of grpo, ppo"),
        ("--async_generate true", "it is a flag of grpo, ppo"),
    ],
)
def test_flags_that_cannot_work(words, message):
    with pytest.raises(ConfigError, match=message):
        parsed(words)


def test_flags_that_change_nothing_are_noted():
    assert "--sft_alpha: no effect" in " ".join(parsed("--lmbda 1 --sft_alpha 1").notes)
    assert "--use_vllm: no effect" in " ".join(parsed("--lmbda 0 --use_vllm true").notes)


@pytest.mark.medium
def test_a_row_serves_as_an_answer_as_a_prompt_and_for_the_teacher(gkd, tmp_path):
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": turns, "Hint": "ef"}])
    tokenizer = tiny_tokenizer()

    def prompt(last):
        shown = [*turns[:2], {"role": "user", "content": last}]
        return tokenizer.apply_chat_template(shown, add_generation_prompt=True, return_dict=False)

    (sample,) = Setup.prepare(gkd(rows=rows, columns={"Hint": "teacher_prompt"}), 1).data.train
    for each in (sample, as_bare_prompt(sample)):
        assert (each.prompt.tolist(), as_teacher_reads(each).prompt.tolist()) == (prompt("c"), prompt("ef"))
    assert not any(name.startswith("ids") for name in row_columns(sample))

    (sample,) = Setup.prepare(gkd(rows=rows, loss_scale="default"), 1).data.train
    (answer,) = sample.completions
    assert tokenizer.decode(answer.tokens[answer.weights != 0], skip_special_tokens=True) == "bd"
    assert as_bare_prompt(sample).prompt.tolist() == prompt("c") and not as_bare_prompt(sample).completions
    with pytest.raises(DataError, match="changes the trained tokens"):
        Setup.prepare(gkd(rows=rows, loss_scale="default", columns={"Hint": "teacher_prompt"}), 1)


@pytest.mark.medium
def test_rows_that_cannot_teach(gkd, dataset, tmp_path):
    with pytest.raises(DataError, match="--lmbda 1 or --seq_kd true needs no answers"):
        Setup.prepare(gkd(rows=dataset("grpo")), 1)
    with pytest.raises(DataError, match="has no `teacher_prompt`"):
        Setup.prepare(gkd(teacher_model=None), 1)
    rows = write_rows(tmp_path / "rows.jsonl", [row | {"teacher_prompt": "a" * 99} for row in make_rows("gkd")])
    with pytest.raises(DataError, match="with its `teacher_prompt`, longer than --max_length 80"):
        Setup.prepare(gkd(rows=rows, max_length=80, truncation_strategy="delete"), 1)
    with pytest.raises(DataError, match="cannot reword a multi-turn episode"):
        Setup.prepare(gkd(rows=rows, multi_turn_scheduler="math_tip_trick"), 1)


@pytest.mark.medium
def test_teachers_that_cannot_teach(gkd, tiny_model, tmp_path):
    other = shutil.copytree(gkd().teacher_model, tmp_path / "other")
    described = json.loads((other / "tokenizer.json").read_text())
    vocab = described["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (other / "tokenizer.json").write_text(json.dumps(described))
    with pytest.raises(ModelError, match=r"--teacher_model .* has another tokenizer"):
        Setup.prepare(gkd(teacher_model=str(other)), 1).teacher()
    with pytest.raises(ConfigError, match=r"--teacher_model .* layout, where .* cannot hold the model's 3 layers"):
        Setup.prepare(gkd(pp=4), 4).teacher()
    with pytest.raises(ConfigError, match=r"--teacher_model .* layout, where .* does not divide"):
        Setup.prepare(gkd(tp=2, teacher_model=str(tiny_model(num_key_value_heads=1))), 2).teacher()
    with pytest.raises(ModelError, match="Remove --teacher_model_revision"):
        Setup.prepare(gkd(teacher_model_revision="v1"), 1).teacher()


@pytest.mark.medium
def test_the_revision_goes_to_every_download(gkd, monkeypatch):
    folder, asked = gkd().teacher_model, set()

    def download(name, revision, **_):
        asked.add((name, revision))
        return folder

    monkeypatch.setattr(locate, "snapshot_download", download)
    Setup.prepare(gkd(teacher_model="some/teacher", teacher_model_revision="v1"), 1).teacher()
    assert asked == {("some/teacher", "v1")}


@pytest.mark.medium
def test_check_counts_the_teachers_weights(dataset, tmp_path, capsys, monkeypatch):
    import transformers

    monkeypatch.chdir(tmp_path)
    for name, layers in (("student", 4), ("teacher", 32)):
        transformers.LlamaConfig(dtype="bfloat16", num_hidden_layers=layers).save_pretrained(name)
        tiny_tokenizer().save_pretrained(name)

    def teacher_gib(words):
        command = f"check --gpus 1 rlhf --rlhf_type gkd --model student --dataset {dataset('gkd')} {words}"
        assert main(command.split()) == 0
        return float((re.search(r"Teacher +([\d.]+)", capsys.readouterr().out) or [0, 0])[1])

    # Llama 2 7B has 6,738,415,616 parameters.
    assert teacher_gib("--teacher_model teacher") == 12.55
    assert teacher_gib("--teacher_model teacher --offload_teacher_model true") < 12.55
    assert teacher_gib("--teacher_model student --tuner_type lora") == 0


def test_the_recipe_shows_the_first_and_last_evaluation(tmp_path, capsys):
    lines = [{"step": step, "eval_jsd_loss": loss, "eval_jsd_loss_stderr": error} for step, loss, error in EVALUATIONS]
    write_rows(tmp_path / "logging.jsonl", [lines[0], {"step": 1, "loss": 9.0}, *lines[1:]])
    runpy.run_path(str(ROOT / "examples/recipes/distillation/show_divergence.py"))["main"](tmp_path)
    shown = capsys.readouterr().out
    assert "0.900 +- 0.040" in shown and "0.500 +- 0.030" in shown and "0.400, which is 8.0 standard errors" in shown


@pytest.mark.medium
def test_a_registered_subclass_has_a_teacher_and_no_reference():
    from swift_megatron import MegatronGKDTrainer, register_trainer

    register_trainer("own", type("Own", (MegatronGKDTrainer,), {}))
    assert parsed("--rlhf_type own --lmbda 1").config.roles == ("teacher",)


@pytest.mark.medium
def test_a_teacher_may_add_tokens_but_not_lack_any_and_a_reference_may_do_neither(gkd, dataset, tmp_path):
    def with_token(folder, token):
        copy = shutil.copytree(folder, tmp_path / token)
        tokenizer = type(tiny_tokenizer()).from_pretrained(copy)
        tokenizer.add_tokens([f"<{token}>"])
        tokenizer.save_pretrained(copy)
        return str(copy)

    teacher, student = with_token(gkd().teacher_model, "ponder"), with_token(gkd().model, "reserved")
    setup = Setup.prepare(gkd(teacher_model=teacher), 1)
    assert setup.teacher().name == setup.teacher().name == teacher
    assert sum("lacks: '<ponder>'" in each for each in setup.data.report.warnings) == 1
    for other in (teacher, gkd().teacher_model):
        with pytest.raises(ModelError, match="its id for '<reserved>' is missing"):
            Setup.prepare(gkd(student, teacher_model=other), 1).teacher()
    with pytest.raises(ModelError, match="'<ponder>' is .* the policy's is missing"):
        Setup.prepare(make_config("dpo", gkd().model, dataset("dpo"), ref_model=teacher), 1).reference()

"""The tokenizer here pads with its end token, and its template writes a newline after that."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from swift_megatron.errors import ModelError
from tests.support.models import make_rows
from tests.support.tokenizer import tiny_tokenizer
from tests.support.training import train
from tests.trainers.offline.probes import evaluation_before_training, train_and_export
from tests.trainers.offline.runs import config_for, on_ranks, plain_rows, rows_file
from tests.trainers.offline.trl_runs import assert_matches_trl, train_with_trl

HISTORY = [{"role": "user", "content": "hello"}, {"role": "assistant", "content": "abc"}]
TWO_TURNS = [row | {"prompt": HISTORY + row["prompt"]} for row in make_rows("rm", 3, seed=1)]


@pytest.fixture(scope="module")
def classifier(policy, tmp_path_factory):
    """A reward model that transformers wrote."""
    torch.manual_seed(0)
    folder, tokenizer = tmp_path_factory.mktemp("classifier"), tiny_tokenizer()
    tokenizer.pad_token = "<|endoftext|>"
    AutoModelForSequenceClassification.from_pretrained(policy, num_labels=1).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def assert_same_scores(line, model, tokenizer, chat=True):
    """`line` holds the trainer's scores for TWO_TURNS, packed; `model` scores the whole text, alone and padded."""
    for side in ("chosen", "rejected"):
        chats = [row["prompt"] + row[side] for row in TWO_TURNS]
        texts = tokenizer.apply_chat_template(chats, tokenize=False)
        if not chat:
            ends = {"user": "", "assistant": tokenizer.eos_token}
            texts = ["".join(turn["content"] + ends[turn["role"]] for turn in turns) for turns in chats]
        alone = torch.cat([model(**tokenizer(text, return_tensors="pt")).logits for text in texts])
        assert line[f"rewards/{side}"] == pytest.approx(alone.mean().item(), abs=1e-5)
        padded = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits
        torch.testing.assert_close(padded, alone, atol=1e-5, rtol=0)


@pytest.mark.parametrize("chat", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["chat", "plain"])
def test_three_steps_with_margins_and_centring_match_trl(chat, classifier, tmp_path):
    rows = [row | {"margin": 0.25 * (i % 3)} for i, row in enumerate(make_rows("rm") if chat else plain_rows("rm"))]
    options = {"center_rewards_coefficient": 0.05}
    ours = train(config_for("rm", classifier, rows, tmp_path, micro_batch_size=2, use_chat_template=chat, **options))
    theirs = train_with_trl("rm", classifier, rows, **options)
    assert_matches_trl(ours, theirs, ("rewards/accuracies", "rewards/margins"))


def exporting(policy, folder, **flags):
    held_out = [str(rows_file(folder, TWO_TURNS))]
    flags |= {"val_dataset": held_out, "output_dir": str(folder), "micro_batch_size": 4, "lr": 5e-3}
    return config_for("rm", policy, make_rows("rm"), folder, **flags)


@pytest.mark.parametrize(
    "flags",
    [{}, pytest.param({"use_chat_template": False, "tp": 2, "sp": True, "pp": 2}, marks=pytest.mark.slow)],
    ids=["chat", "plain-tp2-pp2"],
)
def test_the_score_of_the_last_token_survives_export_and_import(flags, policy, tmp_path):
    config, saved = exporting(policy, tmp_path, **flags), tmp_path / "merged"
    line = on_ranks(train_and_export, {"": config})[0][""]
    model = AutoModelForSequenceClassification.from_pretrained(saved)
    assert_same_scores(line, model, AutoTokenizer.from_pretrained(saved), config.use_chat_template)
    again = on_ranks(evaluation_before_training, {"": config.replace(model=str(saved), seed=7)})[0][""]
    assert again == pytest.approx(line, abs=1e-6)


def test_a_lora_reward_model_scores_alike_merged_in_peft_and_loaded_here(policy, tmp_path):
    config, adapter = exporting(policy, tmp_path, tuner_type="lora"), tmp_path / "adapter"
    line = on_ranks(train_and_export, {"": config})[0][""]
    tokenizer = AutoTokenizer.from_pretrained(adapter)
    assert_same_scores(line, AutoModelForSequenceClassification.from_pretrained(tmp_path / "merged"), tokenizer)
    options = {"num_labels": 1, "pad_token_id": tokenizer.pad_token_id}
    base = AutoModelForSequenceClassification.from_pretrained(policy, **options)
    assert_same_scores(line, PeftModel.from_pretrained(base, adapter), tokenizer)
    assert_same_scores(line, AutoModelForSequenceClassification.from_pretrained(adapter, **options), tokenizer)
    again = on_ranks(evaluation_before_training, {"": config.replace(adapters=[str(adapter)], seed=7)})[0][""]
    assert again == pytest.approx(line, abs=1e-6)


def test_sixteen_pairs_are_fitted(policy, tmp_path):
    flags = {"global_batch_size": 16, "micro_batch_size": 16, "train_iters": 10, "lr": 5e-3}
    lines = train(config_for("rm", policy, make_rows("rm", 16), tmp_path, **flags)).lines
    assert lines[0]["rewards/accuracies"] < 0.9 < lines[-1]["rewards/accuracies"]


def test_rows_cached_for_dpo_are_not_reused_without_their_ending(policy, tmp_path):
    file = str(rows_file(tmp_path, TWO_TURNS))
    config = config_for("rm", policy, TWO_TURNS, tmp_path, val_dataset=[file], load_from_cache_file=True)
    configs = {"dpo": config.replace(task="dpo"), "rm": config, "fresh": config.replace(load_from_cache_file=False)}
    lines = on_ranks(evaluation_before_training, configs)[0]
    assert lines["rm"] == lines["fresh"]


def test_a_reward_model_is_refused_as_a_reference(classifier, policy, tmp_path):
    with pytest.raises(ModelError, match="--ref_model .* is a reward model"):
        train(config_for("dpo", policy, TWO_TURNS, tmp_path, ref_model=str(classifier)))

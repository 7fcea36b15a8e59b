"""SFT on a template that drops earlier reasoning, against transformers on each turn's own sequence."""

import shutil

import pytest
import torch

from tests.checkpoint.support import log, resumable, run
from tests.data.real_templates import PATHS, prompt_of
from tests.data.test_trees import reasoned_chat
from tests.models import oracle
from tests.support.models import write_rows
from tests.support.tokenizer import tiny_tokenizer
from tests.support.training import assert_same_tensors
from tests.trainers.offline.runs import config_for, train_each


@pytest.mark.medium
def test_a_chat_trained_as_a_tree_has_the_gradient_of_its_separate_turns(policy, tmp_path):
    folder = shutil.copytree(policy, tmp_path / "model")
    tokenizer = tiny_tokenizer(PATHS["qwen3"].read_text())
    tokenizer.save_pretrained(folder)
    chats = [reasoned_chat(seed, rounds)[1:] for seed, rounds in enumerate([3, 1, 2])]
    flags = {"split_answers": True, "train_iters": 1, "global_batch_size": 3, "clip_grad": 0.0}
    rows = [{"messages": chat} for chat in chats]
    runs = train_each(
        {share: config_for("sft", folder, rows, tmp_path, share_prompts=share, **flags) for share in (True, False)}
    )

    model, losses = oracle.load(folder, torch.float64), []
    for chat in chats:
        for index in range(1, len(chat), 2):
            prompt, answer = map(
                tokenizer.encode, (prompt_of(tokenizer, chat[:index]), chat[index]["content"] + "<|im_end|>")
            )
            logits = model(input_ids=torch.tensor([prompt + answer[:-1]])).logits[0, len(prompt) - 1 :]
            losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="none"))
    loss = torch.cat(losses).mean()
    loss.backward()
    for each in runs.values():
        assert each.lines[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
        assert_same_tensors(each.gradients[0], oracle.gradients(model))


@pytest.mark.slow
def test_a_run_resumes_on_the_same_rows_under_another_token_budget(policy, tmp_path):
    folder = shutil.copytree(policy, tmp_path / "model")
    tiny_tokenizer(PATHS["qwen3"].read_text()).save_pretrained(folder)
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": reasoned_chat(seed, 4)[1:]} for seed in range(2)])

    def config(budget):
        flags = {"split_answers": True, "num_train_epochs": 1, "global_batch_size": 1}
        return resumable("sft", folder, rows, tmp_path / "run", max_tokens_per_microbatch=budget, **flags)

    run(config(300), stop_after=1)
    # Under the new budget the two chats would be two rows.
    assert log(run(config(2000)))[-1]["step"] > 2

"""PPO's objective has its optimum in closed form: the reference's probabilities times exp(reward / kl_coef)."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.models import write_rows
from tests.support.training import make_config, train

PROMPT = [{"role": "user", "content": "Go on."}]


@torch.no_grad()
def reward_at_the_optimum(folder, kl_coef):
    """Over every completion of at most two tokens, for the reward `low_ids`."""
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder).double()
    prompt = tokenizer.apply_chat_template(PROMPT, add_generation_prompt=True, return_dict=False)
    ids = torch.arange(len(tokenizer))
    logprobs = model(torch.tensor([[*prompt, first] for first in ids])).logits[:, -2:, ids].log_softmax(-1)
    reference = logprobs[0, 0, :, None] + logprobs[:, 1]
    low = (ids < 100).double()
    rewards = (low[:, None] + low) / 2
    rewards[tokenizer.eos_token_id] = low[tokenizer.eos_token_id]
    return float((reference + rewards / kl_coef).flatten().softmax(0) @ rewards.flatten())


@pytest.mark.slow
@pytest.mark.parametrize("kl_coef", [0.25, 1.0])
def test_ppo_settles_at_the_reward_of_the_optimum(kl_coef, tiny_model, tmp_path):
    model, rows = tiny_model(num_hidden_layers=2), write_rows(tmp_path / "rows.jsonl", [{"prompt": PROMPT}])
    sizes = {"num_generations": 128, "global_batch_size": 128, "micro_batch_size": 128, "max_completion_length": 2}
    schedule = {"train_iters": 100, "num_ppo_epochs": 1, "lr": 5e-3, "lr_decay_style": "cosine"}
    lines = train(make_config("ppo", model, rows, kl_coef=kl_coef, **sizes, **schedule)).lines
    expected = reward_at_the_optimum(model, kl_coef)
    # The last 20 steps hold 2,560 completions, so their mean has a standard error of 0.007.
    reached = sum(line["reward"] for line in lines[-20:]) / 20
    assert reached == pytest.approx(expected, abs=0.03)

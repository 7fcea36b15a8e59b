"""Other models' thinking, answers that only look like formulas, and the opening of an answer."""

import numpy as np
import pytest

from swift_megatron.rewards.keywords import Keywords, RewardInput, TrainerState
from swift_megatron.types import CompletionOutput
from tests.data.real_templates import encode

ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("text", "gold", "value"),
    [
        (ANALYSIS + r"\boxed{8}?" + FINAL + "It is 9.", "8", 0),
        (ANALYSIS + r"So \boxed{8}", "8", 0),
        (ANALYSIS + "Hm." + FINAL + "yes", "yes", 1),
        ("<|channel>thought\n\\boxed{8}?<channel|>It is 9.", "8", 0),
        ("<|channel>thought\n\\boxed{8}?<channel|>It is 9.", "9", 1),
        (r"<|begin_of_thought|>\boxed{8}", "8", 0),
        (r"<|content_thinking|>\boxed{8}?<|end_message|><|message_model|><|content_text|>It is 9.", "8", 0),
        (r"So \boxed {\text{east}} wins", r"\text{east}", 1),
        (r"So \fbox{east} wins", "east", 1),
        (r"Thus $\text{east}$ wins", r"\text{east}", 1),
        (r"Not $\text{east}$ but $\text{west}$", r"\text{east}", 0),
        ("<answer>'yes'</answer>", "yes", 1),
        ("<answer>Gemini 11</answer>", "Apollo 11", 0),
        ("<answer>apollo 11.</answer>", "Apollo 11", 1),
        (r"\boxed{5}", "Day 5", 1),
        ("<answer>2024-01-05</answer>", "2024-05-01", 0),
        ("It was on 2024-05-01.", "2024-05-01", 1),
        (r"\boxed{01/05/2024}", "5/1/2024", 0),
        (r"\boxed{05/01/2024}", "5/1/2024", 1),
        (r"\boxed{6.02\times10^{23}}", "6.02e23", 1),
        (r"\boxed{6.03 \times 10^{23}}", "6.02e23", 0),
    ],
)
def test_accuracy(scorer, score, text, gold, value):
    assert score(scorer("accuracy"), [text], solution=[gold]).item() == value


@pytest.mark.parametrize("gold", [[], r"\boxed{}", "$$"])
def test_a_solution_with_nothing_in_it_is_not_scored(scorer, score, gold):
    assert np.isnan(score(scorer("accuracy"), ["5"], solution=[gold]).item())


@pytest.mark.parametrize("opening", [None, "Sum:"])
def test_a_datasets_own_response_prefix_is_a_column_and_no_opening(tokenizer, opening):
    (sample,) = encode(tokenizer, {"prompt": "q", "response_prefix": "own"}, "prompt", response_prefix=opening).samples
    tokens = np.array(tokenizer.encode("a"), np.int32)
    answers = [RewardInput(sample, CompletionOutput(tokens, np.zeros(len(tokens), np.float32), truncated=True))]
    swift, trl = (Keywords(tokenizer).build(kind, answers, TrainerState(0, 1)) for kind in ("swift", "trl"))

    assert (swift["completions"], trl["completions"]) == ([(opening or "") + "a"], ["a"])
    assert swift["response_prefix"] == trl["response_prefix"] == ["own"]

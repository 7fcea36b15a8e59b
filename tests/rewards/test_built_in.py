import json
import math
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from trl.rewards import get_repetition_penalty_reward, get_soft_overlong_punishment

from swift_megatron.errors import ConfigError
from swift_megatron.rewards.built_in import math_grader

GSM8K = Path(__file__).parents[3] / "shared/data/gsm8k.jsonl"
WORKED = "She sold 48/2 = <<48/2=24>>24 clips for $2 and $3.\n#### 72"


@pytest.mark.parametrize(
    ("text", "solution", "expected"),
    [
        ("So she sold 48 + 24 = 72 clips.", WORKED, 1),
        ("So she sold 24 clips.", WORKED, 0),
        ("It costs $5 or $6.\n#### 72", WORKED, 1),
        ("48 + 24 = 72\nA: 72", WORKED, 1),
        ("#### Step 1\nAdd 48 and 24 to get 72.", WORKED, 1),
        ("<think>72</think><answer>71</answer> or 72", WORKED, 0),
        ("<answer>72</answer> and 5 more", "<answer> 72 </answer>", 1),
        ("1080", "#### 1,080", 1),
        ("He pays $1,080.", 1080, 1),
        ("It is 72", "72", 1),
        ("72.", "72", 1),
        ("48 + 24 = 72", "72", 1),
        ("**72**", "72", 1),
        ("1,000,000", "1000000", 1),
        ("-3", "#### 3", 0),
        (r"Thus $\boxed{0.5}$", r"\frac{1}{2}", 1),
        (r"\boxed{\sqrt{12}}", r"2\sqrt{3}", 1),
        ("2", r"2\sqrt{3}", 0),
        ("<answer>1 + x^2</answer>", "x^2+1", 1),
        ("", "72", 0),
        ("<answer>yes</answer>", "yes", 1),
        ("<answer>Yes.</answer>", "yes", 1),
        ("<answer>no</answer>", "yes", 0),
        ("<answer>on</answer>", "no", 0),
        ("**No**", "no", 1),
        ("True", True, 1),
        (r"\boxed{\text{Friday}}", "Friday", 1),
        (r"So $\boxed{\textbf{New  York}}$.", r"\text{New York}", 1),
        (r"\boxed{\text{Monday}}, as it is Friday", "Friday", 0),
        (r"\boxed{silent}", "listen", 0),
        ("Three days on.\nThe answer is Friday.", "Friday", 1),
        ("It is not Friday.", "Friday", 0),
        ("<answer>北京</answer>", "北京", 1),
        (r"\boxed{\text{(B)}}", "B", 1),
        ("Answer: C", "B", 0),
        ("The answer is B.", "B", 1),
        (r"\boxed{yx}", "xy", 1),
        (r"\boxed{0.00002}", "2e-05", 1),
        (r"\boxed{0.00002}", 2e-05, 1),
        (r"\boxed{2 \times 10^{-5}}", "2E-5", 1),
        ("It is 1.5e3.", "1500", 1),
        ("It is 2e-05.", "2", 0),
        (r"\boxed{0.00000003}", "2e-08", 0),
        (r"\boxed{0}", "2e-08", 0),
        (r"\boxed{2e - 1}", "2e-1", 1),
        (r"\boxed{0.333333}", r"\frac{1}{3}", 1),
        (r"<think>Could be \boxed{8}? No.</think> It is 9.", "8", 0),
        (r"<think>Could be \boxed{8}? No.</think> It is 9.", "9", 1),
        (r"Could be \boxed{8}? No.</think> It is 9.", "8", 0),
        (r"[THINK]\boxed{8}?[/THINK]It is 9.", "8", 0),
        ("<think><answer>8</answer></think>", "8", 0),
        (r"<think>So it is \boxed{8}", "8", 0),
        ("8", r"<think>\boxed{7}?</think>8", 1),
    ],
)
def test_accuracy(scorer, score, text, solution, expected):
    assert score(scorer("accuracy"), [text], solution=[solution]).item() == expected


@pytest.mark.skipif(not GSM8K.exists(), reason="needs ../shared/data")
def test_accuracy_on_gsm8k_solutions(scorer, score):
    solutions = [json.loads(line)["answer"] for line in GSM8K.read_bytes().splitlines()[:20]]
    results = [int(solution.split("####")[1].replace(",", "")) for solution in solutions]
    texts = [f"In all that makes {result + error} of them." for error in (0, 1) for result in results]
    assert score(scorer("accuracy"), texts, solution=solutions * 2)[:, 0].tolist() == [1] * 20 + [0] * 20


def test_rows_without_a_solution_are_not_scored(scorer, score):
    rewards = scorer("accuracy", "cosine")
    assert np.isnan(score(rewards, ["1", "1"], solution=["1", None])).tolist() == [[False, False], [True, True]]
    assert np.isnan(score(rewards, ["1"])).all()


def test_accuracy_works_off_the_main_thread(scorer, score):
    with ThreadPoolExecutor() as pool:
        assert pool.submit(score, scorer("accuracy"), ["5"], solution=["5"]).result().item() == 1


@pytest.mark.slow
def test_an_answer_that_cannot_be_computed_is_wrong_and_scoring_goes_on(scorer, score, monkeypatch):
    monkeypatch.setattr(math_grader, "CPU_SECONDS_PER_ANSWER", 2.0)
    values = score(scorer("accuracy"), [r"\boxed{9^{9^{9^{9}}}}", "5"], solution=["5", "5"])
    assert values[:, 0].tolist() == [0, 1]


def test_missing_math_verify_is_refused_with_the_install_command(scorer, monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(ConfigError, match="pip install math-verify"):
        scorer("accuracy")


def test_format(scorer, score):
    good = "<think>a\nb</think>\n <answer>5</answer>"
    texts = [good, good + "!", " " + good, "<answer>5</answer>", "<think>a</think>so<answer>5</answer>"]
    assert score(scorer("format"), texts)[:, 0].tolist() == [1, 0, 0, 0, 0]


def test_cosine_follows_its_formula_and_stops_at_the_limit(scorer, score):
    texts = [answer.ljust(length) for answer in "56" for length in (2, 4, 8, 12)]
    values = score(scorer("cosine", cosine_max_len=8), texts, truncated=True, solution=["5"] * 8)
    share = np.array([(1 - math.sqrt(0.5)) / 2, 0.5, 1, 1])
    np.testing.assert_allclose(values[:, 0], [*(1 - 0.5 * share), *(-0.5 + 0.5 * share)], atol=1e-12)


def test_repetition_matches_trl_on_lower_cased_words(scorer, score):
    texts = ["a B a b A b c", "a b c", "a", ""]
    words = [[ord(word) for word in text.lower().split()] for text in texts]
    expected = get_repetition_penalty_reward(ngram_size=2, max_penalty=-0.5)(completion_ids=words)
    values = score(scorer("repetition", repetition_n_grams=2, repetition_max_penalty=-0.5), texts)
    assert values[:, 0].tolist() == pytest.approx(expected)
    assert values[0, 0] == -0.25


def test_soft_overlong_matches_trl(scorer, score):
    texts = ["x" * length for length in range(1, 11)]
    expected = get_soft_overlong_punishment(10, 4)(completion_ids=texts)
    values = score(scorer("soft_overlong", max_completion_length=10, soft_cache_length=4), texts, truncated=True)
    assert values[:, 0].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("gold", ["", " \n", "<answer></answer>", math.nan])
def test_an_empty_solution_is_not_scored(scorer, score, gold):
    assert np.isnan(score(scorer("accuracy", "cosine"), ["", "5"], solution=[gold, gold])).all()


def test_built_in_rewards_see_the_thinking_that_the_prompt_opened(scorer, score):
    texts = ["Twice two.</think><answer>4</answer>", "Twice two is 4"]
    opened = score(scorer("format", "accuracy"), texts, solution=["4"] * 2, response_prefix=["<think>\n"] * 2)
    assert opened.tolist() == [[1, 1], [0, 0]]
    assert score(scorer("format", "accuracy"), texts, solution=["4"] * 2).tolist() == [[0, 1], [0, 1]]


@pytest.mark.medium
def test_the_grader_outlives_the_signals_that_slurm_sends_to_every_process():
    grader = math_grader.MathGrader()
    assert grader.equal("2", "2")
    grader._child.send_signal(signal.SIGTERM)
    grader._child.send_signal(signal.SIGUSR1)
    assert grader.equal("3", "3")
    grader.close()

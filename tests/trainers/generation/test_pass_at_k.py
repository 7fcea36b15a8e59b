import itertools
import math
from statistics import fmean

import numpy as np
import pytest

from swift_megatron.algorithms.pass_at_k import pass_at_k


def test_it_is_the_share_of_subsets_that_hold_a_pass():
    rng = np.random.default_rng(0)
    for n in range(1, 9):
        rewards = np.array([0.0, *rng.choice([-1, 0.999, 1, 2.5, math.nan], n - 1)])
        for k in range(1, n + 1):
            counted = fmean(any(each >= 1 for each in subset) for subset in itertools.combinations(rewards, k))
            assert pass_at_k(rewards, k) == pytest.approx(counted, abs=1e-15)


def test_it_is_unbiased():
    chance, n, k = 0.3, 6, 3
    outcomes = [np.array(each) for each in itertools.product([0.0, 1.0], repeat=n)]
    expected = sum(np.where(each, chance, 1 - chance).prod() * pass_at_k(each, k) for each in outcomes)
    assert expected == pytest.approx(1 - (1 - chance) ** k)


def test_weights_that_add_up_to_one_pass_and_an_unscored_prompt_has_no_value():
    assert 0.7 + 0.2 + 0.1 < 1 == pass_at_k(np.array([0.7 + 0.2 + 0.1]), 1)
    assert math.isnan(pass_at_k(np.full(4, math.nan), 2))

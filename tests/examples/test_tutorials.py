import re

import pytest

from tests.examples.commands import ROOT
from tests.examples.tutorials import follow

TUTORIALS = sorted((ROOT / "docs/tutorials").glob("*.md"))


@pytest.mark.slow
@pytest.mark.parametrize("page", TUTORIALS, ids=lambda page: page.stem)
def test_a_tutorial_runs_on_a_tiny_model_and_ends_by_generating(page, tiny_model, tmp_path):
    # A tool's schema takes hundreds of the tiny tokenizer's tokens.
    model = tiny_model(max_position_embeddings=1024) if "tool" in page.stem else tiny_model()
    for code, result in follow(page, tmp_path, model):
        assert result.returncode == 0, f"{code}\n{result.stdout}{result.stderr}"
    assert re.search(r"(megatron infer --model|python examples/generate.py) output/", code)
    assert result.stdout

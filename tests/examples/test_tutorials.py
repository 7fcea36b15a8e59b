import pytest

from tests.examples.commands import ROOT
from tests.examples.tutorials import follow

TUTORIALS = sorted((ROOT / "docs/tutorials").glob("*.md"))


@pytest.mark.slow
@pytest.mark.parametrize("page", TUTORIALS, ids=lambda page: page.stem)
def test_a_tutorial_runs_on_a_tiny_model_and_ends_by_generating(page, tiny_model, tmp_path):
    for code, result in follow(page, tmp_path, tiny_model()):
        assert result.returncode == 0, f"{code}\n{result.stdout}{result.stderr}"
    assert code.splitlines()[-1].startswith("python examples/generate.py output/")
    assert result.stdout

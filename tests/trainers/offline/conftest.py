import shutil

import pytest

from tests.support.tokenizer import CHATML, tiny_tokenizer

# Not Megatron's defaults, so a run that fell back on those would disagree with every oracle.
UNUSUAL = {"rms_norm_eps": 1e-3, "rope_theta": 500.0}


@pytest.fixture(scope="session")
def policy(tiny_model):
    """Its template writes a newline after each end token, as most do."""
    return tiny_model("llama", 0, **UNUSUAL)


@pytest.fixture(scope="session")
def reference(tiny_model):
    """Another model, and a worse one, so that log-ratios are not 0 and KTO's baseline is not clamped."""
    return str(tiny_model("llama", 1, initializer_range=0.2))


@pytest.fixture(scope="session")
def bare_policy(policy, tmp_path_factory):
    """`policy` with a template that ends at the end token, so that TRL trains the same tokens."""
    folder = shutil.copytree(policy, tmp_path_factory.mktemp("bare") / "model")
    tiny_tokenizer(CHATML.replace("'<|im_end|>' + '\n'", "'<|im_end|>'")).save_pretrained(folder)
    return folder

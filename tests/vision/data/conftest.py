import pytest

from swift_megatron.data.images.limits import FIXED_VARIABLES, QWEN_VARIABLES, VIDEO_VARIABLES
from swift_megatron.data.images.processor import attach_image_processor
from swift_megatron.data.prepare import prepare_data
from swift_megatron.data.tokenize.tokenizer import load_tokenizer
from tests.data.conftest import make_config, private_cache, write  # noqa: F401
from tests.vision.data.processors import save_processor


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in (*QWEN_VARIABLES, *VIDEO_VARIABLES, *FIXED_VARIABLES, "ROOT_IMAGE_DIR"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("processors")
    return lambda name: root / name if (root / name).exists() else save_processor(root / name, name)


@pytest.fixture
def prepare(write, folder_of):  # noqa: F811
    """Prepares rows or a file for a model. Its `tokenizer` and `processor` are those of the last call."""

    def prepare(rows, kind="completion", *, model="qwen3_vl", max_length=4096, labels=None, **flags):
        config = make_config(
            "pair" if flags.get("task") == "gkd" else kind,
            [write(rows) if isinstance(rows, list) else str(rows)],
            **flags,
        )
        folder = folder_of(model) if isinstance(model, str) else model
        prepare.tokenizer = load_tokenizer(config, folder)
        prepare.processor = attach_image_processor(config, prepare.tokenizer, folder)
        return prepare_data(config, prepare.tokenizer, kind, max_length, labels=labels)

    return prepare

"""Checkpoints and caches from before the corrections to how rows are tokenised."""

import json
from types import SimpleNamespace

import pytest

from swift_megatron.data.cache import folders as cache
from swift_megatron.data.cache.store import to_record
from swift_megatron.data.v1.encoder import EncoderV1
from swift_megatron.data.v1.fingerprint import fingerprint_v1
from swift_megatron.engine.batching.step_batch import StepBatch
from swift_megatron.engine.reference_cache import ReferenceCache
from swift_megatron.errors import CheckpointError
from swift_megatron.models.files.manifest import Manifest, list_files
from swift_megatron.training.retokenised import accept_retokenised
from tests.checkpoint.support import log, resumable, run
from tests.data.conftest import make_config
from tests.data.format_v1 import CASES, DIGESTS, OPENS_REASONING, ROUNDS, digest_of_many_rows
from tests.data.support import summary, tokenizer_with_bos
from tests.support.models import save_tiny_model
from tests.support.tokenizer import tiny_tokenizer


@pytest.fixture
def resume(prepare, write, monkeypatch):
    """The summary if a checkpoint of the case may resume with this text and these flags, else None."""

    def resume(case, edit=str, saved_flags=(), **changes):
        template, kind, name, text, flags = CASES[case]
        path, tokenizer = write(edit(text), name), tokenizer_with_bos(template)
        data = prepare(path, kind, tokenizer=tokenizer, **flags | changes)
        config, source = make_config(kind, [path], **flags | changes), SimpleNamespace(folder=None)
        saved = SimpleNamespace(folder="checkpoint-2", state={"flags": saved_flags, "origin": {"data": DIGESTS[case]}})
        monkeypatch.setattr("swift_megatron.training.retokenised.load_tokenizer", lambda *_: tokenizer)

        assert data.fingerprint != DIGESTS[case]
        return (
            summary(data)
            if accept_retokenised(SimpleNamespace(config=config, data=data, source=source), saved)
            else None
        )

    return resume


@pytest.mark.parametrize("case", CASES)
def test_unchanged_data_resumes_with_a_warning_and_changed_data_does_not(resume, case):
    assert "Warning: The data is the same as when checkpoint-2 was saved" in resume(case)
    assert resume(case, lambda text: text.replace('"q', '"k').replace("x,y", "x,z")) is None


def test_a_correction_to_shared_code_leaves_format_1_as_it_was():
    assert digest_of_many_rows() == "dd36fab2b3ac834007118505d7fde9a3d306ef570fa8bbfbf9e685e186591c15"


def test_the_warning_says_when_the_number_of_rows_changed(resume):
    assert "now 4 training rows instead of 2" in resume("history", packing=True, packing_length=20)
    assert "instead of" not in resume("history") + resume("mask")


def test_other_flags_or_a_newer_checkpoint_get_no_such_allowance(resume):
    assert resume("reasoning", system="other", loss_scale="all") is None
    assert resume("reasoning", response_prefix="Sure") is None
    assert resume("reasoning", saved_flags={"response_prefix": None}) is None


def test_no_cache_of_format_1_serves_its_tokens(prepare, monkeypatch):
    tokenizer, rows = tiny_tokenizer(OPENS_REASONING), [{"messages": ROUNDS[:3], "label": True}]
    expected = prepare(rows, "labelled", tokenizer=tokenizer).train[0]
    with monkeypatch.context() as patch:
        patch.setattr(cache, "FORMAT_VERSION", 1)
        patch.setattr("swift_megatron.data.prepare.RowEncoder", EncoderV1)
        old = prepare(rows, "labelled", tokenizer=tokenizer, load_from_cache_file=True).train[0]
    new = prepare(rows, "labelled", tokenizer=tokenizer, load_from_cache_file=True).train[0]

    assert to_record(old) != to_record(new) == to_record(expected)
    assert len({ReferenceCache([StepBatch([[each]])], "weights", "fp32").path for each in (old, new)}) == 2


@pytest.mark.slow
def test_a_whole_run_resumes_from_the_digest_of_format_1(write, tmp_path):
    save_tiny_model(model := tmp_path / "model", num_hidden_layers=1)
    tiny_tokenizer(OPENS_REASONING).save_pretrained(model)
    rows = [{"messages": ROUNDS[:3]}] * 8
    config = resumable("sft", model, write(rows), tmp_path / "run", train_iters=3, max_length=100)
    checkpoint = run(config, stop_after=1) / "checkpoint-1"
    state = json.loads((checkpoint / "run_state.json").read_text())
    state["origin"]["data"] = fingerprint_v1(config, tiny_tokenizer(OPENS_REASONING), "completion", 100)[0]
    for name in ("chat_template", "response_prefix", "split_answers", "stop_words"):
        del state["flags"][name]
    (checkpoint / "run_state.json").write_text(json.dumps(state))
    Manifest(
        checkpoint, Manifest.read(checkpoint).files | list_files(checkpoint, [checkpoint / "run_state.json"])
    ).write()

    write(rows[1:])
    with pytest.raises(CheckpointError, match="the data or its tokens changed"):
        run(config)
    write(rows)
    assert log(run(config))[-1]["step"] == 3

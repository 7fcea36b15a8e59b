import pytest

from tests.data.support import summary

ROW = {"query": "q", "response": "a"}


@pytest.mark.parametrize("streaming", [False, True])
def test_a_name_is_one_line_of_text_and_no_part_of_the_fingerprint(streaming, prepare):
    names = {"maths": "maths", " a\nstep 3\t": "a step 3", 7: "7", 8.0: "8", "": None, None: None}
    rows = [ROW | {"channel": name} for name in names]
    flags = {"streaming": streaming, "dataset_shuffle": False, "load_from_cache_file": True}
    plain, data = prepare(rows, **flags), prepare(rows, enable_channel_loss=True, **flags)
    assert [sample.channel for sample in data.train or data.live] == list(names.values())
    assert all(sample.channel is None and not sample.columns for sample in plain.train or plain.live)
    assert data.fingerprint == plain.fingerprint
    assert "Columns not used: channel" in summary(plain) and "Columns not used" not in summary(data)
    assert "counts in loss_None (2 rows)" in summary(data)


def test_what_cannot_be_a_name_is_a_bad_row(prepare):
    data = prepare([ROW | {"channel": name} for name in ("a", ["a"], "a" * 201)], enable_channel_loss=True)
    assert len(data.train) == 1
    assert "`channel` is not text" in summary(data) and "over 200 characters" in summary(data)


def test_every_part_of_a_split_text_keeps_its_channel(prepare):
    rows, flags = [{"text": "abc " * 20, "source": "web"}], {"columns": {"source": "channel"}, "max_length": 8}
    data = prepare(rows, "text", truncation_strategy="split", enable_channel_loss=True, **flags)
    assert len(data.train) > 1 and {sample.channel for sample in data.train} == {"web"}

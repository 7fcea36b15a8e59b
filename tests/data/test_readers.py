import csv
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swift_megatron.data.io import readers
from swift_megatron.errors import DataError
from tests.data.support import assistant, numbered, summary, trained, user

ROWS = [{"query": "a\u2028b", "response": "é, \x85 ü"}, {"query": "two\nlines", "response": "007"}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
TABLE = 'query,response\na\u2028b,"é, \x85 ü"\n"two\nlines",007\n'


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("bom.jsonl", "\ufeff" + "\n".join(LINES)),
        ("crlf.jsonl", "\r\n".join(LINES) + "\r\n"),
        ("blank.jsonl", "\n \n" + "\n\n\t\n".join(LINES) + "\n\n"),
        ("joined.jsonl", "".join(f"\ufeff{line}\n" for line in LINES)),
        ("lines.json", "\n".join(LINES)),
        ("array.jsonl", json.dumps(ROWS)),
        ("PRETTY.JSON", json.dumps(ROWS, indent=2)),
        ("indented.json", LINES[0] + "\n" + json.dumps(ROWS[1], indent=2)),
        ("unbroken.jsonl", "".join(LINES)),
        ("arrays.json", "".join(f"[{line}]\n" for line in LINES)),
        ("trailing.json", f"[{LINES[0]},\n{LINES[1]},\n]"),
        ("case.jsonl", "\n".join(LINES).replace("query", "Query").replace("response", " RESPONSE")),
        ("clean.csv", TABLE),
        ("windows.csv", "\ufeff" + TABLE.replace("\n", "\r\n")),
        ("semicolons.csv", TABLE.replace("y,", "y;").replace("b,", "b;").replace('",0', '";0')),
        ("tabs.tsv", TABLE.replace("y,", "y\t").replace("b,", "b\t").replace('",0', '"\t0')),
        ("title.csv", "Questions, and answers\n\n" + TABLE.replace("query", "Query ") + ",\n\n"),
        ("spaced.csv", TABLE.replace("y,", "y, ").replace("b,", "b, ").replace('",0', '", 0')),
        ("sep.csv", "sep=,\n" + TABLE),
    ],
)
def test_a_resaved_file_gives_the_clean_files_samples(prepare, write, name, text):
    data = prepare(write(text, name))
    assert data.fingerprint == prepare(ROWS).fingerprint and not data.report.datasets[0].dropped


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("cut.jsonl", f'{LINES[0]}\n\n{{"query": "a"\n{LINES[1]}\n', "cut.jsonl, line 3: broken JSON"),
        ("quotes.jsonl", f"{LINES[0]}\n{{'query': 1}}\n", "quotes.jsonl, line 2: broken JSON"),
        ("open.json", f"[\n{LINES[0]},\n{LINES[1]}", "open.json, line 3: broken JSON"),
        ("comma.json", f"[\n{LINES[0]}\n{LINES[1]}]", "comma.json, line 3: broken JSON"),
        ("wide.jsonl", LINES[0].encode("utf-16"), "wide.jsonl, line 1: this is not UTF-8"),
        ("bare.csv", "query,response\na,b\n".encode("utf-16-le"), "bare.csv, line 1: this is not UTF-8"),
        ("latin.jsonl", f'{LINES[1]}\n{{"text": "é"}}'.encode("latin-1"), "latin.jsonl, line 2: this is not UTF-8"),
        ("quote.csv", 'query,response\na,b\n"c,d\ne,f\n', "quote.csv, line 3: broken table row"),
        ("other.csv", "Frage;Antwort\na;b\n", r"\['Frage', 'Antwort'\].*--columns"),
        ("twice.csv", "query,response,Response\na,b,c\n", "two columns are called 'response'"),
        ("deep.jsonl", '{"a":' * 70 + "1" + "}" * 70, "line 1: the row nests deeper"),
        ("deeper.json", "[" * 100_000, "line 1: the row nests deeper"),
        ("fake.parquet", "text", "not a readable parquet file"),
        ("empty.jsonl", "\n", "has no rows"),
        ("sheet.xlsx", "PK", r"\.csv"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 14 else "",
)
def test_a_damaged_file_stops_the_run_and_names_the_place(prepare, write, name, content, message):
    with pytest.raises(DataError, match=message):
        prepare(write(content, name))


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.txt", "rows.csv"])
def test_a_row_over_the_size_limit_is_refused(prepare, write, monkeypatch, name):
    monkeypatch.setattr(readers, "MAX_ROW_CHARACTERS", 100)
    first = "text" if name == "rows.csv" else LINES[0]
    with pytest.raises(DataError, match="line 2: the row is over the limit of 100"):
        prepare(write(f'{first}\n{{"text": "{"a" * 200}"}}\n', name))


def test_spreadsheet_cells_stay_literal(prepare, write, tokenizer):
    answers = ["NA", "007", "TRUE", "7.0", "nan", "null", "1e5", "[1, 2]", "a\nb"]
    table = "instruction,input,output\n" + "".join(f'ask,,"{answer}"\n' for answer in answers)
    data = prepare(write(table, "rows.csv"))

    assert [trained(tokenizer, sample) for sample in data.train] == [[f"{answer}<|im_end|>"] for answer in answers]
    assert "user\nask<|im_end|>" in tokenizer.decode(data.train[0].prompt)


def test_table_rows_are_reported_by_the_line_they_start_on(prepare, write):
    data = prepare(write('Title\nq;a\n"x\ny";b\nc;\nd;e;f\n', "rows.csv"), columns={"Q": "query", "A": "response"})
    dropped = {reason.split(";")[0]: drop.examples for reason, drop in data.report.datasets[0].dropped.items()}

    assert dropped["a completion is empty"][0].endswith("rows.csv, line 5")
    assert dropped["more cells than the header has"][0].endswith("rows.csv, line 6")


def test_turns_that_pandas_wrote_into_cells_are_turns(prepare, write):
    table = f'prompt,completion\n"{[user("q")]}","{[assistant("a")]}"\n'
    assert prepare(write(table, "rows.csv")).fingerprint == prepare([{"query": "q", "response": "a"}]).fingerprint


def table(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("inner", ["question,answer,label", "question;answer;label", "prompt|chosen|rejected"])
def test_a_header_inside_a_quoted_cell_is_text(prepare, write, delimiter, inner):
    rows = [[f"q{index}", f"a{index}"] for index in range(9)]
    rows[4][1] = f"Write this:\n{inner}\nx,y,1\nDone."
    data = prepare(write(table([["question", "answer"], *rows], delimiter), "rows.csv"))
    assert data.fingerprint == prepare([{"query": query, "response": text} for query, text in rows]).fingerprint


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from([["text"], ["id", "text"], ["question", "answer"], ["id", "prompt", "note"]]),
    st.lists(st.lists(st.sampled_from(["question", "answer", "label", ",", "\n", '"', "x"]), min_size=1).map("".join)),
    st.sampled_from(",;\t"),
)
def test_any_valid_table_gives_the_rows_that_pythons_reader_gives(tmp_path_factory, header, cells, delimiter):
    rows = [row for row in zip(*[iter(cells)] * len(header), strict=False) if "".join(row).strip()]
    delimiter = delimiter if len(header) > 1 else ","
    path = tmp_path_factory.getbasetemp() / "valid.csv"
    path.write_text(text := table([header, *rows], delimiter))
    expected = [row for row in csv.DictReader(io.StringIO(text), delimiter=delimiter) if list(row.values()) != header]
    assert [row for _, row in readers.read_rows(path, {}) if isinstance(row, dict)] == expected


@pytest.mark.parametrize("answer", [json.dumps(assistant("hi")), json.dumps([assistant("hi")]), str([user("q")])])
def test_an_answer_that_looks_like_a_turn_stays_text(prepare, write, tokenizer, answer):
    data = prepare(write(table([["question", "answer"], ["Show a turn.", answer]]), "rows.csv"))
    assert trained(tokenizer, data.train[0]) == [f"{answer}<|im_end|>"]


def test_the_summary_names_what_a_tables_reader_skips_or_interprets(prepare, write):
    header, row = ["prompt", "completion", ""], [json.dumps([user("q")]), "a", "stray"]
    lines = summary(prepare(write(table([["Answers"], header, row, header, row]), "rows.csv")))

    assert "kept 2 of 3 rows" in lines and "Dropped 1 row: the row repeats the header" in lines
    assert "Lines above the header are skipped: 1, from 'Answers'" in lines
    assert "Columns without a name are not used: 3" in lines and "Cells read as chat turns: prompt" in lines


@pytest.mark.parametrize("folder", ["saved", "saved/train"])
def test_a_saved_dataset_gives_its_own_rows_after_a_map(prepare, write, tmp_path, folder):
    import datasets

    datasets.Dataset.from_list(numbered(60)).save_to_disk(tmp_path / folder, num_shards=2)
    datasets.load_from_disk(tmp_path / folder).map(lambda row: {"response": "mapped"})
    write("PK", "saved/notes.xlsx")
    data = prepare(str(tmp_path / "saved"))

    assert len(list(tmp_path.glob(f"{folder}/cache-*.arrow"))) == 1
    assert data.fingerprint == prepare(numbered(60)).fingerprint
    assert "no part of the saved dataset are left out" in summary(data) and "notes.xlsx" in summary(data)
    next(tmp_path.glob(f"{folder}/data-*")).unlink()
    with pytest.raises(DataError, match="which is missing"):
        prepare(str(tmp_path / "saved"))


def test_parquet_adds_no_null_keys(prepare, tmp_path):
    rows = [
        {"messages": [user("q"), assistant("a")], "tools": [{"name": "f", "parameters": {"x": "int"}}], "label": None},
        {"messages": [user("q"), assistant("a", loss=True)], "tools": [{"name": "g", "parameters": {"y": "str"}}]},
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    assert prepare(str(tmp_path / "rows.parquet")).fingerprint == prepare(rows).fingerprint


def test_each_line_of_a_txt_file_is_a_text(prepare, write):
    expected = prepare([{"text": "One."}, {"text": " Two"}], "text")
    assert prepare(write("One. \r\n\r\n Two", "rows.txt"), "text").fingerprint == expected.fingerprint


def test_a_folder_is_read_in_name_order_without_its_other_splits(prepare, write, tmp_path):
    rows = numbered(4)
    write(rows[1:3], "set/train-2.jsonl"), write(rows[:1], "set/train-1.json"), write(rows[3:], "set/test.jsonl")
    write("notes", "set/README.txt"), write("{", "set/.hidden/x.json")
    data = prepare(str(tmp_path / "set"), val_dataset=[str(tmp_path / "set")])

    assert data.fingerprint == prepare(rows[:3]).fingerprint
    assert data.val.fingerprint == prepare(rows[3:]).fingerprint
    assert "test.jsonl" in data.report.warnings[0]


def test_a_missing_file_suggests_its_neighbour(prepare, write):
    with pytest.raises(DataError, match="no such file.*Did you mean .*rows.jsonl"):
        prepare(write(ROWS).replace("rows.jsonl", "row.jsonl"))


def test_hub_ids_load_through_datasets(prepare, monkeypatch, tmp_path):
    import datasets

    splits = datasets.DatasetDict(
        test=datasets.Dataset.from_list(numbered(1)), train=datasets.Dataset.from_list(numbered(3))
    )

    def load_dataset(name, subset, streaming):
        return {("owner/name", "main"): splits}[name, subset]

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    splits.save_to_disk(tmp_path / "saved")
    data = prepare("hf::owner/name:main", val_dataset=["owner/name:main"])

    assert data.fingerprint == prepare(numbered(3)).fingerprint == prepare(str(tmp_path / "saved")).fingerprint
    assert len(data.val) == 1
    with pytest.raises(DataError, match="owner/other: no such file or folder, and it cannot be loaded"):
        prepare("owner/other")
    with pytest.raises(DataError, match="ModelScope"):
        prepare("ms::owner/name")


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text('a"\\\n\u2028é😀]},'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab", max_size=2), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(VALUES, max_size=4), st.integers(0, 20), st.booleans(), st.booleans())
def test_json_reads_the_same_wherever_a_block_ends(tmp_path_factory, values, spare, as_array, escaped):
    rows = [{"value": value} for value in values]
    lines = [json.dumps(row, ensure_ascii=escaped) for row in rows]
    path = tmp_path_factory.getbasetemp() / "blocks.json"
    path.write_text("[" + ",\n".join(lines) + "]" if as_array else "\n".join(lines), encoding="utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(readers, "MAX_ROW_CHARACTERS", max(map(len, lines), default=1) + spare)
        assert list(readers.read_rows(path, {})) == list(enumerate(rows, 1))

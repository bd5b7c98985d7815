"""Folders, globs, Parquet files, hub data sets, and the table of readers."""

import datetime
import decimal
import json
import os
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from graftwork import UserError
from graftwork.data.readers import Row, read_rows
from graftwork.data.readers.sources import READERS, FileReader

TOOL_ROWS = [
    {"tools": [{"name": "add", "parameters": {"a": {"type": "number"}}}], "text": "007"},
    {"tools": [{"name": "find", "parameters": {"query": {"type": "string", "enum": ["x", None]}}}]},
]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"text\n{name}\n" if name.endswith(".csv") else json.dumps({"text": name}))


def texts(source):
    return [row.fields["text"] for row in read_rows(source, {"text"})]


def refusal(source):
    with pytest.raises(UserError) as caught:
        list(read_rows(source))
    return str(caught.value)


def test_a_folder_gives_its_data_files_in_order_and_names_the_rest(caplog):
    write("d/b.jsonl", "d/a.csv", "d/._a.csv", "d/c.xlsx", "d/old/e.jsonl")
    assert texts("d") == ["d/a.csv", "d/b.jsonl"]
    assert "c.xlsx, old" in caplog.text


def test_a_text_file_is_one_document_unless_it_lies_beside_rows(caplog):
    write("d/README.md", "d/b.txt", "rows/README.md", "rows/notes.txt", "rows/a.jsonl", "bare/README.md")
    Path("d/a.md").write_bytes("# Å\r\n\r\ntwo\r\n".encode("utf-16"))
    Path("d/blank.md").write_text(" \n")
    assert texts("d") == ['{"text": "d/README.md"}', "# Å\n\ntwo\n", '{"text": "d/b.txt"}']
    assert "skipping 1 that are blank: blank.md" in caplog.text and "b.txt is read as one document" in caplog.text
    assert texts("rows") == texts("rows/*") == ["rows/a.jsonl"]
    assert "README.md, notes.txt. To read the text files instead" in caplog.text
    assert "no data file exists there, other than README.md" in refusal("bare")
    assert len(texts("bare/README.md")) == 1 and "there is no text" in refusal("d/blank.md")


def test_nothing_past_max_rows_is_read():
    Path("d").mkdir()
    Path("d/a.jsonl").write_text('{"text": "a"}\n{"text": "b"}\nbroken')
    Path("d/b.jsonl").symlink_to("gone")
    assert [row.fields["text"] for row in read_rows("d", max_rows=2)] == ["a", "b"]


def test_a_glob_gives_its_files_in_order(tmp_path, monkeypatch):
    write("d/b1.jsonl", "d/a/c.jsonl", "d/a1.jsonl", "d/a[1].jsonl")
    assert texts("d/[ab]1.*") == ["d/a1.jsonl", "d/b1.jsonl"]
    assert texts("d/**/c.jsonl") == ["d/a/c.jsonl"]
    assert texts("d/a[1].jsonl") == ["d/a[1].jsonl"]
    monkeypatch.setenv("HOME", str(tmp_path / "d"))
    assert texts("~/b*") == texts("~/b1.jsonl") == ["d/b1.jsonl"]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("d/trian.jsonl", "Did you mean train.jsonl?"),
        ("d/train", "does not exist"),
        ("owner/rows.csv.gz", "does not exist"),
        ("a/b/c", "does not exist"),
        ("json", "does not exist"),
        ("~no-such-user/a.jsonl", "does not exist"),
        ("d/*.csv", "no data file"),
        ("sheets", "no data file"),
        ("sheets/a.xlsx", "not supported"),
        pytest.param("a" * 300, "cannot be read", id="long"),
    ],
)
def test_a_bad_source_is_named(source, cause):
    write("d/train.jsonl", "sheets/a.xlsx")
    message = refusal(source)
    assert message.startswith(f"{source}: ") and cause in message


def test_one_entry_in_the_table_adds_a_file_format(monkeypatch):
    def read_lines(path, known_columns):
        for number, line in enumerate(path.read_text().splitlines(), 1):
            yield Row({"text": line}, f"{path}, line {number}")

    write("d/a.jsonl", "d/c.log.gz")
    Path("d/b.log").write_text("one\ntwo\n")
    assert refusal("d/b.log").endswith(".jsonl, .ndjson, .json, .csv, .tsv, .txt, .md (each also as .gz) or .parquet.")
    monkeypatch.setitem(READERS, ".log", FileReader(read_lines, accepts_gzip=False))
    assert texts("d") == texts("d/*") == ["d/a.jsonl", "one", "two"]
    assert refusal("d/c.log.gz").endswith("or .parquet, .log.")


def test_a_broken_link_in_a_folder_is_refused():
    write("d/a.jsonl")
    Path("d/b.jsonl").symlink_to("gone")
    assert refusal("d").startswith("d/b.jsonl: cannot be read")


def test_parquet_rows_come_out_as_written():
    pq.write_table(pa.Table.from_pylist(TOOL_ROWS * 150), "a.parquet", row_group_size=200)
    rows = list(read_rows("a.parquet"))
    assert [row.fields for row in rows] == TOOL_ROWS * 150
    assert rows[-1].origin == "a.parquet, row 300"


def test_arrow_types_become_json_values():
    columns = {
        " maps ": pa.array([[[("a", 1), ("b", None)], []]], pa.large_list(pa.map_(pa.string(), pa.int8()))),
        "json": pa.array(['{"a": null}'], pa.json_()),
        "day": [datetime.date(2024, 1, 2)],
        "price": [decimal.Decimal("1.50")],
        "kind": pa.array(["x"]).dictionary_encode(),
    }
    pq.write_table(pa.table(columns), "a.parquet")
    assert [row.fields for row in read_rows("a.parquet")] == [
        {"maps": [{"a": 1, "b": None}, {}], "json": {"a": None}, "day": "2024-01-02", "price": "1.50", "kind": "x"}
    ]


def test_a_large_row_group_is_not_read_at_once():
    pq.write_table(pa.table({"text": [f"{n:1000}" for n in range(30_000)]}), "a.parquet", compression=None)
    before = pa.total_allocated_bytes()
    peak = max(pa.total_allocated_bytes() for _ in read_rows("a.parquet"))
    assert peak - before < Path("a.parquet").stat().st_size / 3


def test_bad_parquet_files_are_named():
    pq.write_table(pa.table([["a"], ["b"]], ["text", "text"]), "twice.parquet")
    assert refusal("twice.parquet").startswith("twice.parquet: two columns are named 'text'")
    Path("cut.parquet").write_bytes(Path("twice.parquet").read_bytes()[:-20])
    assert refusal("cut.parquet").startswith("cut.parquet: the file is cut")
    Path("name.parquet").write_bytes(Path("twice.parquet").read_bytes().replace(b"text", b"t\xffxt"))
    assert refusal("name.parquet").startswith("name.parquet: the file is cut, damaged")
    pq.write_table(pa.table({"text": pa.array([b"a", b"\xff"]).view(pa.string())}), "bytes.parquet")
    assert refusal("bytes.parquet").startswith("bytes.parquet, row 2: a cell cannot be read")


READ_SOURCES = """
import json, sys
from graftwork.data.readers import read_rows
from graftwork import UserError
for source in sys.argv[1:]:
    source, _, limit = source.partition(" ")  # "SOURCE 2" asks for two rows
    try:
        print(json.dumps([[row.origin, row.fields] for row in read_rows(source, (), int(limit) if limit else None)]))
    except UserError as error:
        print(json.dumps(str(error)))
"""


def read_in_a_new_process(*sources, prelude=""):
    """Read in a subprocess, since `datasets` takes its settings from the environment when it is imported."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(Path("cache").resolve())}
    command = [sys.executable, "-c", prelude + READ_SOURCES, *sources]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [json.loads(line) for line in output.splitlines()]


def test_a_source_selects_a_config_a_split_and_a_slice():
    # `datasets` loads a folder that has the data set's name as it would the hub's repository.
    write("owner/set/other.jsonl")
    pq.write_table(pa.Table.from_pylist(TOOL_ROWS), "owner/set/tools.parquet")
    pq.write_table(pa.table({"text": ["a", "b", "c"]}), "owner/set/plain.parquet")
    configs = [
        {"config_name": "tools", "data_files": "tools.parquet"},
        {"config_name": "plain", "data_files": [{"split": "test", "path": "plain.parquet"}]},
        {"config_name": "huge", "data_files": ["plain.parquet", "unread.parquet"]},
    ]
    Path("owner/set/unread.parquet").write_text("damaged")
    Path("owner/set/README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    sources = "owner/set:tools", "owner/set:plain@test[1:] 1", "owner/set:huge 2", "owner/set@train", "owner/set:plain"
    tools, sliced, limited, no_config, no_split, absent = read_in_a_new_process(*sources, "nobody/set")
    assert [fields["text"] for _, fields in limited] == ["a", "b"]
    assert tools == [[f"owner/set:tools@train, row {number}", row] for number, row in enumerate(TOOL_ROWS, 1)]
    assert sliced == [["owner/set:plain@test[1:], row 1", {"text": "b"}]]
    assert "'tools'" in no_config and "'plain'" in no_config
    assert no_split.startswith("owner/set:plain@train: ") and "'test'" in no_split
    assert absent.startswith("nobody/set@train: there is no such file or folder, and the hub did not give it")


def test_only_parquet_and_the_hub_need_the_data_extra():
    write("a.jsonl", "a.parquet")
    without_extra = "import sys; sys.modules.update(pyarrow=None, datasets=None)"
    plain, parquet, hub = read_in_a_new_process("a.jsonl", "a.parquet", "owner/set", prelude=without_extra)
    assert plain == [["a.jsonl, line 1", {"text": "a.jsonl"}]]
    assert "`data` extra" in parquet and "`data` extra" in hub

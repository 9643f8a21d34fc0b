"""Manifests that are CSV, TSV or a single JSON object."""

import json

import pytest
from helpers import LFS_POINTER, gzipped, keys, run, save

import streamshards as ss

ROWS = [
    {"id": "007", "file_name": "a.jpg", "text": "a café, at night"},
    {"id": "8", "file_name": "b.jpg", "text": 'a "fern"; moss\nand stones'},
    {"id": "9", "file_name": "c.jpg", "text": ""},
]
TABLE = """id|file_name|text
007|a.jpg|"a café, at night"
8|b.jpg|"a ""fern""; moss\nand stones"
9|c.jpg|
"""
CSV = TABLE.replace("|", ",")
COLUMNS = {name: [row[name] for row in ROWS] for name in ROWS[0]}
FORMS = {
    "commas": CSV,
    "semicolons": TABLE.replace("|", ";"),
    "tabs": TABLE.replace("|", "\t"),
    "bars": TABLE,
    "spaces after commas": TABLE.replace("|", ", "),
    "spaces after values": CSV.replace(".jpg", ".jpg ").replace("007", "007 "),
    "excel's hint": "sep=;\r\n" + TABLE.replace("|", ";").replace("\n", "\r\n"),
    "cr": CSV.replace("\n", "\r"),
    "bom": CSV.encode("utf-8-sig"),
    "utf-16": TABLE.replace("|", "\t").encode("utf-16"),
    "gzipped": gzipped(CSV.encode()),
    "empty rows": "\n,,\n" + CSV.replace("\n9", "\n\n,,\n9") + ",,\n",
    "a repeated header": CSV.replace("\n9", "\nid,file_name,text\n9"),
    "a key in capitals": CSV.replace("id", "ID", 1),
    "columns": json.dumps(COLUMNS, indent=2),
    "columns on one line": json.dumps(COLUMNS),
    "pandas": json.dumps({name: dict(enumerate(cells)) for name, cells in COLUMNS.items()}),
    "keyed": json.dumps({r["file_name"]: {"id": r["id"], "text": r["text"]} for r in ROWS}),
    "wrapped": json.dumps({"data": ROWS}),
}


def rows_of(tmp_path, content, **options):
    path = save(tmp_path / "rows", content if isinstance(content, bytes) else content.encode())
    samples = run(ss.manifest(path, **options))
    return [{name: each[name] for name in each if name[:2] != "__"} for each in samples]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("form", FORMS)
def test_tables_as_people_save_them(form, tmp_path):
    assert rows_of(tmp_path, FORMS[form], key="id") == ROWS


@pytest.mark.parametrize("title", ["Photos", "Photos,,", "Photos of 2024, by Ann\n"])
def test_a_title_above_the_header_is_named(title, tmp_path):
    with pytest.warns(RuntimeWarning, match="line 1 is taken for a title"):
        assert rows_of(tmp_path, f"{title}\n{CSV}") == ROWS


def test_quotation_marks_are_text_in_a_plain_tsv(tmp_path):
    rows = rows_of(tmp_path, 'n\ttext\n1\t"Jaws", a poster\n2\t"open\n3\t12" vinyl\n')
    assert [row["text"] for row in rows] == ['"Jaws", a poster', '"open', '12" vinyl']


def test_a_long_cell(tmp_path):
    assert rows_of(tmp_path, f"n,data\n1,{'A' * 500_000}") == [{"n": "1", "data": "A" * 500_000}]


def test_a_row_of_another_width_is_a_bad_sample(tmp_path):
    path = save(tmp_path / "rows.csv", b"id,text\n1,one\n2,a cat, asleep\n3\n4,four\n")
    with pytest.raises(ss.SampleError, match="line 3: the row has 3 cells.*needs quotes"):
        list(ss.manifest(path))
    assert keys(run(ss.manifest(path, key="id"), on_error="skip")) == ["1", "4"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a.jpg,a fern\nb.jpg,moss\n", "no header"),
        ("a fern\thttps://host/a\nmoss\thttps://host/b\n", "no header"),
        ("text,text\na,b\n", "two columns named 'text'"),
        (CSV[:-20], "line 3: the CSV is cut short"),
        (CSV.encode("cp1252"), "caf.*save it as UTF-8"),
        (CSV.encode("utf-16-le"), "UTF-16 with no byte-order mark"),
        (b"PAR1\x15\0", "Parquet"),
        (LFS_POINTER, "Git LFS pointer"),
        ('{"urls": ["a", "b"], "texts": ["c"]}', "2 in 'urls', 1 in 'texts'"),
        ('{"info": {}, "images": [{"id": 1}], "annotations": [{"id": 1}]}', "which are the rows"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_cause(content, message, tmp_path):
    with pytest.raises(ss.ConfigError, match=message):
        rows_of(tmp_path, content)


def test_an_object_of_captions_and_one_that_is_a_row(tmp_path):
    assert rows_of(tmp_path, '{"a.jpg": "fern"}') == [{"file_name": "a.jpg", "text": "fern"}]
    row = {"id": 1, "tags": ["a", "b"]}
    assert rows_of(tmp_path, json.dumps(row, indent=1)) == [row]
    with pytest.warns(RuntimeWarning, match="is read as one row"):
        assert len(rows_of(tmp_path, '{"name": "set", "images": [{"id": 1}, {"id": 2}]}')) == 1


def test_keys_that_pandas_made_floats(tmp_path):
    path = save(tmp_path / "rows.jsonl", b'{"id": 7.0}\n{"id": 7.5}\n{"id": 1e20}')
    with ss.manifest(path, key="id").loader(on_error="skip") as loader:
        assert keys(loader) == ["7"]
    assert "it has 7.5" in loader.skipped[0].reason


def test_a_misnamed_column_is_told_with_those_there_are(tmp_path):
    with pytest.raises(ss.SampleError, match=r"'file_name'; its columns are \['File Name', 'Text'"):
        rows_of(tmp_path, "File Name,Text\na.jpg,fern", files="file_name")

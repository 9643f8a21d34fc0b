import hashlib
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import run, save

import streamshards as ss


def digest(n):
    return hashlib.sha256(b"%d" % n)


@pytest.fixture(autouse=True)
def data(tmp_path):
    for shard, numbers in enumerate([range(4), range(4, 6), range(6, 9)]):
        records = {
            n: {"url": f"http://x/{n % 8}'", "sha256": digest(n).hexdigest()} for n in numbers
        }
        members = [(f"{n:03d}.json", json.dumps(each).encode()) for n, each in records.items()]
        save(tmp_path / f"data/{shard}.tar", members)


def joined(field):
    samples = run(ss.shards("data").join("out", missing="drop"))
    return {int(sample["__key__"]): sample[field] for sample in samples}


@pytest.mark.parametrize("table", ["table", "t.csv", "t.jsonl"])
def test_matched_unmatched_and_ambiguous_samples(cli, tmp_path, table):
    rows = [(7, "g"), (0, "a"), (2, "b"), (2, "b"), (3, "c"), (3, "d"), (99, "z")]
    rows = [{"URL": f"http://x/{n}'", 'new "text"': text} for n, text in rows]
    (tmp_path / "table").mkdir()
    for name, part in {"a": rows[:3], "b": rows[3:]}.items():
        pq.write_table(pa.Table.from_pylist(part), tmp_path / f"table/{name}.parquet")
    save(tmp_path / "t.jsonl", "\n".join(map(json.dumps, rows)).encode())
    lines = ['URL;"new ""text"""', *(";".join(row.values()) for row in rows)]
    save(tmp_path / "t.csv", "\r\n".join(lines).encode("utf-16"))
    report = cli("align", "data", table, "--on", "url", "--out", "out", "--json")
    counts = [
        report[name] for name in ("matched", "unmatched", "ambiguous", "table_rows", "shards")
    ]
    assert counts == [4, 4, 1, 7, 3]
    assert joined('new "text"') == {0: "a", 2: "b", 7: "g", 8: "a"}
    assert "--overwrite" in cli("align", "data", table, "--on", "url", "--out", "out", code=2)


@pytest.mark.parametrize(
    ("on", "ids"),
    [
        ("sha256", [digest(5).digest(), None]),
        ("sha256", [digest(5).hexdigest().upper(), ""]),
        ("__key__", [5, 77]),
    ],
)
def test_ids_as_raw_hashes_in_upper_case_or_as_numbers(cli, tmp_path, server, on, ids):
    table = pa.table({"id": ids, "texts": [["a", "b"], []], "other": [1, 2]})
    pq.write_table(table, tmp_path / "t.parquet")
    url = server.add("t.parquet", (tmp_path / "t.parquet").read_bytes())
    cli("align", "data", url, "--on", on, "--column", "id", "--keep", "texts", "--out", "out")
    assert joined("texts") == {5: ["a", "b"]}
    assert pq.read_schema("out/0.parquet").names == ["__key__", "texts"]


def test_what_cannot_be_aligned_says_why_and_writes_nothing(cli, tmp_path):
    def refusal(table, *options):
        return cli("align", "data", table, "--out", "out", *options, code=2)

    (tmp_path / "t").mkdir()
    pq.write_table(pa.table({"url": ["https://x/0"], "a": [1]}), tmp_path / "t/0.parquet")
    assert "\"http://x/0'\", and one of the table's is 'https://x/0'" in refusal("t", "--on", "url")
    assert "0.parquet: it has no column 'uid', only 'url'" in refusal("t", "--on", "uid")
    assert "its JSON has ['url', 'sha256']" in refusal("t", "--on", "link", "--column", "url")
    save(tmp_path / "t/1.parquet", b"PAR1 cut")
    assert "1.parquet: it is no Parquet file" in refusal("t", "--on", "url")
    assert not (tmp_path / "out").exists()

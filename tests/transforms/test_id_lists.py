import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import keys, run, save

import streamshards as ss

pytestmark = pytest.mark.usefixtures("own_cache")
KEYS = ["001", "002", "Paris, France"]
SAMPLES = ss.samples([{"__key__": key} for key in KEYS])


def test_an_empty_list_excludes_nothing(tmp_path):
    np.save(tmp_path / "ids.npy", [])
    pq.write_table(pa.table({}), tmp_path / "ids.parquet")
    texts = [save(tmp_path / f"{n}.txt", text) for n, text in enumerate([b"", b"\n", b"[]"])]
    for ids in (np.array([]), tmp_path / "ids.npy", tmp_path / "ids.parquet", *texts):
        assert keys(run(SAMPLES.subset(ids, exclude=True))) == KEYS
    with pytest.raises(ss.ConfigError, match="would keep nothing"):
        run(SAMPLES.subset(texts[0]))


@pytest.mark.parametrize(
    "text",
    [
        "002,003",
        "7 002",
        "001\n3; 2",
        '"002","003"',
        "['002']",
        json.dumps([*map(str, range(20_000))]),
    ],
    ids=lambda text: text[:12],
)
@pytest.mark.parametrize("exclude", [False, True])
def test_ids_that_share_a_line_are_refused_in_few_words(text, exclude, tmp_path):
    with pytest.raises(ss.ConfigError, match="ids.txt has .* one id to a line") as caught:
        run(SAMPLES.subset(save(tmp_path / "ids.txt", text.encode()), exclude=exclude))
    assert len(str(caught.value)) < 500


def test_an_accent_may_be_stored_apart_from_its_letter(tmp_path):
    names = ["caf\u00e9", "cafe\u0301", "cafe"]
    samples = ss.samples([{"__key__": name} for name in names])
    for name in names[:2]:
        ids = save(tmp_path / f"{len(name)}.txt", name.encode())
        assert keys(run(samples.subset(ids, exclude=True))) == ["cafe"]


def test_an_id_may_hold_a_comma(tmp_path):
    ids = save(tmp_path / "ids.txt", b'Paris, France\n"001,002"\n')
    assert keys(run(SAMPLES.subset(ids))) == ["Paris, France"]

import json
from pathlib import Path

from helpers import keys, photo, run
from test_docs import run_page

import streamshards as ss

NAMES = ["coffee", "rocket", "astronaut", "chelsea"]


def test_the_page_runs_from_captions_to_an_export(cli, own_cache):
    samples = [{"__key__": name, "jpg": photo(name).reduce(2), "txt": name} for name in NAMES]
    ss.write(samples, "data", shard_samples=2)
    ss.caption("data", "captions", model=lambda _, texts: [f"a photo of {x}" for x in texts])
    cli("score", "data", "--captions", "captions", "--out", "scores", "--format", "parquet")
    names = run_page("docs/curating.md")
    ranked = sorted(ss.parquet("scores"), key=lambda row: row["caption_score"])
    assert sorted(keys(run(names["training"]))) == sorted(keys(ranked[2:]))
    rows = map(json.loads, Path("tuning/metadata.jsonl").read_text().splitlines())
    captions = {each["__key__"]: each["caption"] for each in names["curated"]}
    assert {Path(row["file_name"]).stem: row["text"] for row in rows} == captions

"""Exports with `shuffle` and `shard_samples`."""

import json
import shutil

import pytest
from helpers import job_status, keys, pair, save, succeed, torchrun
from job_contract import files_in

import streamshards as ss

SHUFFLED = {"shuffle": True, "shard_samples": 25}


@pytest.fixture
def data(tmp_path):
    for shard in range(4):
        add(tmp_path / "data", shard)
    return tmp_path / "data"


def add(folder, shard, count=30):
    save(folder / f"{shard}.tar", [m for n in range(count) for m in pair(f"{shard}-{n}")])


def members(data):
    return {x["__key__"]: {n: v for n, v in x.items() if n[0] != "_"} for x in ss.shards(data)}


def test_even_tars_hold_a_permutation_by_the_seed(data, tmp_path):
    ss.export(ss.shards(data), out := tmp_path / "out", **SHUFFLED)
    sizes = {f"0000{n}.tar": 25 for n in range(4)} | {"00004.tar": 20}
    assert json.loads((out / "sizes.json").read_text()) == sizes
    assert {name: len(list(ss.shards(out / name))) for name in sizes} == sizes
    assert members(out) == members(data)
    assert all(len({key[0] for key in keys(ss.shards(out / name))}) == 4 for name in sizes)
    assert sum(path.stat().st_size for path in (out / ".streamshards").rglob("*.bin")) < 4000
    ss.export(ss.shards(data), other := tmp_path / "other", shuffle=True, seed=1)
    assert keys(ss.shards(other)) != keys(ss.shards(out)) and len(files_in(other)) == 5
    ss.export(ss.shards(data), tmp_path / "cut", shard_samples=7)
    assert keys(ss.shards(tmp_path / "cut")) == keys(ss.shards(data))


def test_keys_that_clash_are_made_unique_and_tell_their_origin(tmp_path):
    for name, record in (("a", b'{"url": "u", "original_key": 7}'), ("b", None), ("c", b"{cut")):
        fields = {"txt": name.encode()} | ({"json": record} if record else {})
        samples = [(f"{key}.{x}", fields[x]) for key in ("0", "1", "0_3") for x in fields]
        save(tmp_path / f"data/{name}.tar", samples)
    ss.export(ss.shards(tmp_path / "data"), tmp_path / "out", shard_samples=9)
    found = members(tmp_path / "out")
    origins = [json.loads(x.get("origin.json") or x["json"]) for x in found.values()]
    expected = [(shard, key) for shard in "abc" for key in ("0", "1", "0_3")]
    assert [(x["original_shard"], x["original_key"]) for x in origins] == expected
    assert [x["txt"].decode() for x in found.values()] == list("aaabbbccc")
    assert origins[0]["earlier_origin"] == {"original_key": 7}
    assert origins[0]["url"] == "u" and list(found.values())[-1]["json"] == b"{cut"


def test_late_ranks_say_what_remains_and_give_the_same_bytes(data, tmp_path):
    def run(rank):
        return ss.export(ss.shards(data), out, rank=rank, world_size=3, **SHUFFLED).remaining

    out = tmp_path / "out"
    assert "2 of 4 shards are still to be read" in run(0) and not files_in(out)
    assert "run each rank once more" in run(2)
    assert "3 files are still to be written. Run these ranks again: 0, 2" in run(1)
    assert job_status(out)["remaining"] and run(2) and run(0) is None and run(1) is None
    ss.export(ss.shards(data), tmp_path / "whole", **SHUFFLED)
    assert files_in(out) == files_in(tmp_path / "whole")
    add(data, 1, 3)  # a shard of rank 1 changes, and the others have to notice
    assert [run(rank) for rank in (0, 2, 1, 0, 2, 1)][-1] is None
    assert members(out) == members(data) and len(files_in(out)) == 5


def test_a_lost_or_edited_tar_and_a_damaged_copy(data, tmp_path):
    ss.export(ss.shards(data), out := tmp_path / "out", **SHUFFLED)
    before = files_in(out)
    (out / "00001.tar").unlink()
    assert "00001.tar is missing" in str(job_status(out)["unsound"])
    for rank in (0, 1):
        ss.export(ss.shards(data), out, rank=1 - rank, world_size=2, **SHUFFLED)
    next((out / ".streamshards/scratch").iterdir()).write_bytes(b"x" * 99_999)
    with pytest.raises(ss.StreamShardsError, match="was damaged; run the export again"):
        ss.export(ss.shards(data), out, **SHUFFLED)
    ss.export(ss.shards(data), out, **SHUFFLED)
    assert files_in(out) == before
    shutil.copy(data / "0.tar", out / "00002.tar")
    assert ss.export(ss.shards(data), out, **SHUFFLED).already_done == 4
    ss.export(ss.shards(data), out, overwrite=True, **SHUFFLED)
    assert files_in(out) == before and len(list((out / ".streamshards/kept").iterdir())) == 1


def test_other_settings_or_shards_leave_no_old_tar_and_lose_none(data, tmp_path):
    ss.export(ss.shards(data), out := tmp_path / "out", **SHUFFLED)
    with pytest.raises(ss.ConfigError, match="shard_samples was 25, now 60"):
        ss.export(ss.shards(data), out, shuffle=True, shard_samples=60)
    for options in ({"shard_samples": 60}, {}, SHUFFLED):
        ss.export(ss.shards(data), out, overwrite=True, **options)
        assert sorted(keys(ss.shards(out))) == sorted(members(data))
    assert not (out / ".streamshards/kept").exists()
    before, urls = members(out), [data / f"{n}.tar" for n in range(5)]
    shutil.rmtree(data)
    add(data, 4)
    with pytest.raises(ss.ConfigError, match="4 shards that this run was not given"):
        ss.export(ss.shards(data), out, **SHUFFLED)
    assert "4 of 5 shards" in ss.export(ss.shards(urls), out, **SHUFFLED).remaining
    assert members(out) == before


def test_a_broken_shard_holds_the_tars_back_until_it_is_left_out(data, tmp_path, cli):
    (data / "3.tar").write_bytes((data / "3.tar").read_bytes()[:5000])
    options = "--out", "out", "--shuffle", "--shard-samples", 25
    cli("export", "data", *options, code=1)
    assert not files_in(tmp_path / "out")
    cli("export", "data/{0..2}.tar", *options)
    assert len(members(tmp_path / "out")) == 90 and "3 of 3 shards" in cli("status", "out")
    with pytest.raises(ss.ConfigError, match="are for tars"):
        ss.export(ss.shards(data), "table", format="csv", shuffle=True)


def test_one_command_does_all_under_torchrun(data, tmp_path):
    (program := tmp_path / "both.py").write_text(
        "import streamshards as ss\n"
        "assert not ss.dedup('data', 'dups').remaining\n"
        f"assert not ss.export(ss.shards('data').join('dups'), 'out', **{SHUFFLED}).remaining\n"
    )
    succeed(torchrun(2, program), cwd=tmp_path)
    ss.export(ss.shards(data).join(tmp_path / "dups"), tmp_path / "whole", **SHUFFLED)
    assert files_in(tmp_path / "out") == files_in(tmp_path / "whole")

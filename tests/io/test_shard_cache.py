import hashlib
import os
import signal
import subprocess
import sys

import pytest
from helpers import execute, keys, run, save, tar, wait_until

import streamshards as ss


def shard(key, size=50_000):
    return tar([(f"{key}.x", bytes(size))])


def test_a_second_pass_asks_for_nothing(server, tmp_path):
    urls = [server.add(f"{folder}/0.tar", shard(folder)) for folder in "ab"]
    pipeline = ss.shards(urls, cache_dir=tmp_path)
    assert keys(pipeline) == keys(pipeline) == ["a", "b"]
    assert len(server.requests) == 2
    assert [path.suffix for path in tmp_path.iterdir()] == [".shard"] * 2


def test_the_least_recently_used_goes_and_other_files_stay(server, tmp_path):
    (tmp_path / "mine.tar").write_bytes(bytes(500_000))
    urls = {key: server.add(f"{key}.tar", shard(key)) for key in "abc"}
    urls["L"] = server.add("L.tar", shard("L", 200_000))
    for key in "abacLab":
        assert keys(ss.shards(urls[key], cache_dir=tmp_path, cache_size=130_000)) == [key]
    assert "".join(path[1] for path, _, _ in server.requests) == "abcLb"
    assert len(list(tmp_path.iterdir())) == 3
    assert (tmp_path / "mine.tar").exists()


def test_nothing_broken_is_kept(server, tmp_path):
    url = server.add("a.tar", b"<html>try later</html>")
    with pytest.raises(ss.ShardError):
        run(ss.shards(url, cache_dir=tmp_path))
    assert not list(tmp_path.iterdir())
    server.add("a.tar", shard("a"))
    run(ss.shards(url, cache_dir=tmp_path))
    os.truncate(next(tmp_path.iterdir()), 700)
    with pytest.raises(ss.ShardError):
        run(ss.shards(url, cache_dir=tmp_path))
    assert keys(ss.shards(url, cache_dir=tmp_path)) == ["a"]


def reader(urls, folder, setup=""):
    code = f"""{setup}
import streamshards as ss
pipeline = ss.shards({urls}, cache_dir={str(folder)!r}, cache_size=130_000)
print("".join(sample["__key__"] for _ in range(15) for sample in pipeline))"""
    return [sys.executable, "-c", code]


def test_processes_share_it_and_clean_up_after_a_killed_one(server, tmp_path):
    server.script = [{"stall": 40_000}]
    urls = [server.add(f"{key}.tar", shard(key)) for key in "abcd"]
    with subprocess.Popen(reader(urls[:1], tmp_path)) as victim:
        wait_until(lambda: any(path.stat().st_size for path in tmp_path.glob("*.part")))
        victim.send_signal(signal.SIGKILL)
    readers = [subprocess.Popen(reader(urls, tmp_path), stdout=subprocess.PIPE) for _ in range(2)]
    assert [each.communicate()[0] for each in readers] == [b"abcd" * 15 + b"\n"] * 2
    assert [path.suffix for path in tmp_path.iterdir()] == [".shard"] * 2


def test_a_full_disk_streams_with_one_warning(server, tmp_path):
    urls = [server.add(f"{key}.tar", shard(key)) for key in "ab"]
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))"
    result = execute(reader(urls, tmp_path, full))
    assert result.stdout == "ab" * 15 + "\n"
    assert result.stderr.count("streaming instead") == 1
    assert not list(tmp_path.iterdir())


def test_urls_that_differ_only_in_their_query_are_different_shards(server, tmp_path):
    for key in "ab":
        url = server.add("get", shard(key))
        assert keys(ss.shards(f"{url}?key={key}", cache_dir=tmp_path)) == [key]


def test_one_command_gives_other_shards_in_other_surroundings(tmp_path, monkeypatch):
    cache = tmp_path / "cache"
    for key in "ab":
        save(tmp_path / key / "0.tar", shard(key))
        monkeypatch.chdir(tmp_path / key)
        monkeypatch.setenv("FOLDER", str(tmp_path / key))
        assert keys(ss.shards("pipe:cat 0.tar", cache_dir=cache)) == [key]
        monkeypatch.chdir(tmp_path)
        assert keys(ss.shards('pipe:cat "$FOLDER"/0.tar', cache_dir=cache)) == [key]


def test_the_server_counts_and_a_renewed_token_does_not(server, tmp_path, monkeypatch):
    fetch = f'curl -s -H "X-Token: $MY_TOKEN" {server.add("0.tar", shard("a"))}'
    pipeline = ss.shards(f"pipe:{fetch} # stands for s3://bucket/0", cache_dir=tmp_path)
    for endpoint, token, requests in [("one", "x", 1), ("one", "y", 1), ("two", "y", 2)]:
        monkeypatch.setenv("AWS_PROFILE", endpoint)
        monkeypatch.setenv("MY_TOKEN", token)
        assert keys(pipeline) == ["a"]
        assert len(server.requests) == requests


def test_a_copy_of_the_first_release_is_found(server, tmp_path):
    url = server.add("a.tar", shard("a"))
    save(tmp_path / f"{hashlib.sha256(url.encode()).hexdigest()}.shard", shard("a"))
    assert keys(ss.shards(url, cache_dir=tmp_path)) == ["a"]
    assert not server.requests


def test_a_resume_does_not_blame_the_shard_for_a_cut_copy(server, tmp_path):
    url = server.add("a.tar", tar([(f"{n}.x", bytes(5000)) for n in range(9)]))
    with ss.shards(url, cache_dir=tmp_path).loader() as loader:
        states = [loader.state_dict() for _ in loader]
        os.truncate(next(tmp_path.iterdir()), 700)
        loader.load_state_dict(states[5])
        assert keys(loader) == ["6", "7", "8"]


def test_a_url_is_no_cache_folder(paths):
    with pytest.raises(ss.ConfigError, match="s3://bucket/cache is a URL"):
        ss.shards(paths, cache_dir="s3://bucket/cache")

"""What this machine lacks is never skipped as a fault of the data."""

import sys

import pytest
from helpers import execute, gzipped, save

PROGRAM = """
import os, resource, signal, sys
import streamshards as ss

def no_disk():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

def no_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))

for name, pipeline, lack in {cases}:
    list(pipeline)  # all is well, and every module is imported
    if os.fork():
        os.wait()
        continue
    lack()
    try:
        with pipeline.loader(on_error="skip-shards", max_skipped=1, workers=0) as loader:
            print(name, "went on:", len(list(loader)), loader.skipped)
    except ss.StreamShardsError as error:
        print(name, type(error).__name__, error)
    sys.stdout.flush()
    os._exit(0)
"""


def outcomes(tmp_path, cases):
    listed = "".join(f"({name!r}, {case})," for name, case in cases.items())
    result = execute([sys.executable, "-c", PROGRAM.format(cases=f"[{listed}]")], cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    return dict(line.split(" ", 1) for line in result.stdout.splitlines()), result.stderr


def test_no_disk_and_no_descriptors(server, tmp_path):
    members = [(f"{n}.{kind}", b"x" * 5000) for kind in ("bin", "txt") for n in range(9)]
    save(tmp_path / "x.tar", members)
    url = server.add("x.tar", (tmp_path / "x.tar").read_bytes())
    cases = {
        "spill": "ss.shards('x.tar', limits=ss.Limits(waiting_bytes=1)), no_disk",
        "file": "ss.shards('x.tar'), no_descriptors",
        "pipe": "ss.shards('pipe:cat x.tar', require=['bin', 'txt']), no_descriptors",
        "http": f"ss.shards({url!r}, require=['bin', 'txt']), no_descriptors",
    }
    found, stderr = outcomes(tmp_path, cases)
    assert list(found) == list(cases), stderr
    assert all(each.startswith("DataError") and "This machine" in each for each in found.values())
    assert "TMPDIR" in found["spill"] and "Too many open files" in found["http"]


@pytest.mark.parametrize("pack", [bytes, gzipped])
def test_no_disk_for_a_manifests_index_or_copy(pack, tmp_path):
    save(tmp_path / "rows.jsonl", pack(b'{"n": 1}\n' * 500))
    code = """
import resource, signal, tempfile, streamshards as ss
tempfile.gettempdir()
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
list(ss.manifest("rows.jsonl").loader(on_error="skip-shards"))"""
    last = execute([sys.executable, "-c", code], cwd=tmp_path).stderr.splitlines()[-1]
    assert "DataError" in last and "TMPDIR" in last and "This machine" in last

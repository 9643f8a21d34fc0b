import random
import threading

import fsspec
import pytest
from helpers import run, tar, wait_until

import streamshards as ss
from streamshards.core.concurrency import CancelScope
from streamshards.io.remote.http import connect_http
from streamshards.io.remote.read_ahead import PIECE, read_ahead
from streamshards.io.streams import RemoteStream

PAYLOADS = [random.Random(n).randbytes(1 << 20) for n in range(30)]
SLOW_START = {"delay": 0.3}


@pytest.fixture
def url(server, quick_retries):
    server.offers_ranges = True
    return server.add("0.tar", tar([(f"{n}.bin", data) for n, data in enumerate(PAYLOADS)]))


@pytest.fixture
def s3_url(server, url, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    store = {"endpoint_url": url.removesuffix("/0.tar"), "key": "dummy", "secret": "dummy"}
    monkeypatch.setitem(fsspec.config.conf, "s3", store)
    server.add("bucket/0.tar", server.files["/0.tar"])
    return "s3://bucket/0.tar"


def has_range_threads():
    return any("range" in each.name for each in threading.enumerate())


def payloads(url, **options):
    return [sample["bin"] for sample in run(ss.shards(url, **options))]


@pytest.mark.parametrize("then", [[], [{}, {"status": 503}, {}, {"cut": 0}]])
def test_a_slow_connection_is_given_up_for_ranges_which_may_fail_too(server, url, then):
    server.script = [SLOW_START, *then]
    assert payloads(url) == PAYLOADS
    assert len(server.requests) > 3


def test_a_shard_that_changes_between_two_ranges_is_refused(server, url):
    server.script = [SLOW_START, {}, {}, {"replace": server.files["/0.tar"][::-1]}]
    with pytest.raises(ss.ShardError, match="changed while"):
        payloads(url)


@pytest.mark.parametrize("lacking", ["ranges", "etags"])
def test_one_connection_goes_on_where_ranges_cannot_be_trusted(server, url, lacking):
    setattr(server, lacking, False)
    server.script = [SLOW_START]
    assert payloads(url) == PAYLOADS
    assert len(server.requests) <= 2


@pytest.mark.parametrize("which", ["url", "s3_url"])
def test_a_range_that_is_answered_in_part_is_no_failure(server, which, request):
    server.script, server.longest_range = [SLOW_START], 1_000_000
    assert payloads(request.getfixturevalue(which), retries=0) == PAYLOADS


def test_one_broken_connection_is_one_failure_where_ranges_are_short(server, url, caplog):
    caplog.set_level("INFO", "streamshards")
    server.script, server.longest_range = [{"cut": 5000}], 1_000_000
    assert payloads(url) == PAYLOADS
    assert caplog.text.count("going on from byte") == 1


def test_a_store_that_ignores_ranges_is_said_to(server, s3_url):
    server.ranges = False
    with pytest.raises(ss.ShardError, match="does not serve ranges"):
        payloads(s3_url)


def test_closing_a_stream_hangs_up_on_ranges_that_stall(server, url):
    server.script = [SLOW_START, {}, *[{"stall": 0}] * 20]
    stream = RemoteStream(url, 0, connect_http, 0, 120, CancelScope())
    assert stream.read(512)
    wait_until(lambda: len(server.requests) >= 4)
    stream.close()
    wait_until(lambda: not has_range_threads(), seconds=30)  # the server gives up after 60


def test_all_files_together_have_a_bounded_number_of_pieces_on_their_way():
    begun, taken = [], 0

    def fetch(start, stop):
        begun.append(start)
        threading.Event().wait(0.01)
        return bytes(stop - start)

    files = [read_ahead(fetch, 0, 40 * PIECE, CancelScope()) for _ in range(3)]
    ahead = []
    for file in files * 20:
        taken += bool(next(file))
        ahead.append(len(begun) - taken)
    assert 8 < max(ahead) <= 16 + len(files)
    for file in files:
        file.close()
    wait_until(lambda: not has_range_threads())

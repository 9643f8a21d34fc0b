import random
import threading

import pytest
from helpers import run, tar, wait_until

import streamshards as ss
from streamshards.core.concurrency import CancelScope
from streamshards.io.read_ahead import PIECE, read_ahead

PAYLOADS = [random.Random(n).randbytes(1 << 20) for n in range(30)]
SLOW_START = {"delay": 0.3}


@pytest.fixture
def url(server, quick_retries):
    server.offers_ranges = True
    return server.add("0.tar", tar([(f"{n}.bin", data) for n, data in enumerate(PAYLOADS)]))


def payloads(url):
    return [sample["bin"] for sample in run(ss.shards(url))]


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
    wait_until(lambda: not any("range" in each.name for each in threading.enumerate()))

import gc
import io
import json
import logging
import random
import sys

import pytest
from helpers import (
    LFS_POINTER,
    execute,
    free_port,
    gzipped,
    is_running,
    keys,
    piped,
    resources,
    save,
    tar,
    wait_until,
)

import streamshards as ss

KEYS = [f"{n:02d}" for n in range(40)]
pytestmark = pytest.mark.usefixtures("quick_retries")


def content(seed=0):
    rng = random.Random(seed)
    return tar([(f"{key}.{kind}", rng.randbytes(2000)) for key in KEYS for kind in "xy"])


def payloads(url, **options):
    return [(s["__key__"], s["x"], s["y"]) for s in ss.shards(url, **options)]


@pytest.fixture
def expected(tmp_path):
    return payloads(save(tmp_path / "whole.tar", content()))


def test_a_failing_command_gives_its_code_and_stderr(paths):
    with pytest.raises(ss.ShardError, match="exit code 3: .*the last words"):
        list(ss.shards("pipe:yes noise | head -c 999999 >&2; echo the last words >&2; exit 3"))
    with pytest.raises(ss.ShardError, match="exit code 4"):
        list(ss.shards(f"pipe:cat {paths[0]}; exit 4"))
    with pytest.raises(ss.ShardError, match="exit code 127"):
        list(ss.shards("pipe:no-such-program"))


@pytest.mark.parametrize("mishap", ["exit 1", "sleep 60"])
def test_a_command_that_breaks_is_run_again(mishap, expected, tmp_path):
    flag, path = tmp_path / "flag", tmp_path / "whole.tar"
    first_time = f"touch {flag}; head -c 70001 {path}; {mishap}"
    url = f"pipe:if [ -e {flag} ]; then cat {path}; else {first_time}; fi"
    assert payloads(url, timeout=2) == expected


def test_stopping_early_is_quiet_and_kills_the_whole_command(paths, tmp_path, capfd):
    pid = tmp_path / "pid"
    url = f"pipe:sleep 500 & echo $! > {pid}; cat {paths[2]}; wait"
    with ss.shards(url).loader() as loader:
        assert next(iter(loader))["__key__"] == "2-0"
    wait_until(lambda: not is_running(int(pid.read_text())))
    assert capfd.readouterr().err == ""


def test_200_abandoned_passes_leave_nothing(paths):
    pipeline = ss.shards(piped(paths * 3)).decode_image(8).batch(2)
    list(pipeline)
    gc.collect()
    before = resources()
    loader = ss.shards(piped(paths * 3)).shuffle(4).decode_image(8).batch(2).loader()
    for number in range(200):
        assert next(iter(loader if number % 2 else pipeline))["image"].shape == (2, 3, 8, 8)
    wait_until(lambda: resources() == before, 10)


def test_standard_input(paths):
    code = "import streamshards as ss; print(*[s['__key__'] for s in ss.shards('-')])"
    with open(paths[3], "rb") as stdin:
        assert execute([sys.executable, "-c", code], stdin=stdin).stdout == "3-0 3-1 3-2\n"


def test_a_scheme_registered_with_webdataset(expected, monkeypatch):
    import webdataset

    monkeypatch.setitem(webdataset.gopen_schemes, "mine", lambda *_: io.BytesIO(content()))
    assert payloads("mine://x.tar") == expected


@pytest.mark.parametrize("quirk", [None, "ranges", "etags", "lengths"])
@pytest.mark.parametrize("pack", [bytes, gzipped])
def test_http_goes_on_after_cuts(quirk, pack, server, expected):
    if quirk:
        setattr(server, quirk, False)
    cuts = [0, 1, 513, 30_000, 30_001, 99_999, 150_000]
    server.script = [{"cut": cut} for cut in cuts]
    assert payloads(server.add("a.tar", pack(content())), retries=2) == expected
    if not quirk:
        assert [start for _, start, _ in server.requests] == [0, *cuts]


def test_http_goes_on_after_a_stall(server, expected):
    server.script = [{"stall": 50_000}]
    assert payloads(server.add("a.tar", content()), timeout=1) == expected
    assert server.requests[-1][1] == 50_000


def test_close_does_not_wait_for_a_stalled_server(server):
    server.script = [{"stall": 50_000}]
    with ss.shards(server.add("a.tar", content())).loader() as loader:
        iterator = iter(loader)
        next(iterator)
    wait_until(lambda: not resources()[0], 10)


def test_busy_answers_are_retried_after_the_time_asked(server, expected):
    server.script = [{"status": 503}, {"status": 429, "headers": {"Retry-After": 1}}]
    assert payloads(server.add("a.tar", content())) == expected
    assert server.requests[2][2] - server.requests[1][2] >= 1


@pytest.mark.parametrize(("status", "tries"), [(403, 1), (404, 1), (503, 3)])
def test_http_gives_up(status, tries, server):
    server.script = [{"status": status}] * 9
    with pytest.raises(ss.ShardError, match=str(status)):
        payloads(server.add("a.tar", content()), retries=2)
    assert len(server.requests) == tries


@pytest.mark.parametrize("etags", [True, False])
def test_an_object_that_changes_is_refused(etags, server):
    server.etags = etags
    server.script = [{"cut": 50_000}, {"replace": content(1)}]
    with pytest.raises(ss.ShardError, match="changed"):
        payloads(server.add("a.tar", content()))


def test_the_next_shard_opens_ahead(server):
    urls = [server.add(f"{n}.tar", content()) for n in range(4)]
    with ss.shards(urls).loader(workers=0) as loader:
        iterator = iter(loader)
        next(iterator)
        wait_until(lambda: len(server.requests) == 2)
    assert sorted(path for path, _, _ in server.requests) == ["/0.tar", "/1.tar"]


def test_a_resume_seeks_and_opens_no_finished_shard(server):
    pipeline = ss.shards([server.add(f"{n}.tar", content()) for n in range(2)])
    with pipeline.loader() as loader:
        states = [loader.state_dict() for _ in loader]
        server.requests.clear()
        loader.load_state_dict(states[69])
        assert keys(loader) == KEYS[30:]
    assert [request[:2] for request in server.requests] == [("/1.tar", 30 * 2 * 2560)]


def test_s3(expected, monkeypatch):
    import boto3
    import fsspec
    from moto.server import ThreadedMotoServer

    moto = ThreadedMotoServer("127.0.0.1", port := free_port(), verbose=False)
    moto.start()
    endpoint = f"http://127.0.0.1:{port}"
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
    try:
        client = boto3.client("s3", endpoint_url=endpoint)
        client.create_bucket(Bucket="bucket")
        for name in ("d/1/10.tar", "d/1/9.tar", "d/notes.txt"):
            client.put_object(Bucket="bucket", Key=name, Body=content())
        urls = ["s3://bucket/d/1/9.tar", "s3://bucket/d/1/10.tar"]
        for spec in ("d", "d/", "d/*/*.tar", "d/1/{9..10}.tar"):
            assert ss.list_shards(f"s3://bucket/{spec}") == urls
        assert [url.name for url in ss.list_shards("s3://bucket/d/")] == ["1/9", "1/10"]
        assert payloads("s3://bucket/d") == expected * 2
        with ss.shards(urls[0]).loader() as loader:
            states = [loader.state_dict() for _ in loader]
            loader.load_state_dict(states[9])
            assert keys(loader) == KEYS[10:]
        with pytest.raises(ss.ShardError, match="absent.tar.*FileNotFoundError"):
            payloads("s3://bucket/absent.tar")
    finally:
        moto.stop()


SECRETS = [
    "http://user:SECRET123@{host}/a.tar",
    "http://{host}/a.tar?X-Amz-Signature=SECRET123&x=1",
    "http://{host}/a.tar?SECRET123",
    "pipe:echo -H 'Authorization: Bearer SECRET123' >&2; exit 1",
    "pipe:MY_TOKEN=SECRET123 sh -c 'echo denied $MY_TOKEN >&2; exit 1'",
    "pipe:false --password SECRET123 -u me:SECRET123",
]


@pytest.mark.parametrize("listening", [True, False])
@pytest.mark.parametrize("url", SECRETS)
def test_secrets_show_nowhere(url, listening, server, paths, caplog):
    url = url.format(host=f"127.0.0.1:{server.server_port if listening else free_port()}")
    pipeline = ss.shards([url, paths[0]], retries=1)
    with pytest.raises(ss.ShardError) as caught:
        list(pipeline)
    with (
        caplog.at_level(logging.INFO, "streamshards"),
        pipeline.loader(on_error="skip-shards") as loader,
    ):
        states = [loader.state_dict() for _ in loader]
    assert len(loader.skipped) == 1
    error = caught.value
    shown = error, error.__cause__, error.__context__, loader.skipped, pipeline, json.dumps(states)
    assert "SECRET123" not in f"{shown} {caplog.text} {ss.list_shards(url)[0].name}"


def test_a_state_survives_new_signatures(server):
    url = server.add("a.tar", content())
    with ss.shards(f"{url}?X-Amz-Signature=1").loader() as loader:
        next(iter(loader))
    with ss.shards(f"{url}?X-Amz-Signature=2").loader() as again:
        again.load_state_dict(loader.state_dict())
        assert keys(again) == KEYS[1:]


@pytest.mark.parametrize("page", [b"", b"<html>Try later</html>", b"<p>Try later</p>" * 999])
def test_an_error_page_that_curl_prints_is_tried_again(page, server, expected):
    url = f"pipe:curl -s -L {server.add('a.tar', content())}"
    server.script = [{"status": 503, "page": page}, {"cut": 50_000}, {"status": 503, "page": page}]
    assert payloads(url) == expected
    server.script = [{"status": 503, "page": page}] * 2
    with pytest.raises(ss.ShardError, match="printed (nothing|no tar.*Try later).*2 tries"):
        payloads(url, retries=1)


@pytest.mark.parametrize("way", ["{}", "pipe:cat {}"])
def test_a_git_lfs_pointer_is_called_one(way, tmp_path):
    with pytest.raises(ss.ShardError, match="Git LFS pointer"):
        payloads(way.format(save(tmp_path / "a.tar", LFS_POINTER)))

"""Outputs in a store, and kills."""

import os
import random
import subprocess
import sys
import threading
import time
import uuid

import fsspec
import pytest
from chat_server import described
from helpers import all_keys, job_status, make_shards, rows_in, run, wait_until

import streamshards as ss

KEYS = all_keys([5, 0, 9, 3])


def colours(images, texts):
    return [f"a patch of colour, number {text}" for text in texts]


def caption(spec, out, model=colours, **options):
    return ss.caption(spec, out, model=model, batch_size=2, progress=False, **options)


@pytest.fixture(params=["s3", "memory"])
def out(request):
    is_s3 = request.param == "s3"
    return f"{request.getfixturevalue('bucket') if is_s3 else f'memory://{uuid.uuid4()}'}/out"


@pytest.mark.parametrize("format", ["json", "parquet"])
def test_join_status_and_preview_read_a_store(paths, out, format, cli, tmp_path):
    for rank in (1, 0):
        assert caption(paths, out, format=format, rank=rank, world_size=2).done == 2
    assert caption(paths, f"{out}/", format=format).already_done == 4
    for options in ({}, {"processes": 1}):
        samples = run(ss.shards(paths).shuffle(9).join(out), **options)
        assert sorted(sample["caption"][-3:] for sample in samples) == KEYS
    assert "4 of 4 shards, 17 captions" in cli("status", out)
    cli("preview", *paths, "--captions", out)
    assert (tmp_path / "preview.html").read_text().count("a patch of colour") == 17
    assert sorted(os.listdir()) == ["data", "preview.html"]
    with pytest.raises(ss.SampleError, match="other content"):
        run(ss.shards(make_shards(tmp_path / "other", [2])).join(out))


def test_a_store_resumes_refuses_and_keeps_copies_as_a_disk_does(paths, out, caplog):
    def stopping(images, texts):
        if "2-4" in texts and not stopped:
            stopped.append(True)
            raise KeyboardInterrupt
        seen.extend(texts)
        return colours(images, texts)

    seen, stopped = [], []
    with pytest.raises(KeyboardInterrupt):
        caption(paths, out, stopping)
    assert (job_status(out)["done"], job_status(out)["begun"]) == (2, 1)
    caption(paths, out, stopping)
    assert seen == sorted(rows_in(out)) == KEYS
    store, root = fsspec.core.url_to_fs(out)
    assert not [path for path in store.find(root) if "journal" in path]
    store.pipe_file(f"{root}/0.json", edit := b'{"0-0": {"caption": "mine"}}')
    assert job_status(out)["edited"] == [f"{out}/0.json"]
    with pytest.raises(ss.ConfigError, match="other settings"):
        caption(paths, out)
    caption(paths, out, overwrite=True)
    (copy,) = store.find(f"{root}/.streamshards/kept")
    assert store.cat_file(copy) == edit and f"A copy is {out}/.streamshards" in caplog.text


def test_a_missing_bucket_is_named_and_not_made(paths, bucket):
    with pytest.raises(ss.StreamShardsError, match=f"cannot use {bucket}x/out.*bucket"):
        caption(paths, f"{bucket}x/out")
    assert not fsspec.filesystem("s3").exists(f"{bucket}x")


def test_a_store_that_fails_is_not_taken_for_missing_files(paths, monkeypatch):
    caption(paths, out := f"memory://{uuid.uuid4()}/out")
    pipeline = ss.shards(paths).join(out)

    def fail(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr("fsspec.implementations.memory.MemoryFileSystem.info", fail)
    for attempt in (lambda: run(pipeline, on_error="skip"), lambda: caption(paths, out)):
        with pytest.raises(ss.StreamShardsError, match="cannot use memory://.*no route"):
            attempt()


@pytest.mark.slow
@pytest.mark.parametrize("place", ["disk", "s3"])
def test_kills_at_random_moments_lose_only_what_was_in_flight(place, chat, tmp_path, request):
    sizes, slots = [40, 3, 0, 25, 40, 12], 4
    out = f"{request.getfixturevalue('bucket')}/out" if place == "s3" else tmp_path / "out"
    make_shards(tmp_path / "data", sizes)
    command = [sys.executable, "-m", "streamshards", "caption", tmp_path / "data", "--out", out]
    command += ["--server", chat.url, "--model=m", "--prompt={alt}", f"--concurrency={slots}"]
    draws, flowing = random.Random(0), threading.Event()

    def answer(request):
        time.sleep(random.random() / 50)
        if len(chat.requests) > stall_at:
            flowing.wait()
        return described(request)

    def journalled():
        store, root = fsspec.core.url_to_fs(str(out))
        store.invalidate_cache()
        text = b"".join(store.cat(store.find(root), on_error="omit").values()).decode()
        return {key for key in chat.prompts if f'known as {key}"' in text}

    chat.answer = answer
    for waits_for_a_flush in (False, True, False):
        start = len(chat.requests)
        stall_at = start + draws.randrange(5, 35)
        flowing.clear() if waits_for_a_flush else flowing.set()
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as job:
            try:
                wait_until(lambda most=stall_at: len(chat.requests) >= most)
                if waits_for_a_flush:
                    wait_until(lambda n=start: len(set(chat.prompts[n:]) - journalled()) <= slots)
            finally:
                job.kill()
        flowing.set()
        if place == "disk":
            assert len(set(chat.prompts[start:]) - journalled()) <= slots
    safe, start = journalled(), len(chat.requests)
    ss.caption(tmp_path / "data", out, server=chat.url, model="m", prompt="{alt}", progress=False)
    assert safe and sorted([*safe, *chat.prompts[start:]]) == sorted(all_keys(sizes))
    assert rows_in(out) == {
        key: {"caption": f"Something red, known as {key}"} for key in all_keys(sizes)
    }


def test_credentials_in_the_url_of_a_folder_are_not_shown(paths, bucket):
    url = bucket.replace("//", "//me:SECRET123@")
    for attempt in (lambda: caption(paths, url), lambda: ss.shards(paths).join(url)):
        with pytest.raises(ss.StreamShardsError, match=bucket[5:]) as caught:
            attempt()
        assert "SECRET123" not in str(caught.value)

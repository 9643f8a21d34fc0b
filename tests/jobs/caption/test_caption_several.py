"""Captions of videos, and of several pictures together."""

import base64
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import encode, flat, make_video, rows_in, run, save
from PIL import Image
from tiny_model import save_tiny_model

import streamshards as ss


@pytest.fixture
def data(tmp_path):
    video = make_video(tmp_path / "a.mp4", 40)
    small, large = encode(flat(0, size=(8, 4))), encode(flat(0, size=(200, 100)), "PNG")
    members = [("video.mp4", video), ("video.txt", b"a fade"), ("cut.mp4", video[:-99])]
    members += [("two.0.png", large), ("two.1.jpg", small), ("one.jpg", small)]
    return save(tmp_path / "data/0.tar", members)


def shown_in(request):
    *parts, text = request.body["messages"][-1]["content"]
    urls = (part["image_url"]["url"].partition(",")[2] for part in parts)
    return [Image.open(io.BytesIO(base64.b64decode(url))) for url in urls], text["text"]


def test_through_a_server_with_checks_preview_and_join(data, chat, cli, tmp_path):
    def answer(request):
        pictures, prompt = shown_in(request)
        sizes = [each.size for each in pictures]
        numbers = [round(np.mean(each) / 4) for each in pictures]
        return "I cannot." if len(sizes) == 1 else json.dumps([sizes, numbers, prompt])

    chat.answer = answer
    flags = ["--server", chat.url, "--model=m", "--out=out", "--max-pixels=3072", "--all-images"]
    summary = cli("caption", "data", *flags, "--frames=4", "--json")
    assert (summary["captions"], summary["skipped"], summary["flags"]["refusal"]) == (3, 1, 1)
    joined = run(ss.shards(data).join("out", missing="drop"))
    video, two = (json.loads(sample["caption"]) for sample in joined[:2])
    assert video[:2] == [[[32, 24]] * 4, [5, 15, 25, 35]] and 'video is "a fade"' in video[2]
    assert two[0] == [[77, 38], [8, 4]] and "these images" in two[2]
    assert "frames" in cli("caption", "data", *flags, "--frames=5", code=2)
    cli("preview", "data", "--captions=out")
    page = (tmp_path / "preview.html").read_text()
    assert (page.count("<dt>caption"), page.count("<img")) == (3, 7)


def test_a_server_that_takes_one_picture_stops_the_job(data, chat):
    chat.answer = lambda request: {"status": 400} if len(shown_in(request)[0]) > 1 else "A cat."
    with pytest.raises(ss.StreamShardsError, match="plain picture"):
        ss.caption(data, model="m", server=chat.url, frames=4, limit=4)


def test_without_the_flags_they_are_named(data):
    tried = ss.caption(data, model=lambda images, texts: ["a"] * len(images), limit=4).tried
    reasons = {row["__key__"]: row.get("__skipped__") for row in tried}
    assert "--frames" in reasons["video"] and "--all-images" in reasons["two"]


def test_local_models(data, tmp_path):
    def counts(images, texts):
        return [f"{len(each)} of {each[0].size}" for each in images]

    decoded = ss.shards(data).subset(["video"]).decode_video(9, size=16)
    pictures = [[{"bytes": encode(flat(0)), "path": None}] * 3]
    texts = [[{"user": "What?", "assistant": "Black."}]]
    pq.write_table(pa.table({"images": pictures, "texts": texts}), tmp_path / "0.parquet")
    for spec, caption in [(decoded, "2 of (16, 16)"), (tmp_path / "0.parquet", "3 of (64, 48)")]:
        (row,) = ss.caption(spec, model=counts, frames=2, all_images=True, limit=1).tried
        assert row["caption"] == caption
    model = save_tiny_model(tmp_path / "model")
    ss.caption(data, tmp_path / "out", model=model, frames=3, all_images=True, max_new_tokens=2)
    assert rows_in(tmp_path / "out").keys() == {"video", "two", "one"}

"""The commands on conversations, videos and sounds, which need no flag."""

import base64
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chat_models import PICTURES, conversations
from helpers import make_sound, make_video, needs_jpeg_decoder, plain, run, save

import streamshards as ss

pytestmark = needs_jpeg_decoder  # torchcodec 0.2 decodes no sound
TEXTS = [{"user": "<b>What?\x1b", "assistant": "Two"}]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    return make_video(folder / "a.mp4", 25), make_sound(folder / "a.flac")


@pytest.fixture
def data(files, tmp_path):
    """Three conversations, a video and a sound, as a tar and as tables."""
    video, sound = files
    others = [{"__key__": "v", "mp4": video}, {"__key__": "s", "flac": sound, "txt": "a tone"}]
    ss.write([*conversations(3), *others], tmp_path / "tars")
    (tmp_path / "tables").mkdir()
    pictures = [[{"bytes": each, "path": None} for each in PICTURES[:n]] for n in (0, 1, 3)]
    tables = [
        {"images": pictures, "texts": [TEXTS] * 3},
        {"video": [video]},
        {"audio": [{"bytes": sound, "path": "a.flac"}], "sentence": ["a tone"]},
    ]
    for n, table in enumerate(tables):
        pq.write_table(pa.table(table), tmp_path / f"tables/{n}.parquet")


@pytest.mark.parametrize("folder", ["tars", "tables"])
def test_verify_inspect_and_preview(folder, data, cli, tmp_path):
    assert cli("verify", folder, "--json")["samples"] == 5
    report = cli("inspect", folder, "--json")
    assert report["formats"] == {"JPEG": 4, "MP4": 1, "FLAC": 1}
    assert report["pictures"] == {"min": 0, "median": 1, "max": 3} and report["turns"]["min"] == 2
    assert (report["video_seconds"]["max"], report["audio_seconds"]["max"]) == (1, 2)
    assert "audio seconds min 2.0" in cli("inspect", folder)
    cli("preview", folder)
    page = (tmp_path / "preview.html").read_text()
    cards = page.split("<figure")[1:]
    assert [card.count("<img") for card in cards] == [0, 1, 3, 4, 0]
    assert re.search("<dt>user</dt><dd[^>]*>(<img[^>]*>\n?){3}[^<]*What.*<dt>assistant", cards[2])
    assert "<b>" not in page and "\x1b" not in page
    played = {"mp3": base64.b64decode(re.search('audio/mpeg;base64,(.*?)"', cards[4])[1])}
    audio = run(ss.samples([played]).decode_audio(8000))[0]["audio"]
    assert audio.shape[1] == pytest.approx(16000, abs=800) and audio.abs().max() > 0.2


def test_verify_names_their_faults(files, cli, tmp_path):
    video, sound = files
    _, one, three = conversations(3)
    del three["1.jpg"]
    faults = {
        "differ in number": three,
        "it is not a JPEG": one | {"0.jpg": b"junk"},
        "role and content": {"json": {"messages": [{"text": "a"}]}},
        "video is cut short": {"mp4": video[:-99]},
        "damaged or cut short": {"flac": sound[:-99]},
        "no image": {"txt": "a"},
    }
    about = [{"role": "user", "content": [{"type": "video"}]}]
    good = [{"mp4": video, "json": {"messages": about}}]
    good.append({"jpg": PICTURES[0], "json": {"caption": "a", "messages": 5}})
    samples = [*faults.values(), *good]
    ss.write([each | {"__key__": str(n)} for n, each in enumerate(samples)], tmp_path / "data")
    report = cli("verify", "data", "--json", code=1)
    reasons = {int(fault["key"]): fault["reason"] for fault in report["faults"]}
    assert report["samples"] == 2
    assert all(reason in reasons[n] for n, reason in enumerate(faults))


def test_export(files, data, cli, tmp_path):
    cli("export", "tables", "--out=new")
    samples = run(ss.shards("new"))
    assert (samples[3]["video"], samples[4]["audio"]) == files  # the names that 0.2.0 gave
    assert cli("verify", "new", "--json")["samples"] == 5
    assert len(run(ss.shards("new/2.tar").decode_audio(8000))) == 1
    assert len(run(ss.shards("new/1.tar").decode_video(2))) == 1
    cli("export", "tables/2.parquet", "--out=sounds", "--format=files")
    assert [path.read_bytes() for path in tmp_path.glob("sounds/2/*.flac")] == [files[1]]
    assert json.loads(samples[2]["json"])["texts"] == TEXTS
    pictures = [plain(each["images"]) for each in run(ss.parquet("tables").decode_images())]
    ss.export(ss.parquet("tables").decode_images(), "decoded")
    for folder in ("new", "decoded"):
        assert [
            plain(each["images"]) for each in run(ss.shards(folder).decode_images())
        ] == pictures
    cli("export", "tars", "--out=loose", "--format=files")
    loose = {path.name: path.read_bytes() for path in tmp_path.glob("loose/[!.]*/*")}
    assert (loose["v.mp4"], loose["s.flac"], loose["s.txt"]) == (*files, b"a tone")
    assert loose["1.txt"].startswith(b"user: <image>\nWhat is 1?\nassistant: A cat.")


def test_a_manifest_of_conversations(files, cli, tmp_path):
    save(tmp_path / "a.jpg", PICTURES[0])
    save(tmp_path / "a.mp4", files[0])
    rows = [{"texts": TEXTS} | more for more in ({}, {"image": "a.jpg"}, {"video": "a.mp4"})]
    save(tmp_path / "rows.json", json.dumps(rows).encode())
    cli("export", "rows.json", "--out=new")
    for spec in ("rows.json", "new"):
        cli("preview", spec)
        cards = (tmp_path / "preview.html").read_text().split("<figure")[1:]
        assert sorted(card.count("<img") for card in cards) == [0, 1, 4]


def test_a_manifest_is_not_called_a_broken_tar(cli, tmp_path):
    (tmp_path / "rows.json").write_text("[]")
    for command in ("verify", "inspect"):
        assert "is a manifest" in cli(command, "rows.json", code=2)

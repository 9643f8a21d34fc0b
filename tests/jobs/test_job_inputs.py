"""Manifests, loose images and pipelines."""

import json
import os
import shutil

import pytest
from helpers import encode, flat, job_status, rows_in, run, save

import streamshards as ss


class Noting:
    def __init__(self):
        self.seen = []

    def __call__(self, images, texts):
        self.seen += texts
        return [f"{text} is {image.width} wide" for image, text in zip(images, texts)]


def caption(spec, out, **options):
    """The alt-texts that the model was given."""
    ss.caption(spec, out, model=(model := Noting()), progress=False, **options)
    return sorted(model.seen)


def add(folder, name, width=8, text=None):
    save(folder / name, encode(flat("red", size=(width, 8)), "PNG"))
    save((folder / name).with_suffix(".txt"), (text or name).encode())


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr("streamshards.jobs.splitting.ROWS_A_PART", 4)
    monkeypatch.setattr("streamshards.jobs.splitting.IMAGES_A_PART", 3)


def test_a_folder_of_images_may_grow_change_and_move(tmp_path, out):
    photos = tmp_path / "photos"
    names = [*(f"{n}.png" for n in range(10)), "v1.2/a.b.PNG", "é 1.jpg"]
    for name in names:
        add(photos, name)
    save(photos / "broken.jpg", b"junk")
    halves = [caption(photos, out, rank=rank, world_size=2) for rank in (0, 1)]
    assert all(halves) and sorted(halves[0] + halves[1]) == sorted(names)
    assert (job_status(out)["shards"], sum(job_status(out)["skipped"].values())) == (4, 1)
    new = [f"00{n}.png" for n in range(20)]
    for name in new:
        add(photos, name)
    add(photos, "3.png", width=9)
    add(photos, "broken.jpg")
    os.remove(photos / "4.png")
    assert caption(photos, out) == sorted([*new, "3.png", "broken.jpg"])
    assert (job_status(out)["shards"], job_status(out)["skipped"]) == (4, {})
    assert rows_in(out)["3.png"] == {"caption": "3.png is 9 wide"} and "4.png" not in rows_in(out)
    moved = shutil.copytree(photos, tmp_path / "copy/photos")
    assert caption(moved, out) == []
    samples = run(ss.source(ss.ImageFolder(moved)).join(out))
    assert len(samples) == 32 and all(s["caption"].startswith(s["__key__"]) for s in samples)


def test_another_folder_of_the_same_name_is_refused(tmp_path, out):
    add(tmp_path / "a/photos", "1.png", text="cat")
    add(tmp_path / "b/photos", "1.png", text="dog")
    caption(tmp_path / "a/photos", out)
    with pytest.raises(ss.ConfigError, match="other work"):
        caption(tmp_path / "b/photos", out)
    assert rows_in(out)["1.png"]["caption"].startswith("cat")


def manifest(tmp_path, count, more=()):
    rows = [{"id": f"k{n}", "file_name": f"{n}.png", "text": f"t{n}"} for n in range(count)]
    for row in rows:
        add(tmp_path, row["file_name"])
    return save(tmp_path / "rows.jsonl", "\n".join(map(json.dumps, [*rows, *more])).encode())


@pytest.mark.parametrize("key", [None, "id"])
def test_a_manifest_is_split_among_ranks_grows_and_joins(tmp_path, out, key):
    path = manifest(tmp_path, 6)
    options = {"key_column": key} if key else {}
    assert caption(path, out, rank=1, world_size=2, **options) == ["t4", "t5"]
    assert len(caption(path, out, **options)) == 4
    assert caption(manifest(tmp_path, 9), out, **options) == ["t6", "t7", "t8"]
    joined = ss.manifest(path, key=key).shuffle().join(out)
    assert sorted(s["caption"] for s in run(joined) if s["caption"][:2] == s["text"]) == [
        f"t{n} is 8 wide" for n in range(9)
    ]


def test_bad_rows_are_skipped_and_named(tmp_path, out, cli):
    rows = [{"id": "k0", "file_name": "1.png"}, {"id": "x", "file_name": "../secret.png"}, []]
    path = manifest(tmp_path, 5, rows)
    flags = "--out", out, "--captioner=programs.captioners:Sampler"
    assert cli("caption", path, *flags, "--key-column=id", "--json")["skipped"] == 3
    said = cli("status", out)
    assert "an earlier row has the key" in said and "leads out of" in said
    cli("preview", path, "--key-column=id", "--captions", out, "--key=k4")
    assert "t4: [" in (tmp_path / "preview.html").read_text()
    other = save(tmp_path / "other.jsonl", b'{"picture": "0.png"}')
    assert "['picture']; name the one" in cli("caption", other, *flags, code=2)
    assert "1 captions" in cli("caption", other, *flags, "--image-column=picture", "--out=second")
    assert "key was 'id', now None" in cli("caption", path, *flags, code=2)
    assert "split cannot be set for a manifest" in cli(
        "caption", path, *flags, "--split=last-dot", code=2
    )


def test_a_pipeline_keeps_its_filter_its_text_and_its_pixels(paths, out):
    pipeline = ss.shards(paths).filter(lambda s: s["__key__"].endswith("1")).decode_image(16)
    pipeline = pipeline.map(lambda sample: sample | {"text": f"my {sample['__key__']}"})
    assert caption(pipeline, out) == ["my 0-1", "my 2-1", "my 3-1"]
    assert rows_in(out)["2-1"] == {"caption": "my 2-1 is 16 wide"}
    with pytest.raises(ss.ConfigError, match="stages was"):
        caption(ss.shards(paths), out)
    with pytest.raises(ss.ConfigError, match="without batch"):
        caption(pipeline.batch(2), out)

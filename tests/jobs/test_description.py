"""What a rerun compares."""

import shutil
import tarfile

import pytest
from helpers import ROOT, job_status, rows_in, run, save

import streamshards as ss

LEAST = 1


def lengths(batch):
    return {"length": [len(key) for key in batch["__key__"]]}


@pytest.fixture
def job(tmp_path):
    def annotate(pipeline, out="out", size=2, **options):
        return ss.annotate(pipeline.batch(size), lengths, tmp_path / out, progress=False, **options)

    return annotate


@pytest.mark.parametrize("settings", [None, {"version": 1}])
def test_subsets_count_by_their_ids_and_joins_by_their_options(job, paths, tmp_path, settings):
    data, ids = ss.shards(paths), save(tmp_path / "ids.txt", b"2-1\n0-1\n")
    job(data, "side")
    shutil.copytree(tmp_path / "side", tmp_path / "moved")
    job(data.subset(ids).join(tmp_path / "side"), settings=settings)
    same = data.subset({"0-1", "2-1"}).join(tmp_path / "moved")
    assert job(same, size=5, settings=settings).already_done == 4
    save(tmp_path / "ids.txt", b"2-2\n0-1\n")
    for other in (
        data.subset(ids).join(tmp_path / "side"),
        data.subset(["0-1", "2-1"], exclude=True).join(tmp_path / "side"),
        data.subset(["0-1", "2-1"]).join(tmp_path / "side", prefix="old_"),
        data.subset(["0-1", "2-1"]).join(tmp_path / "side", missing="drop"),
        data,
    ):
        with pytest.raises(ss.ConfigError, match="stages was .subset"):
            job(other, settings=settings)
    assert job(data, settings=settings, overwrite=True).rows == 17


def test_settings_speak_for_all_other_stages(job, paths):
    job(ss.shards(paths).decode_image(8), settings={})
    assert job(ss.shards(paths).decode_image(9).to("cpu"), settings={}).already_done == 4


def test_other_values_in_a_function_give_a_warning(job, paths, caplog, monkeypatch):
    def longer_than(least):
        return ss.shards(paths).filter(lambda sample: len(sample["jpeg"]) > least + LEAST)

    job(longer_than(1))
    job(longer_than(1))
    assert not caplog.text
    assert job(longer_than(2)).already_done == 4
    monkeypatch.setitem(globals(), "LEAST", 2)
    job(longer_than(1))
    assert caplog.text.count("<lambda>) carries other values") == 2


def test_another_key_column_of_parquet_files_is_refused(job, paths, tmp_path):
    ss.export(ss.shards(paths).alt_text(), tmp_path / "table", format="parquet")
    job(ss.parquet(tmp_path / "table"))
    with pytest.raises(ss.ConfigError, match="key was None, now 'text'"):
        job(ss.parquet(tmp_path / "table", key="text"))


@pytest.fixture
def released(tmp_path, monkeypatch):
    """Half-done folders, as 0.2.0 left them. second_release.py makes them."""
    with tarfile.open(ROOT / "tests/golden/jobs-0.2.0.tar.gz") as folders:
        folders.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def test_a_folder_of_0_2_0_goes_on_and_gains_the_ids(released, job):
    data = ss.shards(ROOT / "tests/golden/shards")
    with pytest.raises(ss.ConfigError, match="stages was"):
        job(data, "subset")
    assert job(data.subset(["0-0", "1-0"]), "subset").already_done == 1
    assert sorted(rows_in("subset")) == ["0-0", "1-0"] and job_status("subset")["done"] == 2
    with pytest.raises(ss.ConfigError, match="stages was"):
        job(data.subset(["0-1", "1-0"]), "subset")
    assert job(data.subset(["0-1", "1-0"]), "subset", overwrite=True).done == 2


def test_a_folder_of_images_of_0_2_0_goes_on_without_its_metadata(released, caplog):
    def texts(batch):
        return {"text": batch["text"]}

    photos = ss.source(ss.ImageFolder("photos"))
    batches = photos.alt_text(missing="empty").batch(2)
    assert ss.annotate(batches, texts, "texts", settings={}, progress=False).already_done == 1
    assert "goes on without it" in caplog.text and job_status("texts")["done"] == 1
    ss.export(photos, "photo-tars", overwrite=True)
    assert ss.export(photos, "photo-tars").already_done == 1
    assert [s["text"] for s in ss.shards("photo-tars").alt_text()] == ["a fern"]


@pytest.mark.parametrize("format", ["tar", "csv", "files", "imagefolder"])
def test_an_export_of_0_2_0_goes_on_and_knows_its_files(released, tmp_path, format):
    data, out = ss.shards(ROOT / "tests/golden/shards"), tmp_path / format
    assert job_status(out)["done"] == 1 and "0" not in job_status(out)["unsound"]
    assert ss.export(data, out, format=format).already_done == 1
    assert (job_status(out)["captions"], job_status(out)["unsound"]) == (5, {})
    save(out / "0/notes.doc", b"mine")
    ss.export(data, out, format="parquet", overwrite=True)
    left = [str(x.relative_to(out)) for x in out.rglob("*") if ".streamshards" not in x.parts]
    assert {name for name in left if "." in name} == {"0/notes.doc", "table.parquet"}
    assert len(run(ss.parquet(out))) == 5 and not (out / ".streamshards/kept").exists()

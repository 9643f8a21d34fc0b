"""A shard counts as done only if this job made its output, from the shard as it is now."""

import contextlib
import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import ROOT, encode, flat, gzipped, make_shards, pair, piped, save, tar, wait_until

import streamshards as ss
from streamshards.cli import main
from streamshards.jobs.folder.folder import Folder


class Echo:
    """Gives the alt-text back. `on_load` and `on_batch` let a test step in."""

    def __init__(self, name="echo", on_load=None, on_batch=None):
        self.settings, self.seen = {"model": name}, []
        self.load, self.on_batch = on_load, on_batch

    def prepare(self, images, texts):
        return texts

    def generate(self, texts):
        if self.on_batch:
            self.on_batch(texts)
        self.seen += texts
        return texts


def caption(spec, out, model=None, **options):
    return ss.caption(spec, out, model=model or Echo(), batch_size=2, progress=False, **options)


def stop_at(text):
    """A model that breaks down for good when it meets that text."""
    met = []
    return Echo(on_batch=lambda texts: (met.extend(texts) or text in met) and 1 / 0)


def captions(path):
    return {key: fields["caption"] for key, fields in json.loads(path.read_text()).items()}


def status(out):
    folder = Folder.existing(out)
    return folder.status(folder.names())


def texts(*words):
    return tar([member for n, word in enumerate(words) for member in pair(n, text=word)])


def long_shard(word, padding=200_000):
    """`word` is far from both ends."""
    ends = [[*pair(key), (f"{key}.bin", bytes(padding))] for key in "az"]
    return tar([*ends[0], *pair("m", text=word), *ends[1]])


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize("padding", [200_000, 17 << 20])
@pytest.mark.parametrize("scheme", ["", "file://"])
def test_a_change_in_the_middle_is_found_even_under_the_old_date(tmp_path, out, scheme, padding):
    path = save(tmp_path / "0.tar", long_shard("cat", padding))
    caption(scheme + path, out)
    before = os.stat(path)
    save(tmp_path / "0.tar", long_shard("dog", padding))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "has changed" in status(out)["unsound"]["0"]
    with pytest.raises(ss.ConfigError, match="has changed"):
        caption(scheme + path, out)
    caption(scheme + path, out, overwrite=True)
    assert captions(out / "0.json")["m"] == "dog"


def test_a_moved_shard_is_read_once_more_and_then_known(tmp_path, out, monkeypatch):
    caption(save(tmp_path / "a/0.tar", long_shard("cat")), out)
    copy = save(tmp_path / "b/0.tar.gz", gzipped(long_shard("cat")))
    assert caption(copy, out).already_done == 1
    copy = save(tmp_path / "c/0.tar", long_shard("cat"))
    assert caption(copy, out).already_done == 1
    monkeypatch.setattr("streamshards.io.content_digests.LocalStream", None)
    assert caption(copy, out).already_done == 1


@pytest.mark.parametrize("spell", [str, lambda path: piped([path])])
def test_a_journal_gives_no_caption_of_a_sample_that_has_changed(tmp_path, out, spell):
    def shard(word):
        return save(tmp_path / "0.tar", long_shard(word))

    with pytest.raises(ZeroDivisionError):
        caption(spell(shard("cat")), out, Echo(on_batch=lambda texts: len(texts) == 1 and 1 / 0))
    assert status(out)["begun"] == 1
    caption(spell(shard("dog")), out)
    assert captions(out / "0.json") == {"a": "one", "m": "dog", "z": "one"}


def test_a_shard_that_changes_under_the_job_is_not_done(tmp_path, out):
    path = save(tmp_path / "0.tar", texts("cat"))
    with pytest.raises(ss.CaptionError, match="changed while"):
        caption(path, out, Echo(on_batch=lambda _: save(tmp_path / "0.tar", texts("dog", "elk"))))
    assert not (out / "0.json").exists()


def test_a_served_shard_is_known_by_its_version_and_then_its_samples(server, out):
    url = server.add("0.tar", texts("cat"))
    caption(f"{url}?token=a", out)
    server.add("0.tar", gzipped(texts("cat")))
    assert caption(f"{url}?token=b", out).already_done == 1
    server.add("0.tar", texts("dog"))
    with pytest.raises(ss.ConfigError, match="has changed"):
        caption(f"{url}?token=c", out)


def test_a_command_is_told_by_its_words_and_read_again_on_request(tmp_path, out, caplog):
    save(tmp_path / "a/0.tar", texts("cat"))
    save(tmp_path / "b/0.tar", texts("dog"))
    save(tmp_path / "get", b'cat "$2"')
    first, second = (f"pipe:sh {tmp_path}/get --key {tmp_path}/{name}/0.tar" for name in "ab")
    caption(first, out)
    with pytest.raises(ss.ConfigError, match="another shard"):
        caption(second, out)
    assert caption(first, out, overwrite=True).already_done == 1
    save(tmp_path / "a/0.tar", texts("elk"))
    assert caption(first, out).already_done == 1 and "taken to be unchanged" in caplog.text
    caption(first, out, overwrite=True)
    assert captions(out / "0.json") == {"0": "elk"}


def test_standard_input_is_not_done_because_another_tar_was(tmp_path, out, monkeypatch):
    def run(word, **options):
        with open(save(tmp_path / "in", texts(word))) as file:
            monkeypatch.setattr("sys.stdin", file)
            return caption("-", out, **options)

    assert (run("cat").done, run("cat").already_done) == (1, 1)
    with pytest.raises(ss.ConfigError, match="another shard"):
        run("dog")
    run("dog", overwrite=True)
    assert captions(out / "stdin.json") == {"0": "dog"}


def test_a_refusal_names_every_changed_shard(tmp_path, out):
    make_shards(tmp_path / "data", [1, 1, 1])
    caption(tmp_path / "data", out)
    make_shards(tmp_path / "data", [2, 1, 2])
    with pytest.raises(ss.ConfigError) as caught:
        caption(tmp_path / "data", out)
    assert [f"{n}.json" in str(caught.value) for n in range(3)] == [True, False, True]


def test_reading_settings_count_where_they_can_matter(tmp_path, out, caplog):
    picture = encode(flat("red"))
    members = [
        (f"{n}.{end}", data) for n in range(12) for end, data in [("jpg", picture), ("json", b"{}")]
    ]
    late = save(tmp_path / "late.tar", members + [(f"{n}.txt", b"fern") for n in range(12)])
    tidy = save(tmp_path / "tidy.tar", texts("cat"))
    caption(piped([late, tidy]), out)
    with pytest.raises(ss.ConfigError, match="late.json was read with the defaults"):
        caption(piped([late, tidy]), out, require=["jpg", "json", "txt"])
    caption(piped([late]), out, require=["jpg", "json", "txt"], overwrite=True)
    assert set(captions(out / "late.json").values()) == {"fern"}
    again = caption(piped([late]), out, require=["TXT", "json", ".jpg"], retries=0, overwrite=True)
    assert again.already_done == 1
    assert caption(piped([tidy]), out, require="jpeg").already_done == 1
    assert "tidy.json was read with the defaults" in caplog.text


def test_a_raised_limit_redoes_only_the_shards_with_skips(tmp_path, out):
    save(tmp_path / "data/0.tar", [*pair("a"), ("b.jpg", encode(flat("red", size=(99, 99))))])
    save(tmp_path / "data/1.tar", pair("c"))
    assert caption(tmp_path / "data", out, limits=ss.Limits(pixels=5000)).skipped == 1
    summary = caption(tmp_path / "data", out, overwrite=True)
    assert (summary.captions, summary.already_done) == (2, 1)


@pytest.mark.parametrize("content", [b'{"0": {"caption": "mine"}}', b"[1]"])
def test_a_strangers_file_is_neither_done_nor_lost(tmp_path, out, content):
    path = save(tmp_path / "0.tar", texts("cat"))
    save(out / "0.json", content)
    with pytest.raises(ss.ConfigError, match="0.json was not made by this job"):
        caption(path, out)
    assert (out / "0.json").read_bytes() == content
    assert caption(path, out, overwrite=True).done == 1


def test_damaged_missing_and_edited_files_are_named_everywhere(tmp_path, out, caplog, capsys):
    data = tmp_path / "data"
    make_shards(data, [2, 2, 2, 2, 2])
    caption(data, out)
    os.truncate(out / "0.json", 9)
    os.remove(out / "1.json")
    save(out / "2.json", b"{}")
    save(out / "3.json", b'{"3-0": {"caption": "better"}}')
    assert main(["status", str(out)]) == 1
    said = capsys.readouterr().out
    assert [f"{n}.json" in said for n in range(5)] == [True] * 4 + [False]
    summary = caption(data, out)
    assert (summary.done, captions(out / "3.json")) == (3, {"3-0": "better"})
    assert [f"{n}.json" in caplog.text for n in range(5)] == [True] * 4 + [False]
    assert main(["status", str(out)]) == 0
    save(out / ".streamshards/shards/4.done", b"[]")
    assert "is damaged" in status(out)["unsound"]["4"]
    assert caption(data, out, overwrite=True).done == 2


def test_a_shard_keeps_one_name_through_parent_and_child_folders(tmp_path, out):
    data = tmp_path / "data"
    save(data / "w1/0.tar", texts("cat"))
    save(data / "w1/1.tar", texts("a", "b", "c"))
    save(data / "w1/2.tar", texts("d"))
    with pytest.raises(ZeroDivisionError):
        caption(data / "w1", out, stop_at("c"))
    save(data / "0.tar", texts("top"))
    save(data / "w2/0.tar", texts("cat"))
    for rank in (1, 0):
        caption(data, out, model := Echo(), rank=rank, world_size=2)
        assert model.seen == [["top", "c", "cat"], ["d"]][rank]
    assert [status(out)[name] for name in ("shards", "done", "captions")] == [5, 5, 7]
    for spec in (data / "w1", data / "w2/0.tar", [data / "w1", data / "w1/1.tar"], tmp_path):
        assert caption(spec, out).done == 0
        assert all(each["caption"] for each in ss.shards(spec).join(out))
    assert [status(out)[name] for name in ("shards", "done", "captions")] == [5, 5, 7]


def test_a_job_that_skips_every_sample_fails_each_time(tmp_path, out):
    save(tmp_path / "data/0.tar", [("a.mp4", b"x"), ("b.mp4", b"x")])
    for _ in range(2):
        with pytest.raises(ss.CaptionError, match="all 2 samples were skipped.*'mp4'") as caught:
            caption(tmp_path / "data", out)
        assert (caught.value.summary.done, caught.value.summary.already_done) == (0, 0)
        assert (status(out)["done"], list(status(out)["failed"])) == (0, ["0"])
    save(tmp_path / "data/1.tar", texts("cat"))
    assert caption(tmp_path / "data", out).done == 2


def test_a_failure_stays_while_it_applies(tmp_path, out, server):
    data = tmp_path / "data"
    make_shards(data, [1, 1, 1])

    def failed_after(spec):
        with contextlib.suppress(ss.CaptionError):
            caption(spec, out)
        return sorted(status(out)["failed"])

    assert failed_after(server.add("x", b"") + "typo.tar") == ["xtypo"]
    assert failed_after(f"{data}/{{0,7}}.tar") == ["7"]
    assert failed_after(f"{data}/1.tar") == ["7"]
    assert failed_after(data) == []
    save(data / "3.tar", b"junk")
    save(data / "4.tar", b"junk")
    assert failed_after(data) == failed_after(f"{data}/{{0..2}}.tar") == ["3", "4"]
    save(data / "3.tar", texts("mended"))
    assert (list(status(out)["failed"]), status(out)["remaining"]) == (["4"], 1)
    os.remove(data / "4.tar")
    assert failed_after(data) == []
    assert (status(out)["shards"], status(out)["done"]) == (4, 4)


def test_no_name_stops_the_other_shards(tmp_path, out):
    data = tmp_path / "data"
    fine = ["a", "b" * 250, "é" * 120, os.fsdecode(b"\xff"), "[*]", "z"]
    for name in [*fine, "c" * 251, "a.json/x", "folder"]:
        save(data / f"{name}.tar", texts("cat"))
    (out / "folder.json").mkdir(parents=True)
    spec = [data, f"file://{data}/n%00.tar", f"file://{data}/%00/m.tar"]
    for done in (len(fine), 0):
        with pytest.raises(ss.CaptionError) as caught:
            caption(spec, out)
        assert (caught.value.summary.done, len(caught.value.summary.failed)) == (done, 5)
        assert (status(out)["done"], len(status(out)["failed"])) == (len(fine), 5)


def together(*jobs):
    """Each job has looked at the folder before any writes to it."""
    ready = threading.Barrier(len(jobs))
    with ThreadPoolExecutor(len(jobs)) as pool:
        calls = [
            pool.submit(caption, spec, out, Echo(name, ready.wait)) for spec, out, name in jobs
        ]
        return [call.exception() or call.result() for call in calls]


def test_of_two_models_that_start_together_one_owns_the_folder(paths, tmp_path):
    for turn in range(5):
        out = tmp_path / f"out{turn}"
        results = together((paths, out, "a"), (paths, out, "b"))
        (winner,) = [n for n, r in zip("ab", results) if not isinstance(r, ss.ConfigError)]
        assert (status(out)["settings"]["model"], status(out)["done"]) == (winner, 4)


def test_two_jobs_with_one_model_never_share_a_shard(paths, tmp_path, out):
    results = together((paths, out, "a"), (paths, out, "a"))
    assert sum(summary.captions for summary in results) == status(out)["captions"] == 17
    cat, dog = (save(tmp_path / word / "x.tar", texts(*[word] * 9)) for word in ("cat", "dog"))
    results = together((cat, out, "a"), (dog, out, "a"))
    (winner,) = [n for n, r in zip(("cat", "dog"), results) if not isinstance(r, ss.CaptionError)]
    assert set(captions(out / "x.json").values()) == {winner}


def test_a_job_stops_when_another_takes_its_folder_over(paths, out):
    taken = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(caption, paths[0], out, Echo("a", on_batch=lambda _: taken.wait()))
        try:
            wait_until((out / ".streamshards/job").exists)
            caption(paths[2], out, Echo("b"), overwrite=True)
        finally:
            taken.set()
        assert "another job took" in str(first.exception())
    assert not (out / "0.json").exists()


def test_a_job_without_alt_text_names_the_keys_that_it_saw(tmp_path, out, caplog):
    record = json.dumps({"blurb": "a fern", "\x1b[2J": 1}).encode()
    bare = [m for n in range(3) for m in [pair(n)[0], (f"{n}.json", record)]]
    caption(save(tmp_path / "half.tar", [*bare, *pair("a"), *pair("b"), *pair("c")]), out)
    assert not caplog.text
    summary = caption(save(tmp_path / "most.tar", [*bare, *pair("a")]), out)
    assert summary.without_alt_text == 3
    assert "no alt-text in 3 of 4" in caplog.text and r"'blurb', '\x1b[2J'" in caplog.text


@pytest.mark.parametrize(
    "url", ["https://key:SECRET@127.0.0.1/x", "simplecache::gs://b/x", "pipe:cat"]
)
def test_a_url_that_is_no_store_is_no_output(paths, tmp_path, monkeypatch, capsys, url):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ss.ConfigError, match="cannot be a job's folder"):
        caption(paths, type(tmp_path)(url))
    for command in ("caption", "preview", "index"):
        assert main([command, paths[0], f"--out={url}"]) == 2
    said = capsys.readouterr().err
    assert said.count("is a URL") == 2 and "SECRET" not in said
    assert os.listdir() == ["data"]
    caption(paths, f"file://{tmp_path}/out")
    assert sorted(os.listdir()) == ["data", "out"]


def test_an_old_record_gains_a_fingerprint_on_the_first_rerun(tmp_path, out):
    path = save(tmp_path / "0.tar", long_shard("cat"))
    caption(path, out)
    record = out / ".streamshards/shards/0.done"
    fields = json.loads(record.read_text())
    old = ("settings", "source", "shard", "captions", "skipped")
    record.write_text(json.dumps({name: fields[name] for name in old}))
    assert caption(path, out, require="json", overwrite=True).already_done == 1
    save(tmp_path / "0.tar", long_shard("dog"))
    with pytest.raises(ss.ConfigError, match="has changed"):
        caption(path, out)


def test_captions_of_a_cached_copy_do_not_pass_for_the_servers_newer_shard(server, tmp_path, out):
    url = server.add("0.tar", texts("cat"))
    list(ss.shards(url, cache_dir=tmp_path / "cache"))
    server.add("0.tar", texts("dog"))
    caption(url, out, cache_dir=tmp_path / "cache")
    with pytest.raises(ss.ConfigError, match="has changed"):
        caption(url, out)


def test_a_stored_folder_with_fingerprints_opens(tmp_path, out):
    shutil.copytree(ROOT / "tests/golden/captions-v1-fingerprints", out)
    shards = ROOT / "tests/golden/shards"
    assert caption(shards, out, overwrite=True).already_done == 2
    with pytest.raises(ss.SampleError, match="other content"):
        list(ss.shards(shutil.copy(shards / "1.tar.gz", tmp_path / "0.tar.gz")).join(out))

"""Faults of stores, servers and paths that must be named for what they are."""

import tarfile

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from helpers import keys, make_shards, run, save, tar

import streamshards as ss


class Unpinned(MemoryFileSystem):
    """As in gcsfs and adlfs, an open file fetches each range from whatever version is there."""

    protocol, versions, fetches = "unpinned", [], 0

    def info(self, path, **_):
        return {"name": path, "type": "file", "size": len(self.versions[0]), "etag": self.etag}

    @property
    def etag(self):
        return str(len(self.versions))

    def _open(self, path, mode="rb", **options):
        return fsspec.spec.AbstractBufferedFile(self, path, cache_type="none")

    def cat_file(self, path, start=None, end=None, **_):
        if start and len(self.versions) > 1:
            del self.versions[0]
        return self.versions[0][start:end]


def test_a_shard_that_is_replaced_in_a_store_is_not_mixed():
    fsspec.register_implementation("unpinned", Unpinned, clobber=True)
    for letter in (b"A", b"B"):
        members = [(f"{n}.bin", letter * 1_500_000) for n in range(4)]
        Unpinned.versions.append(tar(members))
    with ss.shards("unpinned://b/0.tar").loader(on_error="skip-shards") as loader:
        assert {byte for sample in loader for byte in sample["bin"][::100_000]} == {ord("A")}
    assert "changed while" in loader.skipped[0].reason


def test_a_gateways_passing_faults_are_retried(server, quick_retries):
    url = server.add("0.tar", tar([("a.txt", b"a")]))
    server.script = [{"status": status} for status in range(520, 525)]
    assert keys(run(ss.shards(url, retries=5))) == ["a"]


@pytest.mark.parametrize("source", [ss.shards, ss.parquet])
@pytest.mark.parametrize("spec", ["dtaa/", "dtaa", ["dtaa", "dat"], "dtaa/0.tar", "memory://dtaa"])
def test_a_mistyped_folder_is_no_broken_shard(source, spec, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ss.StreamShardsError, match="there is no .*folder") as caught:
        run(source(spec))
    assert "Mend" not in str(caught.value)


def test_a_pax_size_may_be_padded(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w", format=tarfile.PAX_FORMAT) as archive:
        info = archive.gettarinfo(save(tmp_path / "a.txt", b"a fern"), "a.txt")
        info.pax_headers = {"size": "6".zfill(5000)}
        with open(tmp_path / "a.txt", "rb") as file:
            archive.addfile(info, file)
    assert run(ss.shards(tmp_path / "a.tar"))[0]["txt"] == b"a fern"


def test_an_error_is_short_and_its_repr_is_its_message():
    def fail(sample):
        raise ValueError(sample["__key__"])

    with pytest.raises(ss.SampleError) as caught:
        run(ss.samples([{"__key__": "long" * 100_000}]).map(fail))
    assert len(message := str(caught.value)) < 2500
    assert repr(caught.value) == f"SampleError({message!r})"


@pytest.mark.parametrize(
    ("name", "text", "limit"),
    [
        ("a.csv", "id,text\n1," + "x" * 200, "text_bytes"),
        ("a.json", "[\n" + '{"id": 1},\n' * 20 + "{}]", "member_bytes"),
    ],
)
def test_a_manifest_past_a_limit_is_refused(name, text, limit, tmp_path):
    with pytest.raises(ss.ConfigError, match=f"limit of 100.*{limit}"):
        run(ss.manifest(save(tmp_path / name, text.encode()), limits=ss.Limits(**{limit: 100})))


@pytest.mark.parametrize("flags", [[], ["--random"]])
def test_preview_shows_the_sound_shards_beside_a_broken_one(flags, tmp_path, cli):
    make_shards(tmp_path / "data", [1, 1, 1])
    save(tmp_path / ss.list_shards("data")[1], b"<html>503</html>")
    assert "BROKEN" in cli("preview", "data", *flags, code=1)
    assert (tmp_path / "preview.html").read_text().count("<figure") == 2

import bz2
import contextlib
import io
import lzma
import os
import random
import subprocess
import tarfile

import pytest
from helpers import gzipped, keys, pair, run, save, tar

import streamshards as ss
from streamshards.core.errors import BadData
from streamshards.io.compression import zstd
from streamshards.io.streams import LocalStream
from streamshards.sources.tar import plain_members
from streamshards.sources.tar.reader import TarReader

DIALECTS = (tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT)
COMPRESSORS = (gzipped, bz2.compress, lzma.compress, zstd.compress)


class Dribble(io.BytesIO):
    """Gives pieces of any size, as a socket does."""

    def read(self, size):
        return super().read(random.Random(self.tell()).choice((1, 100, 512, 700, 5000)))


def members_of(reader):
    return [
        (name, problem or (reader.payload() if payload is None else payload))
        for name, _, payload, problem in reader
    ]


def read(data, **limits):
    reader = TarReader(Dribble(data), ss.Limits(**limits))
    return members_of(reader)


def random_archive(seed):
    rng = random.Random(seed)
    dialect = rng.choice(DIALECTS)
    lengths = (1, 20) if dialect == tarfile.USTAR_FORMAT else (1, 20, 99, 100, 300)
    members = []
    for _ in range(rng.randint(1, 6)):
        parts = (
            "".join(rng.choices("ab .é東", k=rng.choice(lengths))) for _ in range(rng.randint(1, 3))
        )
        name = "/".join(parts)
        size = rng.choice((0, 1, 511, 512, 513, 1500))
        members.append((f"{name}/", b"") if rng.random() < 0.15 else (name, rng.randbytes(size)))
    return tar(members, dialect)


def with_header(data, at, replacement, signed=False):
    header = bytearray(data[:512])
    header[at : at + len(replacement)] = replacement
    header[148:156] = b" " * 8
    total = sum(byte - 256 * (signed and byte > 127) for byte in header)
    header[148:156] = b"%7o\0" % total
    return bytes(header) + data[512:]


@pytest.mark.parametrize("first", range(0, 300, 100))
def test_agrees_with_tarfile(first):
    for seed in range(first, first + 100):
        data = random_archive(seed)
        with tarfile.open(fileobj=io.BytesIO(data)) as archive:
            expected = [(m.name, archive.extractfile(m).read()) for m in archive if m.isfile()]
        assert read(data) == expected


@pytest.mark.parametrize("seed", range(4))
def test_a_cut_at_any_byte_before_the_end_marker_raises(seed, tmp_path):
    data = random_archive(seed)
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        archive.getmembers()
        marker = archive.offset
    for cut in range(marker + 512):
        with pytest.raises(BadData):
            list(TarReader(io.BytesIO(data[:cut]), ss.Limits()))
    for cut in range(0, marker + 512, 173):
        with pytest.raises(ss.ShardError):
            run(ss.shards(save(tmp_path / "cut.tar", data[:cut])), workers=0, on_error="skip")


@pytest.mark.parametrize("dialect", ["v7", "oldgnu", "gnu", "ustar", "pax"])
def test_reads_what_gnu_tar_writes(dialect, tmp_path):
    name = "d/" + "n" * (150 if dialect in ("oldgnu", "gnu", "pax") else 50)
    save(tmp_path / f"{name}.txt", b"text")
    save(tmp_path / f"{name}.CLS", b"7")
    subprocess.run(["tar", f"--format={dialect}", "-cf", "x.tar", "./d"], cwd=tmp_path, check=True)
    (sample,) = ss.shards(tmp_path / "x.tar")
    assert (sample["__key__"], sample["txt"], sample["cls"]) == (name, b"text", b"7")


@pytest.mark.parametrize("compress", COMPRESSORS)
def test_compression_is_told_by_content_and_checked(compress):
    members = [("a.bin", random.Random(0).randbytes(3000)), ("b.bin", b"two")]
    data = tar(members)
    packed = compress(data)
    assert read(packed) == read(compress(data[:700]) + compress(data[700:])) == members
    for cut in (20, len(packed) // 2, len(packed) - 1):
        with pytest.raises(BadData, match="cut"):
            read(packed[:cut])


def test_a_wrong_gzip_checksum_raises():
    packed = gzipped(tar(pair("a")))
    with pytest.raises(BadData, match="damaged"):
        read(packed[:-8] + bytes(4) + packed[-4:])


def test_a_name_that_looks_like_compression():
    assert read(tar([("BZh9.txt", b"x")])) == [("BZh9.txt", b"x")]


def test_joined_archives_are_read_whole():
    assert read(tar([("a.x", b"1")]) + tar([("b.x", b"2")])) == [("a.x", b"1"), ("b.x", b"2")]


@pytest.mark.parametrize("hole", [bytes(512), bytes(1 << 16)], ids=["block", "long"])
def test_zeros_in_the_middle_are_no_end(hole):
    data = tar([("a.x", b"1"), ("b.x", b"2")])
    with pytest.raises(BadData, match="goes on after"):
        read(data[:1024] + hole + data[1024:])


def test_a_preallocated_download_is_no_short_shard():
    with pytest.raises(BadData, match="incomplete"):
        list(TarReader(io.BytesIO(tar([("a.x", b"1")])[:600] + bytes(3 << 20)), ss.Limits()))


def test_old_and_large_number_forms():
    data = tar([("a.x", b"123")])
    assert read(with_header(data, 124, b"\x80" + (3).to_bytes(11, "big"))) == [("a.x", b"123")]
    assert read(with_header(data, 124, b"         3 \0")) == [("a.x", b"123")]
    assert read(with_header(data, 0, b"\xe9", signed=True)) == [("\udce9.x", b"123")]


def test_limits_refuse_before_reading():
    huge = with_header(tar([("a.x", b"")]), 124, b"\x80" + (1 << 60).to_bytes(11, "big"))
    assert "member_bytes" in next(iter(TarReader(io.BytesIO(huge), ss.Limits())))[3]
    with pytest.raises(BadData, match="header_bytes"):
        read(with_header(huge, 156, b"x"))
    with pytest.raises(BadData, match="decompressed_bytes"):
        read(gzipped(tar([("a.x", bytes(100_000))])), decompressed_bytes=50_000)


@pytest.mark.parametrize("slow_seconds", [-1, 1000], ids=["slow reads", "quick reads"])
def test_large_members_of_a_file_are_whole_or_an_error(slow_seconds, tmp_path, monkeypatch):
    monkeypatch.setattr("streamshards.sources.tar.reader._SLOW_SECONDS", slow_seconds)
    sizes = (65_535, 65_536, 3, 65_537, 0, 700_000, 1 << 17)
    members = [(f"{size}.bin", random.Random(size).randbytes(size)) for size in sizes]

    def read_file(data):
        with contextlib.closing(LocalStream(save(tmp_path / "0.tar", data), 0)) as stream:
            return members_of(TarReader(stream, ss.Limits()))

    data = tar(members)
    assert read_file(data) == read_file(gzipped(data)) == members
    for cut in (30_000, 100_000, 500_000, 1_000_000):
        with pytest.raises(BadData, match="cut short"):
            read_file(data[:cut])


def test_a_large_member_leaves_its_neighbours(tmp_path):
    path = save(tmp_path / "x.tar", [("a.x", bytes(5000)), ("b.x", b"1")])
    assert keys(run(ss.shards(path, limits=ss.Limits(member_bytes=4999)), on_error="skip")) == ["b"]


class Pieces(io.BytesIO):
    def __init__(self, data, piece):
        super().__init__(data)
        self.piece = piece

    def read(self, size):
        return super().read(self.piece)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_members_and_offsets_do_not_depend_on_the_size_of_reads(dialect):
    rng, out = random.Random(0), io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", format=dialect, pax_headers={"a": "b"}) as archive:
        for number in range(120):
            info = tarfile.TarInfo(rng.choice(("", "é", "d" * 99 + "/")) + f"{number}.txt")
            info.size, info.mtime = rng.choice((0, 1, 512, 3000)), rng.choice((7, 1.7e9 + 0.25))
            archive.addfile(info, io.BytesIO(rng.randbytes(info.size)))
    data = out.getvalue()
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        expected = [(each.name, archive.extractfile(each).read()) for each in archive]

    def reader(piece, start=0):
        return TarReader(Pieces(data[start:], piece), ss.Limits(), start)

    offsets = [offset for _, offset, _, _ in reader(100)]
    for piece in (100, 512, 1024, 5000, len(data)):
        assert members_of(reader(piece)) == expected
        assert [offset for _, offset, _, _ in reader(piece)] == offsets
    for number, offset in enumerate(offsets):
        assert members_of(reader(5000, offset)) == expected[number:]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_the_native_reader_of_plain_members_agrees_with_python(dialect, monkeypatch):
    native = pytest.importorskip("streamshards.sources.tar._plain_members").plain_members
    rng, out = random.Random(dialect), io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", format=dialect) as archive:
        for number in range(12):
            info = tarfile.TarInfo(rng.choice(("", "é", "d" * 94)) + f"{number}.txt")
            info.size, info.mtime = rng.choice((0, 1, 512, 5000)), rng.choice((7, 1.7e9 + 0.25))
            archive.addfile(info, io.BytesIO(rng.randbytes(info.size)))
    sound = out.getvalue()
    assert native(sound, 0, 512, 1 << 70) == plain_members.in_python(sound, 0, 512, 1 << 70)
    assert native(sound, 0, 0, 5000)[0]

    def outcome(function, data, piece):
        monkeypatch.setattr("streamshards.sources.tar.reader.plain_members", function)
        found, reader = [], TarReader(Pieces(data, piece), ss.Limits(member_bytes=6000))
        try:
            for name, offset, payload, problem in reader:
                is_unread = payload is None and not problem
                found.append((name, offset, problem, reader.payload() if is_unread else payload))
        except BadData as error:
            found.append(str(error))
        return found

    for _ in range(int(os.environ.get("STREAMSHARDS_TRIALS", 30)) * 10):
        data, start = bytearray(sound), rng.randrange(0, len(sound) // 2, 512)
        place = rng.choice((0, 1, 2, 5, 12, 99, 124, 130, 134, 135, 148, 153, 156, 345))
        data[start + place] = rng.choice(b"\0\n /.0178x\xff")
        if rng.random() < 0.8 and data[start + 257 : start + 262] == b"ustar":
            data[start + 148 : start + 156] = b" " * 8
            data[start + 148 : start + 155] = b"%06o\0" % sum(data[start : start + 512])
        data, piece = bytes(data[: rng.randrange(2 * len(data))]), rng.randrange(500, 30_000)
        assert outcome(native, data, piece) == outcome(plain_members.in_python, data, piece)

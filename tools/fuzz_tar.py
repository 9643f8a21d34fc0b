"""Coverage-guided fuzzing of the tar reader and the pairing. Needs the `fuzz` extra.

    python tools/fuzz_tar.py -max_total_time=300

Any input must give samples or a BadData, and the same ones however its bytes arrive, with the
native reader of plain members and without it.
"""

import gzip
import io
import sys
import tarfile
import tempfile
from pathlib import Path

import atheris

from streamshards.core.errors import BadData
from streamshards.core.limits import Limits
from streamshards.core.members import Need
from streamshards.io import compression
from streamshards.sources.tar import headers, layout, names, pairing, plain_members, reader, waiting

LIMITS = Limits(decompressed_bytes=1 << 20, member_bytes=1 << 20, waiting_bytes=1000)


class Pieces(io.BytesIO):
    def __init__(self, data: bytes, piece: int) -> None:
        super().__init__(data)
        self._piece = piece

    def read(self, size: int | None = -1) -> bytes:
        return super().read(self._piece)


def samples(data: bytes, piece: int, is_native: bool) -> list[object] | None:
    reader.plain_members = plain_members.plain_members if is_native else plain_members.in_python
    entries = pairing.Pairing(
        reader.TarReader(Pieces(data, piece), LIMITS),
        "fuzz",
        cursor=(0, 0, 0),
        wanted=None,
        needs=(Need(("jpg",)), Need(("txt",), by_hand=True)),
        last_dot=bool(len(data) % 2),
        layout=layout.Layout(),
        links=None,
        limits=LIMITS,
    )
    try:
        return [(entry.number, entry.sample, entry.problem) for entry in entries]
    except BadData:
        return None


def with_checksums(data: bytes) -> bytes:
    """Mends what looks like a header, since no mutation would get past the checksum."""
    mended = bytearray(data)
    for at in range(0, len(data) - 511, 512):
        if mended[at + 155] == ord(" "):
            mended[at + 148 : at + 156] = b" " * 8
            mended[at + 148 : at + 155] = b"%06o\0" % sum(mended[at : at + 512])
    return bytes(mended)


def check(data: bytes) -> None:
    for each in (data, with_checksums(data) + bytes(-len(data) % 512 + 1024)):
        assert samples(each, 1 << 20, True) == samples(each, 1 << 20, False)
        assert samples(each, 1 << 20, True) == samples(each, 333, True)


def write_seeds(folder: Path) -> None:
    for dialect in (tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
        out = io.BytesIO()
        with tarfile.open(fileobj=out, mode="w", format=dialect) as archive:
            for name in ("./a.jpg", f"{'é' * 40}/{'d' * 60}/b.jpg", "a.txt"):
                member = tarfile.TarInfo(name)
                member.size = 5
                archive.addfile(member, io.BytesIO(b"bytes"))
            data = out.getvalue() + bytes(1024)
        (folder / f"{dialect}.tar").write_bytes(data)
        (folder / f"{dialect}.tgz").write_bytes(gzip.compress(data))


if __name__ == "__main__":
    for module in (reader, plain_members, headers, pairing, waiting, names, compression):
        for holder in (module, *(each for each in vars(module).values() if isinstance(each, type))):
            for function in vars(holder).values():
                if hasattr(function, "__code__") and function.__module__ == module.__name__:
                    atheris.instrument_func(function)
    with tempfile.TemporaryDirectory() as corpus:
        write_seeds(Path(corpus))
        atheris.Setup([*sys.argv, "-max_len=8192", "-timeout=10", corpus], check)
        atheris.Fuzz()

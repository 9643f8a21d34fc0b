"""The writing of one shard's samples, in each format."""

import contextlib
import io
import re
import tarfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple, TypeAlias

from ...core.errors import BadData
from ...io.output.locations import Location
from ...sidecars.record import RECORDS
from ...sources.tar.names import split_name
from .contents import Contents, as_json, safe_name

FORMATS = ("tar", "parquet", "csv", "files", "imagefolder")
# Hugging Face datasets takes a path with such a word for a split, and then misses the metadata.
_SPLIT_WORD = re.compile(
    r"(?<![^-._ 0-9/])(?:train(?:ing)?|test(?:ing)?|val(?:id(?:ation)?)?|eval(?:uation)?|dev)"
    r"(?![^-._ 0-9/])"
)
# Raises BadData for a sample that it has written nothing of.
Write: TypeAlias = Callable[[Mapping[str, Any]], None]


class ShardWriter(NamedTuple):
    out: Location
    format: str
    contents: Contents
    fields: tuple[str, ...]
    last_dot: bool

    def output(self, name: str) -> Location:
        """The file that is written last, and whole or not at all: a tar, or the shard's rows."""
        if self.format == "tar":
            return self.out / f"{name}.tar"
        return self.out / RECORDS / "rows" / f"{name}.jsonl"

    def folder(self, name: str) -> str:
        """Of the shard's loose files."""
        return _SPLIT_WORD.sub(r"\g<0>Set", name) if self.format == "imagefolder" else name

    @contextlib.contextmanager
    def writing(self, name: str, file: BinaryIO) -> Iterator[Write]:
        taken: set[str] = set()
        if self.format == "tar":
            with tarfile.open(fileobj=file, mode="w", format=tarfile.PAX_FORMAT) as tar:
                yield lambda sample: self._add_members(tar, sample, taken)
            return

        def write(sample: Mapping[str, Any]) -> None:
            is_table = self.format in ("parquet", "csv")
            row = self._row(sample) if is_table else self._add_files(name, sample, taken)
            file.write(f"{as_json(row)}\n".encode(errors="backslashreplace"))

        yield write

    def _row(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        row = self.contents.row(sample)
        if lacking := [
            field for field in self.fields if field not in row and field[-6:] != "_flags"
        ]:
            raise BadData(f"the sample has no field {lacking[0]!r}, only {list(row)}")
        names = "__key__", *(["text"] if self.contents.text else []), *self.fields
        return {name: row.get(name) for name in names} if self.fields else row

    def _add_members(
        self, tar: tarfile.TarFile, sample: Mapping[str, Any], taken: set[str]
    ) -> None:
        members, key = self.contents.members(sample), str(sample["__key__"])
        members = {safe_name(field, not self.last_dot).lower(): members[field] for field in members}
        leads_out = key.startswith("/") or ".." in key.replace("\\", "/").split("/") or "\0" in key
        if leads_out or split_name(f"{key}.jpg", self.last_dot) != (key, "jpg"):
            key = safe_name(key, self.last_dot)
        _claim(key, taken)
        for field, data in members.items():
            header = tarfile.TarInfo(f"{key}.{field}")
            header.size = len(data)
            tar.addfile(header, io.BytesIO(data))

    def _add_files(self, name: str, sample: Mapping[str, Any], taken: set[str]) -> dict[str, Any]:
        (extension, picture), text = self.contents.picture(sample), self.contents.caption(sample)
        extra = self._row(sample) if self.fields else {}
        stem = safe_name(str(sample["__key__"]))
        if stem.lower().endswith(f".{extension}"):  # as the keys of loose images do
            stem = stem[: -len(extension) - 1]
        name, stem = self.folder(name), self.folder(stem)
        _claim(stem.lower(), taken)
        (self.out / f"{name}/{stem}.{extension}").write(picture)
        if self.format == "files":
            (self.out / f"{name}/{stem}.txt").write(text.encode(errors="replace"))
        extra.pop("__key__", None)
        return extra | {"file_name": f"{name}/{stem}.{extension}", "text": text}


def _claim(name: str, taken: set[str]) -> None:
    if name in taken:
        raise BadData(f"an earlier sample of the shard is written as {name!r} too")
    taken.add(name)

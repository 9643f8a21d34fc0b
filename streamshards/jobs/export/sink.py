"""The writing of an export's shards, in each format."""

import io
import os
import re
import tarfile
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ...core.errors import BadData, ConfigError, StreamShardsError
from ...core.urls import local_path
from ...io.output.atomic import json_bytes
from ...io.output.file_names import file_name, shard_path
from ...io.output.locations import LocalLocation
from ...sidecars.names import ROWS
from ...sources.job_shards import JobShard, with_distinct_names
from ...sources.tar.counts import SIZES_FILE
from ...sources.tar.names import split_name
from ..engine.combination import Finished
from ..engine.sinks import Plan, Sink, StoredShard, refuse_strangers
from ..folder.description import Layout
from ..folder.folder import Folder
from . import merging
from .contents import Contents, as_json

FORMATS = {
    "tar": Layout("export", "", "tar", SIZES_FILE),
    "parquet": Layout("export", ROWS, "jsonl", "table.parquet"),
    "csv": Layout("export", ROWS, "jsonl", "table.csv"),
    "files": Layout("export", ROWS, "jsonl"),
    "imagefolder": Layout("export", ROWS, "jsonl", "metadata.jsonl"),
}
_LOOSE = ("files", "imagefolder")
# Hugging Face datasets takes a path with such a word for a split, and then misses the metadata.
_SPLIT_WORD = re.compile(
    r"(?<![^-._ 0-9/])(?:train(?:ing)?|test(?:ing)?|val(?:id(?:ation)?)?|eval(?:uation)?|dev)"
    r"(?![^-._ 0-9/])"
)


class ExportSink(Sink):
    is_cheap = True

    def __init__(self, format: str, contents: Contents) -> None:
        self.format, self.contents, self.layout = format, contents, FORMATS[format]

    def writer(self, plan: Plan, shard: JobShard, update: bool) -> StoredShard:
        kind = _Tar if self.format == "tar" else _LooseFiles if self.format in _LOOSE else _Table
        return kind(plan, shard, self)

    def check(self, plan: Plan, shards: Sequence[JobShard]) -> None:
        out = plan.folder.path
        refuse_strangers(out, "an export")
        if self.format in _LOOSE:
            with_distinct_names(shard._replace(name=self.loose(shard.name)) for shard in shards)
            if any(shard.name.partition("/")[0] == self.layout.merged for shard in shards):
                raise ConfigError(f"a shard has the name of {self.layout.merged}; rename it")
        if not isinstance(out, LocalLocation):
            return
        inside = os.path.join(os.path.realpath(out.path), "")
        for path in filter(None, map(local_path, dict.fromkeys(plan.input.source.urls))):
            real = os.path.join(os.path.realpath(path), "")
            if os.path.exists(path) and real.startswith(inside):
                raise ConfigError(f"{out} holds the input {path}; name another folder")
            if os.path.isdir(path) and inside.startswith(real) and self.format in _LOOSE:
                raise ConfigError(f"{out} would become a part of {path}; name another folder")

    def check_whole(self, finished: Callable[[], Finished | None]) -> None:
        if (records := finished()) and not any(each.captions for each in records.values()):
            raise StreamShardsError("the pipeline gives no sample, so the export is empty")

    def merge(self, folder: Folder, finished: Finished, file: Any) -> None:
        parts = [folder.files(name).output for name in finished]
        if self.format == "tar":
            file.write(json_bytes({f"{name}.tar": x.captions for name, x in finished.items()}))
        elif self.format == "parquet":
            merging.write_parquet(parts, file, is_older=folder.job.is_older)
        else:
            (merging.write_csv if self.format == "csv" else merging.write_lines)(parts, file)

    def loose(self, name: str) -> str:
        """The name of a loose file or of their folder, as this format spells it."""
        return _SPLIT_WORD.sub(r"\g<0>Set", name) if self.format == "imagefolder" else name


class _ExportedShard(StoredShard):
    def __init__(self, plan: Plan, shard: JobShard, sink: ExportSink) -> None:
        super().__init__(plan, shard, update=False)
        self._sink, self._contents = sink, sink.contents
        self._keys: set[str] = set()
        self._names: set[str] = set()

    @abstractmethod
    def encode(self, sample: Mapping[str, Any]) -> Any: ...

    @abstractmethod
    def write(self, encoded: list[Any]) -> None: ...

    def add(self, batch: list[Any]) -> None:
        encoded = []
        for sample in batch:
            if not isinstance(sample, dict) or not {"__key__", "__url__"} <= sample.keys():
                raise ConfigError("export takes dicts that keep __key__ and __url__")
            try:
                encoded.append(self.encode(sample))
            except (BadData, TypeError, ValueError) as error:
                self.skip(sample["__key__"], "export", str(error))
        self.write(encoded)
        self.rows += len(encoded)

    def complete(self) -> None:
        skipped = self.reading.skipped
        if skipped and not self.rows:
            raise BadData(f"all its samples were skipped, such as for: {skipped[0].reason}")
        self.counts.update(skip.reason for skip in skipped[:3])

    def _unique(self, key: str, name: str, other: Callable[[], str]) -> str:
        """`name`, unless an earlier key has it. Some file systems ignore letter case."""
        if key in self._keys:
            raise BadData(f"an earlier sample of the shard has the key {key!r} too")
        fold = str if isinstance(self, TarSamples) else str.lower
        name = other() if fold(name) in self._names else name
        self._keys.add(key)
        self._names.add(fold(name))
        return name


class TarSample(NamedTuple):
    """`name` is its key as a tar can hold it."""

    key: str
    name: str
    members: dict[str, bytes]

    def add_to(self, tar: tarfile.TarFile) -> None:
        for field, data in self.members.items():
            header = tarfile.TarInfo(f"{self.name}.{field}")
            header.size = len(data)
            tar.addfile(header, io.BytesIO(data))


def tar_into(file: Any) -> tarfile.TarFile:
    return tarfile.TarFile(fileobj=file, mode="w", format=tarfile.PAX_FORMAT, copybufsize=1 << 20)


class TarSamples(_ExportedShard):
    def __init__(self, plan: Plan, shard: JobShard, sink: ExportSink) -> None:
        super().__init__(plan, shard, sink)
        self._last_dot = plan.input.source.arguments().get("split") == "last-dot"

    def encode(self, sample: Mapping[str, Any]) -> TarSample:
        given, key, dots = self._contents.members(sample), str(sample["__key__"]), self._last_dot
        members = {file_name(field, dots=not dots).lower(): given[field] for field in given}
        if len(members) < len(given):
            raise BadData(f"two of its fields differ only in letter case: {list(given)}")
        if not members:
            raise BadData("it has no field but its key, so a tar would not hold it")
        leads_out = key.startswith("/") or ".." in key.replace("\\", "/").split("/") or "\0" in key
        is_read_back = not leads_out and split_name(f"{key}.jpg", dots) == (key, "jpg")
        name = key if is_read_back else file_name(key, dots=dots)
        name = self._unique(key, name, lambda: file_name(key, dots=dots, hashed=True))
        return TarSample(key, name, members)


class _Tar(TarSamples):
    def __init__(self, plan: Plan, shard: JobShard, sink: ExportSink) -> None:
        super().__init__(plan, shard, sink)
        self._tar = tar_into(self.output)

    def write(self, encoded: list[TarSample]) -> None:
        for sample in encoded:
            sample.add_to(self._tar)

    def complete(self) -> None:
        super().complete()
        self._tar.close()


class _Table(_ExportedShard):
    def encode(self, sample: Mapping[str, Any]) -> bytes:
        return _line(self._contents.row(sample))

    def write(self, encoded: list[bytes]) -> None:
        self.output.write(b"".join(encoded))


class _LooseFiles(_ExportedShard):
    @property
    def _inside(self) -> str:
        return self._sink.loose(shard_path(self.shard.name))

    def encode(self, sample: Mapping[str, Any]) -> tuple[bytes, dict[str, bytes]]:
        contents, loose, key = self._contents, self._sink.loose, str(sample["__key__"])
        (extension, picture), text = contents.picture(sample), contents.caption(sample)
        row = contents.row(sample) if contents.fields else {}
        row.pop("__key__", None)
        has_ending = key.lower().endswith(f".{extension}")  # as the keys of loose images do
        stem = loose(file_name(key[: -len(extension) - 1] if has_ending else key))
        stem = self._unique(key, stem, lambda: loose(file_name(key, hashed=True)))
        files = {f"{stem}.{extension}": picture}
        if self._sink.format == "files":
            files[f"{stem}.txt"] = text.encode(errors="replace")
        return _line(row | {"file_name": f"{self._inside}/{stem}.{extension}", "text": text}), files

    def write(self, encoded: list[tuple[bytes, dict[str, bytes]]]) -> None:
        self.write_loose(self._inside, {x: files[x] for _, files in encoded for x in files})
        self.output.write(b"".join(line for line, _ in encoded))


def _line(row: dict[str, Any]) -> bytes:
    return f"{as_json(row)}\n".encode(errors="backslashreplace")

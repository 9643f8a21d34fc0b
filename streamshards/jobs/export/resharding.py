"""An export whose tars are cut anew from all samples, in their order or shuffled.

Each shard first leaves a copy of its samples, and a table of their places in it. Each tar is then
gathered from those copies.
"""

import contextlib
import functools
import itertools
import json
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...core.errors import BadData, StreamShardsError
from ...core.limits import Limits
from ...core.members import fields_of
from ...core.seeds import permuted, stable_hash
from ...io.output.atomic import json_bytes
from ...io.scratch import discard, scratch_faults, scratch_file
from ...io.text import parse_json
from ...sidecars.names import RECORDS, SCRATCH
from ...sources.job_shards import JobShard
from ...sources.tar.counts import SIZES_FILE
from ..engine.combination import Combination, Whole
from ..engine.sinks import Outcome, Plan, StoredShard
from ..folder.description import Layout
from ..folder.output_file import OutputFile
from ..folder.shard_files import ShardFiles
from ..folder.state import in_threads
from .contents import Contents, as_json
from .sink import ExportSink, TarSample, TarSamples, tar_into

# Of a sample in its shard's copy. `name` is a hash, and `check` the CRC of its bytes.
_PLACE = np.dtype([("start", "<u8"), ("stop", "<u8"), ("name", "<u8"), ("check", "<u4")])
_SAMPLES_AT_ONCE, _BYTES_AT_ONCE = 512, 16 << 20


class ReshardingSink(ExportSink):
    """Without a `seed` the order stays."""

    shares_combining = True

    def __init__(self, contents: Contents, seed: int | None, shard_samples: int | None) -> None:
        super().__init__("tar", contents)
        self.layout = Layout("export", f"{RECORDS}/places/", "bin", SIZES_FILE, combines=True)
        self.seed, self.shard_samples = seed, shard_samples

    def writer(self, plan: Plan, shard: JobShard, update: bool) -> StoredShard:
        return _Copy(plan, shard, self)

    def scratch(self, name: str) -> str:
        return f"{SCRATCH}/{name}.bin"

    def combination(self, whole: Whole) -> Combination:
        return _Tars(whole, self)


class _Copy(TarSamples):
    """Each sample is a line of JSON with its names and sizes, and then its members."""

    def __init__(self, plan: Plan, shard: JobShard, sink: ReshardingSink) -> None:
        super().__init__(plan, shard, sink)
        files = ShardFiles(plan.folder.path, shard.name, sink.scratch(shard.name))
        self._copy = OutputFile(plan.folder, files, lambda: self.journal.announce([files.path]))

    def write(self, encoded: list[TarSample]) -> None:
        places = []
        for key, name, members in encoded:
            line = json.dumps([key, name, {field: len(data) for field, data in members.items()}])
            data, start = b"".join([line.encode(), b"\n", *members.values()]), self._copy.tell()
            self._copy.write(data)
            places.append((start, start + len(data), stable_hash(name), zlib.crc32(data)))
        self.output.write(np.array(places, _PLACE).tobytes())

    def complete(self) -> None:
        super().complete()
        self._copy.commit()

    def fail(self, reason: str) -> Outcome:
        self._copy.discard()
        return super().fail(reason)

    def close(self) -> None:
        self._copy.discard()
        super().close()


class _Tars(Combination):
    def __init__(self, whole: Whole, sink: ReshardingSink) -> None:
        self._folder, self._sink, self._shards = whole.folder, sink, list(whole.finished)
        self._ends = np.cumsum([record.captions for record in whole.finished.values()])
        total = self._total = int(self._ends[-1])
        size = sink.shard_samples or -(-total // len(self._shards)) or 1
        self._spans = [range(first, min(first + size, total)) for first in range(0, total, size)]
        digits = max(5, len(str(len(self._spans) - 1)))
        self.paths = [f"{number:0{digits}d}.tar" for number in range(len(self._spans))]
        self._cleanup = contextlib.ExitStack()

    def write(self, number: int, file: Any) -> int:
        numbers = np.fromiter(self._numbers(self._spans[number]), np.int64)
        places, shards = self._places[numbers], np.searchsorted(self._ends, numbers, "right")
        # All samples of such a tar tell their origin, since none of its keys does.
        has_clash, taken = len(np.unique(places["name"])) < len(places), set[str]()
        tar = tar_into(file)
        for place, (shard, sample) in enumerate(self._samples(shards, places)):
            if has_clash:
                name = sample.name
                while name in taken:
                    name = f"{name}_{place}"
                taken.add(name)
                members = _with_origin(sample, shard, self._sink.contents.limits)
                sample = sample._replace(name=name, members=members)
            sample.add_to(tar)
        tar.close()
        return len(places)

    def write_last(self, file: Any) -> None:
        file.write(json_bytes(dict(zip(self.paths, map(len, self._spans)))))

    def close(self) -> None:
        self._cleanup.close()

    def _numbers(self, span: range) -> Iterator[int]:
        if self._sink.seed is None:
            return iter(span)
        seed = stable_hash("export", self._sink.seed)
        return (permuted(place, self._total, seed) for place in span)

    @functools.cached_property
    def _places(self) -> Any:
        """Of all samples. They are mapped from a temporary file, and so need no memory."""
        where = str(self._folder.path)
        self._cleanup.callback(discard, file := scratch_file(where))
        for data in in_threads(lambda name: self._folder.files(name).output.read(), self._shards):
            with scratch_faults(where):
                file.write(data)
                file.flush()
        return np.memmap(file, _PLACE, "r")

    def _samples(self, shards: Any, places: Any) -> Iterator[tuple[str, TarSample]]:
        bytes_before = np.cumsum(places["stop"] - places["start"]) // _BYTES_AT_ONCE
        turns = bytes_before.astype(np.int64) + np.arange(len(places)) // _SAMPLES_AT_ONCE
        cuts = np.flatnonzero(np.diff(turns)) + 1
        for some, their in zip(np.split(shards, cuts), np.split(places, cuts)):
            # Samples that follow each other in a copy are read with one request.
            is_apart = (some[1:] != some[:-1]) | (their["start"][1:] != their["stop"][:-1])
            bounds = [0, *(np.flatnonzero(is_apart) + 1).tolist(), len(some)]
            names, rows = [self._shards[each] for each in some.tolist()], their.tolist()
            runs = [(names[a], rows[a:b]) for a, b in itertools.pairwise(bounds)]
            ranges = [(self._sink.scratch(name), run[0][0], run[-1][1]) for name, run in runs]
            for (name, run), data in zip(runs, self._folder.path.read_ranges(ranges)):
                for start, stop, _, check in run:
                    yield (
                        name,
                        self._sample(name, data[start - run[0][0] : stop - run[0][0]], check),
                    )

    def _sample(self, shard: str, data: bytes, check: int) -> TarSample:
        if zlib.crc32(data) != check:
            (copy := self._folder.path / self._sink.scratch(shard)).remove()
            raise StreamShardsError(f"{copy} was damaged; run the export again, which mends that")
        key, name, sizes = json.loads(data[: (start := data.index(b"\n") + 1)])
        bounds = itertools.pairwise(itertools.accumulate(sizes.values(), initial=start))
        return TarSample(key, name, {field: data[a:b] for field, (a, b) in zip(sizes, bounds)})


def _with_origin(sample: TarSample, shard: str, limits: Limits) -> dict[str, bytes]:
    """A JSON member that is damaged, or no object, stays as it is, beside an `origin.json`."""
    members = sample.members
    origin: dict[str, Any] = {"original_key": sample.key, "original_shard": shard}
    found = fields_of(members, ("json",))
    field, record = found[0] if len(found) == 1 else "json", None
    with contextlib.suppress(BadData):
        record = parse_json(members[field], limits) if field in members else {}
    field, record = (field, record) if isinstance(record, dict) else ("origin.json", {})
    if earlier := {name: record[name] for name in (*origin, "earlier_origin") if name in record}:
        origin["earlier_origin"] = earlier
    return members | {field: as_json(record | origin).encode(errors="backslashreplace")}

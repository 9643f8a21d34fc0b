"""Groups the members of a tar into samples, in whatever order they come.

A *run* is a stretch of neighbouring members with one key. A sample's *number* is that of its
first run, which does not depend on where reading started. A cursor is an offset before which no
sample is left open.
"""

from collections.abc import Iterator

from ...core.errors import BadData
from ...core.limits import Limits
from ...core.members import Need
from ..parts.seeking import Cursor, Entry, Wanted
from .headers import Link
from .layout import Layout
from .links import Links
from .names import split_name
from .reader import TarReader
from .waiting import WaitingRoom, sizes_of

_MOST_TO_UNPACK_IN_VAIN = 256 << 20


class Pairing:
    """Iterates the wanted samples of one shard, bad ones too.

    `metadata` gathers the keys and fields that webdataset passes over. Their runs have numbers,
    which stored states count on, but make no sample.
    """

    def __init__(
        self,
        tar: TarReader,
        url: str,
        *,
        cursor: Cursor,
        wanted: Wanted | None,
        needs: tuple[Need, ...],
        last_dot: bool,
        layout: Layout,
        links: Links | None,
        limits: Limits,
    ) -> None:
        self._tar, self._url, self._cursor, self._wanted = tar, url, cursor, wanted
        self._needs, self._last_dot, self._layout = needs, last_dot, layout
        self._links, self._limits = links, limits
        self._waiting = WaitingRoom(limits.waiting_bytes, url)
        self._largest: dict[str, int] = {}  # member, of each sample that is near its limit
        self._passed_over: dict[str, int] = {}  # bytes, of each compressed sample that is past it
        self.without_extension = 0
        self.closed_keys: set[str] = set()
        self.metadata: dict[str, list[str]] = {}

    def __iter__(self) -> Iterator[Entry]:
        try:
            yield from self._pair()
        finally:
            self._waiting.close()

    def _pair(self) -> Iterator[Entry]:
        tar, last_dot, metadata = self._tar, self._last_dot, self.metadata
        last_runs, usual = self._layout.last_runs, self._layout.usual_members
        continues, most_bytes = self._layout.continues, self._limits.sample_bytes
        waiting, closed, cursor = self._waiting, self.closed_keys, self._cursor
        all_met = (1 << len(self._needs)) - 1
        meets: dict[str, int] = {}
        run, gaps, members = cursor[1] - 1, cursor[2], 0
        entry: Entry | None = None
        for name, offset, payload, problem in tar:
            parts = split_name(name, last_dot)
            if parts is None:
                if (parts := split_name(f"./{name}", last_dot)) is None:
                    self.without_extension += "." not in name.lstrip("./").rpartition("/")[2]
                    continue
                metadata.setdefault(parts[0], []).append(parts[1])
            key, field = parts
            if entry is None or key != entry.key:
                if entry is None:
                    pass
                elif (
                    last_runs.get(entry.key, 0) > run
                    if last_runs
                    else entry.met != all_met or (members < usual and continues(entry.key, run))
                ):
                    waiting.add(entry)
                else:
                    closed.add(entry.key)
                    if entry.sample is not None:
                        entry.cursor = cursor
                        yield waiting.load(entry) if waiting.spilled else entry
                run += 1
                members = 0
                entry = waiting.take(key) if waiting.entries else None
                if entry is None:
                    if not waiting.entries and not tar.compressed:
                        cursor = (offset, run, gaps)
                    if metadata and key in metadata:
                        entry, gaps = Entry(run, key, None), gaps + 1
                        entry.met = all_met
                    else:
                        entry = self._start(run, gaps, key, name, all_met)
                else:
                    gaps += 1
            members += 1
            if all_met:
                if field not in meets:
                    needs = enumerate(self._needs)
                    meets[field] = sum(need.is_met_by(field) << bit for bit, need in needs)
                entry.met |= meets[field]
            sample = entry.sample
            if sample is None or entry.problem:
                if key in self._passed_over:
                    self._pass_over(key, payload)
                continue
            if problem and self._links and isinstance(problem, Link):
                found = self._links.follow(problem, offset)
                payload, problem = (found, None) if isinstance(found, bytes) else (None, found)
            if problem:
                entry.problem = f"the member {name!r} cannot be read: {problem}"
            elif field in sample:
                entry.problem = f"the member {name!r} comes twice"
            else:
                entry.size += tar.size if payload is None else len(payload)
                if entry.size <= most_bytes or self._still_fits(entry, payload):
                    sample[field] = tar.payload() if payload is None else payload
        # The last sample is as complete as those before it, and keeps its place among them.
        rest = [*waiting.entries.values(), *([entry] if entry else [])]
        for entry in sorted(
            rest, key=lambda entry: (entry.met != all_met and not last_runs, entry.number)
        ):
            closed.add(entry.key)
            if entry.sample is not None:
                entry.cursor = cursor
                entry.problem = entry.problem or self._unmet(entry)
                yield waiting.load(entry)

    def _start(self, run: int, gaps: int, key: str, name: str, all_met: int) -> Entry:
        wanted = self._wanted is None or self._wanted(run, run - gaps)
        entry = Entry(run, key, {"__key__": key, "__url__": self._url} if wanted else None)
        if key in self.closed_keys:
            entry.met = all_met
            entry.problem = (
                f"the member {name!r} comes after its sample was closed: it is a duplicate, or "
                "the shard is unsorted and ss.shards needs every field named, as in "
                'require=["jpg", "json", "txt"]'
            )
        return entry

    def _still_fits(self, entry: Entry, payload: bytes | None) -> bool:
        """The largest member is not counted, since it has a limit of its own."""
        assert entry.sample is not None
        before = self._largest.get(entry.key) or max(sizes_of(entry.sample), default=0)
        size = self._tar.size if payload is None else len(payload)
        self._largest[entry.key] = largest = max(before, size)
        if entry.size - largest > self._limits.sample_bytes:
            what = "beside its largest member it has more bytes"
            entry.problem = self._limits.refusal("sample_bytes", what)
            entry.sample.clear()
            entry.size = 0
            if self._tar.compressed:
                self._passed_over[entry.key] = 0
        return not entry.problem

    def _pass_over(self, key: str, payload: bytes | None) -> None:
        """Compressed data cannot be leapt over, so a small file could keep a reader for minutes."""
        self._passed_over[key] += self._tar.size if payload is None else len(payload)
        if self._passed_over[key] > _MOST_TO_UNPACK_IN_VAIN:
            what = f"the sample {key!r} unpacks to far more bytes"
            raise BadData(self._limits.refusal("sample_bytes", what))

    def _unmet(self, entry: Entry) -> str | None:
        """Only needs stated by hand are judged here; a stage words its own complaint."""
        for bit, need in enumerate(self._needs):
            if need.by_hand and not entry.met >> bit & 1:
                return f"it has no {' or '.join(need.fields)} member, which require= asks for"
        return None

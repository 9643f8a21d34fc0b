"""Which samples `preview` shows. It goes by the side files, and opens no other shards."""

import argparse
import heapq
import itertools
import logging
import numbers
import random
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from ..api.pipeline import Pipeline
from ..core.errors import BadData, ConfigError, Skip, StreamShardsError
from ..core.limits import DEFAULT_LIMITS
from ..core.masking import mask
from ..core.seeds import stable_hash
from ..io.output.locations import location_of
from ..jobs.inputs import pipeline_of, urls_of
from ..sidecars.rows import FLAGS
from ..transforms.tables.side_files import SideFiles
from . import common, job_arguments
from .preview_media import shown
from .preview_page import Column

RANDOM_SHARDS = 16
# Shards, each with the keys to show of it, or with None for its first samples.
_Picks: TypeAlias = Iterable[tuple[str, set[str] | None]]


class Choice:
    """`unjoined` gets the reason for each side file that cannot be shown."""

    def __init__(self, options: argparse.Namespace) -> None:
        logging.getLogger("streamshards").setLevel(logging.ERROR)  # the page lists the faults
        self._options, self._reading = options, job_arguments.input_options(options)
        self._urls = urls_of(pipeline_of(common.spec_of(options), self._reading))
        self.faults: list[Skip] = []
        self.unjoined: dict[tuple[SideFiles, str], str] = {}
        self.met_damage = False
        self.folders = [
            (captions or scores, [self._side_files(each) for each in (captions, scores) if each])
            for captions, scores in itertools.zip_longest(options.captions, options.scores)
        ]

    def samples(self) -> Iterator[dict[str, Any]]:
        options, left = self._options, self._options.samples
        picks = (
            self._sorted() if options.sort else self._drawn() if options.random else self._first()
        )
        for url, keys in picks:
            pipeline = shown(self._open(url, keys), options.alt_field)
            most = min(left, len(keys)) if keys else left
            for sample in _read(pipeline, most, self.faults):
                left -= 1
                yield sample
            if not left:
                return

    def columns(self, url: str, key: str) -> list[Column]:
        columns = []
        for name, folders in self.folders:
            rows = (self._rows(files, url).get(key) for files in folders)
            fields = {n: v for row in rows if isinstance(row, dict) for n, v in row.items()}
            columns.append((name if len(self.folders) > 1 else "", fields or {"caption": ""}))
        return columns

    def rank_of(self, url: str, key: str) -> float | None:
        values = (fields.get(self._options.sort) for _, fields in self.columns(url, key))
        value = next((float(each) for each in values if isinstance(each, numbers.Real)), None)
        return -value if value and self._options.descending else value

    def _first(self) -> _Picks:
        if self._options.flagged:
            return ((url, keys) for url in self._urls if (keys := self._keys(url)))
        return ((url, set(self._options.key) or None) for url in self._urls)

    def _drawn(self) -> _Picks:
        seed = random.getrandbits(63) if self._options.seed is None else self._options.seed
        urls = sorted(self._urls, key=lambda url: stable_hash(seed, url))
        found = ((url, keys) for url in urls if (keys := self._keys(url)))
        some = itertools.islice(found, min(RANDOM_SHARDS, self._options.samples))
        return self._lowest((stable_hash(seed, url, k), url, k) for url, keys in some for k in keys)

    def _sorted(self) -> _Picks:
        ranks = ((self.rank_of(url, k), url, k) for url in self._urls for k in self._keys(url))
        picks = self._lowest((rank, url, key) for rank, url, key in ranks if rank is not None)
        if not picks and not self._options.flagged:
            raise ConfigError(f"no sample has a number in the field {self._options.sort!r}")
        return picks

    def _lowest(self, ranked: Iterable[tuple[float, str, str]]) -> _Picks:
        keys: dict[str, set[str]] = {}
        for _, url, key in heapq.nsmallest(self._options.samples, ranked):
            keys.setdefault(url, set()).add(key)
        return list(keys.items())

    def _keys(self, url: str) -> set[str]:
        """Those of the shard that pass --flagged and --key."""
        options = self._options
        tables = [self._rows(files, url) for _, folders in self.folders for files in folders]
        rows = (pair for table in tables for pair in table.items())
        keys = {key for key, row in rows if not options.flagged or _is_flagged(row)}
        if not tables:
            faults: list[Skip] = []
            keys = {sample["__key__"] for sample in _read(self._open(url, None), None, faults)}
            self.faults += [] if keys else faults
        return keys & set(options.key) if options.key else keys

    def _open(self, url: str, keys: set[str] | None) -> Pipeline:
        pipeline = pipeline_of([url], self._reading)
        return pipeline.filter(lambda sample: sample["__key__"] in keys) if keys else pipeline

    def _rows(self, files: SideFiles, url: str) -> dict[str, Any]:
        if (files, url) not in self.unjoined:
            try:
                return files.records(url)
            except BadData as error:
                # A missing file is named too, but the job may only not have come that far.
                self.met_damage |= bool(files.paths(url))
                self.unjoined[files, url] = f"{mask(url)}: {error}"
        return {}

    def _side_files(self, folder: str) -> SideFiles:
        if not (location := location_of(folder)).is_dir():
            raise ConfigError(f"--captions and --scores take a folder, and {location} is none")
        return SideFiles(location, self._urls, DEFAULT_LIMITS)


def _read(pipeline: Pipeline, most: int | None, faults: list[Skip]) -> Iterator[dict[str, Any]]:
    with common.lenient_loader(pipeline) as loader:
        try:
            yield from itertools.islice(loader, most)
        except StreamShardsError as error:
            # A pass that gives nothing but skips raises, yet here it is one shard of many.
            if type(error) is not StreamShardsError or not loader.skipped:
                raise
        faults += loader.skipped


def _is_flagged(row: Any) -> bool:
    return isinstance(row, dict) and any(v and name.endswith(FLAGS) for name, v in row.items())

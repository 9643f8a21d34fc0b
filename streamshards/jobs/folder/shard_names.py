"""The names of the shards that a folder's runs were given. A shard has one name in it."""

import functools
import json
import os
from collections.abc import Container

from ...core.errors import ConfigError
from ...core.masking import mask
from ...core.urls import local_path
from ...distributed.ranks import variable
from ...io.content_digests import digest
from ...io.output.atomic import json_bytes
from ...io.output.file_names import path_fault, shard_path
from ...io.output.locations import Location
from ...sidecars.fingerprint import source_digest
from ...sidecars.legacy import first_source_digest
from ...sidecars.names import RECORDS
from ...sources.job_shards import JobShard, with_distinct_names
from .description import Layout
from .journal import journal_source
from .shard_files import ShardFiles, files_of


class ShardNames:
    def __init__(self, folder: Location, layout: Layout) -> None:
        self._records = folder / RECORDS
        self._files = functools.partial(files_of, folder, layout)

    def listed(self) -> list[str]:
        return list(dict.fromkeys(name for names in self._lists().values() for name in names))

    def finished(self) -> list[str]:
        paths = (self._records / "shards").below()
        return sorted(path.removesuffix(".done") for path in paths if path.endswith(".done"))

    def all(self) -> list[str]:
        return list(dict.fromkeys([*self.listed(), *self.finished()]))

    def settle(self, shards: list[JobShard], known: Container[str]) -> list[JobShard]:
        """Of two names for one shard the longer holds, since `join` finds it from any folder."""

        def safe(name: str) -> str:
            return name if name in known and not path_fault(f"{name}.") else shard_path(name)

        shards = with_distinct_names(shard._replace(name=safe(shard.name)) for shard in shards)
        taken = {shard.name for shard in shards}
        return (
            [
                self._settle(
                    shard, [x for x in map(safe, shard.other_names()) if x in known], taken
                )
                for shard in shards
            ]
            if known
            else shards
        )

    def strike_off(self, names: set[str]) -> None:
        for path, listed in self._lists().items():
            if not names.isdisjoint(listed):
                if left := [name for name in listed if name not in names]:
                    self._write(left)
                path.remove()

    def enrol(self, shards: list[JobShard], in_array: bool) -> None:
        """Lists the shards, and strikes off the names that this run has put right."""
        names = {shard.name for shard in shards}
        own, renamed = self._write([shard.name for shard in shards]), None
        for path, listed in self._lists().items():
            others = [self._files(name) for name in listed if name not in names]
            # An array's elements may each have shards of their own.
            if path == own or not others or (in_array and len(others) == len(listed)):
                continue
            if renamed is None:
                renamed = {
                    name: mask(shard.url) for shard in shards for name in shard.other_names()
                }
            left = [files for files in others if not _has_left(files, renamed.get(files.name))]
            # This run names all else, so it is that run again without its mistakes.
            if all(files.failed_and_is_gone() for files in left):
                left = []
            if len(left) < len(others):
                struck = {files.name for files in others} - {files.name for files in left}
                if left:
                    self._write([name for name in listed if name not in struck])
                path.remove()

    def check_array(self, shards: list[JobShard]) -> None:
        """Refuses if another element of the Slurm array was given other shards altogether."""
        if "SLURM_ARRAY_JOB_ID" not in os.environ:
            return
        names = [shard.name for shard in shards]
        marks = self._records / "arrays" / str(variable("SLURM_ARRAY_JOB_ID", 0))
        own = _list_name(names)
        # Before a job has claimed the folder, nothing else may be in it.
        if self._records.is_dir() and not (marks / own).is_file():
            (marks / own).write(json_bytes(names))
        for mark in marks.visible_files():
            if set(names).isdisjoint(_read_list(mark)):
                raise ConfigError(
                    "the elements of this Slurm array were given different shards, and each would "
                    "do only its share of them. Give all of them the same shards, or pass "
                    "--rank 0 --world-size 1, and submit it again"
                )

    def _settle(self, shard: JobShard, other_names: list[str], taken: set[str]) -> JobShard:
        own = self._files(shard.name)
        for name in other_names:
            other = self._files(name)
            if name == shard.name or path_fault(other.path) or path_fault(own.path):
                continue
            if len(name) > len(shard.name):
                begun = other.has("done") or own.has("done") or own.has("journal")
                if name not in taken and (_is_work_of(other, shard, taken) or not begun):
                    taken.add(name)
                    return shard._replace(name=name)
            elif not own.has("done") and _is_work_of(other, shard, taken):
                if own.has_output and other.has_output:
                    break  # a stranger's file is in the way, and the plan names it
                other.move_to(own)
        return shard

    def _lists(self) -> dict[Location, list[str]]:
        return {path: _read_list(path) for path in (self._records / "lists").visible_files()}

    def _write(self, names: list[str]) -> Location:
        path = self._records / "lists" / _list_name(names)
        if not path.is_file():
            path.write(json_bytes(names))
        return path


def _is_work_of(files: ShardFiles, shard: JobShard, taken: set[str]) -> bool:
    if record := files.sound_record():
        was, now = local_path(record.shard), local_path(shard.url)
        if was and now and os.path.exists(was):
            return os.path.realpath(was) == os.path.realpath(now)
    if not shard.is_tar and record:
        return record.shard == mask(shard.url)
    if not shard.is_tar:  # such a journal knows each sample, so one that is no other's will do
        return files.name not in taken and files.has("journal")
    source = record.fingerprint.source if record else journal_source(files.journal)
    return source is not None and source in (source_digest(shard), first_source_digest(shard))


def _has_left(files: ShardFiles, shard: str | None) -> bool:
    """Whether this is an empty name of `shard`, which now goes by another."""
    if shard is None or files.has_output or files.has("done") or files.has("journal"):
        return False
    return (files.failure() or {}).get("shard", shard) == shard


def _list_name(names: list[str]) -> str:
    return digest(json.dumps(names).encode())


def _read_list(path: Location) -> list[str]:
    try:
        return [str(name) for name in json.loads(path.read())]
    except FileNotFoundError:  # another rank has just struck it off
        return []
    except (ValueError, TypeError) as error:
        raise ConfigError(f"the record {path} is damaged ({error}); remove it") from None

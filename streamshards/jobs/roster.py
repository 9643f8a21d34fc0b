"""The names of the shards that a folder's runs were given. A shard has one name in it."""

import contextlib
import functools
import json
import os

from ..core.errors import BadData, ConfigError
from ..core.masking import mask
from ..core.urls import local_path
from ..io.content_digests import digest
from ..io.output.atomic import json_bytes
from ..io.output.locations import Location
from ..sidecars.record import RECORDS, name_fault
from .journal import journal_source
from .shard_files import ShardFiles
from .task import Task


class Roster:
    def __init__(self, folder: Location, format: str) -> None:
        self._records = folder / RECORDS
        self._files = functools.partial(ShardFiles, folder, format=format)

    def names(self) -> list[str]:
        """Those that are listed, and any other that is finished."""
        finished = (path for path in (self._records / "shards").below() if path.endswith(".done"))
        names = [name for listed in self._lists().values() for name in listed]
        return list(
            dict.fromkeys([*names, *sorted(path.removesuffix(".done") for path in finished)])
        )

    def settle_names(self, tasks: list[Task]) -> list[Task]:
        """Of two names for one shard the longer holds, since `join` finds it from any folder."""
        known = {name for listed in self._lists().values() for name in listed}
        taken = {task.name for task in tasks}
        return [self._settle(task, known, taken) for task in tasks] if known else tasks

    def enrol(self, tasks: list[Task], in_array: bool) -> None:
        """Lists the tasks, and strikes off the names that this run has put right."""
        names = {task.name for task in tasks}
        own, renamed = self._write([task.name for task in tasks]), None
        for path, listed in self._lists().items():
            others = [self._files(name) for name in listed if name not in names]
            # An array's elements may each have shards of their own.
            if path == own or not others or (in_array and len(others) == len(listed)):
                continue
            if renamed is None:
                renamed = {name: mask(task.url) for task in tasks for name in task.other_names()}
            left = [files for files in others if not _has_left(files, renamed.get(files.name))]
            # This run names all else, so it is that run again without its mistakes.
            if all(files.failed_and_is_gone() for files in left):
                left = []
            if len(left) < len(others):
                struck = {files.name for files in others} - {files.name for files in left}
                if left:
                    self._write([name for name in listed if name not in struck])
                path.remove()

    def check_array(self, tasks: list[Task], array: str) -> None:
        """Refuses if another element of the Slurm array was given other shards altogether."""
        names, marks = [task.name for task in tasks], self._records / "arrays" / array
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

    def _settle(self, task: Task, known: set[str], taken: set[str]) -> Task:
        own = self._files(task.name)
        for name in filter(known.__contains__, task.other_names()):
            other = self._files(name)
            if name_fault(name, ".json") or name_fault(task.name, ".json"):
                continue
            if len(name) > len(task.name):
                begun = other.has("done") or own.has("done") or own.has("journal")
                if name not in taken and (_is_work_of(other, task) or not begun):
                    taken.add(name)
                    return task._replace(name=name)
            elif not own.has("done") and _is_work_of(other, task):
                if own.has_output and other.has_output:
                    break  # a stranger's file is in the way, and the review names it
                other.move_to(own)
        return task

    def _lists(self) -> dict[Location, list[str]]:
        return {path: _read_list(path) for path in (self._records / "lists").visible_files()}

    def _write(self, names: list[str]) -> Location:
        path = self._records / "lists" / _list_name(names)
        if not path.is_file():
            path.write(json_bytes(names))
        return path


def _is_work_of(files: ShardFiles, task: Task) -> bool:
    with contextlib.suppress(BadData):
        if (record := files.record()) is None:
            source = journal_source(files.journal)
            return source is not None and source in (task.source(), task.old_source())
        was, now = local_path(record.shard), local_path(task.url)
        if was and now and os.path.exists(was):
            return os.path.realpath(was) == os.path.realpath(now)
        return record.source is not None and record.source in (task.source(), task.old_source())
    return False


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

"""What `preview --duplicates` shows: some of a dedup job's groups, from each distance."""

import argparse
import itertools
from collections import defaultdict
from typing import Any

from ..core.errors import ConfigError, Skip
from ..core.urls import ShardUrl, scheme_of
from ..jobs.dedup.api import stored_report
from ..jobs.folder.folder import Folder
from ..jobs.inputs import pipeline_of, urls_of
from ..sidecars.names import SideNames
from ..sources.job_shards import PIECE_MARK, without_piece
from . import common, job_arguments
from .preview_page import group_card, thumbnail


def groups_page(options: argparse.Namespace) -> tuple[str, list[str], list[str]]:
    """Its title, a card for each group with the farthest first, and what is left out."""
    folder = Folder.existing(options.duplicates)
    if (report := stored_report(options.duplicates)) is None:
        raise ConfigError(f"{folder.path} is not the folder of a finished dedup job")
    by_distance = (list(each) for _, each in itertools.groupby(report["groups"], _farthest))
    in_turn = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*by_distance)))
    groups = sorted(itertools.islice(in_turn, options.samples), key=_farthest, reverse=True)
    members: list[Any] = [[[*group["kept"], None], *group["copies"]] for group in groups]
    wanted: dict[str, set[str]] = defaultdict(set)
    for shard, key, _ in itertools.chain.from_iterable(members):
        wanted[shard].add(key)
    faults: list[Skip] = []
    pictures = _pictures(_urls(folder, wanted, options), wanted, options, faults)
    cards = [
        group_card([(*each, pictures.get((each[0], each[1]))) for each in own], group["count"])
        for group, own in zip(groups, members)
    ]
    lacking = [(x, key) for x in wanted for key in sorted(wanted[x]) if (x, key) not in pictures]
    lines = [
        *map(common.fault_line, faults),
        *(f"{x} has no picture {key!r}" for x, key in lacking),
    ]
    counts = ", ".join(f"{count} at {bits}" for bits, count in report["at_distances"].items())
    title = f"{report['duplicates']} of {report['pictures']} pictures are duplicates"
    title += f" within {report['distance']} bits" + (f": {counts}" if counts else "")
    return title, cards, lines


def _farthest(group: dict[str, Any]) -> int:
    return int(group["copies"][0][2])


def _urls(folder: Folder, shards: dict[str, Any], options: argparse.Namespace) -> dict[str, str]:
    """Among those given, or else where the job found them."""
    if options.shards:
        urls = urls_of(pipeline_of(common.spec_of(options), job_arguments.input_options(options)))
        names = SideNames(urls)
        known = {name: url for url in urls for name in names.of(url)}
        return {x: known[without_piece(x)] for x in shards if without_piece(x) in known}
    records = {name: record for name in shards if (record := folder.files(name).sound_record())}
    found = {x: each.shard.rpartition(PIECE_MARK)[0] or each.shard for x, each in records.items()}
    if any(map(scheme_of, found.values())):  # a record is data, so it is never run or fetched
        raise ConfigError("the job's shards are no local files, so name them here too")
    return {name: ShardUrl(url) for name, url in found.items()}


def _pictures(
    urls: dict[str, str],
    wanted: dict[str, set[str]],
    options: argparse.Namespace,
    faults: list[Skip],
) -> dict[tuple[str, str], Any]:
    """The pieces of a manifest or a folder share one URL, which is read once."""
    shards_of: dict[str, dict[str, str]] = defaultdict(dict)
    for shard, url in urls.items():
        shards_of[url] |= dict.fromkeys(wanted[shard], shard)
    pictures = {}
    for url in common.progress(shards_of, options, "shards"):
        keys, data = shards_of[url], pipeline_of([url], job_arguments.input_options(options))
        data = data.filter(lambda sample, keys=keys: sample["__key__"] in keys)  # type: ignore[misc]
        with common.lenient_loader(data.decode_image(transform=thumbnail)) as loader:
            for sample in itertools.islice(loader, len(keys)):
                pictures[keys[sample["__key__"]], sample["__key__"]] = sample["image"]
            faults += loader.skipped
    return pictures

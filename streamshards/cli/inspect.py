"""Describe the samples: their fields, image sizes and text lengths.

examples:
  streamshards inspect data/00000.tar
  streamshards inspect data/ --all --json

It reads the pictures' headers only; `streamshards verify` decodes them.
"""

import argparse
import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ..api.starters import shards_to_check
from ..core.errors import Skip
from ..core.members import IMAGE_FIELDS, fields_of
from ..transforms.image import pillow
from ..transforms.image.finding import unnamed_images
from ..transforms.text.alt_text import AltText
from . import common

_EXAMPLES = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_shards(parser)
    amount = parser.add_mutually_exclusive_group()
    amount.add_argument("--samples", type=common.positive, default=10_000, help="(default: 10000)")
    amount.add_argument("--all", action="store_true", help="read every sample")
    common.add_output(parser)


def run(options: argparse.Namespace) -> int:
    most = None if options.all else options.samples
    tallies: dict[str, Counter[Any]] = {
        name: Counter() for name in ("fields", "formats", "width", "height", "text_length")
    }
    examples: list[dict[str, Any]] = []
    faults: list[Skip] = []
    count = 0
    pipeline = shards_to_check(common.spec_of(options), **common.shard_options(options))
    with common.lenient_loader(pipeline.map(_describe)) as loader:
        for sample in common.progress(
            common.first_samples(loader, most, faults), options, "samples"
        ):
            count += 1
            for name, tally in tallies.items():
                tally.update(sample[name])
            if len(examples) < _EXAMPLES:
                examples.append({"key": sample["key"], "text": sample["text"]})
    content = {
        "samples": count,
        "all_read": count != most,
        "fields": dict(tallies["fields"].most_common()),
        "formats": dict(tallies["formats"].most_common()),
        **{name: _spread(tallies[name]) for name in ("width", "height", "text_length")},
        "empty_texts": tallies["text_length"][0],
        "examples": examples,
        "faults": [fault._asdict() for fault in faults],
    }
    common.report(options, content, [*_lines(content), *map(common.fault_line, faults)])
    return common.FAULTS if faults else common.OK


def _describe(sample: dict[str, Any]) -> dict[str, Any]:
    formats, widths, heights = [], [], []
    cells = [sample[field] for field in fields_of(sample, IMAGE_FIELDS) or unnamed_images(sample)]
    for data in (each for cell in cells for each in (cell if isinstance(cell, list) else [cell])):
        formats.append("unreadable")
        with contextlib.suppress(Exception):
            image = pillow.open_header(data)
            formats[-1] = image.format
            widths.append(image.width)
            heights.append(image.height)
    text = AltText().text_of(sample)
    return {
        "key": sample["__key__"],
        "text": text,
        "fields": [field for field in sample if not field.startswith("__")],
        "formats": formats,
        "width": widths,
        "height": heights,
        "text_length": [] if text is None else [len(text)],
    }


def _spread(tally: Counter[int]) -> dict[str, int] | None:
    if not tally:
        return None
    values, before = sorted(tally), 0
    median = next(
        value for value in values if 2 * (before := before + tally[value]) >= tally.total()
    )
    return {"min": values[0], "median": median, "max": values[-1]}


def _lines(content: dict[str, Any]) -> Iterator[str]:
    yield f"samples      {content['samples']}" + (
        "" if content["all_read"] else " (the first; see --all)"
    )
    for name in ("fields", "formats", "width", "height", "text_length"):
        parts = (f"{label} {number}" for label, number in (content[name] or {}).items())
        yield f"{name.replace('_', ' '):12} {', '.join(parts) or 'none'}"
    yield f"empty texts  {content['empty_texts']}"
    for example in content["examples"]:
        yield f"  {example['key']}: {(example['text'] or '')[:100]}"

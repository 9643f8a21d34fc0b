"""Describe the samples: their fields, image sizes, text lengths, turns and durations.

examples:
  streamshards inspect data/00000.tar
  streamshards inspect data/ --all --json

It reads the files' headers only; `streamshards verify` decodes them.
"""

import argparse
import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ..api.starters import shards_to_check
from ..core.errors import Skip
from ..core.members import IMAGE_FIELDS, fields_of
from ..transforms.audio import containers as audio
from ..transforms.codec_library import audio_decoders
from ..transforms.image import pillow
from ..transforms.image.finding import unnamed_images
from ..transforms.text.alt_text import AltText
from ..transforms.video import containers as video
from ..transforms.video.frames import SeekingFrames
from . import common
from .sample_parts import parts_of

_EXAMPLES = 3
_SPREADS = ("width", "height", "text_length")
_IF_THERE_ARE_ANY = ("turns", "pictures", "video_seconds", "audio_seconds")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_shards(parser)
    amount = parser.add_mutually_exclusive_group()
    amount.add_argument("--samples", type=common.positive, default=10_000, help="(default: 10000)")
    amount.add_argument("--all", action="store_true", help="read every sample")
    common.add_output(parser)


def run(options: argparse.Namespace) -> int:
    most = None if options.all else options.samples
    tallies: dict[str, Counter[Any]] = {
        name: Counter() for name in ("fields", "formats", *_SPREADS, *_IF_THERE_ARE_ANY)
    }
    examples: list[dict[str, Any]] = []
    faults: list[Skip] = []
    count = 0
    pipeline = shards_to_check(common.shards_of(options), **common.shard_options(options))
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
        **{name: _spread(tallies[name]) for name in _SPREADS},
        **{name: _spread(tallies[name]) for name in _IF_THERE_ARE_ANY if tallies[name]},
        "empty_texts": tallies["text_length"][0],
        "examples": examples,
        "faults": [fault._asdict() for fault in faults],
    }
    common.report(options, content, [*_lines(content), *map(common.fault_line, faults)])
    return common.FAULTS if faults else common.OK


def _describe(sample: dict[str, Any]) -> dict[str, Any]:
    formats, widths, heights = [], [], []
    cells = [sample[field] for field in fields_of(sample, IMAGE_FIELDS) or unnamed_images(sample)]
    files = [each for cell in cells for each in (cell if isinstance(cell, list) else [cell])]
    videos, sounds, conversation = parts_of(sample)
    for data in (each for each in files if each is not None or not conversation):
        formats.append("unreadable")
        with contextlib.suppress(Exception):
            image = pillow.open_header(data)
            formats[-1] = image.format
            widths.append(image.width)
            heights.append(image.height)
    pictures, seconds = len(formats), dict[str, list[float]](video=[], audio=[])
    for kind, data in [*(("video", x) for x in videos), *(("audio", x) for x in sounds)]:
        formats.append("unreadable")
        with contextlib.suppress(Exception):
            data = audio.file_in(data)
            formats[-1] = (audio.examine(data) or video.format_of(data) or "").upper()
            seconds[kind].append(round(_seconds_of(kind, data), 1))
    text = conversation.text if conversation else AltText().text_of(sample)
    return {
        "key": sample["__key__"],
        "text": text,
        "fields": [field for field in sample if not field.startswith("__")],
        "formats": formats,
        "width": widths,
        "height": heights,
        "text_length": [] if text is None else [len(text)],
        "turns": [len(conversation.turns)] if conversation else [],
        "pictures": [pictures] if conversation else [],
        **{f"{kind}_seconds": each for kind, each in seconds.items()},
    }


def _seconds_of(kind: str, data: bytes) -> float:
    if kind == "video":
        return SeekingFrames(data).seconds
    return float(audio_decoders().AudioDecoder(data).metadata.duration_seconds)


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
    for name in ("fields", "formats", *_SPREADS, *filter(content.get, _IF_THERE_ARE_ANY)):
        parts = (f"{label} {number}" for label, number in (content[name] or {}).items())
        yield f"{name.replace('_', ' '):12} {', '.join(parts) or 'none'}"
    yield f"empty texts  {content['empty_texts']}"
    for example in content["examples"]:
        yield f"  {example['key']}: {' '.join((example['text'] or '')[:100].splitlines())}"

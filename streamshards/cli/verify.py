"""Read and decode everything, and name each fault.

examples:
  streamshards verify data/
  streamshards verify 's3://bucket/{000..099}.tar' --no-text --json

Conversations, videos and sounds need neither an image nor an alt-text.
It exits with 1 if there is a fault.
"""

import argparse
from dataclasses import dataclass
from typing import Any

from ..api.starters import list_data, shards_to_check
from ..contracts.item import Item
from ..contracts.transform import StageContext, Transform
from ..core.errors import Skip
from ..transforms.audio.decode import DecodeAudio
from ..transforms.image.decode import DecodeImage
from ..transforms.image.several import DecodeImages
from ..transforms.text.alt_text import AltText
from ..transforms.video.decode import decode_every_frame
from . import common
from .sample_parts import PARTS, ByKind


@dataclass(frozen=True, repr=False)
class _CheckParts(Transform):
    name = "decode"

    def apply(self, value: Any, item: Item, context: StageContext) -> Any:
        videos, sounds, conversation = value[PARTS]
        for video in videos:
            decode_every_frame(video)
        for sound in sounds:
            DecodeAudio(16_000).decoded(sound)
        if conversation and not (videos or sounds):  # which a placeholder may stand for too
            conversation.with_pictures(len(value["images"]))
        return value


def _checks(needs_image: bool, needs_text: bool) -> ByKind:
    of_pairs: list[Transform] = []
    of_others: list[Transform] = []
    if needs_image:
        of_pairs += [DecodeImage(16, crop="fit")]
        of_others += [DecodeImages(16, crop="fit", out=("images",)), _CheckParts()]
    if needs_text:
        of_pairs += [AltText()]
        of_others += [AltText(missing="empty")]
    return ByKind(tuple(of_pairs), tuple(of_others), needs_text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_shards(parser)
    parser.add_argument("--no-image", action="store_true", help="decode no image, video or sound")
    parser.add_argument("--no-text", action="store_true", help="samples need no alt-text")
    parser.add_argument("--workers", type=common.positive, help="(default: all cores)")
    common.add_output(parser)


def run(options: argparse.Namespace) -> int:
    urls = list_data(common.shards_of(options))
    pipeline = shards_to_check(urls, **common.shard_options(options))
    pipeline = pipeline._then(_checks(not options.no_image, not options.no_text))
    good = 0
    faults: list[Skip] = []
    with common.lenient_loader(pipeline.keep(), options.workers) as loader:
        for shard, samples in common.progress(loader.by_shard(), options, "shards", len(urls)):
            good += sum(1 for _ in samples)
            faults += shard.skipped
            if not options.json:
                common.say(*map(common.fault_line, shard.skipped))
    broken = sum(fault.key is None for fault in faults)
    content = {
        "shards": len(urls),
        "samples": good,
        "faults": [fault._asdict() for fault in faults],
    }
    line = (
        f"{common.counted(len(urls), 'shard')}, {broken} broken; "
        f"{common.counted(good, 'good sample')}, {len(faults) - broken} bad"
    )
    common.report(options, content, [line])
    return common.FAULTS if faults else common.OK

"""Write one self-contained HTML page of thumbnails, with alt-text and captions.

examples:
  streamshards preview data/00000.tar
  streamshards preview data/ --captions captions/ --samples 200 --out look.html
"""

import argparse
import base64
import html
import io
import os
from pathlib import Path
from typing import Any

from PIL import Image

from ..api.starters import list_shards, shards
from ..core.errors import BadData, ConfigError, Skip
from ..core.limits import DEFAULT_LIMITS
from ..core.masking import mask, printable
from ..io.atomic import atomic_file, local_output
from ..transforms.tables.join import SideFiles
from . import common

_THUMBNAIL = 320
_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>streamshards preview</title>
<style>
:root {{ color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }}
body {{ margin: 24px; overflow-wrap: anywhere }}
h1 {{ font-size: 18px; margin: 0 0 16px }}
main {{ display: grid; gap: 16px; grid-template-columns: repeat(auto-fill, minmax(260px, 1fr)) }}
figure {{ margin: 0; border: 1px solid #8885; border-radius: 8px; overflow: hidden }}
img {{ display: block; width: 100%; height: 220px; object-fit: scale-down; background: #8882 }}
figcaption {{ padding: 10px 12px }}
dl, dd {{ margin: 0 }}
dd {{ white-space: pre-wrap; max-height: 15em; overflow-y: auto }}
dt {{ margin-top: 8px; font-size: 12px; font-weight: 600 }}
dt, small, i {{ opacity: .7 }}
</style>
<h1>{title}</h1>
<main>
{cards}
</main>
{faults}
</html>
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_shards(parser)
    parser.add_argument("--captions", type=Path, metavar="DIR", help="a caption job's output")
    parser.add_argument("--out", default="preview.html", help="(default: %(default)s)")
    parser.add_argument("--samples", type=common.positive, default=60, help="(default: 60)")
    common.add_output(parser, reports=False)


def run(options: argparse.Namespace) -> int:
    if options.captions and not options.captions.is_dir():
        raise ConfigError(f"--captions takes a folder, and {options.captions} is none")
    out = local_output(options.out)
    if out.is_dir():
        raise ConfigError(f"--out names the page to write; for a job's folder use --captions {out}")
    urls = list_shards(common.spec_of(options))
    captions = options.captions and SideFiles(options.captions, urls, DEFAULT_LIMITS)
    pipeline = shards(urls, **common.shard_options(options))
    faults: list[Skip] = []
    unjoined: dict[str, str] = {}
    with common.lenient_loader(
        pipeline.decode_image(transform=_thumbnail).alt_text(missing="empty")
    ) as loader:
        samples = common.first_samples(loader, options.samples, faults)
        shown = common.progress(samples, options, "samples")
        cards = [_card(each, captions, unjoined) for each in shown]
    lines = [*map(common.fault_line, faults), *unjoined.values()]
    listed = "".join(f"<li>{_text(line)}</li>" for line in lines)
    page = _PAGE.format(
        title=f"{len(cards)} samples",
        cards="\n".join(cards),
        faults=f"<h2>Left out</h2><ul>{listed}</ul>" if lines else "",
    )
    with atomic_file(out) as file:
        file.write(page.encode())
    common.say(*lines, f"{len(cards)} samples in {out}")
    # A missing file is named too, but the job may only not have come that far.
    damaged = any(os.path.exists(captions.path(url)) for url in unjoined)
    broken = any(fault.key is None for fault in faults)
    return common.FAULTS if damaged or broken or not cards else common.OK


def _thumbnail(image: Image.Image) -> tuple[str, int, int]:
    size, out = image.size, io.BytesIO()
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    image.save(out, "JPEG", quality=85)
    return base64.b64encode(out.getvalue()).decode(), *size


def _card(sample: dict[str, Any], captions: SideFiles | None, unjoined: dict[str, str]) -> str:
    """`unjoined` gets the reason for each shard whose captions cannot be shown."""
    fields = [("alt-text", sample["text"])]
    if captions:
        try:
            record = captions.records(sample["__url__"]).get(sample["__key__"])
        except BadData as error:
            record, unjoined[sample["__url__"]] = None, f"{mask(sample['__url__'])}: {error}"
        fields += record.items() if isinstance(record, dict) else [("caption", "")]
    rows = "".join(
        f'<dt>{_text(name)}</dt><dd dir="auto">{_text(value) or "<i>none</i>"}</dd>'
        for name, value in fields
    )
    pixels, width, height = sample["image"]
    return (
        f'<figure title="{_text(mask(sample["__url__"]))}">'
        f'<img alt="{_text(sample["text"])}" src="data:image/jpeg;base64,{pixels}">'
        f"<figcaption><small>{_text(sample['__key__'])} &middot; {width} &times; {height}</small>"
        f"<dl>{rows}</dl></figcaption></figure>"
    )


def _text(value: Any) -> str:
    return html.escape("\n".join(map(printable, ("" if value is None else str(value)).split("\n"))))

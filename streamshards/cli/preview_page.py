"""The HTML of `preview`. All that it is given stays text."""

import base64
import contextlib
import html
import io
import json
from collections.abc import Sequence
from typing import Any, TypeAlias

from PIL import Image

from ..core.errors import BadData
from ..core.masking import mask, printable
from ..core.members import only_picture
from ..transforms.chat.conversations import PICTURE, Conversation
from .sample_parts import PARTS

# The name of a caption folder if there are several, and a sample's fields in it.
Column: TypeAlias = tuple[str, dict[str, Any]]
FRAMES, SOUNDS = "__frames__", "__sounds__"
SECONDS = 30  # of each sound
_THUMBNAIL = 320
_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'">
<title>streamshards preview</title>
<style>
:root {{ color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }}
body {{ margin: 24px; overflow-wrap: anywhere }}
h1 {{ font-size: 18px; margin: 0 0 16px }}
main {{ display: grid; gap: 16px;
  grid-template-columns: repeat(auto-fill, minmax({width}px, 1fr)) }}
figure {{ margin: 0; border: 1px solid #8885; border-radius: 8px; overflow: hidden }}
img {{ display: block; width: 100%; height: 220px; object-fit: scale-down; background: #8882 }}
figcaption {{ padding: 10px 12px }}
dl, dd {{ margin: 0 }}
dd {{ white-space: pre-wrap; max-height: 15em; overflow-y: auto }}
dt {{ margin-top: 8px; font-size: 12px; font-weight: 600 }}
section {{ display: grid; gap: 12px; grid-auto-flow: column; grid-auto-columns: 1fr }}
section h2 {{ margin: 12px 0 0; font-size: 13px; border-bottom: 1px solid #8885 }}
article {{ grid-column: 1 / -1; display: flex; flex-wrap: wrap; gap: 8px; padding-bottom: 16px;
  border-bottom: 1px solid #8885 }}
article figure {{ width: 240px }}
.frames {{ display: grid; grid-template-columns: 1fr 1fr; gap: 2px }}
.frames img, dd img {{ height: 110px }}
dd img {{ display: inline-block; width: auto; max-width: 100%; margin: 2px; vertical-align: top }}
dd:has(img) {{ max-height: none }}
audio {{ display: block; width: 100% }}
mark {{ padding: 0 5px; border-radius: 4px }}
dt, small, i {{ opacity: .7 }}
</style>
<h1>{title}</h1>
<main>
{cards}
</main>
{faults}
</html>
"""


def page(title: str, cards: Sequence[str], left_out: Sequence[str], columns: int) -> str:
    listed = "".join(f"<li>{_text(line)}</li>" for line in left_out)
    return _PAGE.format(
        title=_text(title),
        width=260 * max(1, columns),
        cards="\n".join(cards),
        faults=f"<h2>Left out</h2><ul>{listed}</ul>" if left_out else "",
    )


def thumbnail(image: Image.Image) -> tuple[str, int, int]:
    size, out = image.size, io.BytesIO()
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    image.save(out, "JPEG", quality=85)
    return base64.b64encode(out.getvalue()).decode(), *size


def card(sample: dict[str, Any], columns: Sequence[Column]) -> str:
    pictures = sample["image"] if isinstance(sample["image"], list) else [sample["image"]]
    frames, conversation = sample.get(FRAMES, []), sample[PARTS].conversation
    sized = [*pictures, *(picture for _, picture in frames[:1])]
    sizes = ", ".join(f"{width} &times; {height}" for _, width, height in sized)
    images = [_image(picture, sample["text"]) for picture in pictures]
    texts = _list({"alt-text": sample["text"]}) if sample["text"] or not conversation else ""
    if conversation:
        turns, images = _turns(conversation, images)
        texts += turns
    if frames:
        timed = "".join(_image(picture, f"{time:.2f} s") for time, picture in frames)
        images.append(f'<div class="frames">{timed}</div>')
    player = f'<audio controls title="Up to {SECONDS} s" src="data:audio/mpeg;base64,{{}}"></audio>'
    images += map(player.format, sample.get(SOUNDS, []))
    lists = "".join(
        f"<div>{f'<h2>{_text(name)}</h2>' if name else ''}{_list(fields)}</div>"
        for name, fields in columns
    )
    return (
        f'<figure title="{_text(mask(sample["__url__"]))}">'
        f"{''.join(images)}<figcaption>"
        f"<small>{_text(sample['__key__'])}{sizes and ' &middot; '}{sizes}</small>"
        f"{texts}<section>{lists}</section></figcaption></figure>"
    )


def _image(picture: tuple[str, int, int], text: str) -> str:
    return f'<img alt="{_text(text)}" src="data:image/jpeg;base64,{picture[0]}">'


def _turns(conversation: Conversation, images: list[str]) -> tuple[str, list[str]]:
    """Each picture stands where the model gets it. Those with no place are given back."""
    with contextlib.suppress(BadData):
        conversation = conversation.with_pictures(len(images))
    left, rows = iter(images), []
    for turn in conversation.turns:
        parts = [
            next(left, "<mark>&lt;image&gt;</mark>") if x is PICTURE else _text(x)
            for x in turn.parts
        ]
        parts += [_text(calls)] if (calls := turn.extras.get("tool_calls")) else []
        rows.append(f'<dt>{turn.role}</dt><dd dir="auto">{"".join(parts)}</dd>')
    return f"<dl>{''.join(rows)}</dl>", list(left)


def group_card(members: Sequence[tuple[Any, ...]], copies: int) -> str:
    """Each is a shard, a key, its distance unless it is the kept one, and its `thumbnail`."""
    figures = []
    for shard, key, bits, picture in members:
        pixels, width, height = only_picture(picture) if picture else ("", "?", "?")
        role = "kept" if bits is None else f"{bits} bits away"
        figures.append(
            f'<figure><img alt="" src="data:image/jpeg;base64,{pixels}"><figcaption>'
            f"<b>{_text(role)}</b> &middot; {width} &times; {height}<br>"
            f"<small>{_text(shard)} &middot; {_text(key)}</small></figcaption></figure>"
        )
    more = f"<i>and {_text(left)} more</i>" if (left := copies + 1 - len(members)) else ""
    return f"<article>{''.join(figures)}{more}</article>"


def _list(fields: dict[str, Any]) -> str:
    rows = []
    for name, value in fields.items():
        flags = fields.get(f"{name}_flags")
        marks = "".join(f" <mark>{_text(f)}</mark>" for f in flags) if type(flags) is list else ""
        if not (name.endswith("_flags") and name.removesuffix("_flags") in fields):
            shown = _text(value) or "<i>none</i>"
            rows.append(f'<dt>{_text(name)}{marks}</dt><dd dir="auto">{shown}</dd>')
    return f"<dl>{''.join(rows)}</dl>"


def _text(value: Any) -> str:
    if isinstance(value, dict | list):
        value = json.dumps(value, ensure_ascii=False, default=str)
    return html.escape("\n".join(map(printable, ("" if value is None else str(value)).split("\n"))))

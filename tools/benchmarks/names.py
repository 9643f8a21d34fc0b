"""How many of the alt-texts' names the default model keeps, in captions that are no copies.

A name is kept if the caption holds it in any letter case. `asked` only asks for the names, as the
default prompt of other models does. `begun` is the default model's own default. `junk` tells what
the default prompts get of a crawl's alt-texts.
"""

import functools
import re
import statistics
import tempfile
from collections import Counter
from typing import Any

import streamshards as ss
from streamshards.jobs.caption.junk_alt import useful_part
from streamshards.jobs.caption.prompts import PROMPT

from .crawled_texts import GOOD, JUNK
from .measuring import FOLDER
from .named_pictures import HALVES, NamedPicture

WAYS: dict[str, dict[str, Any]] = {
    "asked": {"prompt": PROMPT},
    "begun": {},
    "500M, asked": {"model": "HuggingFaceTB/SmolVLM-500M-Instruct"},
}


def words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))


def figures(pictures: list[NamedPicture], samples: list[dict[str, Any]]) -> dict[str, Any]:
    kept = kept_in_no_copy = 0
    for picture, sample in zip(pictures, samples, strict=True):
        count = sum(name.casefold() in sample["caption"].casefold() for name in picture.names)
        kept += count
        kept_in_no_copy += count * ("copy" not in sample.get("caption_flags", ()))
    flags = Counter(flag for sample in samples for flag in sample.get("caption_flags", ()))
    added = (len(words(s["caption"]) - words(p.alt)) for p, s in zip(pictures, samples))
    return {
        "names": sum(len(picture.names) for picture in pictures),
        "kept": kept,
        "kept in captions that are no copies": kept_in_no_copy,
        "flag rates": {flag: count / len(samples) for flag, count in flags.items()},
        "median new words": statistics.median(added),
        **{
            name: round(statistics.mean(sample[name] for sample in samples), 4)
            for name in ("caption_score", "alt_score")
        },
        "captions": [sample["caption"] for sample in samples],
    }


def write(pictures: list[NamedPicture], folder: str) -> str:
    rows = (
        {"__key__": str(n), each.file.rpartition(".")[2]: each.read(), "txt": each.alt}
        for n, each in enumerate(pictures)
    )
    ss.write(rows, folder)
    return folder


def crawled(first: int) -> dict[str, Any]:
    """Whatever is left of an alt-text opens the default model's caption, so no model is run."""
    junk, good = JUNK[first::2], GOOD[first::2]
    reached = list(filter(useful_part, junk))
    dropped = [alt for alt, part in good if part not in useful_part(alt)]
    return {
        "share of the junk that reaches a caption": len(reached) / len(junk),
        "share of the good that is dropped or harmed": len(dropped) / len(good),
        "reached": reached,
        "dropped": dropped,
    }


def captioned(pictures: list[NamedPicture], options: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
        data, captions, scores = write(pictures, f"{scratch}/data"), f"{scratch}/a", f"{scratch}/b"
        ss.caption(data, captions, progress=False, **options)
        ss.score(data, scores, captions=captions, progress=False)
        return figures(pictures, list(ss.shards(data).join(captions).join(scores)))


PARTS = {f"{half}, junk": functools.partial(crawled, n) for n, half in enumerate(HALVES)} | {
    f"{half}, {way}": functools.partial(captioned, pictures, options)
    for half, pictures in HALVES.items()
    for way, options in WAYS.items()
}

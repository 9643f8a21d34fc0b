"""Run with 0.2.0 installed, in an empty folder, this makes what golden/jobs-0.2.0.tar.gz holds.

Its argument is a copy of golden/shards, whose path the records will name.
"""

import sys
from pathlib import Path

from helpers import encode, flat, save

import streamshards as ss


def lengths(batch):
    return {"length": [len(key) for key in batch["__key__"]]}


def texts(batch):
    return {"text": batch["text"]}


if __name__ == "__main__":
    data, half = ss.shards(sys.argv[1]), {"rank": 0, "world_size": 2}
    ss.annotate(data.subset(["0-0", "1-0"]).batch(2), lengths, "subset", **half)
    for format in ("tar", "csv", "files", "imagefolder"):
        ss.export(data, format, format=format, **half)
    save(Path("photos/a.jpg"), encode(flat("green", size=(8, 8))))
    save(Path("photos/metadata.jsonl"), b'{"file_name": "a.jpg", "text": "a fern"}')
    photos = ss.source(ss.ImageFolder("photos"))
    ss.annotate(photos.alt_text(missing="empty").batch(2), texts, "texts", settings={})
    ss.export(photos, "photo-tars")

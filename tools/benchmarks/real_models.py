"""What only real weights show: a fine-tune of SmolVLM that is killed, and captions of videos."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import streamshards as ss

from . import conversations, corpus

VIDEO_MODEL, ROW = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct", 512


def fine_tune(folder: Path) -> dict[str, Any]:
    rows = (
        {"__key__": str(n), "json": {"texts": row["texts"][:1]}}
        | {f"{number}.jpg": picture for number, picture in enumerate(row["images"])}
        for n, row in enumerate(conversations.samples(24, pictures=(0, 1, 3)))
    )
    ss.write(rows, folder / "data", shard_samples=8)
    script = Path(__file__).with_name("fine_tune.py")
    command = [sys.executable, str(script), conversations.MODEL, str(folder), str(ROW)]
    return dict(json.loads(subprocess.check_output(command)))


def captions(folder: Path) -> dict[str, str]:
    """Of slow pans across three photographs. The model is told nothing of what they show."""
    videos = []
    for name, photo in list(zip(corpus.PHOTOS, corpus.photographs()))[1:]:
        photo.save(still := folder / "still.png")
        pan = ["-t", "3", "-vf", "crop=400:300:t*16:(ih-300)/2", "-pix_fmt", "yuv420p"]
        command = ["ffmpeg", "-v", "error", "-loop", "1", "-i", still, *pan, folder / f"{name}.mp4"]
        subprocess.run(command, check=True)
        videos.append({"__key__": name, "mp4": (folder / f"{name}.mp4").read_bytes()})
    ss.write(videos, folder / "videos")
    ss.caption(folder / "videos", folder / "out", model=VIDEO_MODEL, frames=4, max_new_tokens=48)
    return {x["__key__"]: x["caption"] for x in ss.shards(folder / "videos").join(folder / "out")}


def measure() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        return {"fine-tune": fine_tune(Path(folder)), "captions": captions(Path(folder))}

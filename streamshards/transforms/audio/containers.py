"""Whether a file of sound is whole. FFmpeg takes a cut for the end of most kinds."""

import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from ...core.errors import BadData
from ...io.text import refuse_lfs_pointer
from ..video import containers as video

# A WAV that was written to a pipe states 0, or a size from here up.
_UNKNOWN_WAV_SIZE = 0x7FFF0000
_LAST_OGG_PAGE = 4


def format_of(data: Any) -> str | None:
    """The extension of a file that holds only sound."""
    if not isinstance(data, bytes):
        return None
    start = data[(at := _after_tags(data)) : at + 12]
    if start[:4] in (b"RIFF", b"RF64") and start[8:] == b"WAVE":
        return "wav"
    if start[4:12] in (b"ftypM4A ", b"ftypM4B "):
        return "m4a"
    if len(start) > 1 and start[0] == 0xFF and start[1] >= 0xE0:  # the layer tells them apart
        return ("aac", "mp3", "mp3", None)[start[1] >> 1 & 3]
    return {b"fLaC": "flac", b"OggS": "ogg"}.get(start[:4])


def examine(data: Any) -> str | None:
    """Refuses what is neither sound nor a video, or is seen to be cut. Gives its `format_of`."""
    if (kind := format_of(data)) is None and not video.is_video(data):
        refuse_lfs_pointer(data)  # FFmpeg would follow a playlist to other files and hosts
        start = data[:40] if isinstance(data, bytes) else type(data).__name__
        raise BadData(f"it is no WAV, FLAC, MP3, Ogg, M4A or video file: {start!r}")
    if kind in ("m4a", None):
        video.examine(data, "audio" if kind else "video")
    elif kind in _IS_WHOLE:
        try:
            is_whole = _IS_WHOLE[kind](data, _after_tags(data))
        except struct.error:
            is_whole = False
        if not is_whole:
            raise video.cut_short(data, "audio")
    return kind


def file_in(cell: Any) -> Any:
    """Hugging Face datasets may hold a file in a list or a dict, or hold its samples as numbers."""
    cell = cell[0] if isinstance(cell, list) and len(cell) == 1 else cell
    if not isinstance(cell, dict) or not {"array", "sampling_rate"} <= cell.keys():
        return cell.get("bytes") if isinstance(cell, dict) else cell
    samples, rate = np.atleast_2d(np.asarray(cell["array"], "<f4")), int(cell["sampling_rate"])
    frame = 4 * len(samples)
    form = struct.pack("<4sIHHIIHH", b"fmt ", 16, 3, len(samples), rate, rate * frame, frame, 32)
    body = b"WAVE" + form + struct.pack("<4sI", b"data", samples.nbytes) + samples.T.tobytes()
    return struct.pack("<4sI", b"RIFF", len(body)) + body


def without_last_tags(data: bytes) -> bytes:
    """ID3v1 and APEv2. FFmpeg passes over them with a complaint, at which torchcodec stops."""
    data = data[:-128] if data[-128:].startswith(b"TAG") else data
    if data[-32:].startswith(b"APETAGEX"):
        size, flags = struct.unpack("<12xI4xI8x", data[-32:])
        return data[: -size - 32 * (flags >> 31)]
    return data


def _after_tags(data: bytes) -> int:
    at = 0
    while data.startswith(b"ID3", at):
        size = sum(byte << 7 * n for n, byte in enumerate(reversed(data[at + 6 : at + 10])))
        at += 10 + size + 10 * bool(sum(data[at + 5 : at + 6]) & 0x10)
        padding = data[at : at + (1 << 16)]
        at += len(padding) - len(padding.lstrip(b"\0"))
    return at


def _wav(data: bytes, at: int) -> bool:
    at, large = at + 12, 0
    while True:
        (name, size), at = struct.unpack_from("<4sI", data, at), at + 8
        if name == b"ds64":
            (large,) = struct.unpack_from("<Q", data, at + 8)
        elif name == b"data":
            return bool(at + (large if size >= _UNKNOWN_WAV_SIZE else size) <= len(data))
        elif name == bytes(4):
            return False
        at += size + size % 2


def _mp3(data: bytes, at: int) -> bool:
    """Its first frame may state the number of bytes."""
    for mark in (b"Xing", b"Info"):
        if (found := data.find(mark, at, at + 44)) >= 0:
            flags, *numbers = struct.unpack_from(">III", data, found + 4)
            return not flags & 2 or bool(numbers[flags & 1] <= len(data) - at)
    has_size = data.startswith(b"VBRI", at + 36)
    return not has_size or bool(struct.unpack_from(">I", data, at + 46)[0] <= len(data) - at)


def _ogg(data: bytes, at: int) -> bool:
    flags = 0
    while data.startswith(b"OggS", at):
        flags, segments = struct.unpack_from("5xB20xB", data, at)
        at += 27 + segments + sum(data[at + 27 : at + 27 + segments])
    return at <= len(data) and bool(flags & _LAST_OGG_PAGE)


_IS_WHOLE: dict[str, Callable[[bytes, int], bool]] = {"wav": _wav, "mp3": _mp3, "ogg": _ogg}

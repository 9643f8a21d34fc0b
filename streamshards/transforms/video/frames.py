"""A video's frames by their number in the order of play."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from ...core.errors import BadData
from ..codec_library import video_decoders

_NEIGHBOURS = 4  # encoders seldom reorder more frames


class UnreliableTimes(Exception):
    """The video's times do not tell its frames apart, as in an AVI with B-frames."""


class SeekingFrames:
    """Finds a frame by its time, so decoding begins at the key frame before it."""

    def __init__(self, data: bytes) -> None:
        self._decoder = video_decoders().VideoDecoder(data)
        self.metadata, self.count = self._decoder.metadata, len(self._decoder)

    def at(self, numbers: range) -> Iterator[torch.Tensor]:
        """For a time that it misses, torchcodec gives the next frame, which so comes twice."""
        before = range(max(0, numbers[0] - _NEIGHBOURS), numbers[0])
        checked = {*range(_NEIGHBOURS), *before, *numbers, *(number + 1 for number in numbers)}
        latest = -float("inf")
        for number in sorted(each for each in checked if each < self.count):
            try:
                frame = self._decoder.get_frame_at(number)
            except (RuntimeError, IndexError) as error:
                raise UnreliableTimes(f"frame {number} is not found ({error})") from error
            if frame.pts_seconds <= latest:
                raise UnreliableTimes(f"frame {number} has the time of an earlier one")
            latest = frame.pts_seconds
            if number in numbers:
                yield frame.data


class CountedFrames:
    """Decodes from the start and counts, as a player does. That is slow, and needs no times."""

    def __init__(self, data: bytes, why: UnreliableTimes) -> None:
        self._data, self._library = data, video_decoders()
        if not hasattr(self._library, "Demuxer"):
            raise BadData(f"the video's times are unreliable: {why}; torchcodec 1.0 can read it")
        self.count = sum(1 for _ in self._decoded())

    def at(self, numbers: range) -> Iterator[torch.Tensor]:
        convert = self._library.ColorConverter().convert
        for frame in itertools.islice(self._decoded(), numbers.start, numbers.stop, numbers.step):
            yield convert(frame).data

    def _decoded(self) -> Iterator[Any]:
        demuxer = self._library.Demuxer(self._data)
        decoder = demuxer.streams[0].make_decoder()
        for packet in demuxer:
            yield from decoder.decode(packet)
        yield from decoder.drain()

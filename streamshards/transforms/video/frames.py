"""A video's frames by their number in the order of play, or by the time since it began."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import torch

from ...core.errors import BadData
from ..codec_library import video_decoders

_NEIGHBOURS = 4  # encoders seldom reorder more frames
_SLACK = 0.001  # Matroska rounds times to this
Timed: TypeAlias = Iterator[tuple[torch.Tensor, float]]


class UnreliableTimes(Exception):
    """The video's times do not tell its frames apart, as in an AVI with B-frames."""


class SeekingFrames:
    """Finds a frame by its time, so decoding begins at the key frame before it."""

    def __init__(self, data: bytes) -> None:
        self._decoder = video_decoders().VideoDecoder(data)
        self.metadata, self.count = self._decoder.metadata, len(self._decoder)
        self._begin = self.metadata.begin_stream_seconds or 0

    @property
    def seconds(self) -> float:
        return float(self.metadata.end_stream_seconds - self._begin)

    def shown_at(self, times: Sequence[float]) -> Timed:
        """Each frame with the time at which it appears."""
        list(self.at(range(1)))  # which checks the first frames' times
        for time in times:
            time = self._begin + min(time + _SLACK, self.seconds - _SLACK / 10)
            try:
                # `get_frame_played_at` would give the frame after a pause, not the one before it.
                (frame,) = self._decoder.get_frames_played_at([time])
            except (RuntimeError, IndexError) as error:
                raise UnreliableTimes(f"no frame is found at {time:.3f} s ({error})") from error
            if frame.pts_seconds > time:
                raise UnreliableTimes(f"the frame at {time:.3f} s has a later time")
            yield frame.data, float(frame.pts_seconds) - self._begin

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

    def __init__(self, data: bytes, why: UnreliableTimes, rate: float) -> None:
        self._data, self._library, self._rate = data, video_decoders(), rate
        if not hasattr(self._library, "Demuxer"):
            raise BadData(f"the video's times are unreliable: {why}; torchcodec 1.0 can read it")
        self.count = sum(1 for _ in self._decoded())

    @property
    def seconds(self) -> float:
        return self.count / self._rate

    def shown_at(self, times: Sequence[float]) -> Timed:
        numbers = [min(int((time + _SLACK) * self._rate), self.count - 1) for time in times]
        convert = self._library.ColorConverter().convert
        for number, frame in zip(range(numbers[-1] + 1), self._decoded()):
            for _ in range(numbers.count(number)):
                yield convert(frame).data, number / self._rate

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

"""A quick way for the usual speech corpus. libFLAC takes three quarters of FFmpeg's time."""

import contextlib
import os

import torch


def unconverted_flac(data: bytes, rate: int, channels: int, seconds: int) -> torch.Tensor | None:
    """Its samples, if it is whole, has that rate and those channels, and is at most that long.

    Otherwise None, which leaves it to FFmpeg. That gives the same numbers, or says what is wrong.
    """
    if not hasattr(os, "memfd_create"):  # from a Python object, each read would wait for the GIL
        return None
    with (
        contextlib.suppress(ImportError, RuntimeError),
        open(os.memfd_create("flac"), "r+b") as file,
    ):
        import soundfile

        file.write(data)
        file.seek(0)
        with soundfile.SoundFile(os.dup(file.fileno())) as sound:
            is_right = (sound.samplerate, sound.channels) == (rate, channels)
            if is_right and 0 < sound.frames <= seconds * rate:
                samples = sound.read(dtype="float32", always_2d=True)
                if len(samples) == sound.frames:
                    return torch.from_numpy(samples.T).contiguous()
    return None

"""Loads torchcodec, and tells a machine that cannot run it from a bad sample."""

import importlib
from types import ModuleType

import torch

from ..core.errors import ConfigError, describe, import_extra


def video_decoders() -> ModuleType:
    """`torchcodec.decoders`, which imports without FFmpeg and then fails on every video."""
    if not getattr(_torchcodec("video"), "ffmpeg_major_version", True):
        raise ConfigError(
            "torchcodec cannot load FFmpeg's shared libraries. Install them with `apt-get install "
            "ffmpeg` or `conda install -c conda-forge ffmpeg`. If they are there, this torchcodec "
            f"was not built for torch {torch.__version__}"
        )
    return importlib.import_module("torchcodec.decoders")


def audio_decoders() -> ModuleType:
    if not hasattr(decoders := video_decoders(), "AudioDecoder"):
        raise ConfigError("decoding sound needs torchcodec 0.3 or later")
    return decoders


def check_jpeg_decoder() -> None:
    """Versions before 1.0 have a `decode_jpeg` too, which races on a GPU."""
    if (version := _torchcodec("gpu").__version__).startswith("0."):
        raise ConfigError(f"decode_image(device=...) needs torchcodec 1.0 or later, not {version}")


def _torchcodec(extra: str) -> ModuleType:
    try:
        return import_extra("torchcodec", extra)
    except (RuntimeError, OSError) as error:
        raise ConfigError(
            f"torchcodec does not load beside torch {torch.__version__}. Install the build that "
            "matches this torch and its CUDA version, as torchcodec's README lists them. "
            f"{describe(error.__cause__ or error)[:600]}"
        ) from error

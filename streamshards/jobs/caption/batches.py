"""One batch through a captioner, whatever goes wrong with single images or with memory."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from PIL import Image

from ...core.errors import StreamShardsError, describe
from ...core.global_generators import borrowed_globals, seed_globals
from ...core.masking import printable
from ...core.seeds import stable_hash
from .captioner import Captioner

log = logging.getLogger("streamshards")


class Prepared(NamedTuple):
    """`refused` has the reason for each key that the captioner could not take."""

    keys: list[str]
    images: list[Image.Image]
    texts: list[str]
    inputs: Any
    refused: dict[str, str]


def prepare(
    captioner: Captioner, keys: list[str], images: list[Image.Image], texts: list[str]
) -> Prepared:
    try:
        return Prepared(keys, images, texts, captioner.prepare(images, texts), {})
    except MemoryError:
        raise
    except Exception:
        # If a plain picture fails too, the captioner is at fault and this raises.
        captioner.prepare([Image.new("RGB", (256, 256))], ["a picture"])
    refused = {}
    for key, image, text in zip(keys, images, texts):
        try:
            captioner.prepare([image], [text])
        except Exception as error:
            refused[key] = printable(describe(error))
    good = [index for index, key in enumerate(keys) if key not in refused]
    keys, images, texts = (
        [keys[n] for n in good],
        [images[n] for n in good],
        [texts[n] for n in good],
    )
    return Prepared(
        keys, images, texts, captioner.prepare(images, texts) if good else None, refused
    )


def generate(captioner: Captioner, batch: Prepared, seed: int) -> dict[str, str]:
    """The draws depend on `seed` and the keys alone, and not on what ran before."""
    if not batch.keys:
        return {}
    try:
        with _seeded(stable_hash(seed, *batch.keys)):
            captions = captioner.generate(batch.inputs)
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        if len(batch.keys) == 1:
            raise StreamShardsError(
                f"the model runs out of memory on the single image {batch.keys[0]!r}; "
                "use a smaller model or dtype, or fewer new tokens"
            ) from error
    else:
        strings = not isinstance(captions, str) and all(isinstance(each, str) for each in captions)
        if not strings or len(captions) != len(batch.keys):
            raise StreamShardsError(
                f"the captioner must return {len(batch.keys)} strings, not {repr(captions)[:200]}"
            )
        return dict(zip(batch.keys, captions))
    # Outside the handler, whose traceback holds the memory of the failed call.
    log.warning("out of memory on %d images; trying halves. Lower the batch size", len(batch.keys))
    torch.cuda.empty_cache()
    middle = len(batch.keys) // 2
    results = {}
    for half in (slice(middle), slice(middle, None)):
        keys, images, texts = batch.keys[half], batch.images[half], batch.texts[half]
        part = Prepared(keys, images, texts, captioner.prepare(images, texts), {})
        results.update(generate(captioner, part, seed))
    return results


def _is_out_of_memory(error: Exception) -> bool:
    # torch's CPU allocator raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        words in str(error) for words in ("out of memory", "can't allocate memory")
    )


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    gpus = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
    with borrowed_globals(), torch.random.fork_rng(gpus):
        seed_globals(seed)
        if gpus:
            torch.cuda.manual_seed_all(seed)
        yield

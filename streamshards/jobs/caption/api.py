"""`ss.caption`: checks the model's arguments, and runs the job."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...api.pipeline import Pipeline
from ...api.starters import Spec
from ...core.errors import check_int
from ...io.output.locations import location_of
from ...transforms.text.alt_text import AltText
from ..annotate import with_format, write_rows
from ..engine.options import RunOptions
from ..engine.summary import JobError, Summary
from ..folder.description import stored_settings
from ..inputs import INPUT_OPTIONS, pipeline_of
from .checks import CHECKS
from .missing_alt import JUNK_ALT, WITHOUT_ALT
from .model_setup import release_of, set_up
from .options import NAMES, OwnOptions, ServerOptions, caption_options
from .pictures import ShownPictures


@dataclass
class CaptionSummary(Summary):
    """`flags` counts the captions of this run that failed each check.

    `without_alt_text` counts the samples that have none, and `junk_alt_text` those that were
    captioned without theirs, since it says nothing about the picture.
    """

    captions: int = 0
    without_alt_text: int = 0
    flags: dict[str, int] = dataclasses.field(default_factory=dict)
    junk_alt_text: int = 0


class CaptionError(JobError):
    """Some shards were broken. All others are done, as `summary` tells."""

    summary: CaptionSummary


def caption(
    spec: Spec | Pipeline,
    out: str | os.PathLike[str] | None = None,
    *,
    model: Any = None,
    server: str | Sequence[str] | None = None,
    concurrency: int | None = None,
    field: str | None = None,
    ask: Mapping[str, str] | None = None,
    alt_field: str | None = None,
    max_pixels: int | None = None,
    frames: int | None = None,
    all_images: bool = False,
    retry_flagged: int = 0,
    limit: int | None = None,
    format: str = "json",
    batch_size: int | None = None,
    seed: int = 0,
    overwrite: bool = False,
    retry_skipped: bool = False,
    rank: int | None = None,
    world_size: int | None = None,
    engine: str = "local",
    actors: int | None = None,
    workers: int | None = None,
    progress: bool = True,
    **options: Any,
) -> CaptionSummary:
    """Writes `{key: {field: caption}}` for each shard into `out`, passing over finished ones.

    `spec` names shards, manifests or a folder of images, or is a pipeline. `model` is a name or a
    folder of transformers, the name of the model of a `server`, or a `Captioner`. The other
    options are the command's flags: see docs/captioning.md. With `frames`, a video is captioned
    from so many of its frames. With `all_images`, a sample's pictures are captioned together.

    Run again after a kill, a local model gives the bytes of an unbroken run. Bad samples are
    skipped and recorded. Broken shards are left undone, and raise CaptionError once the rest is
    finished. So does a job that skips every sample.
    """
    arguments = dict(locals())
    reading = {name: options.pop(name) for name in INPUT_OPTIONS & options.keys()}
    asked = caption_options({x: arguments[x] for x in NAMES if x in arguments} | options)
    slots = asked.concurrency if isinstance(asked, ServerOptions) else 1
    run, pipeline = RunOptions.among(arguments | {"concurrency": slots}), pipeline_of(spec, reading)
    stored = None if out is None or limit is not None else stored_settings(location_of(out))
    # A folder of an earlier release goes on with its defaults, unless it is to be made again.
    for release in dict.fromkeys([release_of(stored), None]):
        fn, most_pixels, settings = set_up(asked, pipeline._recipe.limits, stored, release)
        if not overwrite or with_format(settings | {"seed": seed}, format) == stored:
            break
    if fn.prompts:
        fn.prompts.warn_of_mistakes()
    size = check_int("batch_size", asked.batch_size) if isinstance(asked, OwnOptions) else 1
    shown = ShownPictures(
        limits=pipeline._recipe.limits,
        max_pixels=most_pixels,
        as_jpeg=server is not None,
        frames=frames,
        all_images=bool(all_images),
    )
    samples = pipeline._then(shown)
    # A pipeline's own `text` stands, however it was made.
    if alt_field is not None or not isinstance(spec, Pipeline):
        samples = samples.alt_text(field=alt_field, missing="empty")
    else:
        samples = samples._then(OwnTextFirst(missing="empty", limits=pipeline._recipe.limits))
    batches = fn.batched(samples, size)
    redo = fn.columns.wants_retry if retry_flagged else None
    try:
        summary = write_rows(
            pipeline, batches, fn, out, settings | {"seed": seed}, run, format, redo
        )
    except JobError as error:
        fn.missing_alt.tell(error.summary.counts)
        raise CaptionError(_of_captions(error.summary)) from None
    fn.missing_alt.tell(summary.counts)
    return _of_captions(summary)


@dataclass(frozen=True, repr=False)
class OwnTextFirst(AltText):
    def text_of(self, sample: dict[str, Any]) -> str | None:
        text = sample.get("text")
        return text if isinstance(text, str) else super().text_of(sample)


def _of_captions(summary: Summary) -> CaptionSummary:
    counts = summary.counts
    flags = {flag: counts[f"flag {flag}"] for flag in CHECKS if counts[f"flag {flag}"]}
    return CaptionSummary(
        **vars(summary),
        captions=summary.rows,
        without_alt_text=counts[WITHOUT_ALT],
        junk_alt_text=counts[JUNK_ALT],
        flags=flags,
    )

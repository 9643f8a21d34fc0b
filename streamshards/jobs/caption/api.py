"""`ss.caption`: checks the model's arguments, and runs the job."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from ...api.pipeline import Pipeline
from ...api.starters import Spec
from ...core.choices import Engine, RowFormat, Split
from ...core.errors import check_int
from ...core.limits import Limits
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
    field: str | None = None,
    prompt: str | None = None,
    ask: Mapping[str, str] | None = None,
    plain_prompt: str | None = None,
    system: str | None = None,
    alt_field: str | None = None,
    alt_tokens: int | None = None,
    keep_alt_text: bool | None = None,
    max_pixels: int | None = None,
    frames: int | None = None,
    all_images: bool = False,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    retry_flagged: int = 0,
    concurrency: int | None = None,
    request: Mapping[str, Any] | None = None,
    schema: Mapping[str, Any] | None = None,
    api_key_env: str | None = None,
    request_timeout: float | None = None,
    server_wait: float | None = None,
    batch_size: int | None = None,
    begin: str | None = None,
    device: str | None = None,
    device_map: str | Mapping[str, Any] | None = None,
    dtype: Literal["auto", "float32", "bfloat16", "float16"] | torch.dtype | None = None,
    revision: str | None = None,
    trust_remote_code: bool | None = None,
    split_images: bool | None = None,
    image_column: str | None = None,
    key_column: str | None = None,
    root: str | os.PathLike[str] | None = None,
    allow_outside: bool | None = None,
    split: Split | None = None,
    require: str | Sequence[str] | None = None,
    retries: int | None = None,
    timeout: float | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | None = None,
    limits: Limits | None = None,
    limit: int | None = None,
    format: RowFormat = "json",
    seed: int = 0,
    overwrite: bool = False,
    retry_skipped: bool = False,
    rank: int | None = None,
    world_size: int | None = None,
    engine: Engine = "local",
    actors: int | None = None,
    workers: int | None = None,
    progress: bool = True,
) -> CaptionSummary:
    """Captions pictures with a local model or through a server, into a side file for each shard.

    It is a job like `ss.annotate`. Run again after a kill, a local model gives the bytes of an
    unbroken run. A caption that is cut, looping, empty, refused or only copied gets `NAME_flags`.
    An argument that belongs to another kind of model is refused.

    Args:
        spec: Shards, Parquet files, manifests, a folder of images, or a pipeline without `batch`.
            A pipeline's own `text` and decoded `image` are used as they are.
        out: A folder or a URL. It may be None under `limit`.
        model: An image-text-to-text model of transformers by name or folder, the name of the
            server's model, or an `ss.Captioner`. By default HuggingFaceTB/SmolVLM-256M-Instruct.
        server: The URL of a server of chat completions, or several. It is not recorded.
        field: The caption's name in the output, by default "caption".
        prompt: `{alt}` in it stands for the alt-text, and `{json.KEY}` for a value of the sample's
            JSON. The default asks to keep the alt-text's names and to add what is seen.
        ask: In place of `field` and `prompt`, several captions from one read, by name.
        plain_prompt: Replaces a prompt with `{alt}` for pictures without alt-text.
        system: The system prompt.
        alt_field: The member, JSON key or column that holds the alt-text.
        alt_tokens: Where each filled-in text is cut: by default 128.
        keep_alt_text: Gives the default prompt the alt-text as it is, even `IMG_2041.JPG`.
        max_pixels: A sample's pictures are shrunk to so many in all: by default 1,048,576, and for
            your own captioner any number. 0 keeps any size.
        frames: Captions a video from so many evenly spread frames.
        all_images: Captions a sample's several pictures together.
        max_new_tokens: By default 96, or 512 with a server.
        temperature: The default of 0 is greedy, with no beam search.
        top_p: By default 1.
        retry_flagged: Gives a flagged caption up to so many more tries, also in a finished folder.
        concurrency: With a server: requests in flight for each process, by default 64.
        request: With a server: more fields for each request's body. None takes one out.
        schema: With a server: a JSON Schema for the replies, which are stored parsed.
        api_key_env: With a server: the variable that holds the key, by default OPENAI_API_KEY. The
            key is sent to every server, and is never stored or logged.
        request_timeout: With a server: seconds for one whole reply, by default 600.
        server_wait: With a server: how long all requests may fail, by default 120 s.
        batch_size: With no server: by default 8. A batch that runs out of memory is halved.
        begin: For a local model: the start of each reply, which it goes on from.
        device: For a local model: by default this rank's GPU, else the CPU.
        device_map: For a local model: passed to transformers, such as "auto" for several GPUs.
        dtype: For a local model: by default 16 bits on a GPU, and float32 on the CPU.
        revision: For a local model: a branch, tag or commit. A rerun keeps to the recorded one.
        trust_remote_code: For a local model: runs the code in its repository.
        split_images: For a local model: tiles each picture, which is finer and many times slower.
        image_column: For a manifest or a table: the column of the pictures.
        key_column: For a manifest or a table: the column of the keys.
        root: As for `ss.manifest`.
        allow_outside: As for `ss.manifest`.
        split: As for `ss.shards`.
        require: As for `ss.shards`.
        retries: As for `ss.shards`.
        timeout: As for `ss.shards`.
        cache_dir: As for `ss.shards`.
        cache_size: As for `ss.shards`.
        limits: As for `ss.shards`.
        limit: Tries so many samples, returns them in `summary.tried`, and writes nothing.
        format: As for `ss.annotate`.
        seed: As for `ss.annotate`.
        overwrite: As for `ss.annotate`.
        retry_skipped: As for `ss.annotate`.
        rank: As for `ss.annotate`.
        world_size: As for `ss.annotate`.
        engine: As for `ss.annotate`.
        actors: As for `ss.annotate`.
        workers: As for `ss.annotate`.
        progress: Shows a bar.

    Raises:
        CaptionError: Some shards were broken, or every sample was skipped.
        ConfigError: The model does not load, or the folder holds other work.

    Examples:
        >>> def describe(images, texts):  # or leave `model` out for the default
        ...     return [f"{text}, in {image.mode}" for image, text in zip(images, texts)]
        >>> ss.caption("data/", "captions/", model=describe).captions
        8
        >>> next(iter(ss.shards("data/").join("captions/")))["caption"]
        'a ..., in RGB'
    """
    arguments = dict(locals())
    reading = {name: arguments[name] for name in INPUT_OPTIONS if arguments[name] is not None}
    asked = caption_options({name: arguments[name] for name in NAMES})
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

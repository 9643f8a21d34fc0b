"""`ss.caption`: checks the job's arguments and runs this rank's part."""

import contextlib
import dataclasses
import functools
import os
from typing import Any

from ...api.starters import Spec, list_shards, shards
from ...core.errors import ConfigError, StreamShardsError, check_choice, check_int, check_names
from ...core.masking import printable
from ...distributed.torchrun import ending_together
from ...io.atomic import local_output
from .captioner import as_captioner, settings_of
from .folder import Folder
from .huggingface import DEFAULT_MODEL, HuggingFaceCaptioner
from .job_input import JobInput
from .rank_run import RankRun, Summary
from .ray_engine import RayEngine
from .share import find_share
from .task import tasks_of
from .worker import Worker

_MODEL_OPTIONS = {field.name for field in dataclasses.fields(HuggingFaceCaptioner)}
_SHARD_OPTIONS = {"split", "require", "retries", "timeout", "cache_dir", "cache_size", "limits"}


class CaptionError(StreamShardsError):
    """Some shards were broken. All others are done, as `summary` tells."""

    def __init__(self, summary: Summary) -> None:
        super().__init__(summary)
        self.summary = summary

    def __str__(self) -> str:
        lines = [printable(f"{url}: {reason}") for url, reason in self.summary.failed.items()]
        return "\n  ".join([f"{len(lines)} shards failed; a rerun tries them again:", *lines])


def caption(
    spec: Spec,
    out: str | os.PathLike[str],
    *,
    model: Any = DEFAULT_MODEL,
    field: str = "caption",
    batch_size: int = 8,
    seed: int = 0,
    overwrite: bool = False,
    rank: int | None = None,
    world_size: int | None = None,
    engine: str = "local",
    actors: int | None = None,
    workers: int | None = None,
    progress: bool = True,
    **options: Any,
) -> Summary:
    """Writes `{key: {field: caption}}` for each shard into `out`, passing over finished ones.

    `model` is a name or a folder of transformers, or a `Captioner`. A name or folder takes the
    options prompt, plain_prompt, max_new_tokens, temperature, top_p, device, dtype and
    split_images. The options of `ss.shards`, but for counts, are passed on to it.

    Run again after a kill, it gives the bytes of an unbroken run. Bad samples are skipped and
    recorded. Broken shards are left undone, and raise CaptionError once the rest is finished.
    So does a job that skips every sample.
    """
    check_choice("engine", engine, "local", "ray")
    if actors is not None and (check_int("actors", actors) and engine != "ray"):
        raise ConfigError("actors belong to the ray engine")
    (field,) = check_names("field", [field])
    shard_options = {name: options.pop(name) for name in _SHARD_OPTIONS & options.keys()}
    captioner = _captioner(model, options)
    urls = list_shards(
        spec, **{name: shard_options[name] for name in {"limits"} & {*shard_options}}
    )
    shards(urls[:1], **shard_options)  # checks them before the model is loaded
    everything = tasks_of(urls)
    settings = {
        **settings_of(captioner),
        "field": field,
        "seed": check_int("seed", seed, -(1 << 63)),
        "split": shard_options.get("split", "first-dot"),
    }
    folder = Folder(local_output(out).absolute(), settings)
    batch_size = check_int("batch_size", batch_size)
    worker = Worker(captioner, folder, batch_size, workers, JobInput(shard_options))
    ray = None
    if engine == "ray":
        ray = functools.partial(RayEngine, worker, actors, options.get("device") != "cpu")
        # Ray spreads the work itself, so the variables of whatever started its driver do not count.
        if rank is None and world_size is None:
            rank, world_size = 0, 1
    with ending_together() if rank is None else contextlib.nullcontext():
        folder.check_settings(overwrite)
        with folder.writing():
            everything = folder.roster.settle_names(everything)
        share = find_share(everything, rank, world_size)
        summary = RankRun(worker, everything, share, overwrite).run(ray, progress)
    if summary.failed:
        raise CaptionError(summary)
    return summary


def _captioner(model: Any, options: dict[str, Any]) -> Any:
    if unknown := options.keys() - _MODEL_OPTIONS:
        raise ConfigError(f"caption has no option {', '.join(sorted(unknown))}")
    if isinstance(model, str | os.PathLike):
        return HuggingFaceCaptioner(os.fspath(model), **options)
    if options:
        raise ConfigError(f"with your own captioner, set {', '.join(sorted(options))} on it")
    return as_captioner(model)

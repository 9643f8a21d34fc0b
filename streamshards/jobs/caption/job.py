"""`ss.caption`: plans the job, runs it on an engine, and sums it up."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...api.starters import Spec, list_shards, shards
from ...core.errors import ConfigError, StreamShardsError, check_choice, check_int, check_names
from ...core.masking import mask, printable
from ...distributed.ranks import find_ranks
from .captioner import as_captioner, settings_of
from .folder import RECORDS, Folder, Task
from .huggingface import DEFAULT_MODEL, HuggingFaceCaptioner
from .progress import Bar
from .ray_engine import RayEngine
from .worker import Outcome, Worker

_MODEL_OPTIONS = {field.name for field in dataclasses.fields(HuggingFaceCaptioner)}
_SHARD_OPTIONS = {"split", "require", "retries", "timeout", "cache_dir", "cache_size", "limits"}


@dataclass
class Summary:
    """This rank's part of the job. `seconds` leaves out the loading of the model."""

    rank: int = 0
    world_size: int = 1
    done: int = 0
    already_done: int = 0
    failed: dict[str, str] = dataclasses.field(default_factory=dict)
    captions: int = 0
    skipped: int = 0
    seconds: float = 0.0
    waited_for_data: float = 0.0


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
    everything = _tasks(urls)
    settings = {
        **settings_of(captioner),
        "field": field,
        "seed": check_int("seed", seed, -(1 << 63)),
        "split": shard_options.get("split", "first-dot"),
    }
    folder = Folder(Path(out).expanduser().absolute(), settings)
    # Ray spreads the work itself, so the variables of whatever started its driver do not count.
    if engine == "ray" and rank is None and world_size is None:
        rank, world_size = 0, 1
    summary = Summary(*find_ranks(rank, world_size, job=True)[:2])
    mine = everything[summary.rank :: summary.world_size]
    to_do = folder.to_do(mine, overwrite)
    summary.already_done = len(mine) - len(to_do)
    worker = Worker(captioner, folder, check_int("batch_size", batch_size), workers, shard_options)
    with contextlib.ExitStack() as stack:
        ray = None
        if to_do and engine == "ray":
            ray = RayEngine(worker, actors, use_gpus=options.get("device") != "cpu")
            stack.callback(ray.close)
            ray.load(len(to_do))
        elif to_do:
            worker.load()
        # Only now: a model that does not load must not claim the folder.
        if mine:
            with folder.writing():
                folder.begin(everything, to_do, batch_size)
        if to_do:
            bar = stack.enter_context(contextlib.closing(Bar(len(to_do), progress)))
            outcomes = ray.run(to_do) if ray else worker.run(to_do, bar.on_batch)
            _sum_up(stack.enter_context(contextlib.closing(outcomes)), summary, bar)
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


def _tasks(urls: list[Any]) -> list[Task]:
    tasks: dict[str, Task] = {}
    for url in urls:
        # Absolute, since a Ray actor has another working folder.
        place = os.path.abspath(url) if url.is_path else str(url)
        task = Task(place, url.name)
        if ".." in task.name.split("/") or task.name.startswith(RECORDS):
            raise ConfigError(f"the shard {mask(url)!r} has a name that would leave the folder")
        if (other := tasks.setdefault(task.name, task)) is not task:
            raise ConfigError(
                f"{mask(other.url)} and {mask(url)} would both be written to {task.name}.json; "
                "name the folder that holds them both, or caption them into different folders"
            )
    return list(tasks.values())


def _sum_up(outcomes: Iterator[Outcome], summary: Summary, bar: Bar) -> None:
    for outcome in outcomes:
        if outcome.failure is None:
            summary.done += 1
        else:
            summary.failed[mask(outcome.task.url)] = outcome.failure
        summary.captions += outcome.captions
        summary.skipped += outcome.skipped
        summary.waited_for_data += outcome.waited
        summary.seconds = time.perf_counter() - bar.start
        bar.on_shard(outcome.captions)

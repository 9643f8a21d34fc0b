"""What a job was asked to do, as its folder records it."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...contracts.recipe import Recipe
from ...core.digests import constants_of, digest_of, settings_of
from ...core.errors import ConfigError
from ...io.content_digests import digest
from ...io.output.atomic import json_bytes
from ...io.output.locations import Location
from ...sidecars import legacy
from ...sidecars.names import RECORDS

FORMAT = 1


class Layout(NamedTuple):
    """A shard's output is `folder`, its name, a dot and `format`. `merged` is made of them all.

    If it `combines`, further files that each draw on all outputs are made before that one.
    """

    kind: str
    folder: str
    format: str
    merged: str | None = None
    combines: bool = False


@dataclass(frozen=True)
class Description:
    """`settings` and `pipeline` must match on a rerun. Other `closures` give a warning."""

    settings: dict[str, Any]
    layout: Layout
    digest: str  # which the records and journals of this work carry
    pipeline: dict[str, Any] | None = None  # None until the folder of an older release gains it
    source: dict[str, Any] | None = None  # its arguments, with which `status` opens it again
    closures: dict[str, str] = field(default_factory=dict)
    is_older: bool = False

    def changes_since(self, stored: "Description", recipe: Recipe | None = None) -> list[str]:
        """The `recipe` serves a folder that has its pipeline among its settings."""
        settings = self.settings
        if recipe and stored.pipeline is None and "split" in stored.settings.keys() - settings:
            is_export = self.layout.kind == "export"
            settings = settings | legacy.pipeline_settings(recipe, self.source or {}, is_export)
        pairs = [(stored.settings, settings)]
        pairs += [] if stored.pipeline is None else [(stored.pipeline, self.pipeline or {})]
        return [
            f"{name} was {then.get(name)!r}, now {now.get(name)!r}"
            for then, now in pairs
            for name in {**then, **now}
            if then.get(name) != now.get(name)
        ]

    def to_bytes(self) -> bytes:
        return json_bytes({"format": FORMAT, **vars(self)})


def describe_job(
    recipe: Recipe,
    source: dict[str, Any],
    settings: Mapping[str, Any],
    layout: Layout,
    tables_only: bool,
) -> Description:
    """With `tables_only`, the settings speak for all but the pipeline's subsets and joins."""
    stages = [stage for stage in recipe.stages if stage.reads_tables or not tables_only]
    texts = [(stage, text) for stage in stages if (text := stage.description())]
    pipeline = {} if tables_only else {"split": "first-dot"} | source
    pipeline = {name: value for name, value in pipeline.items() if name not in ("kind", "require")}
    pipeline |= {"stages": ".".join(text for _, text in texts)} if texts else {}
    closures = {}
    for number, (stage, text) in enumerate(texts, 1):
        with contextlib.suppress(Exception):  # whatever a function carries, it can be run
            if code := stage.user_code():
                carried = [(settings_of(each), constants_of(each)) for each in code]
                closures[f"stage {number}, {text}"] = digest_of(carried)
    settings, pipeline = as_stored(settings), as_stored(pipeline)
    known_by = digest(json.dumps([settings, pipeline], sort_keys=True).encode())
    return Description(settings, layout, known_by, pipeline, as_stored(source), closures)


def as_stored(settings: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return dict(json.loads(json.dumps({**settings}, allow_nan=False)))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"settings must be a dict of JSON values: {error}") from None


def stored_description(folder: Location) -> Description | None:
    """An older release's `job` stays as it is, and what it gains is in `upgraded`."""
    if folder.is_file():
        raise ConfigError(f"the output must be a folder, and {folder} is a file")
    stored = _read(folder / RECORDS / "job")
    if stored and stored.pipeline is None:
        upgraded = _read(folder / RECORDS / "upgraded")
        return upgraded if upgraded and upgraded.digest == stored.digest else stored
    return stored


def stored_settings(folder: Location) -> dict[str, Any] | None:
    """Those of a caption or score job, without what it recorded of its pipeline."""
    if (stored := stored_description(folder)) is None:
        return None
    return {x: y for x, y in stored.settings.items() if x not in legacy.PIPELINE_KEYS}


def _read(path: Location) -> Description | None:
    try:
        job = json.loads(path.read())
        if (version := job["format"]) == FORMAT:
            job = job if "digest" in job else legacy.upgraded_job(dict(job["settings"]))
            names = {each.name for each in dataclasses.fields(Description)} & job.keys()
            job["layout"] = Layout(*job["layout"])
            return Description(**{name: job[name] for name in names})
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError) as error:
        raise ConfigError(f"the record {path} is damaged ({error}); remove it") from None
    raise ConfigError(f"{path.parent.parent} has format version {version}; upgrade streamshards")

"""Fast, resumable loading and captioning of image-text pairs in plain tar shards."""

import typing as _typing

from . import testing
from .adapters.model_inputs import model_inputs
from .api.loader import Loader, gather_states
from .api.lookup import lookup
from .api.pipeline import Pipeline
from .api.registry import recipe, register
from .api.starters import list_shards, manifest, mix, parquet, samples, shards, source
from .api.webdataset_names import no_attribute as _no_attribute
from .api.writer import write
from .contracts.operator import Operator
from .contracts.source import Source
from .core.errors import (
    BrokenPromiseError,
    ConfigError,
    DataError,
    FixedLayoutError,
    SampleError,
    ShardError,
    StateError,
    StreamShardsError,
)
from .core.limits import Limits
from .io.output.locations import StoreError
from .jobs.annotate import annotate
from .jobs.caption.api import CaptionError, caption
from .jobs.caption.local.captioner import Captioner
from .jobs.caption.local.prefix import PrefixCaptioner
from .jobs.dedup.api import dedup
from .jobs.engine.summary import JobError, Summary
from .jobs.export.api import export
from .jobs.score import score
from .sources.image_folder import ImageFolder
from .transforms.image.buckets import aspect_buckets
from .transforms.image.views.view import View
from .version import __version__ as __version__

__all__ = [
    "BrokenPromiseError",
    "CaptionError",
    "Captioner",
    "ConfigError",
    "DataError",
    "FixedLayoutError",
    "ImageFolder",
    "JobError",
    "Limits",
    "Loader",
    "Operator",
    "Pipeline",
    "PrefixCaptioner",
    "SampleError",
    "ShardError",
    "Source",
    "StateError",
    "StoreError",
    "StreamShardsError",
    "Summary",
    "View",
    "annotate",
    "aspect_buckets",
    "caption",
    "dedup",
    "export",
    "gather_states",
    "list_shards",
    "lookup",
    "manifest",
    "mix",
    "model_inputs",
    "parquet",
    "recipe",
    "register",
    "samples",
    "score",
    "shards",
    "source",
    "testing",
    "write",
]

if not _typing.TYPE_CHECKING:  # which would otherwise take any name for an attribute

    def __getattr__(name: str) -> object:
        raise _no_attribute("module 'streamshards'", name)

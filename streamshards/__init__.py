"""Fast, resumable loading and captioning of image-text pairs in plain tar shards."""

from . import testing
from .adapters.model_inputs import model_inputs
from .api.loader import Loader, gather_states
from .api.lookup import lookup
from .api.pipeline import Pipeline
from .api.registry import recipe, register
from .api.starters import list_shards, manifest, mix, parquet, samples, shards, source
from .api.writer import write
from .contracts.operator import Operator
from .contracts.source import Source
from .core.errors import ConfigError, SampleError, ShardError, StateError, StreamShardsError
from .core.limits import Limits
from .jobs.annotate import annotate
from .jobs.caption.api import CaptionError, caption
from .jobs.caption.local.captioner import Captioner
from .jobs.caption.local.prefix import PrefixCaptioner
from .jobs.dedup.api import dedup
from .jobs.engine.summary import JobError
from .jobs.export.api import export
from .jobs.score import score
from .sources.image_folder import ImageFolder
from .transforms.image.buckets import aspect_buckets
from .transforms.image.views.view import View
from .version import __version__ as __version__

__all__ = [
    "CaptionError",
    "Captioner",
    "ConfigError",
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
    "StreamShardsError",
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

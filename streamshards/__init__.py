"""Fast, resumable loading and captioning of image-text pairs in plain tar shards."""

from .caption import Captioner, CaptionError, PrefixCaptioner, caption
from .errors import ConfigError, SampleError, ShardError, StateError, StreamShardsError
from .limits import Limits
from .loader import Loader, gather_states
from .pipeline import Pipeline
from .recipes import recipe, register
from .sources.writer import write
from .starters import list_shards, manifest, mix, samples, shards
from .version import __version__ as __version__

__all__ = [
    "CaptionError",
    "Captioner",
    "ConfigError",
    "Limits",
    "Loader",
    "Pipeline",
    "PrefixCaptioner",
    "SampleError",
    "ShardError",
    "StateError",
    "StreamShardsError",
    "caption",
    "gather_states",
    "list_shards",
    "manifest",
    "mix",
    "recipe",
    "register",
    "samples",
    "shards",
    "write",
]

"""Fast, resumable loading and captioning of image-text pairs in plain tar shards."""

from .errors import ConfigError, SampleError, ShardError, StateError, StreamShardsError
from .limits import Limits
from .loader import Loader, gather_states
from .pipeline import Pipeline
from .recipes import recipe, register
from .sources.writer import write
from .starters import manifest, mix, samples, shards
from .transport.listing import list_shards
from .version import __version__ as __version__

__all__ = [
    "ConfigError",
    "Limits",
    "Loader",
    "Pipeline",
    "SampleError",
    "ShardError",
    "StateError",
    "StreamShardsError",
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

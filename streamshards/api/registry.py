"""Pipelines by name, built only when asked for."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from ..core.errors import ConfigError
from .pipeline import Pipeline

Builder = TypeVar("Builder", bound=Callable[..., Pipeline])
_builders: dict[str, Callable[..., Pipeline]] = {}


def register(name: str) -> Callable[[Builder], Builder]:
    """Names a function that returns a pipeline. The function is not called until `ss.recipe` is.

    Args:
        name: What `ss.recipe` takes.

    Raises:
        ConfigError: Another function has that name.

    Examples:
        >>> @ss.register("thumbnails")
        ... def thumbnails(size=32):
        ...     return ss.shards("data/").decode_image(size)
    """
    if not isinstance(name, str) or not name:
        raise ConfigError(f'register takes a name, as in @ss.register("clips"), not {name!r}')

    def add(builder: Builder) -> Builder:
        # The same definition may come again, from a reloaded module or a notebook's cell.
        if _origin(_builders.get(name, builder)) != _origin(builder):
            raise ConfigError(f"the recipe {name!r} is taken by {_origin(_builders[name])}")
        _builders[name] = builder
        return builder

    return add


def recipe(name: str, /, **overrides: Any) -> Pipeline:
    """Builds the pipeline of a function that `ss.register` has named, as from a config file.

    Args:
        name: The function's.
        **overrides: Its arguments.

    Raises:
        ConfigError: There is no such recipe, or it does not take these arguments.

    Examples:
        >>> counted = ss.register("numbers")(lambda count=9: ss.samples(range(count)))
        >>> list(ss.recipe("numbers", count=2))
        [0, 1]
    """
    if name not in _builders:
        known = ", ".join(map(repr, sorted(_builders))) or "none; import the module that has them"
        raise ConfigError(f"there is no recipe {name!r}. Known recipes: {known}")
    signature = inspect.signature(_builders[name])
    try:
        signature.bind(**overrides)
    except TypeError as error:
        raise ConfigError(f"the recipe {name!r} takes {signature}: {error}") from None
    pipeline = _builders[name](**overrides)
    if not isinstance(pipeline, Pipeline):
        raise ConfigError(f"the recipe {name!r} returned {type(pipeline).__name__}, not a pipeline")
    return pipeline


def _origin(builder: Callable[..., Pipeline]) -> str:
    return f"{builder.__module__}.{getattr(builder, '__qualname__', builder)}"

"""What the job asks of a model."""

import json
from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

from PIL import Image

from ....core.errors import ConfigError, check_int
from ...annotate import name_of
from ..checks import Cut


@runtime_checkable
class Captioner(Protocol):
    """A model for `ss.caption`. A plain function `(images, texts) -> captions` serves too.

    Two members are optional. `load()` is called once in each process that captions. `settings`, a
    dict of JSON values, is recorded in the output folder and must match on a rerun. On the command
    line, `--captioner module:name` names a class or function that makes one.

    Examples:
        >>> class Describer:
        ...     def prepare(self, images, texts):
        ...         return [image.width for image in images]
        ...     def generate(self, inputs):
        ...         return [f"a picture that is {width} pixels wide" for width in inputs]
        >>> ss.caption("data/", "described/", model=Describer()).captions
        8
    """

    def prepare(self, images: list[Image.Image], texts: list[str]) -> Any:
        """Makes a batch's inputs while the model is busy. Several threads call it at once.

        Args:
            images: PIL images. With `frames` or `all_images`, a list of them for each sample.
            texts: The alt-texts, unchanged.
        """

    def generate(self, inputs: Any) -> Sequence[str]:
        """One caption for each sample. The global generators are seeded for the batch.

        Args:
            inputs: What `prepare` gave.
        """


class FunctionCaptioner:
    def __init__(self, function: Callable[[list[Image.Image], list[str]], Sequence[str]]) -> None:
        self._function = function
        self.settings = {"model": name_of(function), **getattr(function, "settings", {})}
        self.load = getattr(function, "load", _nothing)

    def prepare(self, images: list[Image.Image], texts: list[str]) -> Any:
        return images, texts

    def generate(self, inputs: Any) -> Sequence[str]:
        return self._function(*inputs)


def as_captioner(model: Any) -> Captioner:
    if isinstance(model, type):
        raise ConfigError(f"model must be an instance of {model.__name__}, not the class")
    if isinstance(model, Captioner):
        return model
    if callable(model):
        return FunctionCaptioner(model)
    raise ConfigError(
        "model must be a name, a folder, a function of images and texts, or an object with "
        f"prepare and generate, not {type(model).__name__}"
    )


def settings_of(captioner: Captioner) -> dict[str, Any]:
    try:
        settings = {"model": name_of(captioner), **getattr(captioner, "settings", {})}
        return dict(json.loads(json.dumps(settings)))
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"a captioner's settings must be a dict of JSON values: {error}"
        ) from None


def generation_options(max_new_tokens: int, temperature: float, top_p: float) -> dict[str, Any]:
    """Arguments of transformers' `generate` that override the model's own sampling defaults."""
    check_int("max_new_tokens", max_new_tokens)
    if not 0 <= temperature < float("inf"):
        raise ConfigError(f"temperature must be 0 (greedy) or more, not {temperature}")
    if not 0 < top_p <= 1:
        raise ConfigError(f"top_p must be above 0 and at most 1, not {top_p}")
    if not temperature and top_p < 1:
        raise ConfigError("top_p has no effect on greedy decoding; set a temperature above 0")
    sampling = (
        {"temperature": float(temperature), "top_p": top_p, "top_k": 0} if temperature else {}
    )
    return {"max_new_tokens": max_new_tokens, "do_sample": bool(temperature), **sampling}


def marked(texts: list[str], new_tokens: Any, most: int, ends: Any) -> list[str]:
    """Marks as cut each text whose tokens reach the limit with none of `ends` among them."""
    ends = {*ends} if isinstance(ends, list | tuple) else {ends}
    rows = (row[-most:] for row in new_tokens.tolist())
    is_cut = (len(row) == most and ends.isdisjoint(row) for row in rows)
    return [Cut(text) if cut else text for text, cut in zip(texts, is_cut)]


def _nothing() -> None:
    pass

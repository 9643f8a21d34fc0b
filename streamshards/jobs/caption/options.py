"""From the options of `ss.caption` to its function, and to the settings that its folder records."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...api.pipeline import Pipeline
from ...core.errors import ConfigError
from ..annotate import recorded
from ..bounded_image import MAX_PIXELS
from ..job_input import description_of
from ..revisions import resolve_revision
from ..tally import FLAGS
from .function import CaptionFunction
from .local.captioner import as_captioner, settings_of
from .local.function import LocalCaptions
from .local.huggingface import DEFAULT_MODEL, HuggingFaceCaptioner
from .prompts import ALT_TOKENS, BEGIN, PROMPT, PROMPT_TO_BEGIN, Prompts
from .retry import TRIES, Columns
from .server.function import ChatRequest, ServedCaptions
from .server.pool import ServerPool

_OF_PROMPTS = {"prompt", "plain_prompt", "system", "alt_tokens", "keep_alt_text"}
_OF_SERVERS = {"api_key_env", "request_timeout", "server_wait"}
_OF_REQUESTS = {field.name for field in dataclasses.fields(ChatRequest)} - {"model"}
_OF_NETWORKS = {field.name for field in dataclasses.fields(HuggingFaceCaptioner)}
_OF_NETWORKS -= {"model", "alt_tokens", "as_first_released"}
MODEL_OPTIONS = {*_OF_PROMPTS, *_OF_SERVERS, *_OF_REQUESTS, *_OF_NETWORKS, "begin"}


@dataclass(frozen=True, kw_only=True)
class Wishes:
    """None stands for what the user left to the default."""

    model: Any
    server: str | Sequence[str] | None
    field: str | None
    ask: Mapping[str, str] | None
    max_pixels: int | None
    retries: int
    concurrency: int
    alt_field: str | None
    seed: int
    format: str
    options: dict[str, Any]

    @property
    def is_own(self) -> bool:
        return not isinstance(self.model, str | os.PathLike | None)

    def some(self, names: set[str]) -> dict[str, Any]:
        return {name: value for name, value in self.options.items() if name in names}

    def check(self) -> None:
        given = self.options.keys()
        if unknown := given - MODEL_OPTIONS:
            raise ConfigError(f"caption has no option {', '.join(sorted(unknown))}")
        if self.server is not None:
            if not isinstance(self.model, str):
                raise ConfigError(
                    "with a server, model is the name under which it serves the model"
                )
            if others := given - _OF_PROMPTS - _OF_SERVERS - _OF_REQUESTS:
                raise ConfigError(f"{', '.join(sorted(others))} can be set only for a local model")
        elif self.is_own:
            if others := {*given, *(["ask"] if self.ask is not None else [])}:
                raise ConfigError(f"with your own captioner, set {', '.join(sorted(others))} on it")
            as_captioner(self.model)
        elif others := given - _OF_PROMPTS - _OF_NETWORKS - {"begin"}:
            raise ConfigError(f"{', '.join(sorted(others))} can be set only for a server")
        else:
            HuggingFaceCaptioner(**self.some(_OF_NETWORKS))
        if self.ask is not None:
            if self.field is not None or "prompt" in given:
                raise ConfigError("ask names each caption and its prompt, so omit field and prompt")
            if not isinstance(self.ask, Mapping) or not self.ask:
                raise ConfigError("ask must be a dict of one or more names and prompts")
        for name in self.ask or [self.field or "caption"]:
            is_name = isinstance(name, str) and name and not name.startswith("__")
            if not is_name or name.endswith((FLAGS, TRIES)):
                raise ConfigError(
                    f"{name!r} cannot name a caption: it must be text that neither starts with __ "
                    f"nor ends in {FLAGS} or {TRIES}"
                )


class CaptionRecipe(NamedTuple):
    fn: CaptionFunction
    max_pixels: int
    settings: dict[str, Any]


def recipe_for(
    wishes: Wishes, pipeline: Pipeline, stored: dict[str, Any] | None, overwrite: bool
) -> CaptionRecipe:
    """A folder of an earlier release goes on with its defaults, unless it is to be made again."""
    recipe = None
    if stored and not wishes.is_own:
        is_first = "split_images" in stored and "max_pixels" not in stored and not wishes.server
        has_our_prompt = stored.get("prompt") in (PROMPT, PROMPT_TO_BEGIN)
        if is_first or (has_our_prompt and "keep_alt_text" not in stored):
            recipe = _recipe(wishes, pipeline, stored, as_first_released=is_first, knows_junk=False)
        if recipe and overwrite and recorded(recipe.settings, wishes.format) != stored:
            recipe = None
    recipe = recipe or _recipe(wishes, pipeline, stored, as_first_released=False, knows_junk=True)
    if recipe.fn.prompts:
        recipe.fn.prompts.warn_of_mistakes()
    return recipe


def _recipe(
    wishes: Wishes,
    pipeline: Pipeline,
    stored: dict[str, Any] | None,
    as_first_released: bool,
    knows_junk: bool,
) -> CaptionRecipe:
    field, is_bounded = wishes.field or "caption", not (wishes.is_own or as_first_released)
    max_pixels = MAX_PIXELS * is_bounded if wishes.max_pixels is None else wishes.max_pixels
    prompts = None if wishes.is_own else _prompts(wishes, field, as_first_released, knows_junk)
    columns = Columns(tuple(wishes.ask or [field]), wishes.retries, "schema" in wishes.options)
    shared = columns, prompts, wishes.alt_field, pipeline._recipe.limits
    fn: CaptionFunction
    if wishes.server is not None:
        request = ChatRequest(wishes.model, **wishes.some(_OF_REQUESTS))
        servers = ServerPool(
            wishes.server,
            **wishes.some(_OF_SERVERS),
            concurrency=wishes.concurrency,
            limits=pipeline._recipe.limits,
        )
        fn = ServedCaptions(servers, request, *shared)
        settings = {**vars(request), "served": True}
    else:
        captioner = _network(wishes, stored, as_first_released) if prompts else wishes.model
        fn = LocalCaptions(captioner := as_captioner(captioner), *shared)
        settings = settings_of(captioner)
    # Only what is set, so that the settings of the first release's folders stay as they were.
    later = {"alt_field": wishes.alt_field, "max_pixels": max_pixels or None}
    if prompts:
        settings |= {"plain_prompt": prompts.plain_prompt}
        settings |= {"ask": prompts.ask} if wishes.ask else {"prompt": prompts.ask[field]}
        if knows_junk and _is_alt_ours(wishes):
            later |= {"keep_alt_text": not prompts.drops_junk}
        later |= {"system": prompts.system, "begin": prompts.begin or None}
        later |= {"alt_tokens": None if prompts.alt_tokens == ALT_TOKENS else prompts.alt_tokens}
    settings |= {name: value for name, value in later.items() if value is not None}
    settings |= {"max_pixels": max_pixels} if is_bounded else {}
    settings |= {} if wishes.ask else {"field": field}
    return CaptionRecipe(
        fn, max_pixels, settings | {"seed": wishes.seed} | description_of(pipeline)
    )


def _prompts(wishes: Wishes, field: str, as_first_released: bool, knows_junk: bool) -> Prompts:
    options = wishes.some(_OF_PROMPTS | {"begin"})
    drops_junk = not options.pop("keep_alt_text", False) and knows_junk and _is_alt_ours(wishes)
    default = PROMPT
    is_default = not (wishes.ask or as_first_released or {"prompt", "begin"} & options.keys())
    if is_default and wishes.server is None and wishes.model in (None, DEFAULT_MODEL):
        default, options["begin"] = PROMPT_TO_BEGIN, BEGIN
    prompt = options.pop("prompt", default)
    return Prompts(wishes.ask or {field: prompt}, **options, drops_junk=drops_junk)


def _is_alt_ours(wishes: Wishes) -> bool:
    """Whether only our own prompt takes the alt-text. A user's gets it unchanged."""
    texts = wishes.some({"system", "begin", "plain_prompt"}).values()
    return not (wishes.ask or "prompt" in wishes.options or any("{alt}" in str(t) for t in texts))


def _network(wishes: Wishes, stored: dict[str, Any] | None, as_first_released: bool) -> Any:
    model, options = os.fspath(wishes.model or DEFAULT_MODEL), wishes.some(_OF_NETWORKS)
    if not as_first_released or "revision" in options:
        options["revision"] = resolve_revision(model, options.get("revision"), stored)
    alt_tokens = wishes.options.get("alt_tokens", ALT_TOKENS)
    return HuggingFaceCaptioner(
        model, **options, alt_tokens=alt_tokens, as_first_released=as_first_released
    )

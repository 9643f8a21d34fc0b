"""From the options of `ss.caption` to its function, and to the settings that its folder records."""

import os
from typing import Any, NamedTuple

from ...core.limits import Limits
from ..bounded_image import MAX_PIXELS
from ..revisions import resolve_revision
from .function import CaptionFunction
from .local.captioner import as_captioner, settings_of
from .local.function import LocalCaptions
from .local.huggingface import DEFAULT_MODEL, HuggingFaceCaptioner
from .options import CaptionOptions, LocalOptions, PromptOptions, ServerOptions
from .prompts import ALT_TOKENS, BEGIN, PROMPT, PROMPT_TO_BEGIN, Prompts
from .retry import Columns
from .server.function import ServedCaptions

_OF_A_REQUEST = ("model", "max_new_tokens", "temperature", "top_p", "request", "schema")


class ModelSetup(NamedTuple):
    function: CaptionFunction
    max_pixels: int
    settings: dict[str, Any]


def release_of(stored: dict[str, Any] | None) -> int | None:
    """1 or 2 for a folder that has the defaults of 0.1.0 or 0.2.0."""
    if stored and "split_images" in stored and "max_pixels" not in stored:
        return 1
    has_our_prompt = stored and stored.get("prompt") in (PROMPT, PROMPT_TO_BEGIN)
    return 2 if stored and has_our_prompt and "keep_alt_text" not in stored else None


def set_up(
    options: CaptionOptions, limits: Limits, stored: dict[str, Any] | None, release: int | None
) -> ModelSetup:
    """With the defaults of that `release`, or else today's."""
    is_first = release == 1 and isinstance(options, LocalOptions)
    prompts = _prompts(options, is_first, release) if isinstance(options, PromptOptions) else None
    is_bounded = bool(prompts) and not is_first
    max_pixels = MAX_PIXELS * is_bounded if options.max_pixels is None else options.max_pixels
    is_structured = isinstance(options, ServerOptions) and options.schema is not None
    columns = Columns(options.captions, options.retry_flagged, is_structured)
    shared = columns, prompts, options.alt_field, limits
    function: CaptionFunction
    if isinstance(options, ServerOptions):
        function = ServedCaptions(options, *shared)
        settings = {name: getattr(options, name) for name in _OF_A_REQUEST} | {"served": True}
    else:
        is_own = not isinstance(options, LocalOptions)
        captioner = as_captioner(options.model if is_own else _network(options, stored, is_first))
        function, settings = LocalCaptions(captioner, *shared), settings_of(captioner)
    # Only what is set, so that the settings of the first release's folders stay as they were.
    later: dict[str, Any] = {"alt_field": options.alt_field, "max_pixels": max_pixels or None}
    later |= {"field": options.captions[0]}
    later |= {"frames": options.frames, "all_images": bool(options.all_images) or None}
    if prompts and isinstance(options, PromptOptions):
        settings |= {"plain_prompt": prompts.plain_prompt}
        if options.ask:
            later |= {"ask": prompts.ask, "field": None}
        else:
            later |= {"prompt": prompts.ask[options.captions[0]]}
        if release is None and _is_alt_ours(options):
            later |= {"keep_alt_text": not prompts.drops_junk}
        later |= {"system": prompts.system, "begin": prompts.begin or None}
        later |= {"alt_tokens": None if prompts.alt_tokens == ALT_TOKENS else prompts.alt_tokens}
    settings |= {name: value for name, value in later.items() if value is not None}
    return ModelSetup(
        function, max_pixels, settings | ({"max_pixels": max_pixels} if is_bounded else {})
    )


def _prompts(options: PromptOptions, is_first: bool, release: int | None) -> Prompts:
    prompt, begin = options.prompt, getattr(options, "begin", None)
    is_default_model = isinstance(options, LocalOptions) and options.model in (None, DEFAULT_MODEL)
    if is_default_model and not (options.ask or is_first) and prompt is None and begin is None:
        prompt, begin = PROMPT_TO_BEGIN, BEGIN
    return Prompts(
        options.ask or {options.captions[0]: PROMPT if prompt is None else prompt},
        options.plain_prompt,
        options.system,
        begin or "",
        options.alt_tokens,
        drops_junk=not options.keep_alt_text and release is None and _is_alt_ours(options),
    )


def _is_alt_ours(options: PromptOptions) -> bool:
    """Whether only our own prompt takes the alt-text. A user's gets it unchanged."""
    texts = options.system, options.plain_prompt, getattr(options, "begin", None)
    return not options.ask and options.prompt is None and not any("{alt}" in str(x) for x in texts)


def _network(options: Any, stored: dict[str, Any] | None, is_first: bool) -> HuggingFaceCaptioner:
    model, revision = os.fspath(options.model or DEFAULT_MODEL), options.revision
    if not is_first or revision is not None:
        revision = resolve_revision(model, revision, stored)
    return HuggingFaceCaptioner(
        **vars(options) | {"model": model, "revision": revision}, as_first_released=is_first
    )

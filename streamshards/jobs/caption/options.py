"""The options of `ss.caption`: a dataclass for each kind of model."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...core.errors import ConfigError, check_choice, check_int, check_names, check_positive
from ...sidecars.rows import FLAGS
from ..engine.options import Options
from .local.captioner import generation_options
from .prompts import ALT_TOKENS
from .retry import TRIES

DTYPES = ("auto", "float32", "bfloat16", "float16")
_SET_BY_THE_JOB = ("model", "messages", "stream", "n")


@dataclass(frozen=True, kw_only=True)
class CaptionOptions(Options):
    """Those of any model. None stands for a default that depends on the others."""

    model: Any = None
    field: str | None = None
    alt_field: str | None = None
    max_pixels: int | None = None
    frames: int | None = None
    all_images: bool = False
    retry_flagged: int = 0

    def __post_init__(self) -> None:
        check_int("retry_flagged", self.retry_flagged, 0)
        if self.max_pixels is not None:
            check_int("max_pixels", self.max_pixels, 0)
        if self.frames is not None:
            check_int("frames", self.frames)
        if self.field is not None:
            check_names("field", [self.field])
        for name in self.captions:
            is_name = isinstance(name, str) and name and not name.startswith("__")
            if not is_name or name.endswith((FLAGS, TRIES)):
                raise ConfigError(
                    f"{name!r} cannot name a caption: it must be text that neither starts with __ "
                    f"nor ends in {FLAGS} or {TRIES}"
                )

    @property
    def captions(self) -> tuple[str, ...]:
        """Their names in the output."""
        return (self.field or "caption",)


@dataclass(frozen=True, kw_only=True)
class OwnOptions(CaptionOptions):
    """For a user's own captioner."""

    batch_size: int = 8


@dataclass(frozen=True, kw_only=True)
class PromptOptions(CaptionOptions):
    ask: Mapping[str, str] | None = None
    prompt: str | None = None
    plain_prompt: str | None = None
    system: str | None = None
    alt_tokens: int = ALT_TOKENS
    keep_alt_text: bool = False

    def __post_init__(self) -> None:
        if self.ask is not None:
            if self.field is not None or self.prompt is not None:
                raise ConfigError("ask names each caption and its prompt, so omit field and prompt")
            if not isinstance(self.ask, Mapping) or not self.ask:
                raise ConfigError("ask must be a dict of one or more names and prompts")
        super().__post_init__()

    @property
    def captions(self) -> tuple[str, ...]:
        return tuple(self.ask) if self.ask else super().captions


@dataclass(frozen=True, kw_only=True)
class ServerOptions(PromptOptions):
    server: str | Sequence[str]
    concurrency: int = 64
    max_new_tokens: int = 512
    temperature: float = 0.0
    top_p: float = 1.0
    request: Mapping[str, Any] | None = None
    schema: Mapping[str, Any] | None = None
    api_key_env: str | None = None
    request_timeout: float = 600.0
    server_wait: float = 120.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.model, str):
            raise ConfigError("with a server, model is the name under which it serves the model")
        generation_options(self.max_new_tokens, self.temperature, self.top_p)
        for name in ("request_timeout", "server_wait"):
            check_positive(name, getattr(self, name))
        for name in ("request", "schema"):
            if not isinstance(getattr(self, name), Mapping | None):
                raise ConfigError(f"{name} must be a JSON object, not {getattr(self, name)!r}")
        if taken := [name for name in _SET_BY_THE_JOB if name in (self.request or ())]:
            raise ConfigError(f"request cannot set {', '.join(taken)}, which the job sets itself")


@dataclass(frozen=True, kw_only=True)
class LocalOptions(PromptOptions, OwnOptions):
    """For a model of transformers."""

    begin: str | None = None
    max_new_tokens: int = 96
    temperature: float = 0.0
    top_p: float = 1.0
    dtype: Any = "auto"
    split_images: bool = False
    device: str = "auto"
    device_map: str | Mapping[str, Any] | None = None
    revision: str | None = None
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "dtype", str(self.dtype).removeprefix("torch."))
        check_choice("dtype", self.dtype, *DTYPES)
        generation_options(self.max_new_tokens, self.temperature, self.top_p)
        if self.device_map is not None and self.device != "auto":
            raise ConfigError("give a device or a device_map, not both")


NAMES = list(dict.fromkeys([*ServerOptions.names(), *LocalOptions.names()]))


def caption_options(arguments: Mapping[str, Any]) -> CaptionOptions:
    """Of the kind that `server` and `model` ask for. Those of another kind are refused."""
    given = {name: value for name, value in arguments.items() if value is not None}
    if "server" not in given and "concurrency" in given:
        raise ConfigError("concurrency belongs to a server; a local model has a batch_size")
    if "server" in given and "batch_size" in given:
        raise ConfigError("a server makes its own batches; set concurrency in place of batch_size")
    kind: type[CaptionOptions]
    if "server" in given:
        kind, refusal = ServerOptions, "{} can be set only for a local model"
    elif isinstance(given.get("model"), str | os.PathLike | None):
        kind, refusal = LocalOptions, "{} can be set only for a server"
    else:
        kind, refusal = OwnOptions, "with your own captioner, set {} on it"
    if others := sorted(name for name in given if name not in kind.names()):
        raise ConfigError(refusal.format(", ".join(others)))
    return kind(**given)

"""What decides, beside its own text, which data a URL or a command gives."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import fsspec

from ...core.url_identity import url_identity
from ...core.urls import is_shard_name, scheme_of

_CHOOSE_A_SERVER = {
    "s3": ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "S3_ENDPOINT_URL", "AWS_PROFILE"),
    "gs": ("STORAGE_EMULATOR_HOST",),
    "hf": ("HF_ENDPOINT",),
    "az": ("AZURE_STORAGE_ACCOUNT_NAME",),
}
_ALIASES = {"s3a": "s3", "gcs": "gs", "abfs": "az"}
_SERVER_OPTION = re.compile("endpoint|host|port$|profile|account_name")
_VARIABLE = re.compile(r"\$\{?([A-Za-z_]\w*)")
_WORD = re.compile(r"""[^\s'";|&<>()=]+""")


def environment_of(url: str) -> list[str]:
    """Nothing for a URL that says it all. Credentials are left out, since they are renewed."""
    scheme = scheme_of(url)
    stores = re.findall(r"(\w+)://", url) if scheme == "pipe" else [scheme]
    names = [name for each in stores for name in _CHOOSE_A_SERVER.get(_ALIASES.get(each, each), ())]
    found = list(_server_options(fsspec.config.conf.get(scheme, {})))
    if scheme == "pipe":
        names += _VARIABLE.findall(url)
        if any(map(_is_relative, _WORD.findall(url.removeprefix("pipe:")))):
            found.append(os.getcwd())
    settings = (url_identity(f" {name}={os.environ[name]}") for name in names if name in os.environ)
    return found + [setting for setting in settings if not setting.endswith("=***")]


def _server_options(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in sorted(options.items()):
        if isinstance(value, Mapping):
            yield from _server_options(value)
        elif _SERVER_OPTION.search(name):
            yield f"{name}={value}"


def _is_relative(word: str) -> bool:
    if word.startswith(("/", "~")) or ":" in word:
        return False
    return is_shard_name(word) or os.path.lexists(word)

"""The Hugging Face Hub, which limits requests: a shard takes one, and the API is not asked."""

import os
from typing import Any
from urllib.parse import quote

import fsspec

from ...core.concurrency import CancelScope
from ...core.errors import BadData, describe
from .connection import Connection
from .http import connect_http
from .ranges import store_faults

_PUBLIC_HUB = "https://huggingface.co"


def is_on_hub(url: str) -> bool:
    endpoints = _PUBLIC_HUB, os.environ.get("HF_ENDPOINT") or _PUBLIC_HUB
    return url.lower().startswith(tuple(f"{each.lower().rstrip('/')}/" for each in endpoints))


def connect_hub(url: str, offset: int, timeout: float, scope: CancelScope) -> Connection:
    """For `hf://` and the Hub's own URLs. requests drops the token when sent to another host."""
    address, token = hub_request(url)
    yield from connect_http(address, offset, timeout, scope, token)


def hub_request(url: str) -> tuple[str, str | None]:
    """The address to download from, and the token to send there."""
    store = fsspec.filesystem("hf")
    if url.lower().startswith("hf://"):
        url = _download_url(url, store)
    return url, _token(store.token)


def _token(configured: str | bool | None) -> str | None:
    from huggingface_hub import constants, get_token

    if configured is True or (configured is None and not constants.HF_HUB_DISABLE_IMPLICIT_TOKEN):
        return get_token()
    return configured or None


def _download_url(url: str, store: Any) -> str:
    import huggingface_hub

    hf_hub_url, endpoint = huggingface_hub.hf_hub_url, store.endpoint
    if not hasattr(huggingface_hub, "parse_hf_uri"):
        # Older versions, as transformers 4 needs, ask the API once for each repository.
        with store_faults():
            file = store.resolve_path(url)
        where = {"repo_type": file.repo_type, "revision": file.revision, "endpoint": endpoint}
        return hf_hub_url(file.repo_id, file.path_in_repo, **where)
    try:
        place = huggingface_hub.parse_hf_uri(url)
    except ValueError as error:
        raise BadData(describe(error)) from None
    if place.is_bucket:
        return f"{endpoint}/buckets/{place.id}/resolve/{quote(place.path_in_repo)}"
    return hf_hub_url(
        place.id,
        place.path_in_repo,
        repo_type=place.type,
        revision=place.revision,
        endpoint=endpoint,
    )

"""HTTP and HTTPS, from any offset where the server allows it."""

import contextlib
import time
from collections.abc import Generator

import requests
import urllib3

from ...core.concurrency import CancelScope
from ...core.errors import BadData, describe
from .connection import BLOCK, Connection, Head, Interrupted, failure_of
from .http_answers import hang_up, head_of, request_headers
from .ranges import HttpRanges
from .read_ahead import PIECE, read_ahead

# One connection is given up for several once the reader has waited this long for it, and for
# most of its time.
_PATIENCE_SECONDS = 0.1


def connect_http(
    url: str, offset: int, timeout: float, scope: CancelScope, token: str | None = None
) -> Connection:
    headers = request_headers(token) | ({"Range": f"bytes={offset}-"} if offset else {})
    with contextlib.closing(HttpRanges(url, timeout, token)) as ranges:
        try:
            with requests.get(url, headers=headers, stream=True, timeout=timeout) as response:
                head = head_of(response, offset)
                ranges.learn(response, head)
                with scope.waking(lambda: hang_up(response)):
                    yield head
                    reached = yield from _while_it_keeps_up(response, head, ranges)
        except (ValueError, requests.TooManyRedirects) as error:
            raise BadData(describe(error)) from None
        except (OSError, urllib3.exceptions.HTTPError) as error:
            raise failure_of(error) from None
        if reached is not None and head.size:
            yield from read_ahead(ranges.fetch, reached, head.size, scope)


def _while_it_keeps_up(
    response: requests.Response, head: Head, ranges: HttpRanges
) -> Generator[bytes, None, int | None]:
    """Returns the offset from which several requests should go on, or None at the end."""
    offers_ranges = response.status_code == 206 or response.headers.get("Accept-Ranges") == "bytes"
    # Without a version, pieces of two different files could be joined unnoticed.
    last = (head.size or 0) - 2 * PIECE if offers_ranges and head.version else 0
    at, lag, before = head.start, 0.0, time.monotonic()
    while response.ok:
        asked = time.monotonic()
        if not (block := response.raw.read1(BLOCK, decode_content=False)):
            break
        waited, worked = (now := time.monotonic()) - asked, asked - before
        at, lag, before = at + len(block), max(0.0, lag + waited - worked), now
        yield block
        if lag > _PATIENCE_SECONDS and at < last:
            with contextlib.suppress(BadData, Interrupted):
                ranges.fetch(at, at + 1)
                return at
            last = 0  # it offers ranges and does not give them, or it allows only one connection
    is_only_a_part = response.status_code == 206 and head.start < at < (head.size or 0)
    return at if is_only_a_part and head.version else None

"""What the status and the headers of an HTTP answer say."""

import contextlib
import email.utils
import re
import time

import requests

from ...core.errors import BadData
from .connection import Head, Interrupted

# With the codes that Cloudflare and other gateways have for a fault of the server behind them.
_PASSING = (408, 425, 429, 500, 502, 503, 504, *range(520, 531), 598, 599)
_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-\d+|\*)/(\d+|\*)")
_QUOTA_PARAMETER = re.compile(r";\s*([rt])\s*=\s*(\d{1,9})")


def request_headers(token: str | None) -> dict[str, str]:
    return {"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {token}"} if token else {})


def hang_up(response: requests.Response) -> None:
    """Wakes the thread that is reading its body."""
    with contextlib.suppress(ValueError, RuntimeError, OSError):
        response.raw.shutdown()


def head_of(response: requests.Response, offset: int) -> Head:
    headers, status = response.headers, response.status_code
    version = headers.get("ETag") or headers.get("Last-Modified")
    span = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", ""))
    size = int(span[2]) if span and span[2] != "*" else None
    if status == 206 and span and span[1]:
        return Head(int(span[1]), size, version)
    if status == 416 and offset:
        return Head(offset, size)
    if status == 200:
        length = headers.get("Content-Length", "")
        size = int(length) if length.isdigit() else None
        return Head(0, size, version, size is not None or response.raw.chunked)
    reason = f"the server answered {status} {response.reason}"
    if explanation := headers.get("X-Error-Message"):  # the Hub's, as for a gated dataset
        reason += f": {explanation[:300]}"
    if status in _PASSING:
        asked = seconds_to_wait(headers.get("Retry-After", ""))
        raise Interrupted(reason, max(asked, _until_renewed(headers.get("RateLimit", ""))))
    raise BadData(reason)


def _until_renewed(rate_limit: str) -> float:
    """In `"resolvers";r=0;t=55` no request remains for 55 seconds, which may be rounded down."""
    quotas = (dict(_QUOTA_PARAMETER.findall(each)) for each in rate_limit.split(","))
    return max((int(each.get("t", 0)) + 1 for each in quotas if each.get("r") == "0"), default=0)


def seconds_to_wait(retry_after: str) -> float:
    with contextlib.suppress(ValueError):
        return float(retry_after)
    with contextlib.suppress(ValueError):
        return email.utils.parsedate_to_datetime(retry_after).timestamp() - time.time()
    return 0.0

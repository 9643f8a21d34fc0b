"""Keeps secrets and control characters out of what is shown or stored."""

import re

_VALUE = r"""(?P<secret>'[^'\n]*'|"[^"\n]*"|[^\s'"]+)"""
_CREDENTIALS = [
    re.compile(pattern)
    for pattern in (
        r"""://(?P<secret>[^/\s'"]+)@""",
        r"""(?i)(?:authorization|cookie|-token|-key|apikey|-secret): *(?P<secret>[^'"\n]+)""",
        r"""(?i)\bbearer +(?P<secret>[^\s'"]+)""",
        r"(?i) (?:-u|--[\w-]*(?:user|pass|password|token|secret|key|bearer|cookie))[ =]+" + _VALUE,
        r"sshpass +-p *" + _VALUE,
        r"(?:(?:TOKEN|SECRET|PASS|_KEY|APIKEY|CREDENTIAL)[A-Z_]*|[ :](?:token|password))=" + _VALUE,
        r"\b(?P<secret>hf_[A-Za-z0-9]{20,})",
    )
]
_QUERY = [
    re.compile(r"""[?&][\w.%-]+=(?P<secret>[^&\s'"]+)"""),
    re.compile(r"""https?://[^\s?]+\?(?P<secret>[^&\s'"=]+)(?=[\s'"]|$)"""),
]
_SIGNATURE = re.compile(
    r"(?i)[?&](?:x-amz-[\w-]+|x-goog-[\w-]+|[\w-]*(?:token|sig|signature|api_?key|keyid|secret"
    r"""|password)|expires|policy|key-pair-id|s[etpvr]|sk\w+)=(?P<secret>[^&\s'"]+)"""
)
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def _hide(match: re.Match[str]) -> str:
    start, end = match.span("secret")
    return f"{match.string[match.start() : start]}***{match.string[end : match.end()]}"


def mask(text: str, source: str = "") -> str:
    """Hides credentials and query values, and any secret of `source` that `text` echoes."""
    for pattern in (*_CREDENTIALS, *_QUERY):
        for match in pattern.finditer(source):
            for word in re.split(r"""[\s:'"]+""", match["secret"]):
                if len(word) >= 6:
                    text = text.replace(word, "***")
    for pattern in (*_CREDENTIALS, *_QUERY):
        text = pattern.sub(_hide, text)
    return text


def without_credentials(urls: str) -> str:
    """What stays the same when URLs are signed anew. For digests, never for display."""
    if "@" in urls or " " in urls:
        for pattern in _CREDENTIALS:
            urls = pattern.sub(_hide, urls)
    return _SIGNATURE.sub(_hide, urls) if "?" in urls else urls


def shortened(text: str, most: int) -> str:
    """Without its middle, if it is longer. A message's cause and its remedy are at its ends."""
    return text if len(text) <= most else f"{text[: most // 2]} ... {text[-most // 2 :]}"


def printable(text: str) -> str:
    """Spells out the characters that a terminal would act on."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)

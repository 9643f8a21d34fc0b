"""What tells one address of data from another. For digests, never for display."""

import re

_VALUE = r"""(?P<secret>'[^'\n]*'|"[^"\n]*"|[^\s'"]+)"""
_SECRET = r"(?:pass|password|token|secret|bearer|cookie|(?:api|access|secret|account)[-_]?key)"
# Masking hides whatever may be a secret. Here only what surely is one is left out, since anything
# else may be all that tells two sources apart, as in `--key train/0.tar`.
_RENEWED = [
    re.compile(pattern)
    for pattern in (
        r"""://[^/\s'":@]*:(?P<secret>[^/\s'"]+)@""",
        r"""\s(?:-u|--user)[ =]+['"]?[^/\s'":]*:(?!//)(?P<secret>[^\s'"]+)""",
        r"""https?://(?P<secret>[^/\s'":@]+)@""",
        rf"""(?i)(?:authorization|{_SECRET}): *(?P<secret>[^'"\n]+)""",
        r"""(?i)\bbearer +(?P<secret>[^\s'"]+)""",
        rf"(?i) --[\w-]*{_SECRET}[ =]+" + _VALUE,
        r"sshpass +-p *" + _VALUE,
        r"(?:TOKEN|SECRET|PASS|(?:API|ACCESS|ACCOUNT)_?KEY|CREDENTIAL)[A-Z_]*=" + _VALUE,
        r"[ :](?:token|password)=" + _VALUE,
        r"\b(?P<secret>hf_[A-Za-z0-9]{20,})",
        r"(?i)[?&](?:x-amz-[\w-]+|x-goog-[\w-]+|[\w-]*(?:token|signature|api_?key|keyid|secret"
        r"""|password)|sig|expires|policy|key-pair-id)=(?P<secret>[^&\s'"]+)""",
    )
]
# These short names are part of a signature only in an Azure URL, which also has `sig`.
_AZURE = re.compile(r"""[?&](?:s[etpvr]|spr|sk(?:oid|tid|t|e|s|v))=(?P<secret>[^&\s'"]+)""")


def url_identity(url: str) -> str:
    """The URL or command less its credentials: the same when it is signed anew."""
    if " " not in url and "@" not in url and "?" not in url:
        return url
    for pattern in [*_RENEWED, _AZURE] if re.search("[?&]sig=", url) else _RENEWED:
        url = pattern.sub(_without_secret, url)
    return url


def _without_secret(match: re.Match[str]) -> str:
    start, end = match.span("secret")
    return f"{match.string[match.start() : start]}***{match.string[end : match.end()]}"

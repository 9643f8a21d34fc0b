"""Ceilings that turn absurd input into a quick refusal."""

from dataclasses import asdict, dataclass

from .errors import check_int


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Pass to a source to change a ceiling: `ss.shards(spec, limits=ss.Limits(pixels=10**9))`."""

    member_bytes: int = 2 << 30
    header_bytes: int = 1 << 20
    decompressed_bytes: int = 256 << 30
    pixels: int = 1 << 28
    json_depth: int = 200
    shards: int = 10_000_000
    waiting_bytes: int = 32 << 20
    sample_bytes: int = 512 << 20
    text_bytes: int = 64 << 20
    side_pixels: int = 1 << 22
    audio_seconds: int = 7200

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            check_int(name, value)

    def refusal(self, name: str, what: str) -> str:
        return f"{what}, over the limit of {getattr(self, name):,}; raise ss.Limits({name}=...)"


DEFAULT_LIMITS = Limits()

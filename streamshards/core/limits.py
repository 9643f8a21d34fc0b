"""Ceilings that turn absurd input into a quick refusal."""

from dataclasses import asdict, dataclass

from .errors import check_int


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Ceilings that turn absurd input into a bad sample or a broken shard, before it fills memory.

    Args:
        member_bytes: A member, a Parquet cell, a JSON manifest or its line, an unpacked `.npz`, and
            any other file that is read whole, such as a side file.
        header_bytes: A PAX, long-name or sparse header.
        decompressed_bytes: A compressed shard or manifest.
        pixels: A picture or a frame.
        json_depth: Nesting in JSON, also in a server's reply.
        shards: A brace range, which is counted before it is made.
        waiting_bytes: Members of an unsorted shard that wait in memory. More go to a temporary
            file.
        sample_bytes: A sample's members or a row's cells, less the largest.
        text_bytes: An unpacked `.txt.gz` or `.json.gz`, a line of a CSV or of ids, a prompt or
            schema file, and a server's reply.
        side_pixels: A picture's width or height.
        audio_seconds: The sound that is decoded of one sample.

    Examples:
        >>> small = ss.shards("data/", limits=ss.Limits(pixels=100)).decode_image()
        >>> list(small)
        Traceback (most recent call last):
        streamshards.core.errors.SampleError: ...raise ss.Limits(pixels=...)...
    """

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

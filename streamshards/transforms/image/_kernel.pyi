from typing import Any

INSTRUCTIONS: str

def decode(
    payloads: tuple[bytes, ...], plans: bytes, out: Any, is_plain: bool = ..., /
) -> bytes: ...

from typing import Any

INSTRUCTIONS: str

def decode(
    payloads: tuple[bytes, ...], plans: bytes, out: Any, is_plain: bool = ..., places: Any = ..., /
) -> bytes: ...
def draw(
    height: int, width: int, turn: tuple[bool, bool, bool], framings: bytes, seed: int, /
) -> tuple[bytes, float, int]: ...
def retouch(pixels: Any, height: int, width: int, looks: Any, is_plain: bool = ..., /) -> None: ...

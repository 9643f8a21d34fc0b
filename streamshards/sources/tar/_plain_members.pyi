from .plain_members import Member

def plain_members(
    buffer: bytes, at: int, base: int, largest: int
) -> tuple[list[Member], int, int]: ...

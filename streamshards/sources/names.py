"""Member names: their key and field, and the fields that stages look for."""

import re
from typing import NamedTuple

from ..errors import check_choice

IMAGE_FIELDS = ("jpg", "jpeg", "jpe", "jfif", "png", "webp", "gif", "avif", "bmp", "tif", "tiff")
TEXT_FIELDS = ("json", "txt")
VIDEO_FIELDS = ("mp4", "m4v", "mov", "mkv", "webm", "avi")
ARRAY_FIELDS = ("npy", "npz", "safetensors", "pt", "pth")

_USUAL_FIELDS = frozenset((*IMAGE_FIELDS, *TEXT_FIELDS, *VIDEO_FIELDS, *ARRAY_FIELDS, "cls"))
_LITTER_FIELDS = ("db", "ini", "identifier")
_LITTER_FILE = re.compile(r"(?i)(?:eh)?thumbs\.db$|desktop\.ini$|.*[:\uf03a]zone\.identifier$")
_LITTER_FOLDER = re.compile(
    r"(?:^|[/\\])(?:__MACOSX|\.AppleDouble|\.Trash[^/\\]*|\.Spotlight-V100|\.fseventsd|\.git|@eaDir"
    r"|\.ipynb_checkpoints|\$RECYCLE\.BIN|System Volume Information|PaxHeaders?(?:\.\d+)?)[/\\]"
)


class Need(NamedTuple):
    """A sample is complete only with one of these fields."""

    fields: tuple[str, ...]
    by_hand: bool = False

    @property
    def usual(self) -> bool:
        """Whether it is a stage's default, and no name that the user gave."""
        return self.fields in (IMAGE_FIELDS, TEXT_FIELDS, VIDEO_FIELDS, ARRAY_FIELDS)

    def is_met_by(self, field: str) -> bool:
        return field in self.fields or (not self.by_hand and kind_of(field) in self.fields)


def kind_of(field: str) -> str:
    """`png` for `seg.png`."""
    return field.rpartition(".")[2]


def is_last_dot(split: str) -> bool:
    check_choice("split", split, "first-dot", "last-dot")
    return split == "last-dot"


def split_name(name: str, last_dot: bool) -> tuple[str, str] | None:
    """The key and the field, or None for what is no part of any sample."""
    key, _, field = name.removeprefix("./").partition(".")
    if field in _USUAL_FIELDS and key and "/" not in key and "\\" not in key:
        return key, field
    while name[:2] in ("./", ".\\"):
        name = name[2:]
    start = 0
    if "/" in name or "\\" in name:
        if _LITTER_FOLDER.search(name):
            return None
        start = max(name.rfind("/"), name.rfind("\\")) + 1
    dot = name.find(".", start)
    if dot <= start:
        return None
    if last_dot:
        dot = name.rfind(".")
    field = name[dot + 1 :].lower()
    if not field or (field.endswith(_LITTER_FIELDS) and _LITTER_FILE.match(name, start)):
        return None
    return name[:dot], field

"""Member names: their key and field, and the fields that stages look for."""

import re

from ...core.errors import check_choice
from ...core.members import ARRAY_FIELDS, IMAGE_FIELDS, TEXT_FIELDS, VIDEO_FIELDS

# All samples share these strings, which makes each later look-up of a field quicker.
_USUAL_FIELDS = {x: x for x in (*IMAGE_FIELDS, *TEXT_FIELDS, *VIDEO_FIELDS, *ARRAY_FIELDS, "cls")}
_LITTER_FIELDS = ("db", "ini", "identifier")
_LITTER_FILE = re.compile(r"(?i)(?:eh)?thumbs\.db$|desktop\.ini$|.*[:\uf03a]zone\.identifier$")
_METADATA = re.compile(r"__[^/]*__(?:$|/)")  # as webdataset has it: a leading ./ lifts the rule
_LITTER_FOLDER = re.compile(
    r"(?:^|[/\\])(?:__MACOSX|\.AppleDouble|\.Trash[^/\\]*|\.Spotlight-V100|\.fseventsd|\.git|@eaDir"
    r"|\.ipynb_checkpoints|\$RECYCLE\.BIN|System Volume Information|PaxHeaders?(?:\.\d+)?)[/\\]"
)


def is_last_dot(split: str) -> bool:
    check_choice("split", split, "first-dot", "last-dot")
    return split == "last-dot"


def split_name(name: str, last_dot: bool) -> tuple[str, str] | None:
    """The key and the field, or None for what is no part of any sample."""
    key, _, field = name.removeprefix("./").partition(".")
    if (usual := _USUAL_FIELDS.get(field)) and key and "/" not in key and "\\" not in key:
        return key, usual
    if name[:2] == "__" and _METADATA.match(name):
        return None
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

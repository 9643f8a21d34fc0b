"""What an export makes of one sample: its members, its picture and its row of text."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from PIL import Image

from ...core.errors import BadData
from ...core.limits import Limits
from ...core.masking import mask
from ...core.members import (
    ARRAY_FIELDS,
    IMAGE_FIELDS,
    NUMBER_FIELDS,
    SOUND_FIELDS,
    fields_of,
    image_fields,
    kind_of,
    only_picture,
    with_lists_spread,
)
from ...io.listing import natural_order
from ...io.text import parse_json
from ...sidecars.rows import FLAGS
from ...transforms.chat.conversations import conversation_in
from ...transforms.containers import is_array
from ...transforms.encoding import encoded
from ...transforms.image.finding import image_field
from ...transforms.image.formats import format_of
from ...transforms.media import audio_fields, extension_of, video_fields
from ...transforms.records import Values
from ...transforms.text.alt_text import AltText, as_text

_EXTENSIONS = {"JPEG": "jpg", "JPEG XL": "jxl"}


class Contents(NamedTuple):
    """`text` names the field that is the sample's caption, and `fields` a table's columns."""

    text: str | None
    fields: tuple[str, ...]
    limits: Limits

    def caption(self, sample: Mapping[str, Any]) -> str:
        if self.text is None:
            chosen = next((sample[x] for x in ("text", "caption") if sample.get(x)), None)
            text = chosen or AltText(limits=self.limits).text_of(dict(sample))
            if text is None and (conversation := conversation_in(sample, None, self.limits)):
                return conversation.text
            return as_text(text)
        values = Values(sample, self.limits)
        if (value := values.get(self.text)) is None:
            raise BadData(f"the sample has no text in {self.text!r}; {values.described()}")
        return as_text(value)

    def members(self, sample: Mapping[str, Any]) -> dict[str, bytes]:
        """Bytes stay as they are. Fields that have no extension go into the JSON member."""
        members, added = {}, {}
        for field, value in _spread(sample).items():
            if extension := _extension(field, value):
                members[extension] = encoded(extension, value)
            elif not field.startswith("__"):
                added[field] = value
        pictures = fields_of(members, IMAGE_FIELDS)
        if not fields_of(sample, IMAGE_FIELDS) and pictures != sorted(pictures, key=natural_order):
            added.setdefault("images", pictures)  # columns have an order, and members do not
        if self.text or isinstance(added.get("text"), str):
            members["txt"] = self.caption(sample).encode()
        if added:
            record = parse_json(members["json"], self.limits) if "json" in members else {}
            record = record if isinstance(record, dict) else {"json": record}
            members["json"] = as_json(record | added).encode(errors="backslashreplace")
        return members

    def picture(self, sample: Mapping[str, Any]) -> tuple[str, bytes]:
        """Its extension and its bytes. A video or a sound takes its place."""
        files = [*video_fields(sample), *audio_fields(sample)]
        files = [field for field in files if isinstance(sample[field], bytes)]
        if len(found := image_fields(sample) or files) > 1:
            raise BadData(f"it has the files {found}; keep() one of them, or export to tars")
        field = files[0] if files and found == files else image_field(dict(sample), None)
        value = only_picture(sample[field])
        if not (name := _extension(field, value)):
            raise BadData(f"its {field!r} is a {type(value).__name__}, and not one picture")
        is_unnamed = field in files and kind_of(name) not in SOUND_FIELDS
        return (is_unnamed and extension_of(value)) or kind_of(name), encoded(name, value)

    def row(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        row = self._whole_row(sample)
        if lacking := [x for x in self.fields if x not in row and not x.endswith(FLAGS)]:
            if lacking[0] in sample:
                raise BadData(f"{lacking[0]!r} holds bytes or an array, which only tars take")
            raise BadData(f"the sample has no field {lacking[0]!r}, only {list(row)}")
        names = "__key__", *(["text"] if self.text else []), *self.fields
        return {name: row.get(name) for name in names} if self.fields else row

    def _whole_row(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        """The keys of its JSON, and each field that is no picture, array or other bytes."""
        row = {"__key__": sample["__key__"], "__url__": mask(sample["__url__"])}
        record = sample.get("json")
        record = parse_json(record, self.limits) if isinstance(record, bytes) else record
        row |= {x: record[x] for x in record if x not in row} if isinstance(record, dict) else {}
        for field, value in _spread(sample).items():
            if isinstance(value, bytes):
                row |= {field: as_text(value)} if kind_of(field) in ("txt", "cls") else {}
            elif field != "json" and field[:2] != "__" and not _is_bulky(value):
                row[field] = value
        return row | ({"text": self.caption(sample)} if self.text else {})


def as_json(value: Any) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, bytes):
            raise BadData(
                "bytes inside a list or a dict cannot be exported; keep() leaves them out"
            )
        return value.tolist() if hasattr(value, "tolist") else str(value)

    return json.dumps(value, ensure_ascii=False, default=plain)


def _spread(sample: Mapping[str, Any]) -> dict[str, Any]:
    """With a field for each file or decoded picture of a list."""
    return with_lists_spread(sample, lambda each: isinstance(each, bytes) or _is_picture(each))


def _extension(field: str, value: Any) -> str | None:
    """The member that a field becomes, if it becomes one."""
    kind = kind_of(field.lower().removesuffix(".gz"))
    if field.startswith("__") or value is None:
        return None
    if kind in (*IMAGE_FIELDS, *ARRAY_FIELDS, "txt", "json", NUMBER_FIELDS[0]):
        return field
    if isinstance(value, bytes):
        if kind in SOUND_FIELDS or not (found := format_of(value)):
            return field
        kind = _EXTENSIONS.get(found, found.lower())
    elif isinstance(value, Image.Image) or _is_picture(value):
        kind = "png"
    elif _is_bulky(value):
        kind = "npy"
    else:
        return None
    return kind if field == "image" else f"{field}.{kind}"


def _is_picture(value: Any) -> bool:
    return torch.is_tensor(value) and value.dtype == torch.uint8 and value.shape[:-2] == (3,)


def _is_bulky(value: Any) -> bool:
    if isinstance(value, list) and value:
        return False
    return isinstance(value, Image.Image) or (is_array(value) and value.ndim > 0)

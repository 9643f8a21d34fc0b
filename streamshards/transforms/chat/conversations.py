"""Reads a sample's conversation, in the layout of OpenAI, LLaVA, ShareGPT or FineVision."""

import contextlib
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ...core.errors import BadData
from ...core.limits import Limits
from ...core.members import CONVERSATION_FIELDS, find_field
from ...io.text import mend_surrogates, parse_json
from ..records import Values

PICTURE = None  # stands for one among the parts of a turn
_PLACEHOLDER = "<image>"
_SPEAKERS = {
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bing", "bard", "model", "function_call"),
    "system": ("system", "developer"),
    "tool": ("tool", "function", "observation", "function_response", "ipython"),
}
_ROLES = {name: role for role, names in _SPEAKERS.items() for name in names}
_TEXT_PARTS = ("text", "input_text", "output_text")
_PICTURE_PARTS = ("image", "image_url", "input_image")
_PICTURE_NAMES = ("image", "image_url", "path", "url")
_OTHER_PARTS = ("video", "video_url", "audio", "audio_url", "input_audio")
_FOR_THE_TEMPLATE = ("name", "tool_calls", "tool_call_id", "reasoning_content")


class OtherMedia(str):
    """Stands for a video or a sound among the parts of a turn."""


class Turn(NamedTuple):
    """`extras` are the message's other keys that a template may use.

    `picture_names` are the paths or URLs of those pictures whose parts have one.
    """

    role: str
    parts: list[str | None]
    extras: Mapping[str, Any] = {}
    picture_names: tuple[str, ...] = ()
    has_weight: bool = True

    @property
    def words(self) -> str:
        return "".join(filter(None, self.parts))

    @property
    def text(self) -> str:
        """With a placeholder for each picture."""
        return "".join(_PLACEHOLDER if part is PICTURE else part for part in self.parts)


class Conversation(NamedTuple):
    turns: list[Turn]
    tools: list[Any] | None = None

    @property
    def text(self) -> str:
        return "\n".join(f"{turn.role}: {turn.text}" for turn in self.turns)

    def with_pictures(self, count: int) -> "Conversation":
        """With a place for each picture. If none has one, they open the first user turn."""
        parts = [part for turn in self.turns for part in turn.parts]
        if other := next((part for part in parts if isinstance(part, OtherMedia)), None):
            raise BadData(f"a turn can hold text and pictures, but not {other}")
        if (places := parts.count(PICTURE)) == count:
            return self
        first = next((turn for turn in self.turns if turn.role == "user"), None)
        if places or first is None:
            raise BadData(
                f"the pictures and their placeholders differ in number: {count} and {places}"
            )
        opened = first._replace(parts=[*[PICTURE] * count, *first.parts])
        return self._replace(turns=[opened if turn is first else turn for turn in self.turns])


def conversation_in(
    sample: Mapping[str, Any], field: str | None, limits: Limits
) -> Conversation | None:
    """None if the sample has none. One that cannot be understood is BadData."""
    values = Values(sample, limits)
    for name in [field] if field else [*CONVERSATION_FIELDS, "json"]:
        entries = values.get(name)
        entries = _entries(sample.get(f"{name}.json") if entries is None else entries, limits)
        if field and isinstance(entries, Mapping):  # the field is a whole record
            return conversation_in(entries, None, limits)
        # Other data has these names too, as for a list of alt-texts.
        may_be_other = not field and name in ("texts", "json")
        if entries and not (may_be_other and not _starts_with_a_turn(entries)):
            return _conversation(name, entries, values, limits)
    return None


def _conversation(name: str, entries: Any, values: Values, limits: Limits) -> Conversation:
    if not isinstance(entries, list):
        raise BadData(f"{name!r} must be a list of turns, not {reprlib.repr(entries)}")
    turns = [turn for entry in entries for turn in _turns_of(entry)]
    system, tools = values.get("system"), _entries(values.get("tools"), limits)
    if system and isinstance(system, str) and turns[0].role != "system":  # as ShareGPT has it
        turns.insert(0, _turn("system", system))
    return Conversation(turns, tools if tools and isinstance(tools, list) else None)


def _entries(value: Any, limits: Limits) -> Any:
    """Tables hold a list as JSON, or with a list for each key of its entries."""
    if isinstance(value, bytes):
        value = parse_json(value, limits)
    elif isinstance(value, str):
        with contextlib.suppress(BadData):
            value = parse_json(mend_surrogates(value).encode(), limits)
    if _is_turn(value) and all(isinstance(column, list) for column in value.values()):
        if len(set(map(len, value.values()))) > 1:
            raise BadData(f"the conversation's lists {list(value)} differ in length")
        return [dict(zip(value, row)) for row in zip(*value.values())]
    return value


def _starts_with_a_turn(entries: Any) -> bool:
    return isinstance(entries, list) and _is_turn(entries[0])


def _is_turn(entry: Any) -> bool:
    return isinstance(entry, Mapping) and any(
        find_field(entry, key) for key in ("role", "from", "assistant")
    )


def _turns_of(entry: Any) -> Iterator[Turn]:
    if isinstance(entry, Mapping):
        # Parquet gives every entry all keys, with None where it had none.
        entry = {str(key).lower(): value for key, value in entry.items() if value is not None}
        extras = {key: entry[key] for key in _FOR_THE_TEMPLATE if entry.get(key)}
        speaker, content = (
            next((entry[key] for key in keys if key in entry), None)
            for keys in (("role", "from"), ("content", "value"))
        )
        if speaker is not None and (content is not None or "tool_calls" in extras):
            turn = _turn(speaker, "" if content is None else content)
            yield turn._replace(extras=extras, has_weight=entry.get("weight") != 0)
            return
        if "user" in entry and "assistant" in entry:
            roles = ["system"] * bool(entry.get("system")) + ["user", "assistant"]
            yield from (_turn(role, entry[role]) for role in roles)
            return
    raise BadData(
        "a turn must have role and content, from and value, or user and assistant, and this one "
        f"is {reprlib.repr(entry)}"
    )


def _turn(speaker: Any, content: Any) -> Turn:
    if (role := _ROLES.get(str(speaker).strip().lower())) is None:
        raise BadData(f"the role {reprlib.repr(speaker)} is none of {', '.join(_ROLES)}")
    if type(content) in (int, float):  # as the answer to "how many?"
        content = str(content)
    if isinstance(content, str):
        pieces = mend_surrogates(content).split(_PLACEHOLDER)
        parts = [part for piece in pieces for part in (PICTURE, piece)][1:]
        names = []
    else:
        given = content if isinstance(content, list) else [content]
        parts = list(map(_part, given))
        names = [_name_in(each) for each, part in zip(given, parts) if part is PICTURE]
    return Turn(role, [x for x in parts if x != ""], picture_names=tuple(filter(None, names)))


def _name_in(part: Any) -> str | None:
    if isinstance(part, Mapping):
        return _name_in(next(filter(None, map(part.get, _PICTURE_NAMES)), None))
    return part if isinstance(part, str) else None


def _part(part: Any) -> str | None:
    if isinstance(part, Mapping):
        kind = part.get("type") or next((key for key in part if part[key] is not None), None)
        if kind in _PICTURE_PARTS:
            return PICTURE
        if kind in _OTHER_PARTS:
            return OtherMedia(f"<{kind}>")
        if kind in _TEXT_PARTS and isinstance(part.get("text"), str):
            part = part["text"]
    if not isinstance(part, str):
        raise BadData(f"a turn can hold text and pictures, but not {reprlib.repr(part)}")
    return mend_surrogates(part)

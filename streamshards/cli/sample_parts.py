"""What a sample holds besides one picture and one text, for the commands that take any sample."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..contracts.item import Chunk, Item
from ..contracts.transform import StageContext, Transform
from ..core.errors import BadData
from ..core.limits import DEFAULT_LIMITS
from ..core.members import IMAGE_FIELDS, SOUND_FIELDS, Need
from ..transforms.chat.conversations import Conversation, conversation_in
from ..transforms.image.finding import listed, picture_fields
from ..transforms.media import audio_fields, video_fields
from ..transforms.text.alt_text import AltText

PARTS = "__parts__"


class Parts(NamedTuple):
    videos: list[Any]
    sounds: list[Any]
    conversation: Conversation | None


def parts_of(sample: Mapping[str, Any], reads_text: bool = True) -> Parts:
    """All are empty for a picture with a text. It raises for a conversation that is malformed."""
    try:
        conversation = conversation_in(sample, None, DEFAULT_LIMITS)
    except BadData:
        # Beside an alt-text, a key such as "messages" may mean anything.
        if reads_text and AltText().text_of(dict(sample)) is None:
            raise
        conversation = None
    videos, sounds = (
        [each for field in find(sample) for each in _files(sample[field])]
        for find in (video_fields, audio_fields)
    )
    return Parts(videos, sounds, conversation)


def _files(cell: Any) -> list[Any]:
    """A column `video` may also hold only a name."""
    return [each for each in listed(cell) if isinstance(each, bytes | dict)]


@dataclass(frozen=True, repr=False)
class ByKind(Transform):
    """Runs the stages `of_pairs` on a picture with a text, and `of_others` on any other sample.

    Those find its `Parts` in PARTS, and its videos and sounds nowhere else.
    """

    name = "decode"
    of_pairs: tuple[Transform, ...]
    of_others: tuple[Transform, ...]
    reads_text: bool = True
    takes_several: bool = False  # pictures, which then make a sample one of the others

    def needs(self) -> tuple[Need, ...]:
        """A tar's sample waits for these, so a video or a sound stands in for the picture."""
        either = Need((*IMAGE_FIELDS, *SOUND_FIELDS))
        needs = (need for stage in self.of_pairs for need in stage.needs())
        return tuple(either if need.fields == IMAGE_FIELDS else need for need in needs)

    def apply(self, value: Any, item: Item, context: StageContext) -> Any:
        parts = parts_of(value, self.reads_text)
        fields = (*video_fields(value), *audio_fields(value)) if any(parts) else ()
        media = {name for name in fields if _files(value[name])}
        return {name: value[name] for name in value if name not in media} | {PARTS: parts}

    def run(self, items: Chunk, context: StageContext) -> None:
        self.run_each(items, context)
        others = {item for item in items if item.value and self._is_other(item.value)}
        for stages, is_other in ((self.of_pairs, False), (self.of_others, True)):
            for stage in stages:
                some = [item for item in items if item.value and (item in others) == is_other]
                stage.run(some, context._replace(wants_rows=False))

    def _is_other(self, sample: dict[str, Any]) -> bool:
        return any(sample[PARTS]) or (self.takes_several and len(picture_fields(sample)) > 1)

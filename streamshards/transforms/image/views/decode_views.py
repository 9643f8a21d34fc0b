"""The `decode_views` stage."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from ....contracts.item import Chunk, Item
from ....contracts.transform import StageContext
from ....core.errors import ConfigError, check_names
from ....core.seeds import stable_hash
from ...batching.blocks import rows_of
from .. import jpeg, native, pillow, resize
from ..budget import room_for
from ..decode import DecodeImage, as_bytes
from ..geometry import Orientation, as_pair
from ..resize import Pixels
from .retouching import retouch
from .view import LookDrawer, View, framing_of

NamedViews: TypeAlias = tuple[tuple[str, View | tuple[View, ...]], ...]


def check_views(views: Any) -> NamedViews:
    if not isinstance(views, Mapping) or not views:
        raise ConfigError(f'views must be a dict such as {{"image": ss.View(224)}}, not {views!r}')
    for name, given in zip(check_names("views", list(views)), views.values()):
        each = _each_of(given)
        if not each or not all(isinstance(view, View) for view in each):
            raise ConfigError(
                f"views[{name!r}] must be an ss.View or a list of them, not {given!r}"
            )
        if len({as_pair(view.size) for view in each}) > 1:
            raise ConfigError(f"the views of {name!r} are stacked, so they must have one size")
    return tuple((name, x if isinstance(x, View) else tuple(x)) for name, x in views.items())


def _each_of(given: Any) -> Sequence[Any]:
    return given if isinstance(given, list | tuple) else [given]


class _Picture(NamedTuple):
    item: Item
    data: bytes
    header: jpeg.Header | None
    seed: int


class _Plan:
    """What is worked out once. A view's salt is from its name, so that no other view moves it."""

    def __init__(self, named: NamedViews) -> None:
        self.groups = [_each_of(given) for _, given in named]
        views = list(itertools.chain(*self.groups))
        self.salts = [stable_hash(name, n) for name, x in named for n in range(len(_each_of(x)))]
        self.framings = list(map(framing_of, views))
        self.packed = b"".join(map(native.packed_framing, self.framings, self.salts))
        self.looks = LookDrawer(views, self.salts)
        self.shapes = [(len(each), 3, *as_pair(each[0].size)) for each in self.groups]
        self.room = functools.lru_cache(64)(self._room)

    def _room(self, count: int) -> tuple[list[int], Any]:
        """Where each field's block ends in one buffer, and each picture's views begin."""
        ends, places = [0], []
        for views, _, height, width in self.shapes:
            size = 3 * height * width
            places.append(ends[-1] + size * np.arange(count * views).reshape(count, views))
            ends.append(ends[-1] + size * count * views)
        return ends, np.concatenate(places, 1, dtype=np.int64)


@dataclass(frozen=True, repr=False)
class DecodeViews(DecodeImage):
    name = "decode_views"
    views: NamedViews = ()
    out: tuple[str, ...] = dataclasses.field(default=(), repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "out", tuple(name for name, _ in self.views))

    @property
    def is_random(self) -> bool:
        return True

    @property
    def pictures(self) -> tuple[str, ...]:
        return self.out

    def run(self, items: Chunk, context: StageContext) -> None:
        plan, pictures = _plan_of(self.views), self._pictures(items, context)
        if not pictures:
            return
        ends, places = plan.room(len(pictures))
        buffer = np.empty(ends[-1], np.uint8)
        blocks = [
            buffer[start:end].reshape(len(pictures), *shape)
            for start, end, shape in zip(ends, ends[1:], plan.shapes)
        ]
        for index in self._crop_natively(pictures, plan, buffer, places):
            try:
                outs = [view for block in blocks for view in block[index]]
                self._crop_with_libraries(pictures[index], plan, outs)
            except Exception as error:
                self.blame(pictures[index].item, error, context)
        looks, first = plan.looks.draw([picture.seed for picture in pictures]), 0
        for (name, given), block in zip(self.views, blocks):
            _retouch_all(block, looks[:, first : (first := first + block.shape[1])])
            block = block[:, 0] if isinstance(given, View) else block
            # Copies, so that one sample that is kept does not keep the whole buffer.
            values = (
                rows_of(block)
                if context.wants_rows
                else [torch.from_numpy(x.copy()) for x in block]
            )
            for picture, value in zip(pictures, values):
                if picture.item.value is not None:
                    picture.item.value[name] = value

    def _pictures(self, items: Chunk, context: StageContext) -> list[_Picture]:
        pictures = []
        for item in items:
            try:
                data = as_bytes(*self._taken(item.value))
                if header := jpeg.read_header(data, self.exif):
                    pillow.check_pixels(header.height, header.width, self.limits)
                pictures.append(_Picture(item, data, header, context.seed(item)))
            except Exception as error:
                self.blame(item, error, context)
        return pictures

    def _crop_natively(
        self, pictures: list[_Picture], plan: _Plan, buffer: Pixels, places: Any
    ) -> list[int]:
        """Returns the pictures that are left for the libraries."""
        taken, payloads, plans, pixels = [], [], [], 0
        for index, (_, data, header, seed) in enumerate(pictures if native.IS_BUILT else ()):
            if header:
                cuts, spare = native.draw_cuts(header, plan.packed, seed)
                decoding = jpeg.decoding_for(header, spare, self.fast)
                taken.append(index)
                payloads.append(jpeg.without_the_lowest_bit(data) if decoding.drops_a_bit else data)
                plans.append(native.packed_decoding(header, decoding) + cuts)
                pixels = max(pixels, jpeg.pixels_held(header, decoding))
        declined: list[int] = []
        if taken:
            with room_for(pixels):
                declined = native.decode_into(payloads, plans, buffer, places[taken])
        return sorted({*range(len(pictures))} - {*taken} | {taken[n] for n in declined})

    def _crop_with_libraries(self, picture: _Picture, plan: _Plan, outs: list[Pixels]) -> None:
        item, data, header, seed = picture

        def cuts_of(height: int, width: int, turn: Orientation) -> list[Any]:
            pairs = zip(plan.framings, plan.salts)
            return [framing.plan(height, width, turn, seed ^ salt) for framing, salt in pairs]

        def crop(pixels: Pixels, cuts: list[Any], shrunk: int) -> None:
            for (cut, turn), out in zip(cuts, outs):
                out[:] = resize.turned(
                    resize.resized(pixels, cut, shrunk).transpose(2, 0, 1)[:3], turn
                )

        if header:
            cuts = cuts_of(header.height, header.width, header.turn)
            spare = min(jpeg.spare_of(cut) for cut, _ in cuts) if resize.HAS_BOX_RESIZER else 0
            decoding = jpeg.decoding_for(header, spare, self.fast)
            with room_for(jpeg.pixels_held(header, decoding)):
                pixels = np.empty((*decoding.shape, 4), np.uint8)
                if jpeg.decode(data, decoding, pixels) is not None:
                    return crop(pixels, cuts, decoding.shrink)
        with self._opened(data, item) as (bands, shape, turn):
            crop(resize.joined(bands, (*shape, 4)), cuts_of(*shape, turn), 1)


_plan_of = functools.lru_cache(64)(_Plan)


def _retouch_all(block: Pixels, looks: Any) -> None:
    if native.IS_BUILT:
        native.retouch(block, looks)
    else:
        for index in np.ndindex(block.shape[:2]):
            retouch(block[index], looks[index])

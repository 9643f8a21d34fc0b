"""The immutable recipe that users chain."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import torch
from PIL import Image

from ..contracts.operator import Operator
from ..contracts.recipe import Recipe, Stage
from ..core.choices import OnError
from ..core.errors import ConfigError, check_int, check_names
from ..io.output.atomic import local_output
from ..operators.batch import Batch, Budget
from ..operators.best_fit import pack_of
from ..operators.bucket import BucketBatch
from ..operators.collate import Collate
from ..operators.compose import Compose
from ..operators.custom.apply import Apply
from ..operators.flat_map import FlatMap
from ..operators.repeat import Repeat
from ..operators.reshuffle import Reshuffle
from ..operators.shuffle import Shuffle
from ..operators.subset import subset_of
from ..operators.take import Take
from ..runtime.options import Options
from ..sidecars.rows import Selection
from ..transforms.arrays import DecodeArrays
from ..transforms.audio.decode import DecodeAudio
from ..transforms.batching.padding import paddings
from ..transforms.by_extension import Decode
from ..transforms.cache.sample_cache import Cache
from ..transforms.chat.processor import ChatProcessor
from ..transforms.chat.stage import Chat
from ..transforms.fields import Keep, Rename, ToTuple
from ..transforms.functions import Filter, Map, MapChunks
from ..transforms.image.decode import DecodeImage, colour_of
from ..transforms.image.encode import EncodeImage
from ..transforms.image.geometry import Size, check_buckets, check_size
from ..transforms.image.info import ImageInfo
from ..transforms.image.on_device import DecodeImageOnDevice
from ..transforms.image.several import several_of
from ..transforms.image.views.decode_views import DecodeViews, check_views
from ..transforms.image.views.view import View
from ..transforms.normalize import Normalize, picture_places, statistics
from ..transforms.tables.join import join_of
from ..transforms.text.alt_text import AltText
from ..transforms.text.choose import Choose, caption_weights
from ..transforms.text.tokenize import Tokenize, token_fields
from ..transforms.text.tokenizers import encoder_for
from ..transforms.to_device import To, device_name
from ..transforms.video.decode import DecodeVideo
from .dataset import Dataset
from .loader import Loader
from .webdataset_names import no_attribute


@dataclass(frozen=True, repr=False, eq=False)
class Pipeline:
    """A recipe for a stream of samples. `ss.shards` and its like start one.

    Each method checks its arguments, raises `ss.ConfigError` if they cannot work, reads no data,
    and returns a new pipeline. A pipeline never changes, and can be pickled. `loader` runs it, and
    iterating it runs a default loader for epoch 0.

    A sample is a dict of `__key__`, `__url__` and each member's bytes under its lower-cased
    extension. One that a stage cannot process is bad: it raises `ss.SampleError`, unless the
    loader's `on_error` skips it.

    Examples:
        >>> pipeline = ss.shards("data/").decode_image(32).alt_text().batch(4)
        >>> [batch["image"].shape for batch in pipeline]
        [torch.Size([4, 3, 32, 32]), torch.Size([4, 3, 32, 32])]
    """

    _recipe: Recipe

    def __repr__(self) -> str:
        return repr(self._recipe)

    def __iter__(self) -> Iterator[Any]:
        if self._recipe.shuffles:
            warnings.warn(
                "iterating a pipeline gives the order of epoch 0 each time; "
                "use pipeline.loader() for a new shuffle each epoch",
                stacklevel=2,
            )
        return self._one_pass()

    if not TYPE_CHECKING:  # which would otherwise take any name for an attribute

        def __getattr__(self, name: str) -> Any:
            raise no_attribute("'Pipeline' object", name)

    def _one_pass(self) -> Iterator[Any]:
        with self.loader() as loader:
            yield from loader

    def _then(self, stage: Stage) -> "Pipeline":
        return Pipeline(self._recipe.then(stage))

    def loader(
        self,
        *,
        seed: int = 0,
        workers: int | None = None,
        processes: int = 0,
        prefetch: int = 2,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        lanes: int | None = None,
        even: Literal["auto", "pad", "off"] = "auto",
        epoch_samples: int | None = None,
        on_error: OnError = "raise",
        max_skipped: float = 0.1,
        progress: bool = False,
        moved: bool = False,
    ) -> Loader:
        """Makes the object that runs this pipeline, and gives each sample once over all ranks.

        Args:
            seed: Decides the order and every draw. It must be the same on all ranks.
            workers: Threads for the stages, by default this rank's share of the cores. On Linux
                their niceness is 5 above your loop's. With 0, all runs in the caller's thread.
            processes: Runs the stages in so many forked children instead, which pays for functions
                in pure Python. Samples must then be picklable; functions need not be.
            prefetch: Finished items that are kept ready. With 0, copies to a device do not overlap.
            rank: This process's. By default it is that in `group`, else in the default process
                group, else torchrun's, else 0. With a `rank` and no `group`, ranks never
                communicate.
            world_size: The number of ranks, which is found in the same way.
            group: The process group to split the data over. Under tensor parallelism, pass the
                data-parallel one.
            lanes: Deals the data to so many lanes in place of the ranks. Each of W ranks takes its
                `lanes / W` in turn, so that many steps make the same global batch on every W.
            even: With "pad", all ranks take the same number of full-size steps, and the repeats
                that this takes are false in `batch["__valid__"]`. With "off", each stops when its
                data ends. "auto" pads if the pipeline shuffles and has a process group or lanes.
            epoch_samples: Repeats the stream, and cuts it into epochs of so many samples over all
                ranks. Each epoch goes on where the last one ended.
            on_error: "skip" leaves bad samples out, and "skip-shards" also the rest of a broken
                shard. `loader.skipped` names them. A fault of the machine is never skipped.
            max_skipped: The share of the samples that may be skipped before it raises all the same.
            progress: Shows a bar on rank 0.
            moved: Accepts a state of the same shards at another address.

        Raises:
            ConfigError: The arguments do not fit each other, or the pipeline.

        Examples:
            >>> with ss.shards("data/").shuffle(100).batch(2).loader(seed=0) as loader:
            ...     for epoch in range(2):
            ...         print(loader.epoch, sum(len(batch["__key__"]) for batch in loader))
            0 8
            1 8
        """
        options = Options(
            seed=seed,
            workers=workers,
            processes=processes,
            prefetch=prefetch,
            rank=rank,
            world_size=world_size,
            group=group,
            lanes=lanes,
            even=even,
            epoch_samples=epoch_samples,
            on_error=on_error,
            max_skipped=max_skipped,
            progress=progress,
            moved=moved,
        )
        return Loader(self._recipe, options)

    def dataset(
        self,
        *,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        on_error: OnError = "raise",
        max_skipped: float = 0.1,
    ) -> Dataset:
        """A torch `IterableDataset` that gives each sample once over all ranks and workers.

        Each worker of a `DataLoader` runs the whole chain, `take` and `batch` included. The order
        depends on their number, and it neither pads nor resumes, so prefer `loader`. Call its
        `set_epoch` for another shuffle.

        Args:
            seed: As for `loader`.
            rank: As for `loader`.
            world_size: As for `loader`.
            group: As for `loader`.
            on_error: As for `loader`.
            max_skipped: As for `loader`.

        Examples:
            >>> dataset = ss.shards("data/").batch(4).dataset()
            >>> len(list(torch.utils.data.DataLoader(dataset, batch_size=None)))
            2
        """
        options = Options(
            seed=seed,
            rank=rank,
            world_size=world_size,
            group=group,
            even="off",
            on_error=on_error,
            max_skipped=max_skipped,
        )
        return Dataset(self._recipe, options)

    def shuffle(self, buffer: int = 1000, *, open_shards: int = 16) -> "Pipeline":
        """Shuffles the shards, and the samples within a window, anew for each seed and epoch.

        It acts at the source, on encoded samples. Manifests and map-style datasets are shuffled
        completely, whatever the buffer.

        Args:
            buffer: How many samples the window holds.
            open_shards: How many shards fill it side by side. Each open `pipe:` is a process.

        Raises:
            ConfigError: It follows `batch`, `pack`, `apply`, `take`, `repeat` or `compose`.

        Examples:
            >>> with ss.shards("data/").shuffle(5000).loader(seed=0) as loader:
            ...     first, second = ([x["__key__"] for x in loader] for _ in range(2))
            >>> first != second and sorted(first) == sorted(second)
            True
        """
        return self._then(Shuffle(buffer, open_shards))

    def reshuffle(self, buffer: int) -> "Pipeline":
        """Shuffles where it stands, such as the clips that `flat_map` made of one video.

        No item stays while more than 4 x `buffer` others arrive. It takes batches too.

        Args:
            buffer: How many items it holds.

        Examples:
            >>> words = ss.shards("data/").alt_text().flat_map(lambda x: x["text"].split())
            >>> len(list(words.reshuffle(10).loader()))
            24
        """
        return self._then(Reshuffle(buffer))

    def repeat(self, epochs: int | None = None) -> "Pipeline":
        """Gives the stream again and again, shuffled anew each time.

        Args:
            epochs: How often. By default, for ever.

        Examples:
            >>> len(list(ss.shards("data/").repeat(3)))
            24
        """
        return self._then(Repeat(epochs))

    def take(self, n: int) -> "Pipeline":
        """Ends the stream after its first items.

        Args:
            n: How many items each rank keeps, at this point of the chain.

        Examples:
            >>> [sample["__key__"] for sample in ss.shards("data/").take(2)]
            ['000000', '000001']
        """
        return self._then(Take(n))

    def map(
        self,
        fn: Callable[..., Any],
        *,
        rng: bool = False,
        may_drop: bool = True,
        chunk: int | None = None,
    ) -> "Pipeline":
        """Replaces each sample or batch by `fn(item)`, in parallel and in order.

        Draws from torch's global generator belong to the sample, so they replay after a resume. An
        exception makes the sample bad.

        Args:
            fn: Returns the new item, or None to drop it.
            rng: Also passes it a NumPy generator that is seeded for the sample and the epoch.
            may_drop: If false, None is an error, which keeps `len(loader)` known.
            chunk: Passes it a list of at most so many items, and with `rng` a list of generators.
                It returns as many, and its results must not depend on how the lists are cut.

        Examples:
            >>> doubled = ss.samples([1, 2, 3]).map(lambda n: 2 * n)
            >>> list(doubled)
            [2, 4, 6]
        """
        if chunk is None:
            return self._then(Map(fn, rng, may_drop))
        return self._then(MapChunks(fn, rng, may_drop, chunk))

    def flat_map(self, fn: Callable[..., Iterable[Any]], *, rng: bool = False) -> "Pipeline":
        """Replaces each item by any number of items, in parallel and in order.

        A resume goes on in the middle of them, and each has its own draws in later stages.

        Args:
            fn: Returns or yields them, and they are all in memory at once. Dicts inherit `__key__`
                and `__url__`. An exception among them is one bad sample.
            rng: As for `map`.

        Examples:
            >>> list(ss.samples([2, 3]).flat_map(range))
            [0, 1, 0, 1, 2]
        """
        return self._then(FlatMap(fn, rng))

    def apply(self, operator: Operator, *, elastic: bool = False) -> "Pipeline":
        """Runs a stage that has a memory, and resumes it item for item.

        Args:
            operator: Each pass runs a deep copy of it, in one thread.
            elastic: Lets it resume on another world size too. That promises that each output is a
                pushed item or a list of them, that each leaves at most once, and that only the held
                items matter.

        Raises:
            BrokenPromiseError: While it runs, if an output breaks that promise.

        Examples:
            >>> class EveryOther(ss.Operator):
            ...     seen = 0
            ...     def push(self, item):
            ...         self.seen += 1
            ...         return [item] * (self.seen % 2)
            >>> list(ss.samples([1, 2, 3]).apply(EveryOther()))
            [1, 3]
        """
        return self._then(Apply(operator, bool(elastic)))

    def filter(self, fn: Callable[[Any], Any], *, name: str | None = None) -> "Pipeline":
        """Keeps the items for which `fn` is true, and counts the others in `stats()["removed"]`.

        Stages run in the order in which they are written, so put it before `decode_image`.

        Args:
            fn: Takes a sample or a batch.
            name: What the count is called, by default "filter(NAME_OF_FN)".

        Examples:
            >>> loader = ss.samples([1, 2, 3]).filter(lambda n: n > 1, name="too small").loader()
            >>> list(loader), loader.stats()["removed"]["too small"]
            ([2, 3], 1)
        """
        return self._then(Filter(fn, None if name is None else check_names("name", [name])[0]))

    def subset(self, ids: Any, *, field: str = "__key__", exclude: bool = False) -> "Pipeline":
        """Keeps the samples whose `field` is among the `ids`. The others are never decoded.

        Hashes and UUIDs match in either letter case, and the id 7 also matches the key "007". A
        resume goes on with whatever ids it is given.

        Args:
            ids: A collection, a pyarrow column, or the path or URL of a file: `.npy` (DataComp's
                too), Parquet, CSV, or text with an id to a line. Where keys start again in each
                shard, an id may be `(shard, key)`. The shard is named as its side files are,
                without the extension.
            field: A field, a member, or a key of the JSON. A sample without it is bad. In a table
                of ids it names the column too.
            exclude: Leaves those samples out instead.

        Raises:
            ConfigError: While it runs, if the ids cannot be read, or a whole pass matches none.

        Examples:
            >>> [x["__key__"] for x in ss.shards("data/").subset([5, ("00000", "000001")])]
            ['000001', '000005']
        """
        return self._then(subset_of(ids, field, bool(exclude), self._recipe))

    def rename(self, /, **names: str) -> "Pipeline":
        """Gives fields other names.

        Args:
            **names: Each new name, with the old one. "jpg;png" means the first of those that is
                there.

        Examples:
            >>> sorted(next(iter(ss.shards("data/").rename(picture="jpg;png", label="cls"))))
            ['__key__', '__url__', 'label', 'picture', 'txt']
        """
        check_names("rename", list(names.values()))
        return self._then(Rename(names))

    def keep(self, *fields: str) -> "Pipeline":
        """Drops all other fields but `__key__`, `__url__` and `__valid__`.

        Args:
            *fields: Those to keep.

        Examples:
            >>> sorted(next(iter(ss.shards("data/").keep("txt"))))
            ['__key__', '__url__', 'txt']
        """
        return self._then(Keep(check_names("keep", fields)))

    def to_tuple(self, *fields: str) -> "Pipeline":
        """Turns each dict into a tuple.

        Args:
            *fields: Each may be a choice such as "jpg;png", and one string may hold several. After
                `batch`, "__valid__" can be among them.

        Examples:
            >>> next(iter(ss.shards("data/").batch(2).to_tuple("__key__", "__valid__")))
            (['000000', '000001'], tensor([True, True]))
        """
        return self._then(ToTuple(check_names("to_tuple", fields or None)))

    def compose(self, stage: Callable[[Iterator[Any]], Iterable[Any]]) -> "Pipeline":
        """Runs any function from iterator to iterator, serially. The pipeline cannot be resumed.

        Args:
            stage: Such as a filter of webdataset. To resume, write an `ss.Operator` instead.

        Examples:
            >>> list(ss.samples([1, 2, 3]).compose(itertools.accumulate))
            [1, 3, 6]
        """
        return self._then(Compose(stage))

    def decode_image(
        self,
        size: Size | None = None,
        *,
        buckets: Sequence[tuple[int, int]] | None = None,
        field: str | Sequence[str] | None = None,
        out: str | Sequence[str] = (),
        crop: Literal["center", "random", "pad", "fit"] = "center",
        fast: bool = False,
        transform: Callable[[Image.Image], Any] | None = None,
        exif: bool = True,
        background: str | tuple[int, int, int] | None = "white",
        scale: Sequence[float] = DecodeImage.scale,
        ratio: Sequence[float] = DecodeImage.ratio,
        flip: bool | float = False,
        device: str | torch.device | None = None,
    ) -> "Pipeline":
        """Replaces the picture by `image`: uint8, 3 x H x W.

        It reads JPEG, PNG, WebP, GIF, AVIF, BMP and TIFF, and with Pillow's plug-ins HEIC and JPEG
        XL. Resizing is antialiased bicubic, and for photographs within 50 dB of Pillow's. A
        truncated picture is a bad sample, and so is a sample with two and no `field`.

        Args:
            size: `n` or `(height, width)`. By default the picture keeps its own.
            buckets: In place of `size`: sizes, of which each picture gets the nearest in aspect,
                and among those the largest that does not enlarge it. It sets `bucket`, the index,
                and `original_size` and `crop_top_left` as SDXL takes them. See `ss.aspect_buckets`.
            field: The member, in any letter case; "jpg;png" means the first that is there. The
                pictures of a list of fields, such as an image and its mask, get one crop and flip.
                They are resized alike, so a mask of class numbers is blended at its edges.
            out: The field to set in place of `image`. Two stages with different `out` may decode
                one member. A list of fields keeps its names by default.
            crop: "center" covers the size and keeps the middle. "random" is a random resized crop,
                or with `buckets` a random part at the same scale. "pad" fits inside the size,
                centred on `background`. "fit" shrinks to fit inside it, and never enlarges.
            fast: Takes shortcuts on large JPEGs sooner, within 35 dB, and does not look for damage
                below the crop.
            transform: Gets an RGB PIL image. With `size` or `buckets` that is the cropped one, and
                a PIL result becomes uint8 again. Any other result is stored untouched.
            exif: Turns pictures upright.
            background: The colour behind what is transparent. With None and `exif=False` the result
                is that of Pillow's `convert("RGB")`, which also clips 16-bit values.
            scale: For a random crop, the range of its share of the area.
            ratio: For a random crop, the range of its width over its height.
            flip: For a random crop or buckets, the chance of a flip. True is 0.5.
            device: Decodes JPEGs there through torchcodec (the `gpu` extra), within 35 dB. Later
                stages then run serially, so put it last before `batch`.

        Examples:
            >>> crops = ss.shards("data/").decode_image(224, crop="random", flip=True)
            >>> next(iter(crops))["image"].shape
            torch.Size([3, 224, 224])
        """
        settings: dict[str, Any] = {
            "size": None if size is None else check_size(size),
            "field": check_names("field", field)
            if isinstance(field, list | tuple)
            else _field(field),
            "out": check_names("out", out),
            "buckets": check_buckets(buckets),
            "crop": crop,
            "fast": bool(fast),
            "transform": transform,
            "exif": exif,
            "background": colour_of(background),
            "scale": tuple(scale) if isinstance(scale, Sequence) else scale,
            "ratio": tuple(ratio) if isinstance(ratio, Sequence) else ratio,
            "flip": 0.5 if flip is True else flip,
            "limits": self._recipe.limits,
        }
        if device is None:
            return self._then(DecodeImage(**settings))
        return self._then(DecodeImageOnDevice(**settings, device=device_name(device)))

    def image_info(self, *, field: str | None = None) -> "Pipeline":
        """Sets `width` and `height`, upright, and `format`, from the picture's header alone.

        The picture stays encoded, so damage behind its header is not seen here. The fields stay
        as they are when it is resized, until `encode_image` updates them.

        Args:
            field: The member, where a sample has several pictures.

        Examples:
            >>> sample = next(iter(ss.shards("data/").image_info()))
            >>> min(sample["width"], sample["height"]) >= 200, sample["format"]
            (True, 'jpeg')
        """
        return self._then(ImageInfo(_field(field)))

    def encode_image(
        self,
        format: Literal["jpeg", "png", "webp"] = "jpeg",
        *,
        quality: int = 90,
        field: str = "image",
    ) -> "Pipeline":
        """Replaces a decoded picture by a `jpg`, `png` or `webp` member, as for an export.

        It updates `width`, `height` and `format` where the sample or its JSON has them.

        Args:
            format: How to encode it.
            quality: From 1 to 100. A PNG loses nothing.
            field: Holds uint8 C x H x W, or a PIL image. Another field than `image`, such as
                `mask`, becomes `mask.jpg`. A list stays a list, of bytes.

        Examples:
            >>> small = ss.shards("data/").decode_image(64, crop="fit").encode_image("webp")
            >>> next(iter(small))["webp"][:4]
            b'RIFF'
        """
        kind = str(format).lower().replace("jpg", "jpeg")
        return self._then(EncodeImage(kind, quality, _out(field), self._recipe.limits))

    def decode_images(
        self,
        size: Size | None = None,
        *,
        max_pixels: int | None = None,
        field: str | Sequence[str] | None = None,
        out: str = "images",
        **options: Any,
    ) -> "Pipeline":
        """Replaces a sample's pictures, be they none, one or many, by a list of uint8 3 x H x W.

        They are those of a list column, or the members in natural order (2.jpg before 10.jpg),
        unless the JSON's `image`, `images` or turns name them. One bad picture makes the sample
        bad.

        Args:
            size: As for `decode_image`. Each picture has its own crop and bucket.
            max_pixels: A larger picture is shrunk to at most so many, and keeps its shape.
            field: The fields to take, in this order. A sample may lack some of them.
            out: The field to set.
            **options: The other arguments of `decode_image`.

        Examples:
            >>> [len(x["images"]) for x in ss.shards("chats/").decode_images(max_pixels=10_000)]
            [0, 1, 2]
        """
        most = 0 if max_pixels is None else check_int("max_pixels", max_pixels)
        fast = bool(options.pop("fast", False))  # which here needs no size
        one = self.decode_image(size, **options)._recipe.stages[-1]
        named = None if field is None else check_names("field", field)
        return self._then(several_of(one, named, _out(out), most, fast))

    def decode_views(
        self,
        views: Mapping[str, View | Sequence[View]],
        *,
        field: str | None = None,
        fast: bool = False,
        exif: bool = True,
        background: str | tuple[int, int, int] | None = "white",
    ) -> "Pipeline":
        """Replaces the picture by several augmented crops, all from one decode.

        Each view has its own draws, from the seed, the epoch, the sample, its field's name and its
        place in the list.

        Args:
            views: For each field an `ss.View`, which gives uint8 3 x H x W, or a list of views of
                one size, which gives V x 3 x H x W.
            field: As for `decode_image`.
            fast: As for `decode_image`.
            exif: As for `decode_image`.
            background: As for `decode_image`.

        Examples:
            >>> views = {"large": ss.View(224), "small": [ss.View(96, scale=(0.05, 0.32))] * 8}
            >>> next(iter(ss.shards("data/").decode_views(views)))["small"].shape
            torch.Size([8, 3, 96, 96])
        """
        stage = DecodeViews(
            views=check_views(views),
            field=_field(field),
            fast=bool(fast),
            exif=exif,
            background=colour_of(background),
            limits=self._recipe.limits,
        )
        return self._then(stage)

    def alt_text(
        self,
        *,
        field: str | None = None,
        missing: Literal["error", "empty"] = "error",
        out: str = "text",
    ) -> "Pipeline":
        """Sets `text` to the sample's alt-text. Null, NaN and empty give "".

        That is the first of these that is there: the second items of the JSON's `texts` pairs,
        without repeats and joined by "; "; the `.txt`, with its ends stripped; the JSON's
        `caption`; its `text`. A row of a manifest or a table counts as its JSON, but after `join`
        its own `text` comes first. Text that is not UTF-8, nor UTF-16 or UTF-32 with a byte-order
        mark, is a bad sample.

        Args:
            field: Another member, or key of the JSON, to take it from.
            missing: Whether a sample without any is bad, or gets "".
            out: The field to set.

        Examples:
            >>> next(iter(ss.samples([{"txt": b" a cat "}]).alt_text()))["text"]
            'a cat'
        """
        return self._then(AltText(_field(field), missing, self._recipe.limits, _out(out)))

    def choose(self, weights: Mapping[str, float] | Sequence[str], *, out: str) -> "Pipeline":
        """Draws one of a sample's captions, anew for each epoch.

        A caption that is absent, empty or has `NAME_flags` is not drawn, and a sample with none
        left is bad. A name that the first 200 samples all lack gives a warning.

        Args:
            weights: Fields or keys of the JSON, each with its weight, or a list for equal weights.
                The captions in a field that holds a list share its weight.
            out: The field to set.

        Examples:
            >>> samples = ss.samples([{"text": "", "caption": "a cat"}])
            >>> next(iter(samples.choose({"text": 0.85, "caption": 0.15}, out="text")))["text"]
            'a cat'
        """
        return self._then(Choose(caption_weights(weights), _out(out), self._recipe.limits))

    def decode(self) -> "Pipeline":
        """Reads members by their extensions as webdataset does, also under `.gz`.

        That is text, JSON, `cls`, NumPy arrays from `npy` and `npz`, and tensors from
        `safetensors`, `pt` and `pth`. Pictures, video, sound and pickles stay bytes.

        Examples:
            >>> sample = next(iter(ss.samples([{"cls": b"7", "json": b'{"a": 1}'}]).decode()))
            >>> sample["cls"], sample["json"]
            (7, {'a': 1})
        """
        return self._then(Decode(self._recipe.limits))

    def tokenize(
        self,
        tokenizer: Any,
        *,
        length: int,
        field: str = "text",
        side: Literal["left", "right"] = "left",
        pad: Literal["length", "longest"] = "length",
        pad_id: int | None = None,
        add_special_tokens: bool = False,
        out: str | tuple[str, str] | None = None,
    ) -> "Pipeline":
        """Sets `input_ids` and `attention_mask`, as int64. The mask goes by lengths, not ids.

        The ids are the tokenizer's own. To read a special token's spelling as plain text, pass a
        tokenizer that was made with `split_special_tokens=True`.

        Args:
            tokenizer: A name, a Hugging Face tokenizer, which is copied, or "bytes" for UTF-8
                bytes.
            length: The first so many tokens are kept, special ones included.
            field: Holds the text.
            side: Where the padding goes.
            pad: Pads each text to `length`, or to the longest in its batch.
            pad_id: By default the tokenizer's pad token, else its EOS.
            add_special_tokens: Adds those that the tokenizer puts around a text.
            out: "t5" sets `t5_input_ids` and `t5_attention_mask` instead. It may also be the two
                names.

        Raises:
            ConfigError: The tokenizer does not load, or there is no id to pad with.

        Examples:
            >>> next(iter(ss.samples([{"text": "hi"}]).tokenize("bytes", length=4)))["input_ids"]
            tensor([  0,   0, 104, 105])
        """
        check_names("field", field)
        encoder = encoder_for(tokenizer, check_int("length", length), add_special_tokens)
        if pad_id is None and (pad_id := encoder.pad_id) is None:
            raise ConfigError("the tokenizer has neither a pad nor an EOS token; pass pad_id=")
        settings = length, pad_id, field, side, pad, add_special_tokens, token_fields(out)
        return self._then(Tokenize(encoder, encoder.name, *settings))

    def chat(
        self,
        processor: Any,
        *,
        length: int,
        field: str | None = None,
        train_on: Literal["assistant", "all"] = "assistant",
    ) -> "Pipeline":
        """Sets what the processor gives for a sample's conversation and `images`, and `labels`.

        It reads `messages`, `conversations` or `texts`, in the layouts of OpenAI, LLaVA, ShareGPT
        and FineVision. `<image>` in a string stands for a picture, and pictures with no such place
        open the first user turn. Other control strings in a message are spaced out. `pack` and
        `batch` know its fields, and `ss.model_inputs` hands their batches to a model.

        Args:
            processor: A name, a processor or a tokenizer with a chat template. It is copied.
            length: A sample with more tokens is bad.
            field: The field, or the key of the JSON, that holds the conversation.
            train_on: Labels are -100 but for the assistant's words and the token that ends each of
                its turns. With "all" they are -100 only for the pictures. An answer whose `weight`
                is 0 never has labels.

        Raises:
            ConfigError: The processor does not load, or has no chat template.

        Examples:
            >>> talk = ss.samples([{"texts": [{"user": "Who are you?", "assistant": "Nobody"}]}])
            >>> sample = next(iter(talk.chat("HuggingFaceTB/SmolLM2-135M-Instruct", length=512)))
            >>> int((sample["labels"] != -100).sum())  # the answer, and the end of its turn
            2
        """
        own, recipe = ChatProcessor(processor), self._recipe
        pictures = "images", *(name for name in picture_places(recipe) if name != "video")
        return self._then(
            Chat(own, own.name, length, _field(field), train_on, pictures, recipe.limits)
        )

    def decode_arrays(self, *fields: str, entry: str | None = None) -> "Pipeline":
        """Turns `.npy`, `.npz`, safetensors and `.pt` bytes into tensors, under the same field.

        `.pt` is read with `weights_only`, and arrays of objects are refused, so no code runs.

        Args:
            *fields: By default all that hold such files.
            entry: Picks one from a file of named tensors, which otherwise gives a dict.

        Examples:
            >>> paths = ss.write([{"__key__": "a", "npy": torch.ones(2)}], "arrays/")
            >>> next(iter(ss.shards(paths).decode_arrays()))["npy"]
            tensor([1., 1.])
        """
        return self._then(DecodeArrays(check_names("fields", fields), entry, self._recipe.limits))

    def decode_video(
        self,
        num_frames: int,
        *,
        frame_interval: int = 1,
        start_interval: int = 1,
        size: Size | None = None,
        start: Literal["random", "first", "spread"] = "random",
        field: str | None = None,
        fps: float | None = None,
    ) -> "Pipeline":
        """Replaces an MP4, MOV, Matroska, WebM or AVI file by `video`: uint8, T x 3 x H x W.

        The frames are those that `ffmpeg` plays, upright and with square pixels. A cut file is a
        bad sample, and so is one that is too short for the clip.

        Args:
            num_frames: How many frames the clip has.
            frame_interval: Takes every n-th frame.
            start_interval: A random clip starts at a multiple of so many frames.
            size: Each frame covers it, and its middle is kept.
            start: Where the clip begins. "spread" takes the frames at the middles of `num_frames`
                equal spans instead, repeats those of a short video, and sets `frame_times`, in
                seconds.
            field: The member, where a sample has several videos.
            fps: Takes frames that are `1 / fps` seconds apart, and sets `frame_times`.

        Raises:
            ConfigError: The `video` extra or FFmpeg's shared libraries are missing.

        Examples:
            >>> clips = ss.shards("videos/").decode_video(8, start="spread", size=32)
            >>> next(iter(clips))["video"].shape
            torch.Size([8, 3, 32, 32])
        """
        size = None if size is None else check_size(size)
        clip = num_frames, frame_interval, start_interval, size, start
        return self._then(DecodeVideo(*clip, _field(field), self._recipe.limits, fps))

    def decode_audio(
        self,
        rate: int,
        *,
        channels: int = 1,
        seconds: float | None = None,
        start: Literal["random", "first"] = "random",
        field: str | None = None,
    ) -> "Pipeline":
        """Sets `audio`: float32, channels x samples, as `ffmpeg` resamples and mixes it.

        It replaces a WAV, FLAC, MP3, Ogg or M4A file, and else takes the sound of a video. A cut
        file is a bad sample, and so is more sound than `ss.Limits(audio_seconds=...)` allows.

        Args:
            rate: Samples a second.
            channels: How many the result has.
            seconds: Takes a clip of at most this length.
            start: Where that clip begins.
            field: The member, where a sample has several sounds.

        Raises:
            ConfigError: The `audio` extra or FFmpeg's shared libraries are missing.

        Examples:
            >>> next(iter(ss.shards("speech/").decode_audio(8000, seconds=0.5)))["audio"].shape
            torch.Size([1, 4000])
        """
        limits = self._recipe.limits
        return self._then(DecodeAudio(rate, channels, seconds, start, _field(field), limits))

    def cache(
        self,
        path: str | os.PathLike[str],
        shards: int = 32,
        readonly: bool = False,
        *,
        version: str | int | None = None,
    ) -> "Pipeline":
        """Keeps the results of the stages before it in LMDB files (the `cache` extra).

        It misses when a sample, a file behind it, a stage's settings, or the values that one of
        your functions carries have changed. Over tars it saves the decoding, but not the reading.
        Old entries are never removed. A kill does no harm; after a power failure, delete the
        folder.

        Args:
            path: A local folder, not on a network file system. The ranks of a machine may share it.
            shards: How many files it is spread over.
            readonly: Misses are computed and not stored.
            version: Change it when you change a function's body, a global variable, or a file that
                a dataset reads, since those are not noticed.

        Raises:
            ConfigError: It follows a random stage, `to`, `flat_map`, `apply`, `batch`, `take`,
                `repeat` or `compose`.

        Examples:
            >>> cached = ss.shards("data/").decode_image(64).cache("cache/", version=1)
            >>> len(list(cached)), len(list(cached))  # the second pass decodes nothing
            (8, 8)
        """
        return self._then(Cache(str(local_output(path)), shards, readonly, version))

    def join(
        self,
        folder: str | os.PathLike[str],
        *,
        on: str | None = None,
        columns: str | Sequence[str] | None = None,
        prefix: str = "",
        missing: Literal["error", "drop", "none"] = "error",
        arrays: bool = False,
    ) -> "Pipeline":
        """Adds each sample's fields from its shard's side file, such as a job wrote.

        That is `NAME.json`, `NAME.jsonl` or `NAME.parquet` for `NAME.tar`. It is found by the end
        of the shard's path, so the shards may be read from a mirror. A damaged file, a repeated key
        and a missing column make the shard's samples bad, whatever `missing` says.

        Args:
            folder: A path or a URL. For img2dataset's tables it is the folder of the tars.
            on: The column of the keys, by default `__key__` or `key`. A JSON file may instead be
                one object of `{key: {column: value}}`.
            columns: Those to add, by default all. Each brings its `NAME_flags`.
            prefix: Goes in front of their names. A column that overwrites a field logs a warning.
            missing: A sample with no row is bad, or is dropped whatever else is wrong with it, or
                gets None in each column. So the samples that a job skipped need "drop".
            arrays: Lists of numbers come as NumPy arrays, which batch as tensors. From Parquet they
                have the dtype of their column, and so do single numbers.

        Raises:
            ConfigError: There is no such folder.

        Examples:
            >>> data = ss.shards("data/")
            >>> sizes = lambda batch: {"bytes": [len(x) for x in batch["jpg"]]}
            >>> summary = ss.annotate(data.batch(4), sizes, "sizes/")
            >>> all(x["bytes"] == len(x["jpg"]) for x in data.join("sizes/"))
            True
        """
        chosen = None if columns is None else check_names("columns", columns)
        selection = Selection(on and check_names("on", [on])[0], chosen, bool(arrays))
        return self._then(join_of(self._recipe, folder, selection, prefix, missing))

    def pack(
        self,
        length: int,
        *,
        fields: str | Sequence[str] = ("input_ids",),
        fill: Mapping[str, float] | None = None,
        too_long: Literal["error", "cut"] = "error",
        hold: int = 1000,
    ) -> "Pipeline":
        """Makes rows of `length` tokens that hold whole samples. `batch` comes next.

        A row has `position_ids`, each token's place in its sample, and `segment_ids`, which count
        its samples from 1. Both are 0 for padding. Its other fields are lists, with an entry for
        each sample. It begins with the oldest sample that waits, and takes the longest that fits
        until none does. A sample's own padding is removed by its `attention_mask`.

        Args:
            length: Tokens in a row.
            fields: Those with a value for each token. After `chat` they are known. Each sample's
                first label becomes -100, so that none crosses from one sample into the next.
            fill: Their padding: by default -100 for `labels` and `shift_labels`, and else 0.
            too_long: A longer sample is bad, or keeps its first tokens.
            hold: How many samples wait.

        Examples:
            >>> texts = ss.samples([{"text": "ab"}, {"text": "cde"}]).tokenize("bytes", length=8)
            >>> next(iter(texts.pack(6)))["segment_ids"]
            tensor([1, 1, 2, 2, 2, 0])
        """
        names = check_names("fields", fields)
        return self._then(pack_of(self._recipe, length, names, fill, too_long, hold))

    def batch(
        self,
        size: int | Mapping[Any, int],
        *,
        by: str | Callable[[Any], Any] | None = None,
        hold: int | None = None,
        drop_last: bool = False,
        collate: Callable[[list[Any]], Any] | None = None,
        pad: str | Sequence[str] | Mapping[str, Any] = (),
        cost: Callable[[Any], float] | None = None,
        budget: Budget = "sum",
    ) -> "Pipeline":
        """Makes batches, which have the samples' fields and `__valid__`.

        Tensors, arrays and numbers are stacked into tensors. The rest stays in lists, with None
        where a sample lacks the field. Without `by` or `cost`, only the last batch is short.

        Args:
            size: Samples in a batch, or with `cost` its budget. With `by` it may be a dict with a
                size for each bucket.
            by: A field, or a function that gives a number, a text or a tuple. Only samples with the
                same value share a batch.
            hold: With `by`, how many samples may wait: by default 16 times the largest size, or
                1,000 with `cost`. None waits while more than 4 x `hold` others arrive. At either
                bound the oldest group leaves as a short batch.
            drop_last: Drops short batches, and counts their samples in `stats()["dropped"]`.
            collate: Takes the list of samples in place of the default, such as `list`.
            pad: Fields to pad to their longest, each of which gets a boolean `NAME_mask`. `["emb"]`
                pads the last axis with 0, `{"labels": -100}` with that value, and `{"emb": {"axis":
                0, "value": 0, "side": "left"}}` as stated. The side is the right, but that of the
                tokens for a field of their shape after `tokenize(pad="longest")`.
            cost: Gives a sample's cost. A batch closes before the one that would exceed the budget,
                and one that exceeds it alone gets a batch of its own.
            budget: "padded" counts the largest cost times the number of samples, which is what
                padding will take.

        Raises:
            DataError: While it runs, if a field has different shapes and `pad` does not name it.

        Examples:
            >>> rows = ss.samples([{"x": torch.ones(1)}, {"x": torch.ones(2)}])
            >>> next(iter(rows.batch(2, pad=["x"])))["x_mask"].tolist()
            [[True, False], [True, True]]
        """
        settings = drop_last, collate, paddings(pad), cost, budget
        if by is not None:
            return self._then(BucketBatch(size, by, hold, *settings))
        if isinstance(size, Mapping) or hold is not None:
            raise ConfigError("hold=, and a size for each bucket, need by= to say the bucket")
        return self._then(Batch(size, *settings))

    def collate(
        self,
        fn: Callable[[list[Any]], Any] | None = None,
        *,
        pad: str | Sequence[str] | Mapping[str, Any] = (),
    ) -> "Pipeline":
        """Turns each list of samples, as an operator yields them, into a batch.

        Args:
            fn: Takes the list in place of the default, which is that of `batch`.
            pad: As for `batch`.

        Examples:
            >>> next(iter(ss.samples([[{"n": 1}, {"n": 2}]]).collate()))["n"]
            tensor([1, 2])
        """
        return self._then(Collate(fn, paddings(pad)))

    def to(self, device: str | int | torch.device, *, streams: int = 1) -> "Pipeline":
        """Copies all nested tensors to a device, through pinned memory on a side stream.

        Later stages run there, after the work that your loop had begun when it last asked for an
        item. They run `prefetch` items ahead, so pass `prefetch=0` if one reads weights that
        training changes.

        Args:
            device: "auto" is this rank's GPU, else the CPU.
            streams: Tensors over 8 MiB are spread over so many.

        Examples:
            >>> next(iter(ss.shards("data/").decode_image(8).batch(2).to("cpu")))["image"].device
            device(type='cpu')
        """
        return self._then(To(device_name(device), streams))

    def normalize(
        self,
        mean_or_preset: Literal["clip", "imagenet", "siglip"] | float | Sequence[float],
        std: float | Sequence[float] | None = None,
        *,
        dtype: torch.dtype = torch.float32,
        fields: str | Sequence[str] = (),
    ) -> "Pipeline":
        """Gives `(pixels / 255 - mean) / std`. Floats are taken to run from 0 to 1 already.

        Put it after `to`, so that a quarter of the bytes cross to the device.

        Args:
            mean_or_preset: One number or three, or "clip", "imagenet" or "siglip".
            std: One number or three. A preset has its own.
            dtype: Of the result.
            fields: By default the image, the video and the views, also after `rename` and
                `to_tuple`. Without those, the uint8 3 x H x W fields that are not named like a
                mask.

        Examples:
            >>> white = ss.samples([{"image": torch.full((3, 1, 1), 255, dtype=torch.uint8)}])
            >>> next(iter(white.normalize(0.5, 0.5)))["image"].flatten()
            tensor([1., 1., 1.])
        """
        chosen = check_names("fields", fields)
        places = chosen or picture_places(self._recipe)
        return self._then(Normalize(*statistics(mean_or_preset, std), dtype, chosen, places))


def _out(name: str) -> str:
    return check_names("out", [name])[0]


def _field(field: Any) -> str | None:
    if field is not None and not (isinstance(field, str) and field):
        raise ConfigError(f"field must be a name, not {field!r}")
    return field

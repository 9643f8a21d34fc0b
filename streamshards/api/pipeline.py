"""The immutable recipe that users chain."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from PIL import Image

from ..contracts.operator import Operator
from ..contracts.recipe import Recipe, Stage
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


@dataclass(frozen=True, repr=False, eq=False)
class Pipeline:
    """A picklable recipe. Each method checks its arguments, reads no data, and returns a new one.

    Iterating it runs a default loader for epoch 0. For more, see `loader`.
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
        even: str = "auto",
        epoch_samples: int | None = None,
        on_error: str = "raise",
        max_skipped: float = 0.1,
        progress: bool = False,
        moved: bool = False,
    ) -> Loader:
        """The object that runs this recipe: see `Loader`, and docs/reference.md.

        With `lanes=N` the data is dealt to N lanes in place of the ranks, and each of W ranks
        takes its N / W lanes in turn. So that many steps make the same global batch on every W:

            loader = pipeline.batch(128).loader(lanes=8)  # 1,024 samples on 8, 4, 2 or 1 ranks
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
        on_error: str = "raise",
        max_skipped: float = 0.1,
    ) -> Dataset:
        """A torch IterableDataset that gives each sample once over all ranks and workers.

        Its order depends on the number of workers, and it neither pads nor resumes.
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
        """Shuffles the shards, and `buffer` encoded samples drawn from `open_shards` at a time.

        It acts at the source, so it cannot follow batch, apply, take, repeat or compose. Manifests
        and map-style datasets are shuffled completely, whatever the buffer.
        """
        return self._then(Shuffle(buffer, open_shards))

    def reshuffle(self, buffer: int) -> "Pipeline":
        """Shuffles `buffer` items where it stands, as the clips that `flat_map` made of a video."""
        return self._then(Reshuffle(buffer))

    def repeat(self, epochs: int | None = None) -> "Pipeline":
        """The stream `epochs` times, or for ever, shuffled anew each time."""
        return self._then(Repeat(epochs))

    def take(self, n: int) -> "Pipeline":
        """This rank's first `n` items at this point of the chain."""
        return self._then(Take(n))

    def map(
        self,
        fn: Callable[..., Any],
        *,
        rng: bool = False,
        may_drop: bool = True,
        chunk: int | None = None,
    ) -> "Pipeline":
        """Replaces each item by `fn(item)`, in parallel and in order. None drops the item.

        With `rng`, `fn` also gets a NumPy generator seeded for that sample and epoch.
        `may_drop=False` makes None an error, which keeps `len(loader)` known.
        With `chunk`, `fn` takes a list of at most that many items and returns as many. Its results
        must not depend on how the lists are cut.
        """
        if chunk is None:
            return self._then(Map(fn, rng, may_drop))
        return self._then(MapChunks(fn, rng, may_drop, chunk))

    def flat_map(self, fn: Callable[..., Iterable[Any]], *, rng: bool = False) -> "Pipeline":
        """Replaces each item by those that `fn(item)` returns or yields, in parallel and in order.

        It resumes in the middle of them, and each has its own draws in later stages.
        """
        return self._then(FlatMap(fn, rng))

    def apply(self, operator: Operator, *, elastic: bool = False) -> "Pipeline":
        """Runs a copy of a stateful `Operator` in each pass, and resumes it item for item.

        `elastic=True` lets it resume on another world size too. That promises that each output is
        a pushed item or a list of them, that each leaves at most once, and that only the held
        items matter.
        """
        return self._then(Apply(operator, bool(elastic)))

    def filter(self, fn: Callable[[Any], Any], *, name: str | None = None) -> "Pipeline":
        """Keeps the items for which `fn` is true, and counts the others in `stats()["removed"]`.

        Args:
            fn: Takes an item. It runs in the workers.
            name: What the count is called, by default "filter(NAME_OF_FN)".

        Example:
            pipeline.image_info().filter(lambda s: s["width"] >= 200, name="too small")
        """
        return self._then(Filter(fn, None if name is None else check_names("name", [name])[0]))

    def subset(self, ids: Any, *, field: str = "__key__", exclude: bool = False) -> "Pipeline":
        """Keeps the samples whose `field` is among the `ids`. The others are never decoded.

        Args:
            ids: A collection, a pyarrow column, or a .npy, text or Parquet file. Where keys start
                again in each shard, an id may be `(shard, key)`, with the shard's name as its
                side files have it, without the extension.
            field: A field, or a key of the sample's JSON.
            exclude: Leaves those samples out instead.

        Example:
            pipeline.subset([("00000", "000017"), ("00001", "000004")], exclude=True)
        """
        return self._then(subset_of(ids, field, bool(exclude), self._recipe))

    def rename(self, /, **names: str) -> "Pipeline":
        """`rename(image="jpg;png")` moves the first of those fields to `image`."""
        check_names("rename", list(names.values()))
        return self._then(Rename(names))

    def keep(self, *fields: str) -> "Pipeline":
        """Drops all other fields but `__key__`, `__url__` and `__valid__`."""
        return self._then(Keep(check_names("keep", fields)))

    def to_tuple(self, *fields: str) -> "Pipeline":
        """Turns each dict into a tuple. After `batch`, `"__valid__"` can be among the fields."""
        return self._then(ToTuple(check_names("to_tuple", fields or None)))

    def compose(self, stage: Callable[[Iterator[Any]], Iterable[Any]]) -> "Pipeline":
        """Any function from iterator to iterator. It runs serially, and cannot be resumed."""
        return self._then(Compose(stage))

    def decode_image(
        self,
        size: Size | None = None,
        *,
        buckets: Sequence[tuple[int, int]] | None = None,
        field: str | Sequence[str] | None = None,
        out: str | Sequence[str] = (),
        crop: str = "center",
        fast: bool = False,
        transform: Callable[[Image.Image], Any] | None = None,
        exif: bool = True,
        background: str | tuple[int, int, int] | None = "white",
        scale: Sequence[float] = DecodeImage.scale,
        ratio: Sequence[float] = DecodeImage.ratio,
        flip: bool | float = False,
        device: str | torch.device | None = None,
    ) -> "Pipeline":
        """Replaces the image member by `image`: uint8, 3 x H x W.

        `crop` is "center", "random" (with `scale`, `ratio` and `flip`), "pad" or "fit". `fast`
        decodes large JPEGs less exactly. `buckets`, in place of `size`, are sizes of which each
        picture gets the nearest in aspect. `transform` gets a PIL image. After a `size` or
        `buckets` that is the cropped one, and a PIL result becomes uint8 again:

            pipeline.decode_image(224, crop="random", flip=True, transform=v2.RandAugment())

        A truncated picture is a bad sample, and so is a sample with two and no `field`. The
        pictures of a list of fields get one crop and flip, and by default keep their names.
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
        """Sets `width` and `height`, upright, and `format`, such as "jpeg", from the header alone.

        The picture stays encoded, so damage behind its header is not seen here.

        Args:
            field: The member, where a sample has several pictures.

        Example:
            pipeline.image_info().filter(lambda s: min(s["width"], s["height"]) >= 200)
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

        Example:
            pipeline.decode_image(512, crop="fit").encode_image("jpeg", quality=90)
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
        unless the JSON's `image` or `images` names them. One bad picture makes the sample bad.

        Args:
            max_pixels: A larger picture is shrunk to at most so many, and keeps its shape.
            field: The fields to take, in this order. A sample may lack some of them.
            size, options: As for `decode_image`. Each picture has its own crop and bucket.

        Example:
            ss.parquet("finevision/").decode_images(max_pixels=1_000_000)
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
        """Replaces the image member by several augmented crops, all from one decode.

            large, small = ss.View(224, scale=(0.32, 1)), ss.View(96, scale=(0.05, 0.32))
            pipeline.decode_views({"large": [large] * 2, "small": [small] * 8})

        Each view has its own draws, from the seed, the epoch, the sample and the view's place.

        Args:
            views: For each field a `View`, which gives uint8 3 x H x W, or a list of views of one
                size, which gives V x 3 x H x W.
            field, fast, exif, background: As for `decode_image`.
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
        self, *, field: str | None = None, missing: str = "error", out: str = "text"
    ) -> "Pipeline":
        """Sets `text` from the JSON's `texts`, else the .txt member, else `caption` or `text`.

        Null or empty gives "". A sample with none of them is bad, unless `missing="empty"`.
        """
        return self._then(AltText(_field(field), missing, self._recipe.limits, _out(out)))

    def choose(self, weights: Mapping[str, float] | Sequence[str], *, out: str) -> "Pipeline":
        """Sets `out` to one field's caption, drawn by the weights for each sample and epoch.

        Absent, empty and flagged captions are not drawn. Those in a list share its weight.
        """
        return self._then(Choose(caption_weights(weights), _out(out), self._recipe.limits))

    def decode(self) -> "Pipeline":
        """Reads text, JSON, `cls` and arrays by their extensions, also under `.gz`. No pickle."""
        return self._then(Decode(self._recipe.limits))

    def tokenize(
        self,
        tokenizer: Any,
        *,
        length: int,
        field: str = "text",
        side: str = "left",
        pad: str = "length",
        pad_id: int | None = None,
        add_special_tokens: bool = False,
        out: str | tuple[str, str] | None = None,
    ) -> "Pipeline":
        """Sets `input_ids` and `attention_mask`, of at most `length` tokens with the special ones.

        `tokenizer` is a name, "bytes", or a tokenizer, which is copied and never changed.
        `pad="longest"` pads for each batch. The mask comes from lengths, never from ids.
        `out="t5"` sets `t5_input_ids` and `t5_attention_mask` instead.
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
            train_on: Labels are -100 but for the assistant's words and the token that ends each
                of its turns. With "all" they are -100 only for the pictures.

        Raises:
            ConfigError: The processor does not load, or has no chat template.

        Example:
            samples.decode_images().chat("HuggingFaceTB/SmolVLM-256M-Instruct", length=4096)
        """
        own, recipe = ChatProcessor(processor), self._recipe
        pictures = "images", *(name for name in picture_places(recipe) if name != "video")
        return self._then(
            Chat(own, own.name, length, _field(field), train_on, pictures, recipe.limits)
        )

    def decode_arrays(self, *fields: str, entry: str | None = None) -> "Pipeline":
        """Turns .npy, .npz, safetensors and .pt bytes into tensors, under the same field.

        A file of named tensors gives a dict, or its `entry`. .pt is read with `weights_only`.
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
        """Replaces the video by `video`: uint8, T x 3 x H x W. A cut file is a bad sample.

        Args:
            frame_interval: Takes every n-th frame. A video that is too short for that is bad.
            fps: Takes frames that are `1 / fps` seconds apart instead, and sets `frame_times`.
            start: "spread" takes the frames at the middles of `num_frames` equal spans instead,
                repeats those of a short video, and sets `frame_times`, in seconds.
            start_interval: A random clip starts at a multiple of so many frames.
            size: Each frame covers it, and its middle is kept.

        Example:
            ss.shards("videos/").decode_video(8, start="spread", size=224)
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
            seconds: Takes a clip of at most this length, which begins as `start` says.

        Example:
            ss.shards("speech/").decode_audio(16_000, seconds=30).batch(8, pad=["audio"])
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
        """Keeps the results of the stages before it in LMDB.

        It misses when a source file or a setting changes. It cannot see into your functions:
        change `version` when you change one. It is refused after a random stage.
        """
        return self._then(Cache(str(local_output(path)), shards, readonly, version))

    def join(
        self,
        folder: str | os.PathLike[str],
        *,
        on: str | None = None,
        columns: str | Sequence[str] | None = None,
        prefix: str = "",
        missing: str = "error",
        arrays: bool = False,
    ) -> "Pipeline":
        """Adds each sample's fields from a JSON, JSON Lines or Parquet file for its shard.

        `on` is the column of the keys, by default `__key__` or `key`. A sample with no row is bad,
        unless `missing` is "drop", or "none", which gives it None in each column. With `arrays`,
        lists of numbers come as NumPy arrays, which batch as tensors. From Parquet they have the
        dtype of their column, and so do single numbers.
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
        too_long: str = "error",
        hold: int = 1000,
    ) -> "Pipeline":
        """Rows of `length` tokens that hold whole samples, with `position_ids` and `segment_ids`.

        `fields` have a value for each token, and are padded with `fill`: -100 for `labels`, else
        0. A row's other fields are lists. A longer sample is bad, unless `too_long="cut"`. After
        `chat` it needs no `fields`. `ss.model_inputs` hands a batch of rows to a model.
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
        """Stacks tensors, arrays and numbers, and lists the rest. Only the last batch is short.

        Ragged fields raise, unless `pad` names them, as in `["emb"]`, `{"labels": -100}` or
        `{"emb": {"axis": 0}}`. With `cost`, `size` is a budget: a batch closes
        before the sample that would exceed it. `budget="padded"` counts the largest cost times
        the number of samples, which is what padding will take.

        With `by`, a field or a function, only samples of one bucket share a batch, and `size` may
        map buckets to sizes. When more than `hold` wait, the oldest group leaves as a short batch.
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
        """Turns each list of samples, as an operator yields them, into a batch as `batch` does."""
        return self._then(Collate(fn, paddings(pad)))

    def to(self, device: str | int | torch.device, *, streams: int = 1) -> "Pipeline":
        """Moves all tensors, through pinned memory on a side stream. Later stages run there."""
        return self._then(To(device_name(device), streams))

    def normalize(
        self,
        mean_or_preset: str | float | Sequence[float],
        std: float | Sequence[float] | None = None,
        *,
        dtype: torch.dtype = torch.float32,
        fields: str | Sequence[str] = (),
    ) -> "Pipeline":
        """`(pixels / 255 - mean) / std`. The presets are "clip", "imagenet" and "siglip".

        Floats are taken to run from 0 to 1 already, and are not divided by 255. It changes
        `fields`, by default the image and the video under whatever names they have been given.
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

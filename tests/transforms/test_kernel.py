"""The native kernel against Pillow, and against the libraries' path that stands in for it."""

import io
import random

import numpy as np
import pytest
import torch
from helpers import ROOT, encode, photo, psnr, run, save, succeed
from PIL import Image, ImageOps
from torchvision.transforms.functional import pil_to_tensor

import streamshards as ss
from streamshards.transforms.image import jpeg, jpeg_chunks, native
from streamshards.transforms.image.geometry import Framing, Orientation
from streamshards.transforms.image.jpeg_damage import complaint_about

pytestmark = pytest.mark.skipif(not native.IS_BUILT, reason="the kernel was not built")


def draw(rng):
    """A JPEG of a random size and kind, and the settings of a crop."""
    width, height = rng.randint(60, 451), rng.randint(60, 300)
    picture, exif = photo("chelsea").resize((width, height)), Image.Exif()
    exif[0x0112] = rng.randint(1, 8)
    picture = picture.convert("L") if rng.random() < 0.15 else picture
    options = {"subsampling": rng.randrange(3), "progressive": rng.random() < 0.3, "exif": exif}
    data = encode(picture, quality=90, restart_marker_blocks=rng.choice([0, 3]), **options)
    size = rng.randint(30, 140), rng.randint(30, 140)
    return data, Framing(size, rng.choice(["center", "random", "pad"]), (0.2, 1), (0.5, 2), 0.5)


def with_pillow(data, plan):
    rows, columns = plan.cut
    picture = Image.open(io.BytesIO(data)).convert("RGB")
    for (top, height), (left, width), size in [
        (rows.region, columns.region, (columns.resized, rows.resized)),
        (rows.window, columns.window, None),
    ]:
        picture = picture.crop((left, top, left + width, top + height))
        picture = picture.resize(size, Image.Resampling.BICUBIC) if size else picture
    picture = picture.transpose(Image.Transpose.TRANSPOSE) if plan.turn.transpose else picture
    picture = ImageOps.flip(picture) if plan.turn.flip_rows else picture
    return pil_to_tensor(ImageOps.mirror(picture) if plan.turn.flip_columns else picture)


@pytest.mark.parametrize("seed", range(8))
def test_any_size_subsampling_and_crop_is_near_pillow_and_the_same_in_plain_c(seed):
    rng, compared = random.Random(seed), 0
    for number in range(30):
        data, framing = draw(rng)
        plan = jpeg_chunks.plan_for(jpeg.read_header(data, True), framing, False, number)
        if plan.packed:
            fast, plain = np.zeros((2, 3, *plan.upright_shape), np.uint8)
            assert native._kernel.decode((data,), plan.packed, fast) == b"\1"
            native._kernel.decode((data,), plan.packed, plain, True)
            assert (fast == plain).all()
            assert psnr(torch.from_numpy(fast), with_pillow(data, plan)) > 47, (number, plan)
            compared += 1
    assert compared > 15


def test_what_it_declines_goes_to_the_libraries_within_the_same_chunk(tmp_path, monkeypatch):
    sound, exact = encode(photo("chelsea")), encode(photo("chelsea").resize((80, 64)))
    cut = sound[: len(sound) * 19 // 20] + b"\xff\xd9"
    tiny, rgb = encode(photo().resize((9, 9))), encode(photo("chelsea"), keep_rgb=True)
    pictures = [sound, cut, exact, tiny, rgb, sound] * 8
    shards = ss.shards(save(tmp_path / "0.tar", [(f"{n}.jpg", x) for n, x in enumerate(pictures)]))
    options = {"on_error": "skip", "max_skipped": 1, "workers": 0}
    with_kernel = run(shards.decode_image(64), **options)
    monkeypatch.setattr(native, "IS_BUILT", False)
    jpeg_chunks.usual_plan_for.cache_clear()
    without = run(shards.decode_image(64), **options)
    jpeg_chunks.usual_plan_for.cache_clear()
    assert len(with_kernel) == len(without) == 40
    for ours, theirs in zip(with_kernel, without):
        is_declined = int(ours["__key__"]) % 6 in (2, 3, 4)
        assert ours["image"].equal(theirs["image"]) == is_declined
        assert psnr(ours["image"], theirs["image"]) > 50


def test_a_plan_that_does_not_fit_is_refused_before_anything_is_written():
    data = encode(photo("chelsea"))
    framing = Framing(32, "center", (1, 1), (1, 1), 0)
    plan = jpeg_chunks.plan_for(jpeg.read_header(data, True), framing, False, 0).packed
    with pytest.raises(ValueError, match="does not fit"):
        native._kernel.decode((data,), plan, np.zeros(3 * 32 * 31, np.uint8))
    other = encode(photo("chelsea").reduce(2))
    assert native._kernel.decode((other,), plan, np.zeros(3 * 32 * 32, np.uint8)) == b"\0"


def test_the_kernel_draws_the_crops_that_python_draws():
    rng = random.Random(0)
    for _ in range(3000):
        turn = Orientation(*(rng.random() < 0.3 for _ in range(3)))
        header = jpeg.Header(*(rng.randint(1, rng.choice([9, 3000])) for _ in "hw"), turn, False)
        scale, ratio = (tuple(sorted(rng.uniform(0.01, most) for _ in "ab")) for most in (1.2, 3))
        framing = Framing((rng.randint(1, 300), 96), "random", scale, ratio, rng.random())
        seed, salt = rng.getrandbits(64), rng.getrandbits(64)
        packed, spare = native.draw_cuts(header, native.packed_framing(framing, salt), seed)
        cut, turned = framing.plan(header.height, header.width, turn, seed ^ salt)
        assert (native.unpacked_cut(packed), spare) == ((cut, turned), jpeg.spare_of(cut))


@pytest.mark.parametrize("progressive", [False, True])
def test_only_fast_stops_below_the_crop_and_only_in_a_file_that_has_its_end(progressive):
    sound = encode(photo().resize((120, 512)), progressive=progressive)
    holed = sound[:-60] + b"\xff\xd9"

    def image(data, **options):
        return run(ss.samples([{"jpg": data}]).decode_image(100, **options), workers=0)[0]["image"]

    assert image(holed, fast=True).equal(image(sound))
    for data, fast in ((holed, False), (sound[:-60], True)):
        with pytest.raises(ss.SampleError):
            image(data, fast=fast)


def test_it_finds_a_flaw_wherever_libjpeg_does():
    rng, flawed = random.Random(0), 0
    for _ in range(40):
        sound, _ = draw(rng)
        header = jpeg.read_header(sound, True)
        assert native.finds_no_flaw(sound, header)
        for _ in range(20):
            at = rng.randrange(len(sound))
            data = sound[:at] + rng.randbytes(rng.randrange(3)) + sound[at + rng.choice([1, 99]) :]
            if native.finds_no_flaw(data, header):
                assert complaint_about(data, "RGB") is None
            else:
                flawed += 1
    assert flawed > 400


def test_a_short_fuzzing_under_the_sanitizers_finds_nothing():
    assert "decoded" in succeed([ROOT / "tools/fuzz_kernel", 500]).stdout

import io
import threading

import numpy as np
import pytest
import simplejpeg
import torch
from helpers import (
    BLUE,
    RED,
    WHITE,
    decoded,
    encode,
    flat,
    keys,
    make_shards,
    needs_jpeg_decoder,
    pair,
    photo,
    psnr,
    run,
    save,
)
from PIL import Image, ImageFile, ImageOps
from torchvision import transforms
from torchvision.transforms.functional import pil_to_tensor

import streamshards as ss
from streamshards.transforms.image.jpeg_chunks import plan_for

PHOTO = photo("coffee")


def reference(image, size):
    resize = transforms.Resize(size, transforms.InterpolationMode.BICUBIC)
    return pil_to_tensor(transforms.CenterCrop(size)(resize(image.convert("RGB"))))


def opened(payload):
    return Image.open(io.BytesIO(payload))


@pytest.fixture(params=["kernel", "box resizer", "torch"])
def either_resizer(request, monkeypatch):
    if request.param != "kernel":
        monkeypatch.setattr("streamshards.transforms.image.native.IS_BUILT", False)
        monkeypatch.setattr("streamshards.transforms.image.decode.usual_plan_for", plan_for)
    if request.param == "torch":
        monkeypatch.setattr("streamshards.transforms.image.resize.HAS_BOX_RESIZER", False)
        # What is remembered belongs to the other resizer.
        monkeypatch.setattr("streamshards.transforms.image.jpeg_chunks._local", threading.local())


@pytest.mark.usefixtures("either_resizer")
@pytest.mark.parametrize(
    "shape", [(600, 400), (399, 599), (224, 224), (225, 301), (90, 61), (1999, 1401)]
)
def test_pixels_match_pillow_and_torchvision(shape, tmp_path):
    payload = encode(PHOTO.resize(shape), quality=85)
    expected = reference(opened(payload), 224)
    image = decoded(tmp_path, payload, 224)
    assert (image.dtype, image.shape, image.is_contiguous()) == (torch.uint8, (3, 224, 224), True)
    assert psnr(image, expected) >= 50
    assert psnr(decoded(tmp_path, payload, 224, fast=True), expected) >= 35


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "AVIF", "BMP", "TIFF"])
def test_formats_are_told_by_their_bytes_and_a_cut_one_is_bad(kind, tmp_path, monkeypatch):
    payload = encode(PHOTO.resize((150, 100)), kind)
    assert torch.equal(decoded(tmp_path, payload), pil_to_tensor(opened(payload).convert("RGB")))
    for lenient in (False, True):
        monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient)
        assert decoded(tmp_path, payload, 8).shape == (3, 8, 8)
        with pytest.raises(ss.SampleError):
            decoded(tmp_path, payload[: len(payload) // 2], 32)


@pytest.mark.parametrize("kind", ["EPS", "PPM", "ICO", "TGA"])
def test_other_formats_never_reach_pillow(kind, tmp_path):
    with pytest.raises(ss.SampleError, match="it is not a JPEG"):
        decoded(tmp_path, encode(flat(RED), kind))


def test_a_cut_jpeg_with_an_end_marker_is_not_grey(tmp_path):
    payload = encode(PHOTO)
    with pytest.raises(ss.SampleError, match="ends before"):
        decoded(tmp_path, payload[: len(payload) // 2] + b"\xff\xd9")


def test_what_pillow_decodes_whole_is_never_refused(tmp_path):
    payload = encode(PHOTO)
    tables = payload.index(b"\xff\xdb")
    odd = [
        payload + b"trailing junk",
        payload[:tables] + b"\0\0\0" + payload[tables:],
        payload[:-2] + b"\0\1\2\3" * 8 + b"\xff\xd9",
        payload.replace(b"JFIF\0\1", b"JFIF\0\7"),
        encode(PHOTO, exif=b"Exif\0\0II*\0\xff\xff\xff\x7f"),
        encode(PHOTO, icc_profile=b"nonsense"),
        encode(PHOTO, keep_rgb=True),
        encode(PHOTO, "MPO", save_all=True, append_images=[PHOTO]),
    ]
    for each in odd:
        assert psnr(decoded(tmp_path, each), pil_to_tensor(opened(each))) > 60


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGBA", "CMYK", "I;16", "F"])
def test_plain_conversion_equals_pillows(mode, tmp_path):
    source = PHOTO.convert("L").convert("I") if mode == "I;16" else PHOTO
    payload = encode(source.convert(mode), "TIFF")
    image = decoded(tmp_path, payload, exif=False, background=None)
    assert torch.equal(image, pil_to_tensor(opened(payload).convert("RGB")))


def test_transparency_shows_the_background(tmp_path):
    palette = encode(flat(0, "P"), "PNG", transparency=0)
    assert decoded(tmp_path, palette)[:, 0, 0].tolist() == list(WHITE)
    half = encode(flat((0, 0, 0, 128), "RGBA"), "PNG")
    assert decoded(tmp_path, half, background=(0, 200, 0))[:, 0, 0].tolist() == [0, 100, 0]


@pytest.mark.usefixtures("either_resizer")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(orientation, kind, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    payload = encode(PHOTO.resize((301, 200)), kind, exif=exif)
    upright = ImageOps.exif_transpose(opened(payload))
    assert torch.equal(decoded(tmp_path, payload), pil_to_tensor(upright))
    assert torch.equal(decoded(tmp_path, payload, transform=pil_to_tensor), pil_to_tensor(upright))
    assert psnr(decoded(tmp_path, payload, 64), reference(upright, 64)) > 45
    assert torch.equal(decoded(tmp_path, payload, exif=False), pil_to_tensor(opened(payload)))


@pytest.mark.usefixtures("either_resizer")
@pytest.mark.parametrize("shape", [(1, 1), (1, 30000), (30000, 2), (3, 7)])
@pytest.mark.parametrize("crop", ["center", "random", "pad", "fit"])
def test_extreme_shapes(shape, crop, tmp_path):
    image = decoded(tmp_path, encode(flat(RED, size=shape)), 224, crop=crop, background=RED)
    assert max(image.shape[1:]) <= 224 if crop == "fit" else image.shape == (3, 224, 224)
    assert (image.int() - torch.tensor(RED).view(3, 1, 1)).abs().max() < 8


def test_crops(tmp_path):
    payload = encode(flat(BLUE, size=(200, 100)), "PNG")
    assert decoded(tmp_path, payload, (30, 50)).shape == (3, 30, 50)
    assert decoded(tmp_path, payload, 50, crop="fit").shape == (3, 25, 50)
    assert decoded(tmp_path, payload, 500, crop="fit").shape == (3, 100, 200)
    column = decoded(tmp_path, payload, 40, crop="pad")[:, :, 0].T.tolist()
    assert column == [list(WHITE)] * 10 + [list(BLUE)] * 20 + [list(WHITE)] * 10


def test_random_crops_follow_seed_scale_and_flip(tmp_path):
    ramp = Image.fromarray(np.tile(np.arange(256, dtype=np.uint8), (256, 1)))
    path = save(tmp_path / "x.tar", [(f"{n}.png", encode(ramp, "PNG")) for n in range(60)])
    pipeline = ss.shards(path).decode_image(
        64, crop="random", scale=(0.25, 0.25), ratio=(1, 1), flip=True
    )

    def ends(**options):
        return [
            (int(s["image"][0, 0, 0]), int(s["image"][0, 0, -1])) for s in run(pipeline, **options)
        ]

    drawn = ends(seed=1)
    assert drawn == ends(seed=1, workers=0) != ends(seed=2)
    assert all(124 <= abs(right - left) <= 128 for left, right in drawn)
    assert 15 < sum(left > right for left, right in drawn) < 45
    assert len({min(pair) for pair in drawn}) > 30


def test_too_many_pixels_are_refused_from_the_header(tmp_path):
    payload = bytearray(encode(flat(RED)))
    frame = payload.index(b"\xff\xc0")
    payload[frame + 5 : frame + 9] = (60000).to_bytes(2, "big") * 2
    with pytest.raises(ss.SampleError, match="60000 x 60000 pixels.*Limits"):
        decoded(tmp_path, bytes(payload), 8)
    path = save(tmp_path / "x.tar", [("a.png", encode(flat(RED), "PNG"))])
    with pytest.raises(ss.SampleError, match="pixels"):
        list(ss.shards(path, limits=ss.Limits(pixels=100)).decode_image())


def test_a_delivered_tensor_is_never_overwritten(tmp_path):
    pipeline = ss.shards(make_shards(tmp_path, [60])).decode_image(16)
    for chain in (pipeline, pipeline.batch(4)):
        held = [(item["image"], item["image"].clone()) for item in chain]
        assert all(torch.equal(*both) for both in held)


@needs_jpeg_decoder
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_decoding_on_a_device_falls_back_for_each_image(device, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    whole = encode(PHOTO)
    scan = whole.index(b"\xff\xda")
    payloads = {
        "plain": whole,
        "progressive": encode(PHOTO, progressive=True),
        "grey": encode(PHOTO.convert("L")),
        "turned": encode(PHOTO, exif=exif),
        "cmyk": encode(PHOTO.convert("CMYK")),
        "png": encode(PHOTO, "PNG"),
        "cut": whole[:9000],
        "damaged": whole[: scan + 4] + b"\7" + whole[scan + 5 :],
    }
    source = ss.shards(save(tmp_path / "x.tar", [(f"{k}.jpg", v) for k, v in payloads.items()]))
    (expected,) = run(source.decode_image(128).batch(9), on_error="skip")
    (batch,) = run(source.decode_image(128, device=device).batch(9), on_error="skip")
    assert batch["__key__"] == expected["__key__"] == list(payloads)[:-2]
    assert batch["image"].device.type == device
    assert min(map(psnr, batch["image"].cpu(), expected["image"])) >= 35


@pytest.mark.parametrize("shape", [(700, 520), (1100, 800), (1700, 1300)])
@pytest.mark.parametrize("quality", [20, 50, 75, 95])
def test_shortcuts_keep_the_tolerances_on_progressive_jpegs(shape, quality, tmp_path):
    payload = encode(photo().resize(shape), quality=quality, progressive=True)
    expected = reference(opened(payload), 224)
    assert psnr(decoded(tmp_path, payload, 224), expected) >= 50
    assert psnr(decoded(tmp_path, payload, 224, fast=True), expected) >= 35


@pytest.mark.parametrize(("quality", "drops_the_scan"), [(85, True), (40, False)])
def test_only_fast_drops_the_last_scan_and_only_a_fine_one(quality, drops_the_scan, tmp_path):
    payload = encode(PHOTO, quality=quality, progressive=True)
    shorter = payload[: payload.rindex(b"\xff\xda")] + b"\xff\xd9"
    for fast in (False, True):
        whole, without = (decoded(tmp_path, each, 90, fast=fast) for each in (payload, shorter))
        assert torch.equal(whole, without) == (fast and drops_the_scan)


@pytest.mark.parametrize("missing", [2, 500, 20000])
def test_fast_does_not_hide_a_cut_in_the_last_scans(missing, tmp_path):
    payload = encode(PHOTO, quality=90, progressive=True)
    with pytest.raises(ss.SampleError):
        decoded(tmp_path, payload[:-missing], 90, fast=True)


def test_pictures_and_sizes_too_large_for_a_threads_buffers(tmp_path):
    payload = encode(PHOTO.resize((3300, 2600)))
    assert psnr(decoded(tmp_path, payload, 1000), reference(opened(payload), 1000)) >= 50
    payload = encode(PHOTO)
    assert psnr(decoded(tmp_path, payload, 2100), reference(opened(payload), 2100)) >= 50


def mixed_pictures():
    """Neighbours that take different ways through the decoder, of which two are bad."""
    pictures = []
    for number in range(70):
        image = PHOTO.rotate(5 * number).resize((120 + number, 160 - number))
        exif = Image.Exif()
        exif[0x0112] = number % 8 + 1
        pictures.append(encode(image, **({"exif": exif} if number % 3 == 0 else {})))
    pictures[20] = encode(PHOTO, "PNG")
    pictures[30] = encode(PHOTO.convert("CMYK"))
    pictures[40] = pictures[40][:-2] + b"\0\1\2\3" * 8 + b"\xff\xd9"
    pictures[50] = pictures[50][:1500] + b"\xff\xd9"
    pictures[60] = pictures[60][:1500]
    return pictures


@pytest.mark.parametrize("processes", [0, 2])
@pytest.mark.parametrize(
    "options",
    [
        {"size": 224},
        {"size": (20, 33)},
        {"size": (48, 32), "crop": "random", "flip": True},
        {"size": 40, "crop": "pad"},
    ],
)
def test_a_batch_holds_what_each_picture_gives_alone(options, processes, tmp_path):
    pictures = mixed_pictures()
    source = ss.shards(save(tmp_path / "x.tar", [(f"{n}.jpg", p) for n, p in enumerate(pictures)]))
    # A list of images goes through the decoder one by one.
    alone = source.filter(lambda sample: sample.update(jpg=[sample["jpg"]]) or True)
    alone = run(alone.decode_image(**options), on_error="skip", workers=0)
    together = source.filter(bool).decode_image(**options)
    batches = run(together.batch(25), on_error="skip", processes=processes)
    assert keys(batches) == keys(alone) == [str(n) for n in range(70) if n not in (50, 60)]
    expected = torch.stack([sample["image"][0] for sample in alone])
    assert torch.equal(torch.cat([batch["image"] for batch in batches]), expected)
    samples = run(together, on_error="skip", processes=processes)
    assert torch.equal(torch.stack([sample["image"] for sample in samples]), expected)


def test_users_code_sees_tensors_however_the_chain_goes_on(tmp_path):
    chain = ss.shards(make_shards(tmp_path, [30])).decode_image(8).alt_text()
    chain = chain.tokenize("bytes", length=6)
    expected = torch.stack([sample["image"] for sample in chain])

    def only_tensors(sample):
        return all(torch.is_tensor(sample[field]) for field in ("image", "input_ids"))

    (filtered,) = chain.filter(only_tensors).keep("image").batch(30)
    assert torch.equal(filtered["image"], expected)
    assert list(chain.batch(30, collate=lambda samples: all(map(only_tensors, samples)))) == [True]
    assert len(list(chain.batch(30, cost=only_tensors))) == 1
    ((images, ids, names),) = chain.to_tuple("image", "input_ids", "__key__").batch(30)
    assert torch.equal(images, expected)
    assert (ids.shape, len(names)) == ((30, 6), 30)


def test_jpegs_of_different_shapes_do_not_stack(tmp_path):
    path = save(tmp_path / "x.tar", [*pair("a"), ("b.jpg", encode(PHOTO))])
    with pytest.raises(ss.StreamShardsError, match="different shapes"):
        list(ss.shards(path).decode_image(99, crop="fit").batch(2))


def test_an_enlarged_crop_that_begins_exactly_on_a_source_pixel(tmp_path):
    picture = PHOTO.resize((494, 370))
    expected = pil_to_tensor(picture.resize((598, 448), Image.Resampling.BICUBIC))[..., 11:587]
    assert psnr(decoded(tmp_path, encode(picture, "PNG"), (448, 576)), expected) >= 50


@pytest.mark.parametrize("sampling", ["444", "420", "422", "440", "411"])
def test_each_chroma_subsampling_keeps_the_tolerances_at_each_scale(sampling):
    data = simplejpeg.encode_jpeg(np.tile(photo(), (3, 3, 1)), 90, colorsubsampling=sampling)
    whole = Image.open(io.BytesIO(data))
    for size in (277, 139, 109, 69, 54, 34):
        expected = pil_to_tensor(whole.resize((size, size), Image.Resampling.BICUBIC))
        for fast, least in ((False, 50 if size > 50 else 49.5), (True, 35)):
            (got,) = run(ss.samples([{"jpg": data}]).decode_image(size, fast=fast), workers=0)
            assert psnr(got["image"], expected) >= least, (size, fast)

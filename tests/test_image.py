import io

import numpy as np
import pytest
import torch
from helpers import BLUE, RED, WHITE, decoded, encode, flat, make_shards, photo, psnr, run, save
from PIL import Image, ImageFile, ImageOps
from torchvision import transforms
from torchvision.transforms.functional import pil_to_tensor

import streamshards as ss

PHOTO = photo("coffee")


def reference(image, size):
    resize = transforms.Resize(size, transforms.InterpolationMode.BICUBIC)
    return pil_to_tensor(transforms.CenterCrop(size)(resize(image.convert("RGB"))))


def opened(payload):
    return Image.open(io.BytesIO(payload))


@pytest.fixture(params=["box resizer", "torch"])
def either_resizer(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr("streamshards.stages.resize.HAS_BOX_RESIZER", False)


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

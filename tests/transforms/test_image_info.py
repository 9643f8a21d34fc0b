"""`image_info` and `encode_image`."""

import io
import json

import pytest
import torch
from helpers import RED, encode, flat, photo, psnr
from PIL import ExifTags, Image

import streamshards as ss


def one(**fields):
    return ss.samples([{"__key__": "a", **fields}])


def turned(kind, orientation=6):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return encode(flat(RED), kind, exif=exif)


def with_exif_last(png):
    start = png.index(b"eXIf") - 4
    stop = start + int.from_bytes(png[start : start + 4]) + 12
    return png[:start] + png[stop:-12] + png[start:stop] + png[-12:]


PICTURES = {
    **{x.lower(): encode(flat(RED), x) for x in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "AVIF")},
    **{f"{x.lower()} turned": turned(x) for x in ("JPEG", "PNG", "WEBP", "TIFF", "AVIF")},
    "jpeg flipped": turned("JPEG", 2),
    "jpeg cmyk": encode(flat(0, "CMYK")),
    "png turned at its end": with_exif_last(turned("PNG")),
}


@pytest.mark.parametrize("name", PICTURES)
def test_the_size_is_that_of_the_decoded_picture(name):
    (sample,) = one(image=PICTURES[name]).image_info().decode_image()
    size = (48, 64) if "turned" in name else (64, 48)
    assert (sample["width"], sample["height"], sample["format"]) == (*size, name.split()[0])
    assert sample["image"].shape == (3, *size[::-1])


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_it_reads_only_the_header(kind):
    (sample,) = one(jpg=encode(photo(), kind)[:2000]).image_info()
    assert (sample["width"], sample["format"], len(sample["jpg"])) == (512, kind.lower(), 2000)


def test_what_is_no_picture_is_a_bad_sample():
    with pytest.raises(ss.SampleError, match="it begins b'<html>"):
        list(one(jpg=b"<html>").image_info())
    two = one(jpg=PICTURES["jpeg"], png=PICTURES["png turned"])
    assert next(iter(two.image_info(field="png")))["width"] == 48
    with pytest.raises(ss.SampleError, match="several images"):
        list(two.image_info())


@pytest.mark.parametrize(("format", "member"), [("jpeg", "jpg"), ("png", "png"), ("webp", "webp")])
def test_a_resized_picture_becomes_a_member_and_its_size_follows(format, member):
    record = json.dumps({"width": 512, "height": 512, "format": "poster", "url": "u"}).encode()
    resized = one(png=encode(photo(), "PNG"), json=record).image_info().decode_image((96, 128))
    (before,), (sample,) = resized, resized.encode_image(format)
    assert {x for x in sample if x[0] != "_"} == {member, "json", "width", "height", "format"}
    assert (sample["width"], sample["height"], sample["format"]) == (128, 96, format)
    expected = {"width": 128, "height": 96, "format": "poster", "url": "u"}
    assert json.loads(sample["json"]) == expected
    assert Image.open(io.BytesIO(sample[member])).format == format.upper()
    (again,) = resized.encode_image(format).decode_image()
    assert psnr(again["image"], before["image"]) > (99 if format == "png" else 29)


def test_quality_and_other_fields():
    resized = one(jpg=encode(photo()), json=b'{"a":  1}').decode_image(128)
    (low,), (high,) = (resized.encode_image(quality=n) for n in (30, 95))
    assert 2 * len(low["jpg"]) < len(high["jpg"]) and "width" not in low
    assert low["json"] == b'{"a":  1}'
    mask = one(jpg=b"", mask=torch.zeros(4, 6, dtype=torch.uint8), width=99)
    (sample,) = mask.encode_image("png", field="mask")
    assert (Image.open(io.BytesIO(sample["mask.png"])).size, sample["width"]) == ((6, 4), 99)


def test_refusals():
    with pytest.raises(ss.ConfigError, match="format"):
        one().encode_image("gif")
    with pytest.raises(ss.ConfigError, match="1 to 100"):
        one().encode_image(quality=101)
    with pytest.raises(ss.SampleError, match="no field 'image', only 'jpg'"):
        list(one(jpg=b"").encode_image())
    with pytest.raises(ss.SampleError, match="uint8"):
        list(one(image=torch.zeros(3, 4, 4)).encode_image())
    with pytest.raises(ss.StreamShardsError, match="has 'jpg' already"):
        list(one(jpg=b"", image=flat(RED)).encode_image())

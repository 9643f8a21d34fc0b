"""Pictures that are cut, very large, of rare formats or made to do harm."""

import io
import itertools
import random
import struct
import sys
import threading
import zlib

import pytest
import torch
from helpers import (
    BLUE,
    LFS_POINTER,
    RED,
    decoded,
    encode,
    flat,
    keys,
    needs_jpeg_decoder,
    photo,
    psnr,
    run,
    save,
    succeed,
    wait_until,
)
from PIL import Image, ImageFile, PngImagePlugin

import streamshards as ss
from streamshards.transforms.image import jpeg_damage
from streamshards.transforms.image.budget import room_for

PHOTO = photo("coffee").resize((240, 160))
END = b"\xff\xd9"
JPEGS = {
    "baseline": encode(PHOTO, quality=90),
    "optimized": encode(PHOTO, optimize=True),
    "progressive": encode(PHOTO, progressive=True),
    "restarts": encode(PHOTO, restart_marker_rows=1),
    "grey": encode(PHOTO.convert("L")),
    "cmyk": encode(PHOTO.convert("CMYK")),
}


def shard_of(tmp_path, pictures, field="jpg"):
    return ss.shards(save(tmp_path / "x.tar", [(f"{k}.{field}", v) for k, v in pictures.items()]))


def chunk(kind, data):
    return len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)


def png(width, height, rows, depth=8, colours=2):
    header = struct.pack(">IIBBBBB", width, height, depth, colours, 0, 0, 0)
    chunks = chunk(b"IHDR", header), chunk(b"IDAT", rows), chunk(b"IEND", b"")
    return b"".join((b"\x89PNG\r\n\x1a\n", *chunks))


@pytest.mark.parametrize("lenient", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"size": 32}, pytest.param({"size": 32, "device": "cpu"}, marks=needs_jpeg_decoder)],
    ids=str,
)
@pytest.mark.parametrize("kind", JPEGS)
def test_a_jpeg_whose_data_ends_early_is_bad(kind, options, lenient, tmp_path, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient)
    whole = JPEGS[kind]
    sound = {"whole": whole, "padded": whole + bytes(500), "signed": whole + b"made by a camera"}
    sound["stray bytes"] = whole[:-2] + bytes(40) + END
    cut = {}
    for percent in (30, 55, 80, 97):
        start = whole[: len(whole) * percent // 100]
        zeros = bytes(len(whole) - len(start))
        tails = {"cut": b"", "closed": END, "zeros": zeros, "hole": zeros[2:] + END}
        cut |= {f"{name} at {percent}": start + tail for name, tail in tails.items()}
    pipeline = shard_of(tmp_path, sound | cut).decode_image(**options)
    samples = run(pipeline, on_error="skip", workers=0)
    assert keys(samples) == list(sound)
    assert all(psnr(each["image"], samples[0]["image"]) > 35 for each in samples)


@pytest.fixture
def no_warnings_yet(monkeypatch):
    monkeypatch.setattr(jpeg_damage, "_warnings", itertools.count(1))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"size": 32},
        {"transform": lambda image: image.size},
        pytest.param({"size": 32, "device": "cpu"}, marks=needs_jpeg_decoder),
    ],
    ids=["whole", "resized", "transform", "device"],
)
@pytest.mark.parametrize("kind", JPEGS)
def test_damage_inside_a_jpeg_is_refused_or_named(kind, options, tmp_path, caplog, no_warnings_yet):
    whole = JPEGS[kind]
    untidy = {
        "padded": whole[:-2] + bytes(400) + END,
        "gap": whole.replace(b"\xff\xdb", b"between two segments\xff\xdb", 1),
    }
    damaged = {}
    for percent in range(30, 90, 5):
        at, noise = len(whole) * percent // 100, random.Random(percent).randbytes(600)
        damaged[f"at {percent}"] = whole[:at] + noise.replace(b"\xff", b"\1") + whole[at:]
    pipeline = shard_of(tmp_path, untidy | damaged).decode_image(**options)
    delivered = keys(run(pipeline, on_error="skip", workers=0))
    named = [key for key in untidy | damaged if f"{key!r}: " in caplog.text and key in delivered]
    assert delivered == [*untidy, *named]


def test_a_jpeg_with_restart_markers_out_of_order_is_bad(tmp_path):
    pipeline = shard_of(tmp_path, {"a": JPEGS["restarts"].replace(b"\xff\xd3", b"\xff\xd5")})
    with pytest.raises(ss.SampleError, match="damaged: found marker 0xd5 instead of RST3"):
        run(pipeline.decode_image(32))


def test_only_so_many_doubtful_jpegs_are_named(tmp_path, caplog, no_warnings_yet):
    data = JPEGS["baseline"][:-2] + b"a writer's own bytes, after the picture" + END
    assert len(run(shard_of(tmp_path, dict.fromkeys(range(120), data)).decode_image(16))) == 120
    assert caplog.text.count("may be garbled") == 100
    assert caplog.text.count("further ones are not named") == 1


@pytest.mark.parametrize("place", ["before", "after"])
@pytest.mark.parametrize("kind", ["xmp", "text", "profile"])
def test_large_metadata_keeps_neither_a_png_nor_its_orientation_out(kind, place, tmp_path):
    large, exif = b"<rdf:li>0123456789</rdf:li>" * 100_000, Image.Exif()
    assert len(large) > PngImagePlugin.MAX_TEXT_CHUNK
    exif[0x0112] = 6
    xmp = zlib.compress(b'<x tiff:Orientation="6"/>' + large)
    extra = {
        "xmp": chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + xmp),
        "text": chunk(b"zTXt", b"workflow\0\0" + zlib.compress(large)),
        "profile": chunk(b"iCCP", b"printer\0\0" + zlib.compress(large)),
    }[kind]
    plain = encode(flat(RED), "PNG", **({} if kind == "xmp" else {"exif": exif}))
    at = 33 if place == "before" else -12
    image = decoded(tmp_path, plain[:at] + extra + plain[at:])
    assert (image.shape, tuple(image[:, 0, 0].tolist())) == ((3, 64, 48), RED)


def heic(image):
    import pillow_heif

    pillow_heif.from_pillow(image).save(file := io.BytesIO(), quality=95)
    return file.getvalue()


def jpeg_xl(image):
    import pillow_jxl  # noqa: F401

    return encode(image, "JXL", lossless=True)


@pytest.mark.parametrize(
    ("field", "make", "module", "package"),
    [
        ("HEIC", heic, "pillow_heif", "pillow-heif"),
        ("jxl", jpeg_xl, "pillow_jxl.JpegXLImagePlugin", "pillow-jxl-plugin"),
    ],
)
def test_formats_of_plugins(field, make, module, package, tmp_path, monkeypatch):
    data = make(PHOTO)
    pipeline = shard_of(tmp_path, {"a": data, "cut": data[:-900]}, field).decode_image()
    (sample,) = run(pipeline, on_error="skip")
    assert psnr(sample["image"], decoded(tmp_path / "png", encode(PHOTO, "PNG"))) > 30
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ss.SampleError, match=f"pip install {package}"):
        list(pipeline)


@pytest.mark.parametrize("field", ["PNG", ".png", "webp;png", "WEBP;Png;jpg"])
def test_field_takes_any_case_and_choices(field, tmp_path):
    members = [("a.jpg", encode(flat(RED))), ("a.PNG", encode(flat(BLUE), "PNG"))]
    (sample,) = ss.shards(save(tmp_path / "x.tar", members)).decode_image(field=field)
    assert tuple(sample["image"][:, 0, 0].tolist()) == BLUE


@pytest.mark.parametrize(
    ("field", "stage"),
    [("jpg", "decode_image"), ("txt", "alt_text"), ("json", "alt_text"), ("npy", "decode_arrays")],
)
def test_a_git_lfs_pointer_is_called_one(field, stage, tmp_path):
    with pytest.raises(ss.SampleError, match="Git LFS pointer"):
        list(getattr(shard_of(tmp_path, {"a": LFS_POINTER}, field), stage)())


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
def test_no_header_ends_a_skipping_run(tmp_path):
    pictures = {"wide": png(40_000_000, 1, zlib.compress(b"\0"), depth=16, colours=6)}
    assert len(pictures["wide"]) == 66
    rng, small = random.Random(0), flat(RED, size=(8, 8))
    for kind in ("JPEG", "GIF", "BMP", "TIFF", "WEBP", "AVIF"):
        whole = encode(small, kind)
        for at in range(4, min(len(whole), 200)):
            number = rng.choice((40_000_000, (1 << 31) - 1)).to_bytes(
                4, rng.choice(("big", "little"))
            )
            pictures[f"{kind}-{at}"] = whole[:at] + number + whole[at + 4 :]
    pictures["last"] = encode(small)
    path = save(tmp_path / "x.tar", [(f"{key}.jpg", data) for key, data in pictures.items()])
    pipeline = ss.shards(path).decode_image(8)
    with pipeline.loader(on_error="skip", max_skipped=1) as loader:
        assert keys(loader)[-1] == "last"
    assert "side_pixels" in loader.skipped[0].reason


@pytest.mark.parametrize("crop", ["center", "random", "pad", "fit"])
def test_slivers(crop, tmp_path):
    shapes = (1, 3_000_000), (3_000_000, 2), (1, 1)
    pictures = {n: encode(flat(RED, size=shape), "PNG") for n, shape in enumerate(shapes)}
    samples = run(shard_of(tmp_path, pictures).decode_image(16, crop=crop))
    darkest = [sample["image"].amin((1, 2)).tolist() for sample in samples]
    assert darkest == [pytest.approx(RED, abs=4)] * 3


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "I;16"])
@pytest.mark.parametrize("options", [{}, {"size": 50}, {"size": 300, "crop": "random"}], ids=str)
def test_a_picture_in_bands_gives_what_it_gives_whole(mode, options, tmp_path, monkeypatch):
    image = PHOTO.convert("L").convert("I").point(lambda v: v * 200) if mode == "I;16" else PHOTO
    data = encode(image.convert(mode), "PNG")
    whole = decoded(tmp_path, data, **options)
    monkeypatch.setattr("streamshards.transforms.image.pillow._BAND_PIXELS", 5000)
    assert psnr(decoded(tmp_path, data, **options), whole) >= 50


@pytest.mark.slow
def test_workers_decode_the_largest_pictures_in_turn(tmp_path):
    side, packer = 16_000, zlib.compressobj(1)
    rows = b"".join(packer.compress(b"\0" + bytes(RED) * side) for _ in range(side))
    data = png(side, side, rows + packer.flush())
    path = save(tmp_path / "x.tar", [(f"{n}.png", data) for n in range(3)])
    code = f"""import re, streamshards as ss
samples = ss.shards({path!r}).decode_image(32).loader(workers=3)
print(sum(sample["image"][0, 0, 0] == {RED[0]} for sample in samples).item())
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])"""
    count, kibibytes = map(int, succeed([sys.executable, "-c", code]).stdout.split())
    assert count == 3
    assert kibibytes << 10 < 2 << 30


def test_small_pictures_share_the_budget_and_a_large_one_waits():
    order = []

    def large():
        order.append("asks")
        with room_for(1 << 40):
            order.append("large")

    with room_for(1000), room_for(1000):
        (thread := threading.Thread(target=large)).start()
        wait_until(lambda: order)
        order.append("small")
    thread.join()
    assert order == ["asks", "small", "large"]


@needs_jpeg_decoder
def test_a_dead_device_decoder_is_reported(tmp_path, monkeypatch):
    def dead(*_, **__):
        raise RuntimeError("nvjpegCreateEx failed: 6")

    pipeline = shard_of(tmp_path, {"a": JPEGS["baseline"]})
    monkeypatch.setattr("torchcodec.decoders.decode_jpeg", dead)
    with pytest.warns(RuntimeWarning, match="fails even on a sound picture.*nvjpegCreateEx"):
        (sample,) = pipeline.decode_image(32, device="cpu")
    assert torch.equal(sample["image"], next(iter(pipeline.decode_image(32)))["image"])

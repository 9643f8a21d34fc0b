"""Small shards as people really make them, each with its right result."""

import io
import tarfile
from typing import Any

from helpers import BLUE, GREY, RED, WHITE, encode, flat, gzipped, pair, record, tar
from PIL import Image

Case = tuple[bytes, dict[str, Any]]
A, B = pair("a", RED, "one"), pair("b", BLUE, "two")
BOTH = {"samples": {"a": ["one", RED], "b": ["two", BLUE]}}
ONLY_B = {"samples": {"b": ["two", BLUE]}, "bad": ["a"]}
BROKEN = {"broken": True}


def with_image(payload: bytes, colour: Any) -> Case:
    return tar([("a.jpeg", payload), A[1]]), {"samples": {"a": ["one", colour]}}


def with_text(name: str, payload: bytes, text: str) -> Case:
    return tar([A[0], (name, payload)]), {"samples": {"a": [text, RED]}}


def with_key(key: str, dialect: int) -> Case:
    return tar(pair(key, RED, "one"), dialect), {"samples": {key: ["one", RED]}}


def upside_down() -> bytes:
    image = flat(BLUE, size=(64, 64))
    image.paste(RED, (0, 32, 64, 64))
    exif = Image.Exif()
    exif[0x0112] = 3
    return encode(image, exif=exif)


def cases() -> dict[str, Case]:
    clean = tar(A + B)
    with tarfile.open(fileobj=io.BytesIO(clean)) as archive:
        second = archive.getmember("b.jpeg").offset
    apple = [m for name, data in A + B for m in ((f"._{name}", b"\0\5\26\7"), (name, data))]
    return {
        "clean": (clean, BOTH),
        "dot-slash": (tar([("./", b"")] + [(f"./{n}", d) for n, d in A + B]), BOTH),
        "json-first": (tar(A[::-1] + B[::-1]), BOTH),
        "images-then-json": (tar([A[0], B[0], A[1], B[1]]), BOTH),
        "mixed-extensions": (
            tar([("a.JPG", A[0][1]), A[1], ("b.png", encode(flat(BLUE), "PNG")), B[1]]),
            BOTH,
        ),
        "made-on-macos": (tar([(".DS_Store", b"\0"), *apple]), BOTH),
        "stray-readme": (tar([A[0], ("README", b"hello"), A[1], *B]), BOTH),
        "gzip-named-tar": (gzipped(clean), BOTH),
        "long-name-gnu": with_key("d" * 150, tarfile.GNU_FORMAT),
        "accented-name-pax": with_key("v1.0/café 東京", tarfile.PAX_FORMAT),
        "grey": with_image(encode(flat(128, "L")), GREY),
        "cmyk": with_image(encode(flat(RED).convert("CMYK")), RED),
        "progressive": with_image(encode(flat(RED), progressive=True), RED),
        "webp-named-jpeg": with_image(encode(flat(RED), "WEBP"), RED),
        "transparent-png": with_image(encode(flat((0, 0, 0, 0), "RGBA"), "PNG"), WHITE),
        "sixteen-bit-png": with_image(encode(flat(32896, "I;16"), "PNG"), GREY),
        "exif-rotated": with_image(upside_down(), RED),
        "one-pixel": with_image(encode(flat(RED, size=(1, 1))), RED),
        "repeated-texts": with_text("a.json", record("z", "y", "z", "x"), "z; y; x"),
        "null-text": with_text("a.json", record(None), ""),
        "json-with-bom": with_text("a.json", b"\xef\xbb\xbf" + record("café"), "café"),
        "half-an-emoji": with_text("a.json", record("hi \ud83d"), "hi \ufffd"),
        "caption-field": with_text("a.json", b'{"caption": "one", "width": NaN}', "one"),
        "txt-from-windows": with_text("a.txt", b"\xef\xbb\xbfone\r\n", "one"),
        "image-cut-short": (tar([("a.jpeg", A[0][1][:300]), A[1], *B]), ONLY_B),
        "html-named-jpeg": (tar([("a.jpeg", b"<html>404</html>"), A[1], *B]), ONLY_B),
        "no-image": (tar([A[1], *B]), ONLY_B),
        "json-cut-short": (tar([A[0], ("a.json", b'{"texts": [['), *B]), ONLY_B),
        "cut-inside-member": (clean[: second + 700], BROKEN),
        "cut-between-members": (clean[:second], BROKEN),
        "damaged-header": (clean[:second] + b"X" + clean[second + 1 :], BROKEN),
        "error-page": (b"<html>Access denied</html>", BROKEN),
    }

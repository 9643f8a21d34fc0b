"""Write the two benchmark corpora as MetaCLIP-layout shards.

    corpus.py small OUT   # shorter side 374 px, as in MetaCLIP v2; baseline JPEG
    corpus.py web OUT     # longer side 400-2000 px, 15% progressive, mixed chroma

Pixels are mosaics of the CC0 and public-domain photographs inside scikit-image, never
enlarged, so the JPEGs carry as much detail per pixel as real photographs do.
Shards land at OUT/{id % 100}/{id}.tar. Needs pillow and scikit-image.
"""

import argparse
import io
import json
import math
import random
import tarfile
import uuid
from pathlib import Path

from PIL import Image

PHOTOS = ("astronaut", "coffee", "chelsea", "rocket")
VOCABULARY = (
    "a the of with in on and photo stock image vintage red blue small large wooden modern "
    "cat coffee rocket portrait kitchen garden sale free download 2019 wallpaper café 東京 "
    "Straße women's men's launch table morning sleeping close-up view from above"
)
WORDS = VOCABULARY.split()
ASPECTS = (1.0, 4 / 3, 4 / 3, 3 / 2, 3 / 2, 16 / 9, 3 / 4, 2 / 3)


def pick_size(kind: str, rng: random.Random) -> tuple[int, int]:
    aspect = rng.choice(ASPECTS)
    stretch = max(aspect, 1 / aspect)
    if kind == "small":
        short, long = 374, round(374 * stretch)
    else:
        long = round(math.exp(rng.uniform(math.log(400), math.log(2000))))
        short = round(long / stretch)
    return (long, short) if aspect >= 1 else (short, long)


def mosaic(photos: list[Image.Image], size: tuple[int, int], rng: random.Random) -> Image.Image:
    canvas = Image.new("RGB", size)
    for y in range(-rng.randrange(100), size[1], 300):
        x = -rng.randrange(200)
        while x < size[0]:
            photo = rng.choice(photos)
            top = rng.randrange(photo.height - 299)
            canvas.paste(photo.crop((0, top, photo.width, top + 300)), (x, y))
            x += photo.width
    return canvas


def encode(image: Image.Image, kind: str, rng: random.Random) -> bytes:
    out = io.BytesIO()
    if kind == "small":
        image.save(out, "JPEG", quality=85)
    else:
        image.save(
            out,
            "JPEG",
            quality=rng.choice((75, 80, 85, 90)),
            progressive=rng.random() < 0.15,
            subsampling=rng.choice((2, 2, 2, 0)),
        )
    return out.getvalue()


def add(tar: tarfile.TarFile, name: str, payload: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size = len(payload)
    tar.addfile(member, io.BytesIO(payload))


def photographs() -> list[Image.Image]:
    from skimage import data

    return [Image.fromarray(getattr(data, name)()) for name in PHOTOS]


def write_corpus(
    kind: str,
    out: Path,
    shards: int = 8,
    per_shard: int = 512,
    seed: int = 0,
    photos: list[Image.Image] | None = None,
) -> None:
    rng, photos = random.Random(seed), photos or photographs()
    for shard in range(shards):
        path = out / str(shard % 100) / f"{shard}.tar"
        path.parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(path, "w") as tar:
            for _ in range(per_shard):
                key = uuid.UUID(int=rng.getrandbits(128), version=4)
                image = mosaic(photos, pick_size(kind, rng), rng)
                texts = [
                    ["alt", " ".join(rng.choices(WORDS, k=rng.randint(3, 24)))]
                    for _ in range(rng.choice((1, 1, 1, 2, 3)))
                ]
                add(tar, f"./{key}.jpeg", encode(image, kind, rng))
                add(tar, f"./{key}.json", json.dumps({"texts": texts}).encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=("small", "web"))
    parser.add_argument("out", type=Path)
    parser.add_argument("--shards", type=int, default=8)
    parser.add_argument("--per-shard", type=int, default=512)
    args = parser.parse_args()

    write_corpus(args.kind, args.out, args.shards, args.per_shard)


if __name__ == "__main__":
    main()

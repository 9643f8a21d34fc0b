"""Makes up small shards of coloured shapes, for the tutorial and the other examples.

python examples/made_up.py data/
"""

import argparse
import io
import random
import wave
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import streamshards as ss

COLOURS = ("red", "green", "blue", "yellow")
SHAPES = {"triangle": 3, "square": 4, "circle": 40}
SIZES = ((256, 256), (320, 240), (240, 320), (384, 216))


def drawing(number: int) -> tuple[Image.Image, str, str]:
    """A picture, with the colour and the shape in it. Circles are the most common."""
    draws = random.Random(number)
    colour, (shape,) = draws.choice(COLOURS), draws.choices(list(SHAPES), (1, 2, 5))
    width, height = size = draws.choice(SIZES)
    clouds = Image.frombytes("L", (6, 6), draws.randbytes(36)).point(lambda x: 150 + x // 3)
    image = clouds.resize(size, Image.Resampling.BICUBIC).convert("RGB")
    circle = (
        draws.uniform(0.4, 0.6) * width,
        draws.uniform(0.4, 0.6) * height,
        draws.randint(60, 85),
    )
    ImageDraw.Draw(image).regular_polygon(circle, SHAPES[shape], fill=colour)
    return image, colour, shape


def picture(number: int) -> dict:
    image, colour, shape = drawing(number)
    label = COLOURS.index(colour)
    return {"__key__": f"{number:06d}", "jpg": image, "txt": f"a {colour} {shape}", "cls": label}


def crawled(number: int) -> dict:
    """Of ten, one is a thumbnail and one is a smaller copy of another."""
    sample = picture(number - (number % 10 == 9)) | {"__key__": f"{number:06d}"}
    width, height = sample["jpg"].size
    size = {4: (48, 48), 9: (width - 8, height - 8)}.get(number % 10, (width, height))
    return sample | {"jpg": sample["jpg"].resize(size)}


def conversation(number: int) -> dict:
    """With none, one or two pictures."""
    drawings = [drawing(2 * number + n) for n in range(number % 3)]
    answer = " and ".join(f"a {colour} {shape}" for _, colour, shape in drawings) or "nothing"
    messages = [
        {"role": "user", "content": "<image>" * len(drawings) + "What do you see?"},
        {"role": "assistant", "content": f"I see {answer}."},
    ]
    pictures = {f"{n}.jpg": image for n, (image, _, _) in enumerate(drawings)}
    return {"__key__": f"{number:06d}", "json": {"messages": messages}, **pictures}


def speech(number: int) -> dict:
    """Each digit is a tone of a quarter of a second."""
    draws = random.Random(number)
    digits = draws.choices(range(10), k=draws.randint(2, 12))
    tones = [np.sin(np.arange(4000) * (0.1 + 0.05 * digit)) for digit in digits]
    with wave.open(out := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes((np.concatenate(tones) * 9000).astype("<i2").tobytes())
    return {"__key__": f"{number:06d}", "wav": out.getvalue(), "txt": "".join(map(str, digits))}


def shards(sample=picture, count: int = 256, first: int = 0, folder: str | None = None) -> str:
    """Writes `count` samples as four shards, unless they are there, and returns their folder."""
    folder = folder or f"made-up/{sample.__name__}-{first}-{count}"
    if not Path(folder, "sizes.json").exists():
        ss.write(map(sample, range(first, first + count)), folder, shard_samples=-(-count // 4))
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    print(f"64 pictures in {shards(count=64, folder=parser.parse_args().folder)}")

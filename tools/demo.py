"""Packs four photographs into a shard, captions it, and prints alt-text beside caption.

The photographs ship with scikit-image: astronaut (NASA) and rocket (SpaceX) are in the public
domain; coffee (Rachel Michetti) and chelsea (Stefan van der Walt) are CC0.
"""

import argparse
import itertools
import tempfile
import textwrap
from pathlib import Path

from PIL import Image
from skimage import data

import streamshards as ss

ALT_TEXTS = {
    "astronaut": "Eileen Collins, NASA portrait",
    "chelsea": "Chelsea the cat",
    "coffee": "espresso at Pikolo",
    "rocket": "Falcon 9 with DSCOVR",
}


def demonstrate(folder: Path) -> None:
    samples = (
        {"__key__": name, "jpg": Image.fromarray(getattr(data, name)()), "txt": text}
        for name, text in ALT_TEXTS.items()
    )
    ss.write(samples, folder / "shards")
    ss.caption(folder / "shards", folder / "captions")
    print(f"\n{'ALT-TEXT':32}CAPTION")
    for sample in ss.shards(folder / "shards").alt_text().join(folder / "captions"):
        columns = textwrap.wrap(sample["text"], 30), textwrap.wrap(sample["caption"], 66)
        for left, right in itertools.zip_longest(*columns, fillvalue=""):
            print(f"{left:32}{right}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="keeps the shard and the captions")
    with tempfile.TemporaryDirectory() as temporary:
        demonstrate(parser.parse_args().folder or Path(temporary))

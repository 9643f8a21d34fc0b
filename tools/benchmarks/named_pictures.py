"""Twenty freely licensed pictures, with alt-texts that hold names.

The pictures ship with scikit-image, scikit-learn and matplotlib. The alt-texts were written by a
model from each picture's credit, and their names are model-labelled. Every second picture is for
tuning, and the others for measuring.
"""

from importlib.resources import files
from typing import NamedTuple

_FOLDERS = {
    "skimage": "data",
    "sklearn": "datasets/images",
    "matplotlib": "mpl-data/sample_data",
}


class NamedPicture(NamedTuple):
    file: str
    alt: str
    names: tuple[str, ...]
    credit: str

    def read(self) -> bytes:
        package, name = self.file.split("/")
        return files(package).joinpath(_FOLDERS[package], name).read_bytes()


PICTURES = [
    NamedPicture(
        "skimage/astronaut.png",
        "Eileen Collins, NASA portrait",
        ("Eileen Collins", "NASA"),
        "NASA, public domain",
    ),
    NamedPicture(
        "skimage/brick.png",
        "Bricks25 wall texture - CC0Textures",
        ("Bricks25", "CC0Textures"),
        "CC0Textures, CC0",
    ),
    NamedPicture(
        "skimage/camera.png",
        "Cameraman, by Lav Varshney",
        ("Lav Varshney",),
        "Lav Varshney, CC0",
    ),
    NamedPicture(
        "skimage/cell.png",
        "Cell in saline, phase image from Paul Müller",
        ("Paul Müller",),
        "Paul Müller and others, CC0",
    ),
    NamedPicture(
        "skimage/chelsea.png",
        "Chelsea the cat",
        ("Chelsea",),
        "Stefan van der Walt, CC0",
    ),
    NamedPicture(
        "sklearn/china.jpg",
        "Summer Palace, Beijing",
        ("Summer Palace", "Beijing"),
        "danielbuechele on Flickr, CC BY 2.0",
    ),
    NamedPicture(
        "skimage/coffee.png",
        "espresso at Pikolo",
        ("Pikolo",),
        "Rachel Michetti, CC0",
    ),
    NamedPicture(
        "skimage/clock_motion.png",
        "Stefan van der Walt's wall clock",
        ("Stefan van der Walt",),
        "Stefan van der Walt, public domain",
    ),
    NamedPicture(
        "skimage/coins.png",
        "Greek coins from Pompeii | Brooklyn Museum",
        ("Pompeii", "Brooklyn Museum"),
        "Brooklyn Museum, no known copyright restrictions",
    ),
    NamedPicture(
        "sklearn/flower.jpg",
        "Dahlia by vultilion on Flickr",
        ("vultilion", "Flickr"),
        "vultilion on Flickr, CC BY 2.0",
    ),
    NamedPicture(
        "skimage/grass.png",
        "Grass 01 by linolafett on DeviantArt",
        ("linolafett", "DeviantArt"),
        "linolafett, CC0",
    ),
    NamedPicture(
        "matplotlib/grace_hopper.jpg",
        "Commodore Grace Hopper, US Navy",
        ("Grace Hopper", "US Navy"),
        "James S. Davis for the US Navy, public domain",
    ),
    NamedPicture(
        "skimage/gravel.png",
        "Gravel04, free at CC0Textures",
        ("Gravel04", "CC0Textures"),
        "CC0Textures, CC0",
    ),
    NamedPicture(
        "skimage/horse.png",
        "Horse by Andreas Preuss - Openclipart",
        ("Andreas Preuss", "Openclipart"),
        "Andreas Preuss, CC0",
    ),
    NamedPicture(
        "skimage/ihc.png",
        "FHL2 in colonic glands, imaged at CMMI",
        ("FHL2", "CMMI"),
        "Center for Microscopy and Molecular Imaging, no known copyright restrictions",
    ),
    NamedPicture(
        "skimage/hubble_deep_field.jpg",
        "Hubble eXtreme Deep Field (NASA)",
        ("Hubble", "NASA"),
        "NASA, public domain",
    ),
    NamedPicture(
        "skimage/microaneurysms.png",
        "Microaneurysms in the HRF database of Andreas Maier",
        ("HRF", "Andreas Maier"),
        "Andreas Maier, CC0",
    ),
    NamedPicture(
        "skimage/retina.jpg",
        "Normal left eye, from the medical gallery of Mikael Häggström",
        ("Mikael Häggström",),
        "Mikael Häggström, CC0",
    ),
    NamedPicture(
        "skimage/rocket.jpg",
        "Falcon 9 with DSCOVR",
        ("Falcon 9", "DSCOVR"),
        "SpaceX, public domain",
    ),
    NamedPicture(
        "skimage/text.png",
        "Corner detection example from Wikipedia",
        ("Wikipedia",),
        "Wikipedia, public domain",
    ),
]
HALVES = {"tuning": PICTURES[::2], "held out": PICTURES[1::2]}

"""DINO's multi-crop recipe: two large views of each picture, and eight small ones."""

import streamshards as ss

BATCH = 64
_COLOUR = {"flip": 0.5, "jitter": 0.8, "grayscale": 0.2}
VIEWS = {
    "large": [
        ss.View(224, scale=(0.32, 1), blur=1, **_COLOUR),
        ss.View(224, scale=(0.32, 1), blur=0.1, solarize=0.2, **_COLOUR),
    ],
    "small": [ss.View(96, scale=(0.05, 0.32), blur=0.5, **_COLOUR)] * 8,
}


def views_job(source: ss.Pipeline) -> ss.Pipeline:
    return source.decode_views(VIEWS).keep(*VIEWS).batch(BATCH)

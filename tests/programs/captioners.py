"""A small sampling model for tests of the job. Variables make it slow, or kill it."""

import atexit
import os
import signal
import time
from pathlib import Path

import numpy as np
import torch


class Sampler:
    """Draws words from a distribution that depends on the image."""

    def __init__(self, largest_batch=99):
        self.largest_batch = largest_batch
        self.batches = []

    def load(self):
        self.weights = torch.randn(3, 1000, generator=torch.Generator().manual_seed(0))
        self._note("loads", os.getpid())

    def prepare(self, images, texts):
        if any(image.width > 500 for image in images):
            raise ValueError("too wide for this model")
        return torch.tensor(np.array([image.getpixel((0, 0)) for image in images])) / 255, texts

    def generate(self, inputs):
        colours, texts = inputs
        if len(texts) > self.largest_batch:
            torch.empty(1 << 60, dtype=torch.uint8)
        time.sleep(float(os.environ.get("PAUSE", 0)))
        if os.environ.get("DIE_ON") in texts and not self._note("deaths", os.getpid()):
            os.kill(os.getpid(), signal.SIGKILL)
        if os.environ.get("ALWAYS_DIE_ON") in texts:
            self._note("deaths", os.getpid())
            os.kill(os.getpid(), signal.SIGKILL)
        self.batches.append(texts)
        self._note("batches", *texts)
        words = torch.multinomial((colours @ self.weights).softmax(-1), 3).tolist()
        return [f"{text}: {drawn}" for text, drawn in zip(texts, words)]

    def _note(self, name, *words):
        """Appends a line to a file in NOTES, and tells whether the file was there before."""
        if "NOTES" not in os.environ:
            return False
        path = Path(os.environ["NOTES"], name)
        existed = path.exists()
        with path.open("a") as file:
            file.write(" ".join(map(str, words)) + "\n")
        return existed


class Gated(Sampler):
    """Works once the file `go` is in NOTES. Its process notes the outputs there at its end."""

    settings = {"model": "Sampler"}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        out = Path(os.environ["NOTES"], "out")
        atexit.register(lambda: self._note("ends", len(list(out.glob("*.json")))))

    def generate(self, inputs):
        while not Path(os.environ["NOTES"], "go").exists():
            time.sleep(0.01)
        return super().generate(inputs)

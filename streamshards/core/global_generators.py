"""The global random generators of Python, NumPy and torch."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed)


@contextlib.contextmanager
def borrowed_globals() -> Iterator[None]:
    """Gives the caller's generators back as they were."""
    python, numpy, torch_cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(torch_cpu)

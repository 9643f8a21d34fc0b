"""Users' own transforms: after our crop, and with draws that replay in threads."""

import contextlib
import random
import threading
import warnings

import numpy as np
import pytest
import torch
from helpers import encode, photo, plain, resumed, run, stopped
from PIL import ImageOps
from torchvision.transforms import v2

import streamshards as ss

ROWS = [{"n": n} for n in range(100)]
PICTURE = photo("chelsea").reduce(4)
PICTURES = ss.samples([{"image": encode(PICTURE, kind)} for kind in ("JPEG", "PNG") * 6])
pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    "framing",
    [
        {"size": 24, "crop": "random", "flip": True},
        {"size": (20, 40), "crop": "pad"},
        {"buckets": [(16, 24), (24, 16)]},
    ],
)
def test_a_transform_gets_the_cropped_picture(framing):
    def images(**more):
        (batch,) = run(PICTURES.decode_image(**framing, **more).batch(12))
        return batch["image"]

    cropped = images()
    assert images(transform=ImageOps.invert).equal(255 - cropped)
    assert images(transform=ImageOps.grayscale).shape == cropped.shape
    assert images(transform=lambda picture: picture.size) == [cropped.shape[:1:-1]] * 12


def test_without_a_size_the_result_is_kept_as_it_is():
    sample = run(PICTURES.decode_image(transform=ImageOps.grayscale))[0]
    assert (sample["image"].mode, sample["image"].size) == ("L", PICTURE.size)


def test_a_transform_that_fails_costs_one_sample():
    def fail_at_times(picture):
        return picture if torch.rand(()) < 0.5 else 1 / 0

    pipeline = PICTURES.decode_image(8, transform=fail_at_times).batch(12)
    with pipeline.loader(on_error="skip", max_skipped=1) as loader:
        assert 0 < len(next(iter(loader))["image"]) == 12 - len(loader.skipped) < 12


def draw(sample):
    own = torch.Generator().manual_seed(3)
    values = [
        *(torch.rand(2), torch.randint(9, (2,)), torch.randperm(5), torch.empty(2).uniform_()),
        *(torch.distributions.Beta(1.0, 1.0).sample(), torch.ones(9).multinomial(2)),
        *(torch.rand(1, generator=own), torch.nn.functional.dropout(torch.ones(2), 0.5, False)),
    ]
    return {**sample, "drawn": torch.cat([value.flatten().float() for value in values])}


AUGMENT = v2.Compose([v2.RandomResizedCrop(16), v2.RandAugment(), v2.PILToTensor()])
DRAWING = {
    "transform": PICTURES.decode_image(transform=AUGMENT).batch(2),
    "after a crop": PICTURES.decode_image(16, crop="random", transform=v2.RandAugment()).batch(2),
    "map": ss.samples(ROWS).map(draw),
    "seldom": ss.samples(ROWS).map(lambda sample: draw(sample) if sample["n"] == 90 else sample),
    "flat_map": ss.samples(ROWS).flat_map(lambda sample: (draw(sample) for _ in range(2))),
    "collate": ss.samples(ROWS).batch(4, collate=lambda samples: draw(samples[0])),
}


@contextlib.contextmanager
def drawing_all_the_time():
    done = threading.Event()

    def loop():
        while not done.wait(0.0005):
            random.random(), np.random.rand(), torch.rand(1)

    (thread := threading.Thread(target=loop)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@pytest.mark.parametrize("pipeline", DRAWING.values(), ids=DRAWING)
def test_draws_from_torch_replay_in_threads_beside_a_loop_that_draws(pipeline):
    expected, before = plain(run(pipeline, workers=0)), torch.get_rng_state()
    assert plain(run(pipeline, workers=3)) == expected != plain(run(pipeline, seed=1))
    assert torch.get_rng_state().equal(before)
    with drawing_all_the_time():
        first, state = stopped(pipeline, 3, workers=2)
        assert plain(first + resumed(pipeline, state, workers=2)) == expected


def restoring(sample):
    state = torch.get_rng_state()
    first = torch.rand(200)
    torch.set_rng_state(state)
    return first, torch.rand(200)


def seed_everything(seed):
    torch.manual_seed(seed)


def seeding(sample):
    seed = int(torch.randint(1 << 30, ()))
    return [seed_everything(seed) or torch.rand(200) for _ in range(2)]


def forking(sample):
    with torch.random.fork_rng(devices=[]):
        first = torch.rand(200)
    return first, torch.rand(200)


def restoring_late(sample):
    return restoring(sample) if sample["n"] > 80 else (torch.ones(1),) * 2


@pytest.mark.parametrize("paired", [restoring, seeding, forking, restoring_late])
def test_paired_draws_stay_paired(paired):
    with pytest.warns(UserWarning, match="seeds or restores torch's global") as caught:
        pairs = run(ss.samples(ROWS).map(paired), workers=3)
    assert len(caught) == 1 and all(first.equal(second) for first, second in pairs)
    assert len({float(first[0]) for first, _ in pairs}) > 10


@pytest.mark.parametrize(
    ("function", "options", "why"),
    [
        (lambda sample: random.random(), {}, "Python's global"),
        (lambda sample: random.choice("ab") if sample["n"] > 30 else "", {}, "Python's global"),
        (lambda sample: np.random.uniform(), {}, "NumPy's global"),
        (lambda sample: torch.nn.Dropout()(torch.ones(2)), {}, "dropout"),
        (lambda samples: list(torch.rand(len(samples))), {"chunk": 4}, "several samples"),
    ],
)
def test_draws_that_cannot_replay_get_one_warning(function, options, why):
    with pytest.warns(UserWarning, match=f"map.* {why}") as caught:
        assert len(run(ss.samples(ROWS).map(function, **options), workers=2)) == 100
    assert len(caught) == 1


def test_generators_of_its_own_get_no_warning():
    def function(sample, rng):
        return rng.random(), random.Random(1).random(), np.random.default_rng(1).uniform()

    with drawing_all_the_time():
        assert len(run(ss.samples(ROWS).map(function, rng=True))) == 100


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 2}, {"processes": 1}])
@pytest.mark.parametrize("stage", ["map", "flat_map"])
def test_a_function_without_a_return_is_named(stage, options):
    def forgetful(sample):
        sample["n"] += 1

    with pytest.warns(UserWarning, match=rf"^{stage}\(\) has dropped all 100 .* lack a return"):
        assert run(getattr(ss.samples(ROWS), stage)(forgetful).batch(8), **options) == []


def test_a_missing_return_is_named_behind_a_cache_and_in_a_transform(tmp_path):
    with pytest.warns(UserWarning, match="dropped all 100"):
        run(ss.samples(ROWS).map(lambda sample: None).cache(tmp_path, shards=1))
    with pytest.raises(ss.StreamShardsError, match="transform returned None"):
        run(PICTURES.decode_image(8, transform=lambda picture: None), on_error="skip")


def test_a_long_stream_does_not_wait_for_its_end_to_say_so():
    with pytest.raises(UserWarning, match="lack a return"):
        run(ss.samples(ROWS).repeat().map(lambda sample: None), workers=0)
    with warnings.catch_warnings(action="error"):
        assert len(run(ss.samples(ROWS).map(lambda s: s if s["n"] == 99 else None))) == 1

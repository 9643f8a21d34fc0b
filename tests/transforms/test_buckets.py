import pytest
from helpers import RED, encode, flat, needs_jpeg_decoder, photo, psnr, run, save
from PIL import Image, ImageOps
from torchvision.transforms.functional import pil_to_tensor

import streamshards as ss

BUCKETS = [(48, 96), (64, 64), (96, 48)]


def test_aspect_buckets_are_the_largest_that_fit_the_area():
    buckets = ss.aspect_buckets(1024 * 1024)
    assert {(512, 2048), (832, 1216), (1024, 1024), (1344, 768)} <= set(buckets)
    assert sorted(buckets) == sorted(size[::-1] for size in set(buckets))
    for height, width in buckets:
        assert height % 64 == width % 64 == 0 and 0.25 <= height / width <= 4
        assert 0.9 < height * width / 1024**2 <= 1
    with pytest.raises(ss.ConfigError, match="area counts pixels"):
        ss.aspect_buckets(1024)


@pytest.mark.parametrize("device", [None, pytest.param("cpu", marks=needs_jpeg_decoder)])
@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("options", [{}, {"flip": 1}, {"crop": "random", "flip": 1}])
def test_the_conditioning_tells_which_part_of_the_upright_picture_was_kept(
    tmp_path, kind, options, device
):
    members = []
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        picture = photo("coffee").resize((365, 144))
        members.append((f"{orientation}.jpg", encode(picture, kind, exif=exif)))
        save(tmp_path / f"{orientation}.jpg", members[-1][1])
    shards = ss.shards(save(tmp_path / "0.tar", members))
    corners = set()
    for sample in run(shards.decode_image(buckets=BUCKETS, device=device, **options)):
        upright = ImageOps.exif_transpose(Image.open(tmp_path / f"{sample['__key__']}.jpg"))
        is_tall = int(sample["__key__"]) > 4
        assert sample["bucket"] == 2 * is_tall and sample["original_size"] == upright.size[::-1]
        scaled = upright.resize((48, 121) if is_tall else (121, 48), Image.Resampling.BICUBIC)
        scaled = pil_to_tensor(ImageOps.mirror(scaled) if options else scaled)
        (top, left), (height, width) = sample["crop_top_left"], BUCKETS[sample["bucket"]]
        assert psnr(sample["image"], scaled[:, top : top + height, left : left + width]) > 40
        corners.add(top + left)
    assert len(corners) > 3 if "crop" in options else corners <= {12, 13}


@pytest.fixture
def shards(tmp_path):
    sizes = [(30, 30), (200, 190), (100, 40), (10, 90)] * 2
    members = [(f"{n}.jpg", encode(flat(RED, size=size))) for n, size in enumerate(sizes)]
    return ss.shards(save(tmp_path / "0.tar", members))


def test_of_two_buckets_of_one_shape_a_picture_gets_the_larger_if_it_fills_it(shards):
    decoded = run(shards.decode_image(buckets=[(128, 128), (32, 32), (256, 256)]))
    assert [sample["bucket"] for sample in decoded[:4]] == [1, 0, 1, 1]


def test_sizes_are_stacked_also_from_a_cache_and_from_processes(shards, tmp_path):
    pipeline = shards.decode_image(buckets=BUCKETS).cache(tmp_path / "cache").batch(4, by="bucket")
    for options in ({}, {}, {"processes": 1}):
        batch = run(pipeline, **options)[0]
        assert batch["image"].shape == (4, 3, 64, 64) and batch["crop_top_left"].shape == (4, 2)
        assert batch["original_size"].tolist() == [[30, 30], [190, 200]] * 2


def test_random_buckets_resume_at_every_step(shards):
    decoded = shards.shuffle(4).decode_image(buckets=BUCKETS, crop="random", flip=True)
    ss.testing.check_resume(decoded.batch(3, by="bucket"))


@pytest.mark.parametrize(
    "arguments",
    [{"buckets": []}, {"buckets": (64, 64)}, {"size": 64}, {"crop": "pad"}, {"scale": (0.5, 1)}],
)
def test_arguments_that_cannot_work_are_refused(shards, arguments):
    with pytest.raises(ss.ConfigError):
        shards.decode_image(**{"buckets": BUCKETS, **arguments})

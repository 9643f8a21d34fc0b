"""`decode_views` against torchvision, with the kernel and without it."""

import io
import itertools
import pickle

import numpy as np
import pytest
import torch
from helpers import WHITE, check_resume_at_every_step, encode, flat, photo, plain, psnr, run
from PIL import Image, ImageOps
from scipy.stats import ks_2samp
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

import streamshards as ss
from streamshards.transforms.image import native
from streamshards.transforms.image.views.view import LookDrawer, framing_of

PICTURE = photo().reduce(2)
JPEG = encode(PICTURE, quality=95)
WHOLE = {"scale": (1, 1), "ratio": (1, 1)}
STILL = {"jitter": 1, "brightness": 0, "contrast": 0, "saturation": 0, "hue": 0}
ALL = {"flip": 0.5, "jitter": 0.8, "grayscale": 0.2, "blur": 0.5, "solarize": 0.2}
DINO = {"large": [ss.View(40, **ALL)] * 2, "small": [ss.View((16, 20), **ALL)] * 3}


@pytest.fixture(params=["kernel", "libraries"])
def either_path(request, monkeypatch):
    if request.param == "kernel" and not native.IS_BUILT:
        pytest.skip("the kernel was not built")
    monkeypatch.setattr(native, "IS_BUILT", request.param == "kernel")


def view_of(data, view, **options):
    return run(ss.samples([{"jpg": data}]).decode_views({"x": view}, **options), workers=0)[0]["x"]


@pytest.mark.parametrize(
    ("settings", "step"),
    [
        ({"flip": 1}, F.horizontal_flip),
        (STILL | {"brightness": (1.4, 1.4)}, lambda x: F.adjust_brightness(x, 1.4)),
        (STILL | {"contrast": (0.6, 0.6)}, lambda x: F.adjust_contrast(x, 0.6)),
        (STILL | {"contrast": (1.4, 1.4)}, lambda x: F.adjust_contrast(x, 1.4)),
        (STILL | {"saturation": (1.8, 1.8)}, lambda x: F.adjust_saturation(x, 1.8)),
        *[
            (STILL | {"hue": (turns, turns)}, lambda x, turns=turns: F.adjust_hue(x, turns))
            for turns in (-0.5, -0.1, 0.03, 0.3, 0.5)
        ],
        ({"grayscale": 1}, lambda x: F.rgb_to_grayscale(x, 3)),
        ({"blur": 1, "sigma": 0.1}, lambda x: F.gaussian_blur(x, 3, 0.1)),
        ({"blur": 1, "sigma": 1.9}, lambda x: F.gaussian_blur(x, 23, 1.9)),
        ({"blur": 1, "sigma": 20}, lambda x: F.gaussian_blur(x, 161, 20)),
        ({"solarize": 1}, lambda x: F.solarize(x, 128)),
    ],
)
def test_each_step_is_torchvisions(settings, step, either_path):
    before, after = (view_of(JPEG, ss.View((91, 107), **WHOLE, **x)) for x in ({}, settings))
    assert psnr(after, step(before)) >= 48


def test_the_steps_come_in_their_order_and_jitters_parts_in_any(either_path):
    amounts = {"brightness": 1.5, "contrast": 0.5, "saturation": 1.8, "hue": 0.2}
    settings = {name: (amount, amount) for name, amount in amounts.items()}
    start = view_of(JPEG, ss.View(32, **WHOLE))
    orders = {}
    for order in itertools.permutations(amounts):
        orders[order] = start
        for name in order:
            orders[order] = getattr(F, f"adjust_{name}")(orders[order], amounts[name])
    found = set()
    for view in view_of(JPEG, [ss.View(32, **WHOLE, jitter=1, **settings)] * 60):
        found.add(nearest := max(orders, key=lambda order: psnr(view, orders[order])))
        assert psnr(view, orders[nearest]) >= 40
    assert len(found) > 12
    rest = view_of(JPEG, ss.View(32, **WHOLE, grayscale=1, blur=1, sigma=1, solarize=1))
    assert psnr(rest, F.solarize(F.gaussian_blur(F.rgb_to_grayscale(start, 3), 7, 1), 128)) >= 45


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("orientation", [1, 6, 7])
def test_each_crop_is_pillows_and_the_least_shrunk_sets_the_scale(kind, orientation, either_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = Image.fromarray(np.tile(photo(), (2, 2, 1))[:700])
    data = encode(stored, kind, exif=exif, quality=90, compress_level=1)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    # One ratio that never fits gives the same middle part, at three sizes.
    box = (0, (upright.height - upright.width // 4) // 2, upright.width)
    part = upright.crop((*box, box[1] + upright.width // 4))
    for sizes in ([(20, 80)], [(20, 80), (150, 600), (300, 700)]):
        views = {str(size): ss.View(size, scale=(1, 1), ratio=(4, 4)) for size in sizes}
        (sample,) = run(ss.samples([{"jpg": data}]).decode_views(views), workers=0)
        for size in sizes:
            expected = F.pil_to_tensor(part.resize(size[::-1], Image.Resampling.BICUBIC))
            assert psnr(sample[str(size)], expected) >= 47


def test_the_draws_have_torchvisions_distributions():
    view, count = ss.View(8, scale=(0.05, 0.9), **ALL), 1500
    torch.manual_seed(0)
    crop, jitter = v2.RandomResizedCrop(8, view.scale), v2.ColorJitter(0.4, 0.4, 0.2, 0.1)
    theirs = [crop.make_params([PICTURE.crop((0, 0, 250, 150))]) for _ in range(count)]
    cuts = [framing_of(view).plan(150, 250, native.Orientation(), n) for n in range(count)]
    ours = np.array([[*cut.rows.region, *cut.columns.region] for cut, _ in cuts])
    for column, name in zip(ours.T, ("top", "height", "left", "width")):
        assert ks_2samp(column, [each[name] for each in theirs]).pvalue > 0.001
    looks = LookDrawer([view], [5]).draw(range(count))[:, 0]
    amounts = np.take_along_axis(looks[:, 4:8], looks[:, :4].argsort(), 1)
    jitters, theirs = amounts[:, 0] != 1, [jitter.make_params([]) for _ in range(count)]
    for column, name in zip(amounts[jitters].T, ("brightness", "contrast", "saturation", "hue")):
        assert ks_2samp(column, [each[f"{name}_factor"] for each in theirs]).pvalue > 0.001
    assert ks_2samp(looks[looks[:, 9] > 0, 9], np.linspace(0.1, 2, count)).pvalue > 0.001
    taken = np.array([[turn.flip_columns for _, turn in cuts], jitters, *(looks[:, 8:].T > 0)])
    assert taken.mean(1) == pytest.approx(list(ALL.values()), abs=0.04)
    assert np.abs(np.corrcoef(taken) - np.eye(5)).max() < 0.1


def mixed():
    pictures = [JPEG, encode(PICTURE, "PNG"), encode(PICTURE.convert("L")), encode(flat(WHITE))]
    pictures += [encode(PICTURE.resize((9, 5))), encode(PICTURE.convert("CMYK")), JPEG[:900], b""]
    return ss.samples([{"jpg": data, "n": n} for n, data in enumerate(pictures)])


@pytest.mark.skipif(not native.IS_BUILT, reason="the kernel was not built")
def test_without_the_kernel_the_draws_are_the_same(monkeypatch):
    views = {"x": [ss.View(48, **ALL | {"solarize": 0})] * 12, "y": ss.View(1, blur=1)}
    pipeline, options = mixed().decode_views(views).batch(8), {"on_error": "skip"}
    (with_kernel,) = run(pipeline, **options)
    monkeypatch.setattr(native, "IS_BUILT", False)
    (without,) = run(pipeline, **options)
    assert with_kernel["n"].tolist() == without["n"].tolist() == list(range(6))
    assert min(map(psnr, with_kernel["x"].flatten(0, 1), without["x"].flatten(0, 1))) >= 40
    assert psnr(with_kernel["y"], without["y"]) >= 40


def test_a_batch_has_what_each_sample_gives_alone_and_resumes():
    views, options = DINO | {"one": ss.View(8)}, {"on_error": "skip", "max_skipped": 1}
    pipeline = pickle.loads(pickle.dumps(mixed().decode_views(views)))
    samples = run(pipeline, workers=0, **options)
    for way in ({"workers": 2}, {"processes": 1}):
        (batch,) = run(pipeline.batch(8), **way, **options)
        for name, shape in {
            "large": (2, 3, 40, 40),
            "small": (3, 3, 16, 20),
            "one": (3, 8, 8),
        }.items():
            assert batch[name].shape[1:] == shape and batch[name].dtype == torch.uint8
            assert batch[name].equal(torch.stack([sample[name] for sample in samples]))
    assert "jpg" not in batch
    tiny = mixed().shuffle(3).decode_views({"x": [ss.View(2, **ALL)] * 2}).batch(2)
    check_resume_at_every_step(tiny, **options)


def test_each_view_sample_and_epoch_has_its_own_draws_and_no_other_view_moves_them():
    source = ss.samples([{"jpg": JPEG}] * 2)
    with source.decode_views(DINO | {"more": DINO["small"]}).batch(2).loader() as loader:
        batches = [*loader, *loader]
    small = torch.cat(
        [batch[name].flatten(0, 1) for batch in batches for name in ("small", "more")]
    )
    assert len(small.unique(dim=0)) == len(small) == 24
    (alone,) = run(source.decode_views({"small": DINO["small"]}).batch(2))
    assert psnr(alone["small"], batches[0]["small"]) > 30  # it may be decoded at another scale


@pytest.mark.filterwarnings("error")
def test_normalize_finds_the_views_and_decode_image_shares_their_member():
    source = ss.samples([{"jpg": JPEG}])
    (batch,) = run(source.decode_views(DINO).decode_image(8).batch(1).normalize("clip"))
    assert {batch[name].dtype for name in ("large", "small", "image")} == {torch.float32}
    (other,) = run(source.decode_image(8).decode_views(DINO).batch(1).normalize("clip"))
    assert plain(dict(other)) == plain(dict(batch))


def test_transparency_and_the_limit_on_pixels():
    clear = encode(flat((0, 0, 0, 0), "RGBA"), "PNG")
    assert view_of(clear, ss.View(4), background="red")[:, 0, 0].tolist() == [255, 0, 0]
    huge = JPEG.replace(b"\x08\x01\x00\x01\x00", b"\x08\xff\x00\xff\x00", 1)
    with pytest.raises(ss.SampleError, match="65280 x 65280"):
        view_of(huge, ss.View(4))


@pytest.mark.parametrize(
    "settings",
    [
        *({"size": 0}, {"scale": (1, 0.5)}, {"ratio": 1}, {"scale": (0, 1)}, {"flip": 2}),
        *({"blur": "yes"}, {"hue": 0.6}, {"contrast": -0.1}, {"brightness": (-1, 1)}),
        *({"sigma": 0}, {"sigma": (1, 1000)}, {"saturation": float("nan")}),
    ],
)
def test_bad_settings_are_named(settings):
    with pytest.raises(ss.ConfigError, match=next(iter(settings))):
        ss.View(**{"size": 8} | settings)


@pytest.mark.parametrize(
    "views",
    [{}, [ss.View(8)], {"x": []}, {"x": 8}, {1: ss.View(8)}, {"x": [ss.View(8), ss.View(9)]}],
)
def test_bad_views_are_refused(views):
    with pytest.raises(ss.ConfigError, match="views"):
        ss.samples([]).decode_views(views)

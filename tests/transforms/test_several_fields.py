import gzip
import pickle

import numpy as np
import pytest
import torch
from helpers import GPT2, encode, photo, plain, psnr, run, save
from PIL import Image

import streamshards as ss


@pytest.fixture
def pairs(tmp_path):
    """A JPEG that is stored on its side, and the same as a PNG and at half its size."""
    upright, exif = photo("coffee"), Image.Exif()
    exif[0x0112] = 6
    members = {
        "jpg": encode(upright.transpose(Image.Transpose.ROTATE_90), exif=exif, quality=95),
        "mask.png": encode(upright, "PNG"),
        "hint.jpg": encode(upright.reduce(2), quality=95),
        "other.jpg": encode(upright.resize((300, 300))),
    }
    named = [(f"{n}.{field}", data) for n in range(6) for field, data in members.items()]
    return ss.shards(save(tmp_path / "0.tar", named))


@pytest.mark.parametrize("size", [{"size": 48, "scale": (0.4, 1)}, {"buckets": [(48, 48)]}])
@pytest.mark.parametrize(
    "fields", [["jpg", "mask.png", "hint.jpg"], ["mask.png", "hint.jpg", "jpg"]]
)
def test_the_pictures_of_a_sample_get_one_random_crop_and_flip(pairs, size, fields):
    names = ["image", "mask", "hint"]
    decoded = pairs.decode_image(field=fields, out=names, crop="random", flip=True, **size)
    (batch,) = run(decoded.batch(6))
    for image, mask, hint in zip(*map(batch.get, names)):
        assert psnr(image, mask) > 28 and psnr(image, hint) > 28
    assert min(psnr(batch["image"][0], other) for other in batch["image"][1:]) < 15


def test_pictures_keep_their_names_and_must_have_one_shape(pairs):
    sample = run(pairs.decode_image(8, field=["JPG", "mask.png"]))[0]
    assert sample["JPG"].shape == sample["mask.png"].shape == (3, 8, 8) and "jpg" not in sample
    with pytest.raises(ss.SampleError, match="600 x 400 and 300 x 300"):
        run(pairs.decode_image(8, field=["jpg", "other.jpg"]))
    with pytest.raises(ss.ConfigError, match="a name of its own"):
        pairs.decode_image(8, field=["jpg", "other.jpg"], out="image")


@pytest.mark.filterwarnings("error")
def test_out_lets_two_sizes_two_texts_and_two_tokenizers_stand_side_by_side(pairs):
    texts = pairs.map(lambda s: {**s, "a": "a cat" * (1 + int(s["__key__"]) % 2), "b": "dog"})
    pipeline = (
        texts.decode_image(8, field="jpg", out="pixels")
        .decode_image(4, field="hint.jpg", out="small")
        .alt_text(field="a")
        .alt_text(field="b", out="title")
        .tokenize("bytes", length=12, pad="longest", side="right")
        .tokenize(GPT2, length=9, pad="longest", out="gpt")
        .tokenize("bytes", length=3, field="title", out=("ids", "mask"))
    )
    batch = run(pipeline.batch(2).normalize(0.5, 0.5))[0]
    assert batch["pixels"].shape == (2, 3, 8, 8) and batch["small"].dtype == torch.float32
    assert batch["attention_mask"].tolist() == [[1] * 5 + [0] * 5, [1] * 10]
    assert batch["gpt_attention_mask"].tolist() == [[0, 0, 1, 1], [1] * 4]
    assert batch["gpt_input_ids"][0, 0] == 50256 and bytes(batch["ids"][0].tolist()) == b"dog"


def test_decode_gives_what_webdataset_gives(tmp_path):
    import webdataset

    values = {"txt": " é\n", "json": {"a": [1]}, "cls": 3, "npy": np.eye(2), "json.gz": [2]}
    values |= {"a.npz": {"x": np.ones(2)}, "txt.gz": "z", "jpg": b"raw"}
    (path,) = ss.write([{"__key__": "k", **values}], tmp_path)
    (ours,), (theirs,) = (
        run(ss.shards(path).decode()),
        webdataset.WebDataset(path, shardshuffle=False).decode(),
    )
    for field, value in values.items():
        assert plain(ours[field]) == plain(theirs[field]) == plain(value)
        assert type(ours[field]) is type(theirs[field])


def test_decode_runs_no_pickle_and_names_a_bad_member(tmp_path):
    members = [("a.pyd", pickle.dumps(1)), ("b.cls", b"x"), ("c.txt.gz", gzip.compress(b"x" * 99))]
    shards = ss.shards(save(tmp_path / "0.tar", members), limits=ss.Limits(text_bytes=50))
    with shards.decode().loader(on_error="skip", max_skipped=1) as loader:
        assert [sample["pyd"] for sample in loader] == [pickle.dumps(1)]
    assert "its cls member" in loader.skipped[0].reason and "text_bytes" in loader.skipped[1].reason


def test_write_takes_tensors_and_gives_the_same_bytes_each_time(tmp_path):
    row, picture = torch.arange(4000.0).view(1000, 4)[1], torch.arange(36).byte().view(3, 3, 4)
    named = {"a": row, "b": row}
    values = {"npy": row, "npz": named, "safetensors": named, "pt": named, "x.pth": row}
    values |= {"cls": torch.tensor(7), "json": {"a": row}, "npy.gz": row, "png": picture}
    first, second = (ss.write([{"__key__": "k", **values}], tmp_path / n)[0] for n in "ab")
    assert run(ss.shards(first))[0] | {"__url__": 0} == run(ss.shards(second))[0] | {"__url__": 0}
    assert len(run(ss.shards(first))[0]["x.pth"]) < 4000
    (sample,) = run(ss.shards(first).decode().decode_image())
    assert sample["image"].equal(picture) and sample["cls"] == 7
    rows = [sample[name] for name in ("npy", "npy.gz", "x.pth")]
    rows += [sample[name]["b"] for name in ("npz", "safetensors", "pt")]
    assert [each.tolist() for each in rows] == [sample["json"]["a"]] * 6 == [[4, 5, 6, 7]] * 6
    with pytest.raises(ss.SampleError, match=r"such as input_ids\.npy"):
        ss.write([{"__key__": "k", "input_ids": row}], tmp_path / "c")


def test_one_picture_is_decoded_at_two_sizes(paths):
    sample = run(ss.shards(paths).decode_image(16).decode_image(4, out="small"))[0]
    assert (sample["image"].shape, sample["small"].shape) == ((3, 16, 16), (3, 4, 4))
    assert "jpeg" not in sample

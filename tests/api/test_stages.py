import pickle

import numpy as np
import pytest
import torch
from helpers import plain, run

import streamshards as ss

NUMBERS = ss.samples([{"n": n} for n in range(10)])


def test_a_pipeline_is_an_immutable_picklable_recipe(paths):
    source = ss.shards(paths)
    chain = source.decode_image(8).alt_text().batch(4)
    assert repr(chain) == f"{source!r}.decode_image(size=8).alt_text().batch(size=4)"
    assert "jpeg" in next(iter(source))
    assert plain(list(pickle.loads(pickle.dumps(chain)))) == plain(list(chain))


@pytest.mark.parametrize(
    "build",
    [
        lambda p: p.batch(0),
        lambda p: p.batch(2).batch(2),
        lambda p: p.batch(2).shuffle(5),
        lambda p: p.take(2).shuffle(5),
        lambda p: p.batch(2).decode_image(8),
        lambda p: p.map("f"),
        lambda p: ss.samples(p),
        lambda p: p.take(-1),
        lambda p: p.decode_image((1, 2, 3)),
        lambda p: p.decode_image(8, crop="middle"),
        lambda p: p.decode_image(8, transform=3),
        lambda p: p.decode_image(8, flip=True),
        lambda p: p.decode_image(8, background="no colour"),
        lambda p: p.alt_text(missing="ignore"),
        lambda p: p.tokenize("bytes", length=4, side="up"),
        lambda p: p.tokenize(object(), length=4),
        lambda p: p.to("tpu:x"),
        lambda p: p.normalize("unknown"),
        lambda p: p.normalize([0.5]),
        lambda p: p.loader(on_error="ignore"),
        lambda p: p.loader(rank=2, world_size=2),
        lambda p: p.loader(workers=0, processes=1),
        lambda p: ss.mix([p], weights=[1, 2]),
        lambda p: ss.mix([p, p], weights=[1, 0]),
    ],
)
def test_bad_arguments_raise_at_once(build):
    with pytest.raises(ss.ConfigError):
        build(ss.shards("not-read.tar"))


def test_map_filter_rename_keep_and_tuples():
    chain = (
        NUMBERS.filter(lambda s: s["n"] != 1)
        .map(lambda s: None if s["n"] == 2 else {**s, "square": s["n"] ** 2, "other": 0})
        .rename(value="absent;square")
        .keep("n", "value")
        .take(3)
    )
    assert [set(sample) for sample in chain] == [{"__key__", "__url__", "n", "value"}] * 3
    assert list(chain.to_tuple("n", "value")) == [(0, 0), (3, 9), (4, 16)]
    (batch,) = chain.batch(3).to_tuple("value", "__valid__")
    assert [part.tolist() for part in batch] == [[0, 9, 16], [True] * 3]


def test_an_error_in_a_function_names_the_sample_and_keeps_its_cause(paths):
    with pytest.raises(ss.SampleError, match="0.tar, key '0-0', stage map: KeyError") as caught:
        list(ss.shards(paths).map(lambda sample: sample["absent"]))
    assert isinstance(caught.value.__cause__, KeyError)


def test_compose_takes_webdatasets_filters(paths):
    import webdataset as wds

    chain = ss.shards(paths).compose(wds.decode("pil")).compose(wds.to_tuple("__key__", "jpeg"))
    assert [(key, image.size) for key, image in chain.take(2)] == [
        ("0-0", (64, 48)),
        ("0-1", (64, 48)),
    ]


def test_skips_pass_through_compose():
    chain = NUMBERS.map(lambda s: {"x": 1 / (s["n"] - 3)}).compose(lambda xs: reversed(list(xs)))
    with chain.batch(4).loader(on_error="skip") as loader:
        assert [len(batch["x"]) for batch in loader] == [4, 4, 1]
    assert [skip.key for skip in loader.skipped] == ["3"]


def test_batches():
    rows = [
        {"i": 1, "f": 0.5, "a": np.ones(2, np.uint8), "s": "x", "rare": 1, "id": 1 << 63},
        {"i": 2, "f": 1, "a": np.zeros(2, np.uint8), "s": "y", "id": 1},
    ]
    (batch,) = ss.samples(rows).batch(5)
    assert (batch["i"].dtype, batch["f"].tolist()) == (torch.int64, [0.5, 1])
    assert (batch["a"].dtype, batch["a"].tolist()) == (torch.uint8, [[1, 1], [0, 0]])
    assert (batch["s"], batch["rare"], batch["id"]) == (["x", "y"], [1, None], [1 << 63, 1])
    assert [len(b["n"]) for b in NUMBERS.batch(4, drop_last=True)] == [4, 4]
    assert list(NUMBERS.batch(4, collate=len)) == [4, 4, 2]


def test_only_the_last_batch_is_short(paths):
    batches = run(ss.shards(paths).filter(lambda s: s["__key__"] != "2-1").batch(5), workers=3)
    assert [len(batch["__key__"]) for batch in batches] == [5, 5, 5, 1]


def test_ragged_fields_raise_whatever_the_policy():
    ragged = ss.samples([{"x": torch.ones(2, n)} for n in (1, 3)])
    with pytest.raises(ss.StreamShardsError, match="'x' has different shapes.*pad="):
        run(ragged.batch(2), on_error="skip")
    (batch,) = ragged.batch(2, pad=["x"])
    assert batch["x"][0].tolist() == [[1, 0, 0]] * 2
    assert batch["x_mask"].tolist() == [[True, False, False], [True] * 3]


def test_batches_close_on_a_budget():
    batches = NUMBERS.batch(8, cost=lambda sample: sample["n"])
    assert [b["n"].tolist() for b in batches] == [[0, 1, 2, 3], [4], [5], [6], [7], [8], [9]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_to_and_normalize_on_the_cpu(dtype, paths):
    from torchvision.transforms.functional import normalize

    chain = ss.shards(paths).decode_image(8).batch(17)
    (raw,), (batch,) = chain, chain.to("cpu").normalize("imagenet", dtype=dtype)
    expected = normalize(raw["image"] / 255, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    torch.testing.assert_close(batch["image"], expected.to(dtype))
    ((image,),) = chain.to_tuple("image").normalize(0.5, 0.5)
    torch.testing.assert_close(image, raw["image"] / 127.5 - 1)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_to_reaches_nested_tensors_and_later_stages_see_them(prefetch):
    from tensordict import TensorDict

    x = torch.ones(2)
    rows = [{"a": [{"b": (x, "text")}], "td": TensorDict({"c": x}, [2], device="cpu")}]
    chain = ss.samples(rows).to("meta").map(lambda s: {**s, "seen": s["a"][0]["b"][0].device.type})
    (sample,) = run(chain, prefetch=prefetch)
    assert sample["seen"] == sample["td"]["c"].device.type == "meta"
    assert sample["a"][0]["b"][1] == "text"


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_cuda_without_a_gpu():
    with pytest.raises(ss.ConfigError, match='no CUDA device; try "auto"'):
        NUMBERS.to("cuda").loader()
    assert next(iter(NUMBERS.batch(2).to("auto")))["n"].device.type == "cpu"


def test_compose_after_endless_bad_samples_raises():
    with pytest.raises(ss.SampleError):
        run(NUMBERS.repeat().map(lambda _: 1 / 0).compose(iter), on_error="skip", workers=0)

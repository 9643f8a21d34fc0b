import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import encode, flat, needs_jpeg_decoder, photo, psnr, run, save
from PIL import ImageOps

import streamshards as ss


def picture(width, kind="JPEG"):
    return encode(flat((9, 9, 9), size=(width, 8)), kind)


def widths(pipeline, **options):
    return [[each.shape[2] for each in sample["images"]] for sample in run(pipeline, **options)]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({}, [1, 2, 10]),
        ({"image": None}, [1, 2, 10]),
        ({"images": ["10.png", "1.jpg", "2.jpg"]}, [10, 1, 2]),
        ({"image": ["data/a.2.JPG", "a.1.jpg", "2.jpg"]}, [2, 1, 2]),
        ({"image": "2.jpg"}, [2]),
        ({"image": ["coco/2.jpg", "coco/7.jpg", "coco/8.jpg"]}, [1, 2, 10]),
        ({"images": ["left/2.jpg", "right/2.jpg", "up/1.jpg"]}, [1, 2, 10]),
        ({"images": [{"width": 1}]}, [1, 2, 10]),
        ({"images": ["1.jpg", "3.jpg"]}, "names the picture '3.jpg'"),
        ({"images": list("wxyz")}, "names the picture 'w'"),
    ],
)
def test_members_come_in_natural_order_or_as_the_json_names_them(record, expected, tmp_path):
    members = [("a.10.png", picture(10, "PNG")), ("a.2.jpg", picture(2)), ("a.1.jpg", picture(1))]
    members += [("a.json", json.dumps(record).encode()), ("b.json", b"{}"), ("c.jpg", picture(5))]
    pipeline = ss.shards(save(tmp_path / "0.tar", members)).decode_images()
    if isinstance(expected, str):
        with pytest.raises(ss.SampleError, match=expected):
            run(pipeline)
    else:
        assert widths(pipeline) == [expected, [], [5]]
        assert "2.jpg" not in run(pipeline)[0]


def test_columns_of_tables_and_one_bad_picture(tmp_path):
    cells = [[3, 1], [], None, [2, b"junk"], [b"junk"], [4, None]]
    files = [
        cell and [{"bytes": picture(x) if type(x) is int else x, "path": None} for x in cell]
        for cell in cells
    ]
    pq.write_table(pa.table({"images": files}), tmp_path / "0.parquet")
    pipeline = ss.parquet(tmp_path / "0.parquet").decode_images()
    assert widths(pipeline, on_error="skip", max_skipped=1) == [[3, 1], [], []]
    rows = ss.samples([{"right": picture(2), "left": picture(1), "image_3": None, "image": "a"}])
    assert widths(rows.decode_images()) == [[2, 1]]
    assert widths(rows.decode_images(field=["left", "image_3", "right"])) == [[1, 2]]
    with pytest.raises(ss.SampleError, match="no field 'lfet'"):
        run(rows.decode_images(field="lfet"))


def test_a_manifest_may_have_rows_without_pictures(tmp_path):
    for width in (1, 2):
        save(tmp_path / f"{width}.jpg", picture(width))
    rows = [{"image": "1.jpg"}, {"id": 1}, {"image": ["2.jpg", "1.jpg"]}, {"image": ""}]
    path = save(tmp_path / "rows.json", json.dumps(rows).encode())
    loaded = ss.manifest(path, files="image")
    assert widths(loaded.decode_images()) == [[1], [], [2, 1], []]
    assert len(run(ss.mix([loaded, loaded]).decode_images())) == 8
    with pytest.raises(ss.SampleError, match="files="):
        run(ss.manifest(path).decode_images())


def test_max_pixels_shrinks_each_and_the_other_arguments_are_those_of_decode_image():
    files = [encode(photo("coffee")), encode(photo("chelsea"), "PNG"), picture(30), picture(9000)]
    rows = ss.samples([{"images": files}])
    for fast in (False, True):
        (sample,) = run(rows.decode_images(max_pixels=6000, fast=fast))
        sizes = [tuple(each.shape[1:]) for each in sample["images"]]
        assert sizes == [(63, 94), (63, 94), (8, 30), (2, 2598)]
    alone = ss.samples([{"jpg": files[0]}])
    assert psnr(sample["images"][0], run(alone.decode_image(94, crop="fit"))[0]["image"]) > 35
    for options in [
        {"size": 16, "crop": "pad"},
        {"size": 16, "transform": ImageOps.invert},
        {"buckets": [(8, 16), (16, 8)]},
    ]:
        (sample,), (one,) = run(rows.decode_images(**options)), run(alone.decode_image(**options))
        assert sample["images"][0].equal(one["image"]) and len(sample["images"]) == 4
    twice = ss.samples([{"images": files[:1] * 2}]).decode_images(16, crop="random", out="views")
    ((first, second),) = run(twice.batch(1).normalize(0.5, 0.5))[0]["views"]
    assert first.dtype == torch.float32 and not first.equal(second)
    for options in ({"max_pixels": 0}, {"size": 100, "max_pixels": 99}, {"crop": "random"}):
        with pytest.raises(ss.ConfigError):
            rows.decode_images(**options)


@needs_jpeg_decoder
def test_on_a_device():
    rows = ss.samples([{"images": [picture(64), picture(4, "PNG")]}, {"images": []}])
    assert widths(rows.decode_images(max_pixels=128, device="cpu")) == [[32, 4], []]


def test_columns_keep_their_order_in_an_export_and_a_damaged_one_is_bad(tmp_path):
    table = pa.table({"before": [picture(2)] * 2, "a_picture": [picture(1), b"<html>"]})
    pq.write_table(table, tmp_path / "0.parquet")
    rows = ss.parquet(tmp_path / "0.parquet")
    assert widths(rows.decode_images(), on_error="skip", max_skipped=1) == [[2, 1]]
    ss.export(rows.subset([0]), tmp_path / "out")
    assert widths(ss.shards(tmp_path / "out").decode_images()) == [[2, 1]]

"""What has to pass on a GPU. Tests that take a `device` run on the CPU as well."""

import json
import os
import threading
import time

import numpy as np
import pytest
import torch
from helpers import (
    PROGRAMS,
    RED,
    encode,
    flat,
    make_shards,
    needs_jpeg_decoder,
    psnr,
    run,
    save,
    succeed,
    torchrun,
    wait_until,
)
from PIL import Image
from tiny_model import save_tiny_model

import streamshards as ss

gpu = pytest.mark.gpu
on_both = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
SIZE = 4 << 20


class Filled:
    def __len__(self):
        return 96

    def __getitem__(self, index):
        return {"x": torch.full((SIZE,), index, dtype=torch.uint8)}


def stall():
    torch.cuda._sleep(50_000_000)


@gpu
@pytest.mark.parametrize("streams", [1, 3])
@pytest.mark.parametrize("prefetch", [0, 3])
@pytest.mark.parametrize("own_stream", [False, True])
def test_a_slow_consumer_gets_the_right_checksum_of_each_batch(own_stream, prefetch, streams):
    """Each sum runs long after its batch was dropped, so memory that is reused early would show."""
    sums = []
    with (
        torch.cuda.stream(torch.cuda.Stream() if own_stream else None),
        ss.samples(Filled())
        .batch(4)
        .to("cuda", streams=streams)
        .loader(prefetch=prefetch) as loader,
    ):
        for batch in loader:
            stall()
            sums.append(batch["x"].sum(1))
    torch.cuda.synchronize()
    assert torch.cat(sums).tolist() == [index * SIZE for index in range(96)]


@gpu
def test_the_consumer_waits_for_slow_device_stages():
    def slow(batch):
        stall()
        return batch["x"] + 1, torch.cuda.current_stream()

    chain = ss.samples(Filled()).take(8).batch(1).to("cuda").map(slow)
    for prefetch in (0, 2):
        with chain.loader(prefetch=prefetch) as loader:
            for index, (x, stream) in enumerate(loader):
                assert int(x.sum()) == (index + 1) * SIZE
                assert (stream == torch.cuda.current_stream()) == (prefetch == 0)


@gpu
def test_a_later_stage_waits_for_what_the_caller_has_begun():
    weights = torch.zeros(1, device="cuda")
    chain = ss.samples([torch.ones(1)] * 4).to("cuda").map(lambda x: x * weights)
    stall()
    weights.fill_(3)
    assert torch.cat(run(chain)).tolist() == [3] * 4


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=gpu)])
@pytest.mark.parametrize(
    ("then", "options", "held"),
    [
        (lambda chain: chain, {}, 0),
        (lambda chain: chain, {"lanes": 4}, 0),
        (lambda chain: chain.flat_map(lambda item: [item]), {}, 0),
        (lambda chain: chain.reshuffle(3), {}, 3),
        (lambda chain: chain.map(list, chunk=2), {}, 4),
    ],
)
def test_prefetch_bounds_the_items_on_the_device(then, options, held, device):
    copied = []
    chain = ss.samples([{"x": torch.ones(8)}] * 200).to(device)
    chain = then(chain.map(lambda item: copied.append(1) or item))
    with chain.loader(prefetch=2, **options) as loader:
        for taken, _ in enumerate(loader, 1):
            time.sleep(0.001)
            assert len(copied) - taken <= 3 + held
    assert taken == 200


@gpu
def test_the_same_chain_on_both_devices(tmp_path):
    chain = ss.shards(make_shards(tmp_path, [9])).decode_image(32).batch(4)
    on_gpu = run(chain.to("auto").normalize("clip"), processes=2, even="pad")
    for batch, expected in zip(on_gpu, run(chain.normalize("clip"), even="pad"), strict=True):
        assert batch["image"].is_cuda and batch["__valid__"].is_cuda
        torch.testing.assert_close(batch["image"].cpu(), expected["image"])


@on_both
def test_views_are_copied_and_normalized(device, paths):
    views = {"large": [ss.View(16, jitter=1)] * 2, "small": ss.View(8, blur=1)}
    chain = ss.shards(paths).decode_views(views).batch(4)
    for batch, plain in zip(run(chain.to(device).normalize(0, 1)), run(chain), strict=True):
        for name in views:
            assert batch[name].device.type == device
            torch.testing.assert_close(batch[name].cpu(), plain[name] / 255)


@gpu
def test_copies_do_not_break_the_capture_of_a_graph():
    """The second sample is pinned, and the third looks for a free block, during the capture."""
    capturing, copied = threading.Event(), []

    def held(size):
        assert size == 1 or capturing.wait(60)
        return torch.ones(size, dtype=torch.uint8)

    def noted(tensor):
        copied.append(len(tensor))
        return tensor

    sizes = [1, 300 << 20, 600 << 20]  # more than any block that other tests left in the cache
    chain = ss.samples(sizes).map(held).to("cuda").map(noted)
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with chain.loader(prefetch=4) as loader:
        next(items := iter(loader))
        with torch.cuda.graph(graph):
            capturing.set()
            wait_until(lambda: copied == sizes, 60)
            y = x * 2
        assert [int(item.count_nonzero()) for item in items] == sizes[1:]
    x.fill_(3)
    graph.replay()
    assert y.tolist() == [6] * 4


@needs_jpeg_decoder
@on_both
@pytest.mark.filterwarnings("error:the JPEG decoder")
def test_only_a_picture_that_shrinks_far_is_left_to_the_cpu(device, tmp_path, monkeypatch):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 6, 3), np.uint8))
    sides = (64, 480, 496, 1600)
    members = [(f"{side}.jpg", encode(noise.resize((side, side)))) for side in sides]
    source = ss.shards(save(tmp_path / "x.tar", members))
    (expected,) = run(source.decode_image(16).batch(4))
    resized, interpolate = [], torch.nn.functional.interpolate

    def noted(batch, *args, **options):
        if batch.is_floating_point():
            resized.append((batch.shape[-1], batch.device.type))
        return interpolate(batch, *args, **options)

    monkeypatch.setattr(torch.nn.functional, "interpolate", noted)
    (batch,) = run(source.decode_image(16, device=device).batch(4))
    assert sorted(resized) == [(64, device), (480, device)]
    assert batch["image"].device.type == device
    assert min(map(psnr, batch["image"].cpu(), expected["image"])) >= 30


@needs_jpeg_decoder
@on_both
def test_an_adobe_jpeg_that_is_stored_as_rgb_keeps_its_colours(device):
    data = encode(flat(RED), keep_rgb=True)
    assert b"Adobe" in data
    (sample,) = run(ss.samples([{"jpg": data}]).decode_image(16, device=device))
    assert sample["image"].device.type == device
    assert sample["image"].float().mean((1, 2)).tolist() == pytest.approx(RED, abs=3)


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=gpu)])
def test_to_keeps_the_containers_of_transformers(device):
    from transformers import BatchEncoding
    from transformers.modeling_outputs import BaseModelOutput

    x = torch.ones(2)
    row = {"out": BaseModelOutput(x, hidden_states=(x, x)), "in": BatchEncoding({"ids": x})}
    (moved,) = run(ss.samples([row]).to(device))
    out = moved["out"]
    assert (type(out), type(moved["in"])) == (BaseModelOutput, BatchEncoding)
    tensors = out.last_hidden_state, out["last_hidden_state"], out[1][1], moved["in"].ids
    assert {tensor.device.type for tensor in tensors} == {device}
    assert out.attentions is None
    assert row["out"].last_hidden_state is row["out"][0] is row["in"].ids is x


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=gpu)])
def test_ranks_that_never_set_their_device_gather_states(backend):
    ranks = min(2, torch.cuda.device_count()) if backend == "nccl" else 2
    path = {"PYTHONPATH": os.environ.get("PYTHONPATH", ""), "NCCL_SOCKET_IFNAME": "lo"}
    result = succeed(torchrun(ranks, PROGRAMS / "gathers.py", backend), env=path, timeout=300)
    assert result.stdout.count(f"gathered {ranks} states") == ranks


@on_both
def test_captions_of_a_tiny_model(device, paths, tmp_path):
    model = save_tiny_model(tmp_path / "model")
    ss.caption(paths[3], tmp_path / "out", model=model, device=device, max_new_tokens=4)
    rows = json.loads((tmp_path / "out/3.json").read_text())
    assert [len(row["caption"].split()) for row in rows.values()] == [4, 4, 4]


@gpu
@pytest.mark.skipif(os.environ.get("HF_HUB_OFFLINE") == "1", reason="needs the default model")
def test_captions(paths, tmp_path):
    assert ss.caption(paths[3], tmp_path / "out", device="cuda", max_new_tokens=4).captions == 3

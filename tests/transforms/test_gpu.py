"""Copies to a GPU. These have to pass there; without one they are skipped."""

import pytest
import torch
from helpers import make_shards, run

import streamshards as ss

pytestmark = pytest.mark.gpu
SIZE = 4 << 20


class Filled:
    def __len__(self):
        return 96

    def __getitem__(self, index):
        return {"x": torch.full((SIZE,), index, dtype=torch.uint8)}


def stall():
    torch.cuda._sleep(50_000_000)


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


def test_the_same_chain_on_both_devices(tmp_path):
    chain = ss.shards(make_shards(tmp_path, [9])).decode_image(32).batch(4)
    on_gpu = run(chain.to("auto").normalize("clip"), processes=2, even="pad")
    for batch, expected in zip(on_gpu, run(chain.normalize("clip"), even="pad"), strict=True):
        assert batch["image"].is_cuda and batch["__valid__"].is_cuda
        torch.testing.assert_close(batch["image"].cpu(), expected["image"])


def test_captions(paths, tmp_path):
    assert ss.caption(paths[3], tmp_path / "out", device="cuda", max_new_tokens=4).captions == 3

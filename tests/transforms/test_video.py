import pytest
import torch
from helpers import frame_numbers, make_video, run, save

import streamshards as ss


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return make_video(tmp_path_factory.mktemp("video") / "clip.mp4", 40)


def test_starts_are_seeded_multiples(clip, tmp_path):
    source = ss.shards(save(tmp_path / "x.tar", [(f"{n}.mp4", clip) for n in range(40)]))
    chain = source.decode_video(10, frame_interval=2, start_interval=7)
    clips = [frame_numbers(sample["video"]) for sample in run(chain, seed=1)]
    assert {tuple(each) for each in clips} == {tuple(range(n, n + 20, 2)) for n in (0, 7, 14, 21)}
    assert clips == [frame_numbers(sample["video"]) for sample in run(chain, seed=1, processes=2)]
    assert clips != [frame_numbers(sample["video"]) for sample in run(chain, seed=2)]


def test_the_first_frames_of_a_file_at_a_size(clip, tmp_path):
    save(tmp_path / "clip.mp4", clip)
    source = ss.manifest(save(tmp_path / "rows.jsonl", b'{"path": "clip.mp4"}'), files="path")
    (sample,) = source.decode_video(33, start="first", size=(640, 848))
    assert (sample["video"].dtype, sample["video"].shape) == (torch.uint8, (33, 3, 640, 848))
    assert frame_numbers(sample["video"]) == list(range(33))


def test_bad_clips(clip, tmp_path):
    members = [("short.mp4", clip), ("cut.mp4", clip[:900]), ("list.mp4", b"#EXTM3U\nother.ts\n")]
    loader = ss.shards(save(tmp_path / "x.tar", members)).decode_video(41).loader(on_error="skip")
    with pytest.raises(ss.StreamShardsError, match="gave nothing"):
        list(loader)
    short, _, playlist = loader.skipped
    assert "40 frames, and 41" in short.reason and "it is no MP4" in playlist.reason


def test_recipes_are_built_when_asked_for():
    built = []

    @ss.register("counting")
    def counting(stop=3):
        built.append(stop)
        return ss.samples(range(stop))

    assert not built
    assert list(ss.recipe("counting", stop=2)) == [0, 1]
    with pytest.raises(ss.ConfigError, match="Known recipes: .*'counting'"):
        ss.recipe("unknown")
    with pytest.raises(ss.ConfigError, match="stop=3"):
        ss.recipe("counting", start=1)
    with pytest.raises(ss.ConfigError, match="taken"):
        ss.register("counting")(lambda: None)

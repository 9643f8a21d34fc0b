import os
import subprocess
import sys

import pytest
import torch
from helpers import frame_numbers, make_video, needs_jpeg_decoder, run, save

import streamshards as ss
from streamshards.transforms.codec_library import check_jpeg_decoder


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


def timed(data, *arguments, copies=1, **options):
    samples = run(ss.samples([{"video": data}] * copies).decode_video(*arguments, **options))
    for sample in samples:
        assert (sample["frame_times"] * 25).round().tolist() == frame_numbers(sample["video"])
    return [frame_numbers(sample["video"]) for sample in samples]


def test_frames_by_their_times(clip, tmp_path):
    assert timed(clip, 4, start="spread") == [[5, 15, 25, 35]]
    assert timed(clip, 80, start="spread") == [[n // 2 for n in range(80)]]
    assert timed(clip, 4, fps=2, start="first") == [[0, 12, 25, 37]]
    assert timed(clip, 40, fps=25) == [list(range(40))]
    assert {each[0] for each in timed(clip, 4, fps=2, copies=30)} == {0, 1, 2}
    with pytest.raises(ss.SampleError, match="lasts 1.6 s, and more than 1.6 s are needed"):
        timed(clip, 9, fps=5)
    pause = "-vf select=lt(n\\,10)+gt(n\\,29) -vsync vfr -output_ts_offset 3 -qp 1"
    ffmpeg(f"-i {save(tmp_path / 'a.mp4', clip)} {pause}", path := tmp_path / "pause.mkv")
    assert timed(path.read_bytes(), 4, start="spread") == [[5, 9, 9, 35]]
    for options in ({"fps": 2, "start": "spread"}, {"fps": 2, "frame_interval": 2}, {"fps": 0}):
        with pytest.raises(ss.ConfigError):
            timed(clip, 2, **options)


def test_bad_clips(clip, tmp_path):
    members = [("short.mp4", clip), ("cut.mp4", clip[:900]), ("list.mp4", b"#EXTM3U\nother.ts\n")]
    loader = ss.shards(save(tmp_path / "x.tar", members)).decode_video(41).loader(on_error="skip")
    with pytest.raises(ss.StreamShardsError, match="gave nothing"):
        list(loader)
    short, _, playlist = loader.skipped
    assert "40 frames, and 41" in short.reason and "it is no MP4" in playlist.reason


H264, FRAMES = "-c:v libx264 -crf 5 -g 12", 30
# The first command encodes numbered frames. A second one copies the result into another file.
WAYS = {
    "plain.mov": [H264],
    "index first.mp4": [f"{H264} -movflags faststart"],
    "fragments.mp4": [f"{H264} -movflags frag_keyframe+empty_moov+skip_trailer"],
    "open groups.mkv": [f"{H264} -x264-params open-gop=1:b-adapt=0"],
    "no key frames.mp4": [f"{H264} -intra-refresh 1"],
    "live.mkv": [f"{H264} -live 1"],
    "uneven.mkv": [f"{H264} -vf setpts=N*N/100/TB+N/25/TB -vsync vfr"],
    "equal times.mkv": [f"{H264} -bf 0 -vf setpts=floor(N/2)*2 -vsync passthrough"],
    "vp9.webm": ["-c:v libvpx-vp9 -crf 4 -g 12"],
    "mjpeg.avi": ["-c:v mjpeg -q:v 2 -strict -1"],
    "piped.avi": ["-c:v mpeg4 -q:v 2 -seekable 0"],
    "b-frames.avi": ["-c:v mpeg4 -q:v 2 -bf 2 -g 12"],
    "h264.avi": [H264],
    "once an avi.mp4": [f"{H264} -f avi", "-i FILE -c copy"],
    "trimmed.mp4": [f"{H264} -f mp4", "-ss 0.3 -i FILE -c copy"],
    "begins in a group.mkv": [f"{H264} -f mp4", "-i FILE -ss 0.2 -c copy -copyinkf"],
}


def ffmpeg(options, *files, data=None):
    command = ["ffmpeg", "-v", "quiet", "-y", *options.split(), *files]
    return subprocess.run(command, input=data, stdout=subprocess.PIPE, check=True).stdout


def encoded(path, frames, encode, copy=None):
    source = "-f rawvideo -pix_fmt gray -s {2}x{1} -i -".format(*frames.shape)
    first = path.with_name("first") if copy else path
    ffmpeg(f"{source} -pix_fmt yuv420p {encode}", first, data=frames.numpy().tobytes())
    if copy:
        ffmpeg(copy.replace("FILE", str(first)), path)
    return path.read_bytes()


@pytest.mark.parametrize("name", WAYS)
def test_a_clip_is_what_ffmpeg_plays_and_a_part_of_a_file_is_bad(name, tmp_path):
    numbered = (4 * torch.arange(FRAMES, dtype=torch.uint8)).view(-1, 1, 1).repeat(1, 48, 64)
    data = encoded(path := tmp_path / name.replace(" ", "-"), numbered, *WAYS[name])
    raw = ffmpeg(f"-i {path} -vsync passthrough -f rawvideo -pix_fmt rgb24 -")
    played = frame_numbers(torch.frombuffer(bytearray(raw), dtype=torch.uint8).view(-1, 48, 64, 3))
    videos = ss.samples([{"video": data}] * 6)
    try:
        assert frame_numbers(run(videos.take(1).decode_video(len(played)))[0]["video"]) == played
        for sample in run(videos.decode_video(3, frame_interval=4)):
            first = played.index((found := frame_numbers(sample["video"]))[0])
            assert found == played[first : first + 9 : 4]
        spread = frame_numbers(run(videos.take(1).decode_video(4, start="spread"))[0]["video"])
        if name not in ("uneven.mkv", "equal times.mkv"):
            assert spread == [played[len(played) * n // 8] for n in (1, 3, 5, 7)]
    except ss.SampleError as error:  # with an older torchcodec
        assert needs_jpeg_decoder.args[0] and "times are unreliable" in error.reason
    parts = [data[: len(data) * tenths // 10] for tenths in (5, 7, 9)]
    if name.endswith(("mkv", "webm", "avi")):  # as a download that was given its size first
        parts.append(parts[0].ljust(len(data), b"\0"))
    for part in parts:
        with pytest.raises(ss.SampleError, match="cut short|incomplete"):
            run(ss.samples([{"video": part}]).decode_video(1, start="first"))


@pytest.mark.parametrize(
    ("name", "commands"),
    [
        ("codec.mp4", [f"{H264} -vf setsar=2"]),
        ("container.mp4", [f"{H264} -f mp4", "-i FILE -c copy -aspect 2"]),
        ("container.webm", ["-c:v libvpx-vp9 -vf setsar=2"]),
        ("container.avi", ["-c:v huffyuv -pix_fmt yuv422p -vf setsar=2"]),
        ("turned.mp4", [f"{H264} -vf setsar=2 -f mp4", "-i FILE -c copy -metadata:s:v rotate=90"]),
    ],
)
def test_pixels_become_square(name, commands, tmp_path):
    frames = torch.zeros(2, 64, 64, dtype=torch.uint8)
    frames[:, 16:48, 24:40] = 255  # a square, once each pixel is twice as wide
    videos = ss.samples([{"video": encoded(tmp_path / name, frames, *commands)}])
    for size, side in ((None, 32), (32, 16)):
        white = run(videos.decode_video(1, size=size))[0]["video"][0, 0] > 128
        assert (int(white.any(0).sum()), int(white.any(1).sum())) == (side, side)


def test_a_machine_without_ffmpeg_is_told_so(tmp_path):
    for version in range(56, 70):  # in front of the real ones
        save(tmp_path / f"libavutil.so.{version}", b"")
    program = "import streamshards as ss; ss.samples([]).decode_video(2)"
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert b"ConfigError: torchcodec" in done.stderr and b"FFmpeg" in done.stderr


def test_a_torchcodec_that_does_not_fit_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("torchcodec.__version__", "0.17.0")
    with pytest.raises(ss.ConfigError, match="1.0 or later, not 0.17.0"):
        check_jpeg_decoder()
    save(tmp_path / "torchcodec.py", b"import ctypes; ctypes.CDLL('libnvrtc.so.0')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torchcodec")
    with pytest.raises(ss.ConfigError, match="does not load beside torch .*libnvrtc"):
        ss.samples([]).decode_video(2)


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

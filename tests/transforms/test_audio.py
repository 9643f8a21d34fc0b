import itertools
import subprocess

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import make_sound, needs_jpeg_decoder, run, save

import streamshards as ss

pytestmark = needs_jpeg_decoder  # torchcodec 0.2 decodes no sound
VIDEO = "-f lavfi -i testsrc=d=2:s=32x32 -pix_fmt yuv420p"
WAYS = {
    "plain.wav": "",
    "ready.wav": "-ar 16000 -ac 1",
    "24 bits.wav": "-ar 16000 -ac 1 -c:a pcm_s24le",
    "telephone.wav": "-ar 16000 -ac 1 -c:a pcm_mulaw",
    "large.wav": "-ar 16000 -ac 1 -rf64 always",
    "plain.flac": "",
    "ready.flac": "-ar 16000 -ac 1 -sample_fmt s16",
    "24 bits.flac": "-ar 48000",
    "plain.mp3": "",
    "varying.mp3": "-q:a 5 -ac 1",
    "vorbis.ogg": "",
    "plain.opus": "",
    "plain.m4a": "-aac_pns 0",
    "index first.m4a": "-aac_pns 0 -movflags faststart",
    "video.mp4": f"{VIDEO} -aac_pns 0",
    "video.webm": VIDEO,
}
STATE_NO_LENGTH = {
    "piped.wav": "-ar 16000 -ac 1 -seekable 0",
    "piped.flac": "-ar 48000 -seekable 0",
    "bare.mp3": "-q:a 5 -write_xing 0",
}


def played(path, rate=16000, channels=1):
    command = f"-vn -ar {rate} -ac {channels} -f f32le -".split()
    raw = subprocess.check_output(["ffmpeg", "-v", "error", "-i", path, *command])
    return torch.frombuffer(bytearray(raw), dtype=torch.float32).view(-1, channels).T


def heard(data, rate=16000, copies=1, **options):
    samples = run(ss.samples([{"audio": data}] * copies).decode_audio(rate, **options), workers=0)
    return samples[0]["audio"] if copies == 1 else [sample["audio"] for sample in samples]


def place_of(clip, whole):
    place = int(np.correlate(whole[0], clip[0]).argmax())
    assert (whole[:, place : place + clip.shape[1]] - clip).abs().mean() < 0.003
    return place


@pytest.mark.parametrize("name", WAYS | STATE_NO_LENGTH)
def test_it_agrees_with_ffmpeg_and_a_cut_file_is_bad(name, tmp_path):
    data = make_sound(path := tmp_path / name, (WAYS | STATE_NO_LENGTH)[name])
    for rate, channels in [(48000, 2), (16000, 1)]:
        whole = played(path, rate, channels)
        torch.testing.assert_close(heard(data, rate, channels=channels), whole, atol=1e-6, rtol=0)
    clips = heard(data, copies=3, seconds=0.5)
    assert {clip.shape for clip in clips} == {(1, 8000)}
    assert len({place_of(clip, whole) for clip in clips}) == 3
    assert place_of(heard(data, seconds=0.5, start="first"), whole) == 0
    assert heard(data, seconds=9).shape == whole.shape
    for size in (30, len(data) // 2, len(data) - 9) if name in WAYS else ():
        for seconds in (None, 0.1):
            with pytest.raises(ss.SampleError, match="cut short|it is no WAV"):
                heard(data[:size], seconds=seconds, start="first")


def test_a_flac_that_is_cut_between_two_frames_and_one_with_tags(tmp_path):
    data = make_sound(tmp_path / "a.flac", "-ar 16000 -ac 1")
    tagged = b"ID3\3\0\0\0\0\0\x14" + bytes(20) + data + b"TAG".ljust(128)
    assert heard(tagged).equal(heard(data))
    footer = b"APETAGEX\xd0\7\0\0\x84\3\0\0".ljust(32, b"\0")
    mp3 = make_sound(tmp_path / "a.mp3")
    assert heard(mp3 + footer.rjust(900, b"a")).equal(heard(mp3))
    for seconds in (None, 0.1):
        with pytest.raises(ss.SampleError, match="cut short"):
            heard(data[: data.rindex(b"\xff\xf8")], seconds=seconds, start="first")


@pytest.mark.parametrize("options", ["-ar 8000 -ac 1", "-seekable 0"])
def test_the_limit_is_on_what_is_decoded(options, tmp_path):
    shard = save(tmp_path / "0.tar", [("a.flac", make_sound(tmp_path / "a.flac", options))])
    source = ss.shards(shard, limits=ss.Limits(audio_seconds=1))
    with pytest.raises(ss.SampleError, match="lasts 2 seconds.*audio_seconds"):
        run(source.decode_audio(8000))
    if "seekable" not in options:
        assert run(source.decode_audio(8000, seconds=1))[0]["audio"].shape == (1, 8000)


def test_columns_members_and_videos(tmp_path):
    whole = heard(flac := make_sound(tmp_path / "a.flac"))
    cells = [{"bytes": flac, "path": "a"}, {"array": whole[0].tolist(), "sampling_rate": 16000}]
    for n, (name, cell) in enumerate(zip(["speech", "audio"], cells)):
        pq.write_table(pa.table({name: [cell], "text": ["a"]}), tmp_path / f"{n}.parquet")
    (batch,) = run(ss.parquet(tmp_path).decode_audio(16000).batch(2))
    assert batch["audio"].equal(torch.stack([whole] * 2)) and "speech" not in batch
    videos = ss.samples([{"video": make_sound(tmp_path / "a.mp4", VIDEO)}])
    for both in (videos.decode_video(2).decode_audio(80), videos.decode_audio(80).decode_video(2)):
        assert {name for name, each in run(both)[0].items() if torch.is_tensor(each)} == {
            "audio",
            "video",
        }
    for sample, reason in [
        ({"a.flac": flac, "b.flac": flac}, "several sounds"),
        ({"mp3": b"#EXTM3U\nother.mp3\n"}, "it is no WAV"),
        ({"mp4": make_sound(tmp_path / "mute.mp4", f"{VIDEO} -an")}, "sound is missing"),
        ({"txt": "a".encode("utf-16")}, "has no sound"),
    ]:
        with pytest.raises(ss.SampleError, match=reason):
            run(ss.samples([sample]).decode_audio(8000))


@pytest.mark.parametrize("by", [None, lambda sample: sample["size"] % 2])
def test_a_padded_budget_is_true(by):
    sizes = [*np.random.default_rng(0).integers(1, 200, 40).tolist(), 500, 0, 0, 160, 160]
    samples = ss.samples([{"audio": torch.ones(1, size), "size": size} for size in sizes])
    options = {"cost": lambda sample: sample["size"], "pad": ["audio"], "by": by}
    assert any(b["audio"].numel() > 500 for b in run(samples.batch(320, **options)))
    pipeline = samples.batch(320, budget="padded", **options)
    batches = run(pipeline)
    assert all(b["audio"].numel() <= 320 or b["size"].tolist() == [500] for b in batches)
    assert sorted(torch.cat([b["size"] for b in batches]).tolist()) == sorted(sizes)
    for batch, following in [] if by else itertools.pairwise(batches):
        joined = [*batch["size"].tolist(), following["size"][0]]
        assert max(joined) * len(joined) > 320
    ss.testing.check_resume(pipeline, world_sizes=(1,), workers=0)
    with pytest.raises(ss.ConfigError, match="needs cost="):
        samples.batch(2, budget="padded")

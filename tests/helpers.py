"""Makers of real shards, and the checks that several test files share."""

import gzip
import importlib.metadata
import io
import itertools
import json
import os
import socket
import subprocess
import sys
import tarfile
import threading
import time
from pathlib import Path

import fsspec
import numpy as np
import psutil
import pytest
import torch
from PIL import Image

import streamshards as ss
from streamshards.jobs.folder.folder import Folder

RED, BLUE, WHITE, GREY = (200, 30, 30), (30, 30, 200), (255, 255, 255), (128, 128, 128)
ROOT = Path(__file__).parent.parent
PROGRAMS = ROOT / "tests" / "programs"
GPT2 = "openai-community/gpt2"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%b\nsize 9\n" % (b"0" * 64)


def _has_jpeg_decoder():
    found = importlib.metadata.distributions(name="torchcodec")
    return any(not each.version.startswith("0.") for each in found)


needs_jpeg_decoder = pytest.mark.skipif(not _has_jpeg_decoder(), reason="needs torchcodec 1.0")


def encode(image, kind="JPEG", **options):
    out = io.BytesIO()
    image.save(out, kind, **options)
    return out.getvalue()


def flat(colour, mode="RGB", size=(64, 48)):
    return Image.new(mode, size, colour)


def photo(name="astronaut"):
    from skimage import data

    return Image.fromarray(getattr(data, name)())


def gzipped(data):
    """With no timestamp, so that neither a test's input nor its id depends on the clock."""
    return gzip.compress(data, mtime=0)


def record(*texts):
    return json.dumps({"texts": [["alt", text] for text in texts]}).encode()


def pair(key, colour=RED, text="one"):
    return [(f"{key}.jpeg", encode(flat(colour))), (f"{key}.json", record(text))]


def tar(members, dialect=tarfile.PAX_FORMAT):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", format=dialect) as archive:
        for name, payload in members:
            info = tarfile.TarInfo(name)
            info.size = len(payload)
            info.type = tarfile.DIRTYPE if name.endswith("/") else tarfile.REGTYPE
            archive.addfile(info, io.BytesIO(payload))
    return out.getvalue()


def save(path, content):
    """`content` is bytes, or the members of a tar."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else tar(content))
    return str(path)


def make_shards(folder, sizes, bad=()):
    """Sample `s-i` is a picture of a colour of its own, with its key as alt-text."""
    paths = []
    for shard, size in enumerate(sizes):
        members = []
        for index in range(size):
            key = f"{shard}-{index}"
            image, text = pair(key, (shard * 40 % 256, index * 9 % 256, 90), key)
            members += [(image[0], b"junk") if key in bad else image, text]
        paths.append(save(folder / f"{shard}.tar", members))
    return paths


def all_keys(sizes):
    return [f"{shard}-{index}" for shard, size in enumerate(sizes) for index in range(size)]


def piped(paths):
    return [f"pipe:cat {path}" for path in paths]


def keys(items):
    """The real samples' keys, from samples or batches."""
    found = []
    for item in items:
        if isinstance(item["__key__"], list):
            found += [key for key, valid in zip(item["__key__"], item["__valid__"]) if valid]
        elif item.get("__valid__", True):
            found.append(item["__key__"])
    return found


def run(pipeline, **options):
    with pipeline.loader(**options) as loader:
        return list(loader)


def decoded(tmp_path, payload, *args, **options):
    pipeline = ss.shards(save(tmp_path / "one.tar", [("a.jpg", payload)]))
    return run(pipeline.decode_image(*args, **options), workers=0)[0]["image"]


def plain(value):
    """What can be compared with ==."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return str(value.dtype), tuple(value.shape), value.tolist()
    if hasattr(value, "items"):
        return {name: plain(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [plain(inner) for inner in value]
    return value


def psnr(image, reference):
    error = (image.double() - reference.double()).square().mean()
    return float(10 * torch.log10(255**2 / error))


def through_json(state):
    return json.loads(json.dumps(state))


def stopped(pipeline, steps=11, **options):
    """What was delivered, and the state after it."""
    with pipeline.loader(**options) as loader:
        return list(itertools.islice(loader, steps)), through_json(loader.state_dict())


def resumed(pipeline, state, **options):
    with pipeline.loader(**options) as loader:
        loader.load_state_dict(state)
        return list(loader)


def check_resume_at_every_step(pipeline, **options):
    """Each state of two epochs, their very ends included, must go on as the run itself did."""
    steps, states, ends = [], [], []
    with pipeline.loader(**options) as loader:
        for epoch in range(2):
            states.append((epoch, len(steps), loader.state_dict()))
            for item in loader:
                steps.append(plain(item))
                states.append((epoch, len(steps), loader.state_dict()))
            ends.append(len(steps))
    assert 1 < ends[0] < ends[1]
    for number, (epoch, done, state) in enumerate(states):
        with pipeline.loader(**{"workers": number % 3, **options}) as loader:
            loader.load_state_dict(through_json(state))
            loader.set_epoch(epoch)
            rest, later = [], iter(states[number + 1 :])
            for item in loader:
                rest.append(plain(item))
                assert loader.state_dict() == next(later)[2]
            assert rest == steps[done : ends[epoch]], f"resumed after {done} steps"
            if done == ends[0] and epoch == 0:
                assert plain(list(loader)) == steps[ends[0] :]
    return steps[: ends[0]]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)


def resources():
    process = psutil.Process()
    threads = [each.name for each in threading.enumerate() if each.name.startswith("streamshards")]
    return threads, process.num_fds(), {child.pid for child in process.children(recursive=True)}


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(ranks, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    return [*launcher, "--master-addr=127.0.0.1", f"--master-port={free_port()}", *arguments]


def execute(command, env=None, **options):
    environment = {**os.environ, "PYTHONPATH": f"{PROGRAMS}:{PROGRAMS.parent}", **(env or {})}
    return subprocess.run(
        list(map(str, command)), env=environment, capture_output=True, text=True, **options
    )


def succeed(command, **options):
    result = execute(command, **options)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    return result


def make_video(path, frames, size=(64, 48)):
    """An H.264 mp4 whose frame n is grey of level 4n."""
    pixels = b"".join(bytes([4 * n]) * (size[0] * size[1] * 3) for n in range(frames))
    source = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", f"{size[0]}x{size[1]}", "-i", "-"]
    path.parent.mkdir(parents=True, exist_ok=True)
    encoder = ["-c:v", "libx264", "-qp", "1", "-g", "8", "-pix_fmt", "yuv420p"]
    subprocess.run(["ffmpeg", "-v", "error", *source, *encoder, path], input=pixels, check=True)
    return path.read_bytes()


def make_sound(path, options=""):
    """Two seconds of a rising tone, in stereo. No two pieces of it are alike."""
    tone = "aevalsrc=0.4*sin(2*PI*(200+150*t)*t)|0.2*sin(2*PI*(900-99*t)*t):s=44100:d=2"
    command = ["ffmpeg", "-v", "error", "-f", "lavfi", "-i", tone, *options.split(), path]
    subprocess.run(command, check=True)
    return path.read_bytes()


def frame_numbers(video):
    return (video.float().mean((1, 2, 3)) / 4).round().int().tolist()


def job_status(out):
    folder = Folder.existing(out)
    return folder.status(folder.names())


def rows_in(out):
    """Of all the JSON outputs in a local folder or a store. No key may be there twice."""
    store, root = fsspec.core.url_to_fs(str(out))
    store.invalidate_cache()
    paths = [p for p in store.find(root) if p.endswith(".json") and ".streamshards" not in p]
    files = (json.loads(store.cat_file(path), object_pairs_hook=list) for path in paths)
    pairs = [(key, dict(row)) for file in files for key, row in file]
    assert len(pairs) == len(dict(pairs))
    return dict(pairs)

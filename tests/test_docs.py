"""Runs the examples of the README and the manual, and checks what they give."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    check_resume_at_every_step,
    encode,
    frame_numbers,
    make_sound,
    make_video,
    needs_jpeg_decoder,
    photo,
    psnr,
    run,
    save,
)
from PIL import Image
from torchvision.transforms.functional import pil_to_tensor

import streamshards as ss
from streamshards.cli import main


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def run_page(page):
    names = {"__name__": "example"}
    for block in blocks(page, "python"):
        if not ("decode_audio" in block and needs_jpeg_decoder.args[0]):  # torchcodec 0.2 has none
            exec(compile(block, page, "exec"), names)
    return names


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    samples = [{"__key__": name, "jpg": photo(name), "txt": name} for name in ("coffee", "rocket")]
    ss.write(samples, "data", shard_samples=1)


def commands(page, server):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    lines = [line.replace("http://127.0.0.1:8000/v1", server.url) for line in lines]
    return [shlex.split(line, True)[1:] for line in lines if line.startswith("streamshards")]


def test_readme(tmp_path, chat):
    names = run_page("README.md")
    assert names["batch"]["image"].shape == (2, 3, 224, 224)
    assert names["state"]["version"] == 1
    assert list(map(main, commands("README.md", chat))) == [0] * 4
    assert (
        "known as" in json.loads((tmp_path / "served/00001.json").read_text())["rocket"]["caption"]
    )
    assert len(json.loads((tmp_path / "captions/00000.json").read_text())["coffee"]["caption"]) > 10
    assert (tmp_path / "preview.html").read_text().count("<dt>caption") == 2


def test_training():
    names = run_page("docs/training.md")
    assert {names["first"]["__key__"][0], *(b["__key__"][0] for b in names["rest"])} == {
        "coffee",
        "rocket",
    }
    assert len(names["rest"]) == 1 and names["batch"]["small"].shape == (2, 8, 3, 96, 96)


def test_extending():
    names = run_page("docs/extending.md")
    assert all(block.count("\n") < 40 for block in blocks("docs/extending.md", "python"))
    batches = run(names["pipeline"])
    assert sum(len(batch["text"]) for batch in batches) == 40
    assert all(len({len(text) // 16 for text in batch["text"]}) == 1 for batch in batches)
    assert {n for batch in run(names["measured"]) for n in batch["length"].tolist()} == {1, 4}


def test_captioning():
    run_page("docs/captioning.md")
    assert next(iter(ss.shards("data").join("described")))["caption"] == "coffee, 600 by 400 pixels"


def test_jobs():
    assert [sample["__key__"] for sample in run_page("docs/jobs.md")["bright"]] == ["coffee"]


def test_servers(chat):
    assert list(map(main, commands("docs/servers.md", chat))) == [0] and len(chat.requests) == 2


def test_the_prompts_and_checks_of_captioning(chat, tmp_path):
    save(tmp_path / "long-prompt.txt", b"At length: {alt}")
    served = ["--server", chat.url, "--model=m", "--overwrite"]
    found = [each for each in commands("docs/captioning.md", chat) if "scores/" not in each]
    assert [main(each + served * (each[0] == "caption")) for each in found] == [0] * 6
    assert "At length: rocket" in chat.prompts


def test_links_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md")):
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                assert anchor in [each.lower().replace(" ", "-") for each in headings], (
                    page,
                    anchor,
                )


@pytest.fixture
def other_data(tmp_path):
    rows, speech = [], []
    for n in range(8):
        size = (1300, 650) if n == 0 else (24 + n, 16)
        save(tmp_path / f"{n}.jpg", encode(photo("coffee").resize(size)))
        rows.append(
            {"id": n, "image": f"{n}.jpg", "rejected": n == 3, "turns": ["?"] * (n % 4 + 2)}
        )
        np.save(f"{n}.npy", np.random.default_rng(n).random((3, n + 1), np.float32))
        speech.append({"id": n, "emb": f"{n}.npy", "frames": 250 * n, "text": "é" * n})
    for name, content in (("rows", rows), ("speech", speech)):
        save(tmp_path / f"{name}.jsonl", "\n".join(map(json.dumps, content)).encode())
    clip = make_video(tmp_path / "clip.mp4", 45)
    ss.write(({"__key__": str(n), "mp4": clip} for n in range(5)), "videos", shard_samples=3)
    sound = make_sound(tmp_path / "sound.flac")
    ss.write(({"__key__": str(n), "flac": sound} for n in range(12)), "sounds")
    return {**run_page("docs/other-data.md"), "rows": rows, "spoken": speech}


def test_annotated_images(other_data):
    expected, turns = [[]], 0
    for row in other_data["rows"]:
        if not row["rejected"]:
            if turns + len(row["turns"]) > 8:
                expected, turns = [*expected, []], 0
            image = Image.open(row["image"])
            image = (
                image.resize((1024, 512), Image.Resampling.BICUBIC) if image.width > 1024 else image
            )
            expected[-1].append((row["id"], pil_to_tensor(image)))
            turns += len(row["turns"])
    for _ in ("cold", "warm"):
        for batch, wanted in zip(other_data["labelling"], expected, strict=True):
            for sample, (number, image) in zip(batch, wanted, strict=True):
                assert sample["id"] == number and psnr(sample["image"], image) >= 50
    check_resume_at_every_step(other_data["labelling"])


def test_embeddings_with_text(other_data):
    seen = []
    for batch in run(other_data["speech"]):
        for row, number in enumerate(batch["id"].tolist()):
            array, padding = np.load(f"{number}.npy"), batch["emb"].shape[-1] - number - 1
            assert batch["emb"][row].tolist() == np.pad(array, ((0, 0), (0, padding))).tolist()
            assert batch["emb_mask"][row].tolist() == [True] * (number + 1) + [False] * padding
            assert bytes(batch["input_ids"][row].tolist()).rstrip(b"\0").decode() == "é" * number
            seen.append(number)
    assert sorted(seen) == list(range(7))
    check_resume_at_every_step(other_data["speech"])


def test_video_clips(other_data):
    from torchcodec.decoders import VideoDecoder

    everything = torch.stack(list(VideoDecoder("clip.mp4")))
    clips = [clip for batch in run(other_data["video"]) for clip in batch["video"]]
    assert len(clips) == 4
    for clip in clips:
        start = frame_numbers(clip)[0]
        assert start % 4 == 0 and torch.equal(clip, everything[start : start + 33])
    check_resume_at_every_step(ss.recipe("clips", size=4))


@needs_jpeg_decoder
def test_sounds(other_data):
    shapes = [batch["audio"].shape for batch in run(other_data["spoken_batches"])]
    assert shapes == [(10, 1, 32000), (2, 1, 32000)]


def test_a_map_style_dataset(other_data):
    dataset, sampler = other_data["dataset"], other_data["sampler"]
    batches = run(other_data["simulation"])
    expected = torch.utils.data.DataLoader(dataset, 2, sampler=sampler)
    for (data, metadata), (wanted, names) in zip(batches, expected, strict=True):
        assert torch.equal(data["pressure"].cpu(), wanted["pressure"])
        assert metadata == [{"run": name} for name in names["run"]]
    check_resume_at_every_step(other_data["simulation"])


def test_cleaning(capsys):
    pictures = {"small": photo().reduce(4), "copy": photo("coffee").reduce(2), "test": photo()}
    ss.write(({"__key__": key, "jpg": each} for key, each in pictures.items()), "data/more")
    save(Path("imagenet-val/0.jpg"), encode(photo().reduce(2)))
    lines = "".join(blocks("docs/cleaning.md", "sh")).splitlines()
    assert [main(shlex.split(line)[1:]) for line in lines] == [0, 0]
    run_page("docs/cleaning.md")
    assert "{'too small': 1, 'duplicate': 1, 'in the test set': 1}" in capsys.readouterr().out
    found = {x["__key__"]: x["width"] for x in ss.shards("clean").image_info()}
    assert found == {"coffee": 512, "rocket": 512}

"""Runs each example for two steps on its made-up data, and checks what it prints."""

import math
import re
import runpy
import sys
from pathlib import Path

import chat_models
import pytest
import torch
from helpers import ROOT, succeed, torchrun

EXAMPLES = ROOT / "examples"


@pytest.fixture(scope="module")
def made_up(tmp_path_factory):
    return tmp_path_factory.mktemp("made-up")


@pytest.fixture
def example(made_up, tmp_path, monkeypatch, capsys):
    """Runs one in this process, which has its libraries loaded."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    Path("made-up").symlink_to(made_up)

    def run(name, *arguments, steps=("--steps", "2")):
        monkeypatch.setattr(sys, "argv", [name, *steps, *map(str, arguments)])
        with torch.random.fork_rng():
            runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def loss_and_rest(said):
    loss, rest = re.search(r"^step 2: loss (\S+) on (.*)", said, re.M).groups()
    assert 0 < float(loss) < math.inf
    return float(loss), rest


def test_each_is_short_listed_and_tested():
    for path in EXAMPLES.glob("*.py"):
        assert path.read_text().count("\n") <= 100, path
        assert path.name in (EXAMPLES / "README.md").read_text()
        assert path.stem == "made_up" or f"def test_{path.stem}(" in Path(__file__).read_text()


def test_clip(tmp_path):
    """Two steps on two ranks, and a third on one."""
    program = EXAMPLES / "clip.py"
    first = succeed(torchrun(2, program, "--steps", "2"), cwd=tmp_path).stdout
    second = succeed(torchrun(1, program, "--steps", "3"), cwd=tmp_path).stdout
    assert 2 < float(re.search(r"step 2: loss (\S+)", first)[1]) < 4 and "over 64 samples" in first
    assert re.findall(r"step \d", second) == ["step 3"] and "over 64 samples" in second


def test_fsdp(tmp_path):
    said = succeed(torchrun(2, EXAMPLES / "fsdp.py", "--steps", "2"), cwd=tmp_path).stdout
    losses, keys = zip(*re.findall(r"step 2, rank \d: loss (\S+) from key (\d+)", said))
    assert len(set(keys)) == 2 and all(float(loss) < math.log(256) for loss in losses)


def test_imagenet(example):
    assert loss_and_rest(example("imagenet"))[1] == "(32, 3, 64, 64)"


def test_dino(example):
    assert loss_and_rest(example("dino"))[1] == "(8, 8, 3, 32, 32)"


def test_diffusion(example):
    first, second = example("diffusion"), example("diffusion")
    assert "256 pictures encoded" in first and "4 shards were done before" in second
    assert loss_and_rest(first) == loss_and_rest(second) and "(16, 4, " in first


def test_vlm(example):
    """With a tiny model, since tests/adapters has the real one."""
    for part in (chat_models.model("smolvlm"), chat_models.processor("smolvlm")):
        part.save_pretrained("tiny")
    assert int(loss_and_rest(example("vlm", "--model", "tiny"))[1].split()[0]) > 1


def test_speech(example):
    assert 20 < float(loss_and_rest(example("speech"))[1].split()[0]) <= 30


def test_recaption(example, chat):
    said = example("recaption", "--server", chat.url, "--model", "m")
    assert "10 new captions" in said and "step 2" in said and "{'low score': 7}" in said


def test_clean_crawl(example):
    said = example("clean_crawl", steps=())
    assert all(x in said for x in ("small': 26", "duplicate': 25", "test set': 4", "balanced)'"))
    before, after = (
        re.findall(r"\d+", said.split(x)[1].split("\n")[0]) for x in ("before", "after")
    )
    assert int(before[0]) > 100 and all(15 < int(count) < 45 for count in after)


def test_loss_spike(example):
    said = example("loss_spike", steps=())
    spike, usual, again = map(float, re.findall(r"\d\.\d+", said))
    assert spike == again > 2 * usual and "42']" in said and "240 samples, 0 suspects" in said

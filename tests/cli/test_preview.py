import json
import re

import pytest
from helpers import make_shards, save


@pytest.fixture
def shown(cli, tmp_path):
    """The keys on the page, in their order."""
    make_shards(tmp_path / "data", [10] * 4)
    for shard in range(4):
        keys = [f"{shard}-{n}" for n in range(10)]
        for folder in ("small", "<b>"):
            rows = {key: {"caption": f"{folder} says {key}"} for key in keys}
            rows[keys[7]] |= {"caption_flags": ["loop"]} if shard % 2 and folder == "small" else {}
            save(tmp_path / f"{folder}/{shard}.json", json.dumps(rows).encode())
        scores = {key: {"caption_score": (int(key[2]) - 5) / 10 + shard / 100} for key in keys}
        save(tmp_path / f"scores/{shard}.json", json.dumps(scores).encode())

    def run(*flags, code=0):
        cli("preview", "data", *flags, code=code)
        return re.findall(r"<small>(\S+)", (tmp_path / "preview.html").read_text())

    return run


def test_flagged_opens_only_the_shards_that_have_some(shown, tmp_path):
    save(tmp_path / "data/0.tar", b"junk")
    assert shown("--captions=small", "--flagged") == ["1-7", "3-7"]
    assert (tmp_path / "preview.html").read_text().count("<mark>loop</mark>") == 2
    assert shown("--captions=<b>", "--flagged") == []


def test_keys(shown):
    assert shown("--key=3-9", "--key=1-2") == ["1-2", "3-9"]
    assert shown("--key=3-9", "--key=absent", code=1) == ["3-9"]


@pytest.mark.parametrize("flags", [[], ["--captions=small"]])
def test_random_draws_from_all_over(shown, flags):
    first, again, other = (shown("--random", "--samples=12", f"--seed={n}", *flags) for n in "001")
    assert first == again != other and len(set(first)) == 12
    assert len({key[0] for key in first + other}) == 4 and max(key[2] for key in first) > "5"


def test_sorting_by_score(shown, cli):
    flags = "--captions=small", "--scores=scores", "--samples=5"
    assert shown(*flags, "--sort=caption_score") == ["0-0", "1-0", "2-0", "3-0", "0-1"]
    assert shown(*flags, "--sort=caption_score", "--descending")[3:] == ["0-9", "3-8"]
    assert "no sample has a number" in cli("preview", "data", *flags, "--sort=score", code=2)


def test_two_folders_side_by_side(shown, tmp_path):
    shown("--captions=small", "--captions=<b>", "--samples=1")
    page = (tmp_path / "preview.html").read_text()
    assert re.findall(r"<h2>(.*?)</h2>", page) == ["small", "&lt;b&gt;"]
    assert "small says 0-0" in page and "&lt;b&gt; says 0-0" in page and "<b>" not in page

"""Alt-text that says nothing is kept out of our own prompts, and out of no others."""

import pytest
from helpers import pair, save

import streamshards as ss
from streamshards.jobs.caption.junk_alt import useful_part
from streamshards.jobs.caption.prompts import PLAIN_PROMPT, PROMPT

ALTS = ["IMG_2041.JPG", "Old oak stock photo 4711", "Paris"]
UNCHANGED = [PROMPT.replace("{alt}", alt) for alt in ALTS]


@pytest.mark.parametrize(
    ("alt", "part"),
    [
        *((alt, "") for alt in ("image", "DSC_0012 (1).jpeg", "图片1", "https://a.example/b.png")),
        *((alt, "") for alt in ("0c1d2e3f4a5b", "No photo description available.", "{{ alt }}")),
        ("cheap shoes buy online free shipping", ""),
        ("rug, mat, carpet, floor rug, runner, home decor", ""),
        *((alt, alt) for alt in ("cat", "B-52", "富士山", "Photo of a fern.", "Chicken stock")),
        ("House for sale at the best price in Rome", "House for sale at the best price in Rome"),
        ("Lake Bled - Royalty Free Stock Image", "Lake Bled"),
        ("Stock photo of a heron", "a heron"),
        *((alt, alt) for alt in ("Rolling stock image of a tram", "Man holding a stock photo")),
        (
            "Editor prints the free stock photos - Stock Photo",
            "Editor prints the free stock photos",
        ),
        ("A heron (Getty Images)", "A heron"),
        ("red-fox-in-snow-88231045.jpg", "red fox in snow"),
    ],
)
def test_what_is_left_of_an_alt_text(alt, part):
    assert useful_part(alt) == part


@pytest.fixture
def caption(chat, tmp_path):
    members = [
        each for n, alt in enumerate(ALTS) for each in (pair(n)[0], (f"{n}.txt", alt.encode()))
    ]
    save(tmp_path / "data/0.tar", members)

    def call(**options):
        chat.requests.clear()
        options = {"server": chat.url, "model": "m", "concurrency": 1} | options
        return ss.caption(tmp_path / "data", tmp_path / "out", **options)

    return call


def test_our_prompt_gets_the_useful_part(chat, caption, cli):
    assert "1 junk alt-text" in cli(
        "caption", "data", "--limit=3", "--server", chat.url, "--model=m"
    )
    summary = caption()
    assert (summary.junk_alt_text, summary.without_alt_text) == (1, 0)
    assert chat.prompts == [PLAIN_PROMPT, PROMPT.replace("{alt}", "Old oak"), UNCHANGED[2]]
    with pytest.raises(ss.ConfigError, match="keep_alt_text"):
        caption(keep_alt_text=True)


@pytest.mark.parametrize("options", [{"keep_alt_text": True}, {"prompt": PROMPT}])
def test_a_users_prompt_gets_the_text_unchanged(chat, caption, options):
    assert caption(**options).junk_alt_text == 0 and chat.prompts == UNCHANGED


def test_a_users_captioner_gets_the_text_unchanged(caption, tmp_path):
    caption(server=None, concurrency=None, model=lambda images, texts: texts)
    assert [row["caption"] for row in ss.shards(tmp_path / "data").join(tmp_path / "out")] == ALTS


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_folder_from_before_goes_on_as_it_began(chat, caption, tmp_path, overwrite, monkeypatch):
    with monkeypatch.context() as before:
        before.setattr("streamshards.jobs.caption.model_setup._is_alt_ours", lambda _: False)
        caption()
    assert "keep_alt_text" not in (tmp_path / "out/.streamshards/job").read_text()
    save(tmp_path / "data/1.tar", (tmp_path / "data/0.tar").read_bytes())
    assert caption(overwrite=overwrite).already_done == 1 and chat.prompts == UNCHANGED

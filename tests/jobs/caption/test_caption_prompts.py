import json

import pytest
from helpers import all_keys, encode, flat, pair, rows_in, save

import streamshards as ss


@pytest.fixture
def shard(tmp_path):
    records = [
        {"caption": "a cat", "blurb": "Tom", "page": {"title": "Pets"}, "tags": ["x", 1]},
        {"caption": "", "blurb": "Rex", "page": None, "tags": None},
    ]
    members = ([pair(n)[0], (f"{n}.json", json.dumps(r).encode())] for n, r in enumerate(records))
    return save(tmp_path / "x.tar", [member for both in members for member in both])


@pytest.fixture
def caption(chat, shard, cli):
    chat.answer = lambda request: f"You asked me this: {request.prompt}"

    def run(*flags, code=0):
        served = "--server", chat.url, "--model=m", "--concurrency=1"
        return cli("caption", shard, *served, *flags, code=code)

    return run


def test_several_captions_from_one_read(caption, chat, tmp_path, caplog):
    save(tmp_path / "long.txt", b"On {json.page.title}, tagged {json.tags}\r\n")
    caption("--out=out", "--ask=short={alt} = ?", "--ask=long=@long.txt", "--plain-prompt=Bare")
    assert chat.prompts == ["a cat = ?", 'On Pets, tagged ["x", 1]', "Bare", "On , tagged "]
    assert rows_in(tmp_path / "out")["1"] == {
        "short": "You asked me this: Bare",
        "long": "You asked me this: On , tagged",
    }
    assert caplog.text.count("has no 'page.title'") == 1 and "built-in" not in caplog.text
    assert "ask was" in caption("--out=out", "--ask=short={alt}", code=2)


def test_the_alt_text_may_be_elsewhere(caption, chat):
    caption("--out=out", "--prompt={alt}", "--alt-field=blurb")
    assert chat.prompts == ["Tom", "Rex"]
    assert "alt_field was 'blurb'" in caption("--out=out", "--prompt={alt}", code=2)


def test_the_built_in_plain_prompt_is_not_used_in_silence(caption, chat, caplog):
    caption("--out=out", "--prompt=Beschreibe {alt}")
    assert caplog.text.count("'1' has no alt-text") == 1 and chat.prompts[1] in caplog.text


@pytest.mark.parametrize("odd", ["{ALT}", "{ alt }", "{alt_text}", "{json}", "{title}", "{{alt}}"])
def test_a_mistyped_placeholder_gets_a_warning(caption, caplog, odd):
    caption("--limit=1", '--prompt={alt} {json.blurb} as {"tags": []} or {}')
    assert "mistyped" not in caplog.text
    caption("--limit=1", f"--prompt=See {odd}")
    assert f"has {odd}, which looks mistyped" in caplog.text


def test_limit_prints_and_leaves_the_folder_alone(caption, chat, tmp_path):
    chat.answer = lambda request: {"text": "A \x1b[2J dog on a", "finish": "length"}
    said = caption("--limit=1", "--out=out")
    assert "alt-text: a cat" in said and r"caption: A \x1b[2J dog" in said and "1 cut" in said
    assert len(chat.requests) == 1 and not (tmp_path / "out").exists()
    assert "--out" in caption(code=2)


def test_limit_gives_a_local_model_no_more_than_that(paths):
    seen = []
    ss.caption(paths, model=lambda images, texts: seen.extend(texts) or texts, limit=7)
    assert seen == all_keys([5, 0, 2])


def test_your_own_captioner_gets_the_full_image_unless_you_ask(tmp_path):
    def sizes(images, texts):
        return [f"{image.width} by {image.height}" for image in images]

    shard = save(tmp_path / "x.tar", [("a.jpg", encode(flat("red", size=(4000, 3000))))])
    found = [
        ss.caption(shard, model=sizes, limit=1, **options).tried[0]["caption"]
        for options in ({}, {"max_pixels": 1200}, {"max_pixels": 1})
    ]
    assert found == ["4000 by 3000", "40 by 30", "1 by 1"]

import json
import os
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from helpers import (
    LFS_POINTER,
    RED,
    encode,
    flat,
    gzipped,
    keys,
    make_shards,
    pair,
    piped,
    save,
    tar,
)

import streamshards as ss
from streamshards.cli import main

HOSTILE = '</dd><script>alert(1)</script>" onload="x \x1b[2J\u202e'


@pytest.mark.parametrize(
    "name", ["caption", "score", "status", "inspect", "verify", "preview", "index", "pack", "bench"]
)
def test_help_has_examples(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert f"examples:\n  streamshards {name} " in capsys.readouterr().out


def test_wrong_use(cli, tmp_path):
    assert "no shard found" in cli("verify", "nowhere/*.tar", code=2)
    assert "not the output folder" in cli("status", tmp_path, code=2)
    assert "temperature" in cli("caption", "a.tar", "--out=o", "--top-p=0.5", code=2)
    assert "--captioner" in cli("caption", "a.tar", "--out=o", "--captioner=no:such", code=2)


def test_verify_names_each_fault(cli, tmp_path):
    paths = make_shards(tmp_path / "data", [3, 4], bad={"0-1"})
    assert "4 good samples, 0 bad" in cli("verify", paths[1])
    os.truncate(paths[1], 3000)
    save(tmp_path / "data/2.tar", [("\x1b[2J.json", b"{}")])
    report = cli("verify", "data", "--json", code=1)
    assert [(fault["url"][-5:], fault["key"]) for fault in report["faults"]] == [
        ("0.tar", "0-1"),
        ("1.tar", None),
        ("2.tar", "\x1b[2J"),
    ]
    assert "1.tar: BROKEN: the shard is cut short" in cli("verify", "data", code=1)


def test_a_list_of_shards_is_data(cli, paths, tmp_path):
    save(tmp_path / "list.txt", "\r\n\r\n".join(paths).encode("utf-8-sig"))
    assert cli("verify", "@list.txt", "--json")["samples"] == 17
    save(tmp_path / "list.txt", b"a.tar::{p,}ipe:touch ran")
    assert "cannot hold pipe" in cli("verify", "@list.txt", code=2)
    assert not os.path.exists("ran")


def test_inspect(cli, tmp_path):
    save(
        tmp_path / "x.tar",
        [
            *pair("a", text=HOSTILE),
            *pair("b", text=""),
            ("c.png", encode(flat(RED, size=(9, 99)), "PNG")),
        ],
    )
    report = cli("inspect", "x.tar", "--json")
    assert (report["samples"], report["fields"]) == (3, {"jpeg": 2, "json": 2, "png": 1})
    assert report["width"] == {"min": 9, "median": 64, "max": 64}
    assert (report["text_length"]["max"], report["empty_texts"]) == (len(HOSTILE), 1)
    assert "1 (the first" in cli("inspect", "x.tar", "--samples=1")


def test_index(cli, tmp_path):
    paths = [
        save(tmp_path / f"data/{n}/0.tar", [m for k in range(n) for m in pair(str(k))])
        for n in (2, 3)
    ]
    assert cli("index", "data", "--json")["samples"] == 5
    assert len(ss.shards("data").loader()) == 5
    cli("index", *piped(paths), "--out=remote.json")
    assert len(ss.shards(piped(paths), counts="remote.json").loader()) == 5
    os.truncate(paths[0], 700)
    assert "BROKEN" in cli("index", "data", code=1)
    assert json.loads((tmp_path / "data/sizes.json").read_text()) == {"3/0.tar": 3}


def test_pack(cli, tmp_path):
    for name, content in [*pair("d/10"), *pair("d/9"), ("README.md", b""), ("Thumbs.db", b"")]:
        save(tmp_path / "photos" / name, content)
    assert cli("pack", "photos", "--out=a", "--json")["left_out"] == [
        "photos/README.md",
        "photos/Thumbs.db",
    ]
    assert keys(ss.shards("a").decode_image().alt_text()) == ["d/9", "d/10"]
    save(tmp_path / "photos/d/9.v2.JPG", pair("x")[0][1])
    assert "--split last-dot" in cli("pack", "photos", "--out=b", code=2)
    cli("pack", "photos", "--out=b", "--split=last-dot")
    assert keys(ss.shards("b", split="last-dot")) == ["d/9", "d/9.v2", "d/10"]


def packed_texts(folder):
    return {each["__key__"]: each["text"] for each in ss.shards(folder).alt_text(missing="empty")}


@pytest.mark.parametrize("more", [[], ["--all"]])
@pytest.mark.parametrize(
    ("image", "text", "pairs"),
    [
        ("Mr. Fox.jpg", "Mr. Bear.txt", False),
        ("Mr.jpg", "Mr. Bear.txt", False),
        ("Mr. Fox.jpg", "Mr.txt", False),
        ("shot 10.15.03.jpg", "shot 10.15.04.txt", False),
        ("Mr. Fox.jpg", "Mr. Fox.txt", True),
        ("fox.jpg", "fox.jpg.txt", True),
        ("fox.seg.jpg", "fox.txt", True),
    ],
)
def test_pack_pairs_only_names_that_agree(image, text, pairs, more, cli, tmp_path):
    save(tmp_path / "photos" / image, encode(flat(RED)))
    save(tmp_path / "photos" / text, b"words")
    left_out = cli("pack", "photos", "--out=a", "--json", *more)["left_out"]
    assert left_out == ([] if pairs else [f"photos/{text}"])
    assert list(packed_texts("a").values()) == ["words" if pairs else ""]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.csv", "file_name,text\na.jpg,fern\nd/b.JPG,moss\ngone.jpg,x\n"),
        ("Metadata.CSV", "\ufeffFile_Name;Text\r\n./a.jpg;fern\r\nd\\b.jpg;moss\r\ngone.jpg;x"),
        (
            "metadata.jsonl",
            '{"file_name": "a.jpg", "text": "fern"}\n{"file_name": "d/b.JPG", "text": "moss"}\n'
            '{"file_name": "gone.jpg"}',
        ),
    ],
)
def test_pack_uses_a_folders_metadata(name, content, cli, tmp_path):
    for image in ("a.jpg", "d/b.JPG", "c.jpg"):
        save(tmp_path / "photos/train" / image, encode(flat(RED)))
    save(tmp_path / "photos/train/a.json", b'{"width": 64}')
    save(tmp_path / "photos/train" / name, content.encode())
    report = cli("pack", "photos", "--out=a", "--json")
    assert packed_texts("a") == {"train/a": "fern", "train/c": "", "train/d/b": "moss"}
    assert json.loads(next(iter(ss.shards("a")))["json"])["width"] == 64
    (unused,) = report["unused_metadata"]
    assert "'gone.jpg' is not among" in unused and not report["left_out"]


def test_pack_refuses_a_git_lfs_pointer(cli, tmp_path):
    save(tmp_path / "photos/a.jpg", LFS_POINTER)
    assert "a.jpg: it is a Git LFS pointer" in cli("pack", "photos", "--out=a", code=2)


def test_verify_names_a_jpeg_that_may_be_garbled(tmp_path):
    data = encode(flat(RED))[:-2] + b"bytes that the picture has no use for\xff\xd9"
    path = save(tmp_path / "x.tar", [("odd.jpg", data)])
    command = [sys.executable, "-m", "streamshards", "verify", path, "--no-text"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "'odd'" in done.stderr
    assert "may be garbled" in done.stderr


@pytest.mark.parametrize("pack", [tar, lambda members: gzipped(tar(members))], ids=["tar", "gzip"])
def test_inspect_and_verify_pair_an_unsorted_file(pack, cli, tmp_path):
    members = [member for n in range(20) for member in pair(str(n))]
    save(tmp_path / "x.tar", pack(members + [(f"{n}.cls", b"1") for n in range(20)]))
    assert cli("inspect", "x.tar", "--json")["fields"] == {"jpeg": 20, "json": 20, "cls": 20}
    assert cli("verify", "x.tar", "--json")["samples"] == 20


def test_caption_status_and_preview(cli, tmp_path):
    save(tmp_path / "data/0.tar", [*pair("<b>", text=HOSTILE), ("bad.jpg", b"<i>\x1b")])
    save(tmp_path / "data/1.tar", b"junk")
    summary = cli(
        "caption",
        "data",
        "--out=out",
        "--captioner=programs.captioners:Sampler",
        "--json",
        "--quiet",
        code=1,
    )
    assert (summary["done"], summary["skipped"], len(summary["failed"])) == (1, 1, 1)
    assert cli("status", "out", "--json", code=1)["remaining"] == 0
    assert "1 x decode_image: it is not a JPEG" in cli("status", "out", code=1)
    cli("preview", "data/0.tar", "--captions=out")
    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed((tmp_path / "preview.html").read_text())
    assert not {"script", "b", "link"} & {tag for tag, _ in tags}
    (image,) = [attributes for tag, attributes in tags if tag == "img"]
    assert set(image) == {"alt", "src"} and image["src"].startswith("data:image/jpeg")
    assert sum("<script>alert(1)</script>" in text for text in texts) == 2


def test_bench_names_the_bottleneck(cli, paths):
    report = cli("bench", f"pipe:sleep 1; cat {paths[2]}", "--size=8", "--json")
    assert (report["delivered"], report["bottleneck"]) == (9, "read")
    assert "The bottleneck is " in cli("bench", *paths, "--tokenizer=bytes")

import itertools
import os
import tracemalloc
from pathlib import Path

import pytest
from helpers import keys, pair, save

import streamshards as ss
from streamshards.core.urls import name_parts, stem


@pytest.fixture
def tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("7/107.tar", "7/7.tar", "10/10.TAR.GZ", "7/._7.tar", "7/sizes.json", ".old/1.tar"):
        save(Path("data", name), pair("a"))


def test_folders_and_globs_come_in_natural_order(tree):
    expected = ["data/7/7.tar", "data/7/107.tar", "data/10/10.TAR.GZ"]
    assert ss.list_shards("data") == ss.list_shards(Path("data")) == expected
    assert ss.list_shards("data/*") == ss.list_shards("data/**") == expected
    assert ss.list_shards("data/*/*.tar") == ss.list_shards("data/7/*") == expected[:2]
    assert [url.name for url in ss.list_shards("data/")] == ["7/7", "7/107", "10/10"]
    assert [url.name for url in ss.list_shards("data/*")] == ["7", "107", "10"]


def test_braces_lists_and_double_colons():
    assert ss.list_shards(["a{08..10}.tar::b{x,y}.tar", "http://[::1]:9/c.tar"]) == [
        *("a08.tar", "a09.tar", "a10.tar", "bx.tar", "by.tar", "http://[::1]:9/c.tar")
    ]


def test_a_command_can_hold_braces_and_double_colons(tmp_path):
    save(tmp_path / "a::1.tar", pair("a"))
    spec = (
        rf"pipe:D={tmp_path}; echo x y | awk '\{{print $1, $2\}}' >&2; cat ${{D}}/a\::{{1..1}}.tar"
    )
    (url,) = ss.list_shards(spec)
    assert "'{print $1, $2}'" in url
    assert keys(ss.shards(spec)) == keys(ss.shards([url])) == ["a"]


def test_a_file_name_is_never_a_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(Path("pipe:touch ran; x.tar"), pair("a"))
    for spec in ("*.tar", ".", Path("pipe:touch ran; x.tar")):
        assert keys(ss.shards(spec)) == ["a"]
    assert not os.path.exists("ran")


def test_odd_names_that_exist_are_taken_as_they_stand(tmp_path):
    for name in ("a[1].tar", "b{1,2}.tar", "c d.tar"):
        path = save(tmp_path / name, pair("a"))
        assert keys(ss.shards(path)) == keys(ss.shards(Path(path).as_uri())) == ["a"]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("nowhere/*.tar", "no shard found"),
        ([], "no shard"),
        ("", "no path"),
        ("a{1..3.tar", "braces"),
        ("{0..99999999999}.tar", "limit of 10,000,000"),
        ("{0..99999}/{0..99999}.tar", "limit of 10,000,000"),
        ("nothing://a.tar", "nothing reads"),
        ("abfs://container/a.tar", "adlfs"),
        (7, "spec must be"),
    ],
)
def test_bad_specs(spec, message):
    with pytest.raises(ss.ConfigError, match=message):
        ss.shards(spec)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("{a,b}/{0..99999}/{0..99999}.tar", "names more shards"),
        ("{x,{0..99999}{0..99999}}.tar", "names more shards"),
        ("{a,b}" * 5000, "names more shards"),
        ("{0..5999999}.tar::{0..5999999}.tar", "names more shards"),
        ("{a," * 5000 + "}" * 5000, "nest over"),
        ("{0.." + "9" * 5000 + "}.tar", "digits"),
        ("{0..9.." + "9" * 5000 + "}.tar", "digits"),
    ],
    ids=["product", "nested product", "many", "sum", "deep", "digits", "digits of a step"],
)
def test_absurd_braces_are_refused_unexpanded(spec, message):
    tracemalloc.start()
    with pytest.raises(ss.ConfigError, match=message) as caught:
        ss.list_shards(spec)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 << 20 and len(str(caught.value)) < 500


@pytest.mark.parametrize(
    "spec", ["{a,b}{1..3}", "{a,{0..9..2},c{x,y}}", "{9..0..3}", "{a..e}{,x}", "{a}{-1..1}"]
)
def test_the_limit_on_braces_is_exact(spec):
    count = len(ss.list_shards(f"{spec}.tar"))
    assert len(ss.list_shards(f"{spec}.tar", limits=ss.Limits(shards=count))) == count
    with pytest.raises(ss.ConfigError, match="more shards"):
        ss.list_shards(f"{spec}.tar", limits=ss.Limits(shards=count - 1))


def test_plain_urls_are_named_as_all_others_are():
    starts = ("", "/", "./", "s3://", "s3://b/", "https://h:80/", "file:///", "pipe:cat ", "pipe:/")
    pieces = ("", "a", ".", "..", ".tar", "a.tar", "a.b.TAR.gz", "a.tar.tar", "a%20b.tar", "é=1")
    for start, folder, slash, name in itertools.product(starts, pieces, ("", "/"), pieces):
        url = start + folder + slash + name
        assert stem(url) == name_parts(url)[-1], url

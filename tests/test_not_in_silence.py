"""Inputs that once gave a wrong result with no word, and that cross several parts."""

import re

import pytest
import torch
from helpers import run, save
from torchvision import transforms

import streamshards as ss


def rows(tmp_path, name, text):
    found = run(ss.manifest(save(tmp_path / name, text.encode())))
    return [{x: row[x] for x in row if x[:2] != "__"} for row in found]


def test_two_stray_quotation_marks_swallow_no_rows_of_a_tsv(tmp_path):
    found = rows(tmp_path, "a.tsv", 'id\ttext\na\t"Starry\nb\tcat\nc\tnail, 12"\n')
    assert [row["text"] for row in found] == ['"Starry', "cat", 'nail, 12"']
    assert rows(tmp_path, "b.tsv", 'id\ttext\na\t"two\nlines"\n')[0]["text"] == "two\nlines"


@pytest.mark.parametrize("line", ["{}00.jpg#0\tA child", "00{}\ta dog", "img_00{}|a dog"])
def test_a_table_with_no_header_does_not_lose_its_first_row(tmp_path, line):
    with pytest.raises(ss.StreamShardsError, match="no header"):
        rows(tmp_path, "a.csv", "\n".join(map(line.format, range(1, 4))))


def test_json_objects_lose_no_row(tmp_path):
    split = '{"columns": ["a", "b"], "index": [0, 1], "data": [[1, 2], [3, 4]]}'
    assert rows(tmp_path, "a.json", split) == [{"a": 1, "b": 2}, {"a": 3, "b": 4}]
    with pytest.raises(ss.StreamShardsError, match=r"'a\.jpg' is repeated"):
        rows(tmp_path, "b.json", '{"a.jpg": "one", "a.jpg": "two"}')


def test_many_members_with_no_extension_are_warned_of(tmp_path):
    members = [*((f"./d/{n:032x}", b"x") for n in range(9)), ("a.txt", b"")]
    with pytest.warns(RuntimeWarning, match="9 members with no extension"):
        run(ss.shards(save(tmp_path / "0.tar", members)))


def test_the_cache_sees_a_compiled_pattern_and_warns_of_a_random_transform(paths, tmp_path):
    def cleaned(pattern):
        texts = ss.shards(paths[0]).alt_text().map(lambda s: {"text": pattern.sub("", s["text"])})
        return run(texts.cache(tmp_path / "cache"))[1]["text"]

    assert [cleaned(re.compile(each)) for each in "01"] == ["-1", "0-"]
    crops = ss.shards(paths).decode_image(transform=transforms.RandomCrop(4))
    with pytest.warns(UserWarning, match="one draw of RandomCrop"):
        crops.cache(tmp_path / "cache").loader()


def test_torchs_lack_of_memory_is_not_skipped():
    hungry = ss.samples([1]).map(lambda _: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(ss.StreamShardsError, match="allocate") as failure:
        run(hungry, on_error="skip", max_skipped=1)
    assert not isinstance(failure.value, ss.SampleError) and "gave nothing" not in str(
        failure.value
    )


def test_epochs_cut_from_unshuffled_shards_on_several_ranks_are_warned_of(paths):
    with pytest.warns(UserWarning, match="small shards come more often"):
        run(ss.shards(paths), epoch_samples=8, rank=0, world_size=2)

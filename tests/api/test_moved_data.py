import itertools
import json
import shutil
from pathlib import Path

import pytest
from extensions import KnownLines
from helpers import all_keys, keys, make_shards, piped, resumed, run, save, stopped, through_json

import streamshards as ss

SIZES = [9, 14, 6]


def recipe(spec, **options):
    return ss.shards(spec, **options).shuffle(5).decode_image(8, crop="random").reshuffle(4)


@pytest.fixture
def paths(tmp_path):
    return list(map(Path, make_shards(tmp_path / "a", SIZES)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("through_pipes", [False, True])
def test_moved_shards_go_on_item_for_item(paths, tmp_path, through_pipes):
    expected = keys(run(recipe(paths)))
    first, state = stopped(recipe(paths))
    (tmp_path / "a").rename(tmp_path / "b")
    moved = sorted((tmp_path / "b").iterdir())
    pipeline = recipe(piped(moved) if through_pipes else moved)
    with pytest.raises(ss.StateError, match=rf"from {tmp_path}/a to .*loader\(moved=True\)"):
        resumed(pipeline, state)
    assert keys(first + resumed(pipeline, state, moved=True)) == expected
    ranks = [resumed(pipeline, [state], moved=True, rank=n, world_size=2) for n in range(2)]
    assert sorted(keys(first + ranks[0] + ranks[1])) == sorted(expected)


def test_moved_checks_the_shards_that_are_open(paths, tmp_path):
    _, state = stopped(ss.shards(paths), 3)
    other = [save(tmp_path / "b" / path.name, [("0-0.txt", b"other")]) for path in paths]
    with pytest.warns(UserWarning, match="sizes"), pytest.raises(ss.StateError, match="changed"):
        resumed(ss.shards(other), state, moved=True)


def test_a_source_of_ones_own_moves_too(tmp_path):
    here, there = (save(tmp_path / folder / "x.txt", b"a\nb\nc\n") for folder in "ab")
    _, state = stopped(ss.source(KnownLines([here])), 1)
    assert keys(resumed(ss.source(KnownLines([there])), state, moved=True)) == ["1", "2"]


@pytest.mark.filterwarnings("error")
def test_all_spellings_of_a_folder_are_one(paths, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link").symlink_to("a")
    expected = keys(run(recipe("a")))[11:]
    spellings = ["a", "./a", "a/", "a/../a/*.tar", "link", tmp_path / "a", f"file://{tmp_path}/a"]
    for before, after in itertools.pairwise(spellings):
        assert keys(resumed(recipe(after), stopped(recipe(before))[1])) == expected


def test_a_state_with_no_names_in_it_moves_with_a_warning(paths, tmp_path):
    _, state = stopped(ss.shards(paths))
    del state["data"]
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    with pytest.raises(ss.StateError, match="moved=True"):
        resumed(ss.shards(tmp_path / "b"), state)
    with pytest.warns(UserWarning, match="on trust"):
        assert keys(resumed(ss.shards(tmp_path / "b"), state, moved=True)) == all_keys(SIZES)[11:]


@pytest.mark.parametrize("epoch_samples", [None, 20])
def test_a_state_from_between_two_epochs_accepts_other_shards(paths, epoch_samples, recwarn):
    _, state = stopped(recipe(paths[:2]).batch(4), None, epoch_samples=epoch_samples)
    with recipe(paths).batch(4).loader(epoch_samples=epoch_samples) as loader:
        loader.load_state_dict(state)
        epochs = [keys(loader)]
        state = through_json(loader.state_dict())
        epochs.append(keys(loader))
        assert loader.epoch == 3
    assert set(itertools.chain(*epochs)) == set(all_keys(SIZES))
    assert len(set(epochs[0])) == (epoch_samples or sum(SIZES))
    assert keys(resumed(recipe(paths).batch(4), state, epoch_samples=epoch_samples)) == epochs[1]
    assert ["new pass" in str(each.message) for each in recwarn] == [True] * bool(epoch_samples)


def test_a_refusal_says_in_words_what_differs(paths, tmp_path):
    _, state = stopped(ss.shards(paths))
    first, middle, last = (path.stem for path in paths)
    for pipeline, words in [
        (ss.shards(paths[:2]), f"3 shards .'{first}' to '{last}'., and now has 2 .* '{middle}'"),
        (ss.shards(paths[::-1]), "the same names in another order"),
        (ss.shards([paths[0], tmp_path / "x.tar", paths[2]]), "other names between those"),
        (ss.shards(paths).shuffle(), r"with no shuffle\(\), and the loader has shuffle\(\)"),
        (ss.shards(paths).repeat().take(3), r"has none, and the loader repeat\(\).take\(\)"),
        (ss.mix([ss.shards(paths)] * 2), "of shards, and the loader reads a mix of 2 parts"),
    ]:
        with pytest.raises(ss.StateError, match=words) as refusal:
            resumed(pipeline, state, moved=True)
        assert "{" not in str(refusal.value)


def test_a_state_holds_no_part_of_a_command(paths):
    _, state = stopped(ss.shards([f"pipe:X=hunter2 cat {path}" for path in paths]))
    assert "hunter2" not in json.dumps(state)


def test_shards_of_the_same_names_and_sizes_with_other_samples_are_warned_of(tmp_path):
    def write(names):
        return [save(tmp_path / f"{n}.tar", [(f"{x}.txt", b"")]) for n, x in enumerate(names)]

    _, state = stopped(ss.shards(write("abc")), 1)
    with pytest.warns(UserWarning, match="content changed"):
        resumed(ss.shards(write("cba")), state)

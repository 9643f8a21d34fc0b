"""A resume over data that is no longer what the state was saved on."""

import itertools
import json

import pytest
import torch
from helpers import ROOT, gzipped, keys, save, tar, through_json

import streamshards as ss

pytestmark = pytest.mark.filterwarnings("ignore:the shards' sizes")


def state_after(pipeline, steps):
    with pipeline.loader() as loader:
        list(itertools.islice(loader, steps))
        return through_json(loader.state_dict())


def rest(pipeline, state, **options):
    with pipeline.loader(**options) as loader:
        loader.load_state_dict(state)
        return list(loader)


def members(numbers, size=700):
    return [(f"{n:02}.bin", bytes(size)) for n in numbers]


REWRITES = {
    "takedown": members([0, *range(4, 30)]),
    "insertion": members([99, *range(30)]),
    "another order": members(range(29, -1, -1)),
    "another download": members(range(30), size=1300),
    "shorter": members(range(4)),
}


@pytest.mark.parametrize("rewrite", REWRITES)
@pytest.mark.parametrize("form", ["plain", "gzip", "pipe"])
@pytest.mark.parametrize("buffer", [0, 5])
def test_a_begun_shard_that_was_rewritten_is_refused(tmp_path, rewrite, form, buffer):
    pack = (lambda content: gzipped(tar(content))) if form == "gzip" else tar
    path = save(tmp_path / "0.tar", pack(members(range(30))))
    pipeline = ss.shards(f"pipe:cat {path}" if form == "pipe" else path, retries=0)
    pipeline = pipeline.shuffle(buffer) if buffer else pipeline
    state = state_after(pipeline, 10)
    save(tmp_path / "0.tar", pack(REWRITES[rewrite]))
    if (rewrite, form) == ("shorter", "pipe"):  # which looks like a download that broke off
        with pytest.raises(ss.ShardError, match=r"0\.tar.*ends early"):
            rest(pipeline, [state], on_error="skip")
        return
    for options in ({}, {"rank": 1, "world_size": 2}):
        with pytest.raises(ss.StateError, match=r"0\.tar has changed"):
            rest(pipeline, [state], on_error="skip-shards", **options)


def test_a_change_to_shards_that_are_not_begun_only_warns(tmp_path):
    paths = [save(tmp_path / f"{n}.tar", members(range(20 * n, 20 * n + 20))) for n in range(2)]
    state = state_after(ss.shards(paths), 20)
    save(tmp_path / "1.tar", members([25]))
    with pytest.warns(match="sizes"):
        assert keys(rest(ss.shards(paths), state)) == ["25"]


def test_a_word_that_only_looks_like_a_secret_tells_two_sources_apart(tmp_path):
    for name in ("train", "other"):
        save(tmp_path / name, members(range(5)))

    def command(name, token):
        return ss.shards(f"pipe:sh -c 'cat $1' --key {tmp_path / name} --token {token}")

    state = state_after(command("train", "old"), 2)
    assert len(rest(command("train", "renewed"), state)) == 3
    with pytest.raises(ss.StateError, match="shard list"):
        rest(command("other", "old"), state)


class Stream:
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


@pytest.mark.parametrize("kind", [list, Stream])
@pytest.mark.parametrize(
    "make", [str, lambda n: {"n": n}, lambda n: {"__key__": f"k{n}"}, lambda n: (b"x", n)]
)
def test_a_list_or_an_iterable_in_another_order_is_refused(kind, make):
    samples = list(map(make, range(9)))
    state = state_after(ss.samples(kind(samples)), 4)
    assert len(rest(ss.samples(kind(samples[:])), state)) == 5
    with pytest.raises(ss.StateError, match="lose and repeat"):
        rest(ss.samples(kind(samples[::-1])), state)


def test_content_that_may_be_random_only_warns(recwarn):
    def noise(**fields):
        return ss.samples(Stream([{"x": torch.rand(3), **fields} for _ in range(9)]))

    assert len(rest(noise(__key__="k"), state_after(noise(__key__="k"), 4))) == 5
    assert not recwarn
    with pytest.warns(match="give each sample a __key__"):
        assert len(rest(noise(), state_after(noise(), 4))) == 5


def test_a_dataset_whose_list_of_files_has_another_order_warns():
    class Files(Stream):
        def __len__(self):
            return len(self.samples)

        def __getitem__(self, index):
            return self.samples[index]

    state = state_after(ss.samples(Files(["a", "b", "c"])), 1)
    with pytest.warns(match="dataset's content"):
        rest(ss.samples(Files(["c", "b", "a"])), state)


def test_states_of_the_first_release_go_on_in_its_order(tmp_path, monkeypatch):
    from first_release import CASES, make_data, trace

    monkeypatch.chdir(tmp_path)
    make_data()
    for name, golden in json.loads((ROOT / "tests/golden/orders-v1.json").read_text()).items():
        pipeline, options = CASES[name]()
        with pipeline.loader(**options) as loader:
            loader.load_state_dict(golden["state"])
            first = trace([next(iter(loader))])
            state = through_json(loader.state_dict())
        with pipeline.loader(**options) as loader:
            loader.load_state_dict(state)
            assert first + trace(loader) + trace(loader) == golden["rest"], name

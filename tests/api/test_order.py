import itertools
import json
from collections import Counter

import pytest
import torch
from helpers import all_keys, keys, make_shards, piped, run, save

import streamshards as ss
from streamshards.core.seeds import permuted, uniform, uniforms


def text_shards(folder, sizes):
    return [
        save(folder / f"{shard}.tar", [(f"{shard}-{n}.txt", b"") for n in range(size)])
        for shard, size in enumerate(sizes)
    ]


@pytest.mark.parametrize("seed", [0, 12345, (1 << 64) - 1])
@pytest.mark.parametrize("first", [0, 479, 1 << 40])
def test_draws_made_many_at_a_time_are_those_of_the_state_format(seed, first):
    drawn = list(itertools.islice(uniforms(seed, first), 1000))
    assert drawn == [uniform(seed, counter) for counter in range(first, first + 1000)]


@pytest.mark.parametrize("size", [1, 2, 3, 64, 65, 1000])
def test_permutations_are_permutations(size):
    assert sorted(permuted(index, size, 9) for index in range(size)) == list(range(size))


@pytest.mark.parametrize(
    ("shards", "world_size"), [(1, 3), (2, 3), (5, 3), (6, 4), (3, 12), (8, 4)]
)
def test_equal_shards_give_ranks_equal_parts_and_exact_lengths(shards, world_size, tmp_path):
    chain = ss.shards(text_shards(tmp_path, [24] * shards), counts=24).shuffle(7)
    loaders = [chain.loader(rank=rank, world_size=world_size) for rank in range(world_size)]
    assert {len(loader) for loader in loaders} == {24 * shards // world_size}
    parts = [keys(loader) for loader in loaders]
    assert {len(part) for part in parts} == {24 * shards // world_size}
    assert sorted(itertools.chain(*parts)) == sorted(all_keys([24] * shards))


def test_ranks_come_from_torchruns_variables(paths, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert keys(ss.shards(paths)) == ["3-0", "3-1", "3-2"]
    assert len(run(ss.shards(paths), rank=0, world_size=1)) == 17
    with pytest.raises(ss.ConfigError, match="process group"):
        run(ss.shards(paths), even="pad")


def test_a_shuffle_draws_on_several_shards_at_once(tmp_path):
    batches = run(ss.shards(text_shards(tmp_path, [200] * 16)).shuffle(100).batch(64))
    assert min(len({key.split("-")[0] for key in batch["__key__"]}) for batch in batches) >= 12


def test_a_buffer_that_holds_everything_shuffles_evenly(tmp_path):
    with ss.shards(text_shards(tmp_path, [5])).shuffle(5).loader(workers=0) as loader:
        places = Counter(
            (key, place) for _ in range(1000) for place, key in enumerate(keys(loader))
        )
    assert len(places) == 25
    assert all(150 < count < 250 for count in places.values())


def test_a_samples_seed_follows_seed_epoch_shard_and_key(tmp_path):
    paths = [save(tmp_path / f"{name}.tar", [("a.x", b""), ("b.x", b"")]) for name in "pq"]

    def draws(source, **options):
        return run(source.map(lambda _, rng: rng.random(), rng=True), **options)

    first = draws(ss.shards(paths))
    assert len({*first, *draws(ss.shards(paths), seed=1), *draws(ss.shards(paths).repeat(2))}) == 16
    assert sorted(draws(ss.shards(piped(paths[::-1])).shuffle(3))) == sorted(first)
    assert draws(ss.shards(paths), rank=1, world_size=2) == first[2:]


def test_mix_weights_hold_for_what_is_delivered(tmp_path):
    a, b = map(ss.shards, text_shards(tmp_path, [50, 50]))
    sparse = a.filter(lambda sample: sample["__key__"].endswith("0"))
    drawn = keys(ss.mix([sparse.repeat(), b.repeat()], weights=[3, 1]).take(2000))
    assert 1420 < sum(key[0] == "0" for key in drawn) < 1580
    assert sorted(keys(ss.mix([a, b], weights=[9, 1]))) == sorted(all_keys([50, 50]))
    counts = Counter(key[0] for key in keys(ss.mix([a, b], weights=[9, 1], stop="first")))
    assert counts["0"] == 50 > 20 > counts["1"]


def test_epoch_samples_cuts_one_stream(tmp_path):
    chain = ss.shards(text_shards(tmp_path, [10, 10, 10])).shuffle(4).repeat().batch(4)
    with chain.loader(epoch_samples=10) as loader:
        assert len(loader) == 3
        epochs = [keys(loader)]
        next(iter(loader))
        epochs += [keys(loader), keys(loader), keys(loader)]
    assert sorted(itertools.chain(*epochs[:3])) == sorted(all_keys([10] * 3))
    with chain.loader(epoch_samples=10) as loader:
        for epoch in (3, 1, 2):
            loader.set_epoch(epoch)
            assert keys(itertools.islice(loader, 3)) == epochs[epoch]


def test_epoch_samples_on_a_generator():
    with ss.samples({"n": n} for n in itertools.count()).loader(epoch_samples=3) as loader:
        assert [[sample["n"] for sample in loader] for _ in range(2)] == [[0, 1, 2], [3, 4, 5]]


def test_counts_from_everywhere(tmp_path):
    paths = text_shards(tmp_path, [5, 8])
    table = {"0.tar": 5, "1.tar": 8}
    elsewhere = save(tmp_path / "other/n.json", b"\xef\xbb\xbf" + json.dumps(table).encode())
    for counts in ([5, 8], table, dict(zip(paths, [5, 8])), elsewhere):
        assert len(ss.shards(piped(paths), counts=counts).batch(4).loader()) == 4
    for shard, count in enumerate([5, 8]):
        save(
            tmp_path / f"{shard}_stats.json", json.dumps({"count": 10, "successes": count}).encode()
        )
    assert len(ss.shards(paths).batch(4, drop_last=True).loader()) == 3
    save(tmp_path / "sizes.json", b'{"0.tar": 5, "1.tar": 9}')
    with (
        ss.shards(paths).loader() as loader,
        pytest.warns(RuntimeWarning, match="1.tar holds 8 .* 9"),
    ):
        assert len(loader) == 14
        assert len(keys(loader)) == 13


def test_a_length_is_exact_or_a_type_error(paths):
    counted = ss.shards(paths, counts=[5, 0, 9, 3])
    exact = [
        counted.repeat(2).take(30).batch(4),
        counted.map(dict, may_drop=False),
        ss.mix([counted] * 2),
    ]
    for chain in [*exact, counted.filter(bool).repeat().take(3)]:
        assert len(chain.loader()) == len(run(chain))
    unknown = [
        ss.shards(paths),
        counted.filter(bool),
        counted.map(dict),
        counted.repeat(),
        counted.compose(iter),
    ]
    for loader in [counted.loader(on_error="skip"), *(chain.loader() for chain in unknown)]:
        assert loader
        with pytest.raises(TypeError, match="epoch_samples"):
            len(loader)


def test_padding_fills_the_last_batch(paths):
    *_, last = run(ss.shards(paths).batch(5), even="pad")
    assert last["__key__"] == ["3-1", "3-2", "3-1", "3-2", "3-1"]
    assert last["__valid__"].tolist() == [True, True, False, False, False]


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_dataset_splits_among_dataloader_workers(start, tmp_path):
    chain = ss.shards(make_shards(tmp_path, [9, 4, 6])).shuffle(5).decode_image(4).batch(2)
    dataset = chain.dataset(rank=1, world_size=2)
    data = torch.utils.data.DataLoader(
        dataset, None, num_workers=2, multiprocessing_context=start, persistent_workers=True
    )
    other = chain.dataset(rank=0, world_size=2)
    epochs = []
    for epoch in range(2):
        dataset.set_epoch(epoch)
        other.set_epoch(epoch)
        epochs.append(keys(data))
        rest = keys(torch.utils.data.DataLoader(other, None, num_workers=2))
        assert sorted(epochs[-1] + rest) == all_keys([9, 4, 6])
    assert epochs[0] != epochs[1]


def test_unreadable_counts_cost_only_the_length(paths, tmp_path):
    save(tmp_path / "sizes.json", b'{"shirt": "XL"}')
    with ss.shards(paths).loader() as loader:
        with pytest.raises(TypeError, match="shirt"):
            len(loader)
        assert len(list(loader)) == 17

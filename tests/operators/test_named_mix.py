import itertools
from collections import Counter

import pytest
from extensions import Number, draw
from helpers import check_resume_at_every_step, keys, resumed, run, save, stopped

import streamshards as ss


@pytest.fixture
def parts(tmp_path):
    def part(name, size):
        shards = [
            save(tmp_path / f"{name}{s}.tar", [(f"{name}{s}-{n}.txt", b"x") for n in range(size)])
            for s in range(2)
        ]
        return ss.shards(shards, counts=size).shuffle(6).map(draw, rng=True, may_drop=False)

    made = {name: part(name, size) for name, size in {"a": 30, "b": 20, "c": 10}.items()}
    return lambda **weights: ss.mix({name: made[name] for name in weights}, weights=weights)


def of_part(name, samples):
    return [sample for sample in samples if sample["__key__"][0] == name]


def test_a_parts_order_and_draws_depend_on_its_name_alone(parts):
    assert run(parts(a=1, b=2)) == run(parts(b=2, a=1))
    later = {"rng": True, "may_drop": False}
    assert of_part("b", run(parts(a=1, b=2, c=1).map(draw, **later))) == run(
        parts(b=1).map(draw, **later)
    )


def test_weights_change_and_parts_come_and_go_while_the_others_go_on(parts):
    first, state = stopped(parts(a=1, b=1), 25)
    with pytest.warns(UserWarning, match="no longer has the part 'a'"):
        rest = resumed(parts(b=5, c=1), state)
    assert of_part("b", first + rest) == run(parts(b=1))
    assert of_part("c", rest) == run(parts(c=1)) and not of_part("a", rest)


def test_a_part_of_weight_0_keeps_its_place_and_does_not_keep_the_epoch_open(parts):
    first, state = stopped(parts(a=1, b=1), 25)
    assert not of_part("a", resumed(parts(a=0, b=1), state))
    with parts(a=0, b=1).loader() as loader:
        assert len(loader) == 40
        loader.load_state_dict(state)
        second, state = list(itertools.islice(loader, 5)), loader.state_dict()
    assert of_part("a", first + second + resumed(parts(a=1, b=1), state)) == run(parts(a=1))


GROUPINGS = {
    "plain": lambda blend: blend.batch(3),
    "buckets": lambda blend: blend.batch(4, by=lambda sample: sample["__key__"][-1], hold=20),
    "nested": lambda blend: blend.reshuffle(5).batch(3).reshuffle(4),
    "pieces": lambda blend: blend.flat_map(lambda sample: [sample]).reshuffle(9).batch(2),
}


@pytest.mark.filterwarnings("ignore:the mix no longer")
@pytest.mark.parametrize("grouping", GROUPINGS)
@pytest.mark.parametrize("world_size", [2, 3])
@pytest.mark.parametrize("weights", [{"a": 1, "b": 9, "c": 2}, {"b": 1, "c": 1}])
def test_held_samples_survive_a_change_of_blend(parts, grouping, world_size, weights):
    group, got, states = GROUPINGS[grouping], [], []
    for rank in range(2):
        batches, state = stopped(group(parts(a=3, b=1)), 4, rank=rank, world_size=2)
        got, states = got + keys(batches), [*states, state]
    before = len(got)
    for rank in range(world_size):
        got += keys(resumed(group(parts(**weights)), states, rank=rank, world_size=world_size))
    assert {key[0] for key in got[before:]} == set(weights)
    assert Counter(key for key in got if key[0] in weights) == Counter(keys(run(parts(**weights))))


def test_an_operator_that_is_not_elastic_says_that_it_cannot_follow_a_change(parts):
    _, state = stopped(parts(a=1, b=1).alt_text().apply(Number()), 23)
    with pytest.raises(ss.StateError, match="a stage before it changed"):
        resumed(parts(a=0, b=1).alt_text().apply(Number()), state)


def test_stats_give_each_parts_share_and_passes_also_after_a_resume(parts):
    with parts(a=1, c=3).loader(epoch_samples=400, workers=0) as loader:
        drawn = Counter(key[0] for key in keys(loader))
        stats, state = loader.stats()["parts"], loader.state_dict()
    assert stats["c"]["share"] == pytest.approx(drawn["c"] / 400, abs=0.02)
    assert stats["a"]["share"] + stats["c"]["share"] == pytest.approx(1)
    assert (stats["a"]["passes"], stats["c"]["passes"]) == (1, stats["c"]["samples"] // 20)
    with parts(a=1, c=3).loader(epoch_samples=400, workers=0) as loader:
        loader.load_state_dict(state)
        next(iter(loader))
        assert loader.stats()["parts"]["c"]["passes"] == drawn["c"] // 20


def test_batched_parts_give_whole_batches_of_one_source_under_epoch_samples(parts):
    blend = ss.mix({"x": parts(a=1).batch(8), "y": parts(c=1).batch(8)})
    with blend.loader(epoch_samples=196) as loader:
        assert len(loader) == 25
        epochs = [list(loader) for _ in range(3)]
        loader.set_epoch(0)
        loader.set_epoch(2)
        assert keys(loader) == keys(epochs[2])
    for batches in epochs:
        assert [len(batch["__key__"]) for batch in batches] == [8] * 25
        assert all(len({key[0] for key in batch["__key__"]}) == 1 for batch in batches)


def test_parts_that_hold_samples_resume_under_epoch_samples(parts):
    buckets = parts(b=1).batch(3, by=lambda sample: sample["__key__"][1])
    blend = ss.mix([parts(c=1).batch(2), buckets])
    check_resume_at_every_step(blend, epoch_samples=61, rank=1, world_size=2, workers=0)
    ss.testing.check_resume(blend, epoch_samples=40, workers=0)


def test_a_named_mix_resumes_on_any_world_size(parts):
    ss.testing.check_resume(ss.mix({"round": parts(c=1), "part": parts(b=0, c=1)}), workers=0)


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        ([1, 2], "both be lists, or both dicts"),
        ({"a": 1}, r"weights for \['a'\]"),
        ({"a": 0, "b": 0}, "all weights"),
        ({"a": -1, "b": 1}, "weight of 'a'"),
    ],
)
def test_weights_that_cannot_work_are_refused(parts, weights, cause):
    with pytest.raises(ss.ConfigError, match=cause):
        ss.mix({"a": parts(a=1), "b": parts(b=1)}, weights=weights)

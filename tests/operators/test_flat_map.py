import pytest
from extensions import draw
from helpers import check_resume_at_every_step, keys, make_shards, run

import streamshards as ss


def clips(sample):
    clip = {}
    for number in range(int(sample["__key__"][-1]) % 4):
        clip["clip"] = number
        yield clip


@pytest.fixture
def shards(tmp_path):
    return ss.shards(make_shards(tmp_path, [4, 7]))


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 3}, {"processes": 1}])
def test_one_sample_gives_any_number_which_inherit_its_key(shards, options):
    with shards.take(4).flat_map(clips).loader(**options) as loader:
        got = [(each["__key__"][-1], each["clip"]) for each in loader]
        assert (loader.stats()["delivered"], loader.stats()["filtered"]) == (6, 1)
    assert got == [("1", 0), ("2", 0), ("2", 1), ("3", 0), ("3", 1), ("3", 2)]


def test_later_draws_differ_and_it_resumes_in_the_middle(shards):
    pipeline = shards.flat_map(clips).shuffle(3).map(draw, rng=True)
    samples = check_resume_at_every_step(pipeline)
    assert len({sample["draw"] for sample in samples}) == len(samples) == 15
    check_resume_at_every_step(pipeline.batch(2), epoch_samples=10)
    ss.testing.check_resume(pipeline)


def test_its_own_draws_come_again_on_resume(shards):
    pipeline = shards.flat_map(lambda _, rng: rng.random(rng.integers(4)).tolist(), rng=True)
    ss.testing.check_resume(pipeline)
    assert run(pipeline) != run(pipeline, seed=1)


def test_a_failure_skips_the_whole_sample(shards):
    def failing(sample):
        yield sample
        assert sample["__key__"] != "0-1"

    with shards.take(3).flat_map(failing).loader(on_error="skip") as loader:
        assert keys(loader) == ["0-0", "0-2"]
        assert [(skip.key, skip.stage) for skip in loader.skipped] == [("0-1", "flat_map")]


def test_an_exception_among_the_results_is_one_bad_sample():
    assert run(ss.samples([0]).flat_map(lambda _: [1, ValueError(), 2]), on_error="skip") == [1, 2]


def test_mistakes_are_named(shards, tmp_path):
    with pytest.raises(ss.StreamShardsError, match="must return a list of items, not {"):
        run(shards.flat_map(lambda sample: sample), on_error="skip")
    with pytest.raises(ss.ConfigError, match=r"before flat_map\(\)"):
        shards.flat_map(clips).cache(tmp_path / "cache")
    with pytest.raises(TypeError, match="flat_map"):
        len(ss.samples([1]).flat_map(range).loader())
    with ss.samples([5]).flat_map(range).loader() as loader:
        next(iter(loader))
        with ss.samples([5]).flat_map(lambda _: [0]).loader() as other:
            other.load_state_dict(loader.state_dict())
            with pytest.raises(ss.StateError, match="fewer items"):
                list(other)

from collections import Counter

import pytest
from helpers import run

import streamshards as ss


def drawn(fields, weights, count=2000, **options):
    samples = [{"__key__": str(n), **fields} for n in range(count)]
    return [s["text"] for s in run(ss.samples(samples).choose(weights, out="text"), **options)]


def shares(texts):
    return {text: pytest.approx(n / len(texts), abs=0.03) for text, n in Counter(texts).items()}


def test_each_field_is_drawn_by_its_weight_and_a_list_shares_its_own():
    fields = {"txt": b"alt\n", "json": b'{"more": ["a", "", "b"]}'}
    assert shares(drawn(fields, {"txt": 0.8, "more": 0.2})) == {"alt": 0.8, "a": 0.1, "b": 0.1}


def test_the_draw_follows_the_seed_and_the_epoch_alone():
    samples = [{"__key__": str(n), "a": "a", "b": "b"} for n in range(50)]
    with ss.samples(samples).choose(["b", "a"], out="text").loader(processes=1) as loader:
        first, second = ([sample["text"] for sample in loader] for _ in range(2))
    assert second != first == drawn({"a": "a", "b": "b"}, {"a": 1, "b": 1}, 50)


@pytest.mark.parametrize(
    "new", [{}, {"new": None}, {"new": " "}, {"new": "x", "new_flags": ["cut"]}]
)
def test_absent_empty_and_flagged_captions_are_not_drawn(new):
    assert set(drawn({"text": "alt", **new}, {"text": 1, "new": 99}, 20)) == {"alt"}
    with pytest.raises(ss.SampleError, match="absent, empty or flagged"):
        drawn({"text": "alt", **new}, {"text": 0, "new": 1}, 1)


def test_a_field_that_never_comes_is_warned_of():
    with pytest.warns(UserWarning, match=r"'captoin' in none of the first 200.*'caption'"):
        drawn({"text": "a", "caption": "b"}, ["text", "captoin"], 300, workers=0)


@pytest.mark.parametrize("weights", [{}, {"a": 0}, {"a": -1}, {3: 1}])
def test_weights_that_cannot_work_are_refused(weights):
    with pytest.raises(ss.ConfigError):
        ss.samples([1]).choose(weights, out="text")

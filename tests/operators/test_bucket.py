import itertools
import json
import random
from collections import Counter

import pytest
import torch
from helpers import check_resume_at_every_step, keys, run

import streamshards as ss


def samples(count=200, kinds=(8, 4, 2, 1, 0.2), seed=0):
    drawn = random.Random(seed).choices(range(len(kinds)), kinds, k=count)
    return [{"__key__": str(n), "kind": kind, "n": n} for n, kind in enumerate(drawn)]


def everything(count=200):
    return Counter(map(str, range(count)))


@pytest.mark.parametrize("by", ["kind", lambda sample: torch.tensor([sample["kind"], 7])])
def test_a_batch_has_one_bucket_and_only_the_last_of_each_is_short(by):
    batches = run(ss.samples(samples()).batch(4, by=by, hold=1000))
    assert Counter(keys(batches)) == everything()
    assert all(len(set(batch["kind"].tolist())) == 1 for batch in batches)
    short = [int(batch["kind"][0]) for batch in batches if len(batch["n"]) < 4]
    assert len(short) == len(set(short))


def test_each_bucket_may_have_its_own_size():
    sizes = {0: 8, 1: 5, 2: 3, 3: 2, 4: 1}
    batches = run(ss.samples(samples()).batch(sizes, by="kind", drop_last=True))
    assert {(int(batch["kind"][0]), len(batch["n"])) for batch in batches} == set(sizes.items())
    with pytest.raises(ss.StreamShardsError, match="none for bucket [1-4]"):
        run(ss.samples(samples()).batch({0: 2}, by="kind"), on_error="skip")


def test_a_cost_is_a_budget_within_each_bucket():
    pipeline = ss.samples(samples()).batch(12, by="kind", cost=lambda sample: sample["kind"] + 1)
    batches = run(pipeline)
    assert Counter(keys(batches)) == everything()
    largest = {}
    for batch in batches:
        kind = int(batch["kind"][0])
        largest[kind] = max(largest.get(kind, 0), len(batch["n"]))
    assert largest == {0: 12, 1: 6, 2: 4, 3: 3, 4: 2}


def test_at_the_bound_the_oldest_group_leaves_short():
    data = [{"kind": kind, "n": n} for n, kind in enumerate("abcbbcda")]
    batches = run(ss.samples(data).batch(4, by="kind", hold=4))
    assert [batch["n"].tolist() for batch in batches] == [[0], [1, 3, 4], [2, 5], [6], [7]]


def test_a_rare_sample_waits_for_at_most_four_times_hold_arrivals():
    data = [{"kind": n == 0, "n": n} for n in range(100)]
    batches = [batch["n"].tolist() for batch in run(ss.samples(data).batch(2, by="kind", hold=5))]
    assert batches.index([0]) == 10 and batches[9] == [19, 20]


def test_short_batches_are_dropped_only_on_request_and_then_counted():
    with ss.samples(samples()).batch(8, by="kind", hold=12, drop_last=True).loader() as loader:
        batches = list(loader)
        stats = loader.stats()
    assert {len(batch["n"]) for batch in batches} == {8}
    assert 0 < stats["dropped"] == 200 - stats["delivered"] == 200 - 8 * len(batches)
    assert stats["filtered"] == 0


def test_padding_fills_a_short_batch_from_its_own_bucket_and_marks_it():
    batches = run(ss.samples(samples()).batch(8, by="kind", hold=12), even="pad")
    assert {len(batch["n"]) for batch in batches} == {8}
    assert all(len(set(batch["kind"].tolist())) == 1 for batch in batches)
    assert Counter(keys(batches)) == everything()


@pytest.mark.parametrize(
    ("spoiled", "cause"),
    [({}, "no field 'kind'"), ({"kind": {}}, "by must give"), ({"kind": float("nan")}, "nan")],
)
def test_a_sample_with_no_bucket_is_one_bad_sample(spoiled, cause):
    pipeline = ss.samples([*samples(30), {"__key__": "bad", **spoiled}]).batch(4, by="kind")
    with pytest.raises(ss.SampleError, match=cause):
        run(pipeline)
    assert Counter(keys(run(pipeline, on_error="skip"))) == everything(30)


@pytest.mark.parametrize(
    "arguments",
    [{"size": {0: 2}}, {"size": 2, "hold": 9}, {"size": {}, "by": "a"}, {"size": 2, "by": 3}],
)
def test_arguments_that_cannot_work_are_refused(arguments):
    with pytest.raises(ss.ConfigError):
        ss.samples(samples()).batch(**arguments)


@pytest.mark.parametrize("extra", [{}, {"drop_last": True}, {"cost": lambda sample: 1.5}])
def test_it_resumes_at_every_step_on_any_world_size(extra):
    pipeline = ss.samples(samples(60)).shuffle().batch(4, by="kind", hold=6, **extra)
    ss.testing.check_resume(pipeline, workers=0)
    check_resume_at_every_step(pipeline, epoch_samples=37, even="pad", workers=0)


def test_it_resumes_at_another_batch_size():
    source = ss.samples(samples()).shuffle()
    with source.batch(8, by="kind").loader() as loader:
        first = list(itertools.islice(loader, 6))
        state = json.loads(json.dumps(loader.state_dict()))
    with source.batch(3, by="kind").loader() as loader:
        loader.load_state_dict(state)
        rest = list(loader)
    assert max(len(batch["n"]) for batch in rest) == 3
    assert Counter(keys(first + rest)) == everything()


def test_a_bucket_that_drop_last_loses_altogether_is_warned_of():
    data = [{"kind": "tall" if n % 10 == 0 else "square"} for n in range(100)]
    with pytest.warns(UserWarning, match=r"every sample of the buckets \['tall'\]"):
        run(ss.samples(data).batch(8, by="kind", drop_last=True), epoch_samples=64)

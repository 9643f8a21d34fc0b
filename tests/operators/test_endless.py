"""An endless stream of which nothing is left is refused, and one that is only sparse goes on."""

import itertools

import pytest

import streamshards as ss

ROWS = ss.samples([{"n": n} for n in range(50)])


def never(_):
    return False


def unfilled(pipeline):
    return pipeline.batch(8, by="n", hold=2, drop_last=True)


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr("streamshards.operators.endless._LEAST_DROPPED", 100)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("pipeline", "options"),
    [
        (ROWS.repeat().filter(never), {}),
        (ROWS.shuffle(9).repeat().reshuffle(9).filter(never).batch(4).take(1), {}),
        (ROWS.repeat().batch(4).filter(never), {}),
        (ROWS.repeat().flat_map(lambda _: []), {}),
        (unfilled(ROWS.repeat()), {}),
        (ss.mix([ROWS.repeat().filter(never), ROWS]), {}),
        (ss.mix([ROWS.filter(bool), ROWS.repeat()]).filter(never), {}),
        (ss.mix([unfilled(ROWS), ROWS.batch(8)]), {"epoch_samples": 800}),
    ],
)
def test_a_stream_that_would_never_give_or_end_is_refused(pipeline, options, workers):
    with (
        pipeline.loader(workers=workers, **options) as loader,
        pytest.raises(ss.ConfigError, match="repeats for ever"),
    ):
        for _ in loader:
            pass


def test_a_batch_may_take_many_rounds_to_fill():
    rare = ROWS.repeat().filter(lambda sample: sample["n"] == 7).batch(40)
    with rare.loader(workers=0) as loader:
        assert [each["n"].tolist() for each in itertools.islice(loader, 2)] == [[7] * 40] * 2


@pytest.mark.parametrize(
    "empty", [ROWS.repeat(40).filter(never), ROWS.filter(never).repeat()], ids=["finite", "before"]
)
def test_a_stream_that_ends_by_itself_is_not_refused(empty):
    assert list(empty.loader(workers=0)) == []

import itertools

import pytest
from helpers import check_resume_at_every_step, run

import streamshards as ss


def clips(videos=30):
    return ss.samples(range(videos)).flat_map(lambda video: [4 * video + n for n in range(4)])


def test_it_parts_the_clips_of_a_video_anew_for_each_seed_and_epoch():
    with clips().reshuffle(32).loader() as loader:
        first, second = list(loader), list(loader)
    assert sorted(first) == sorted(second) == list(range(120))
    assert sum(a // 4 == b // 4 for a, b in itertools.pairwise(first)) < 20
    assert second != first == run(clips().reshuffle(32)) != run(clips().reshuffle(32), seed=1)


def test_no_item_stays_for_more_than_four_buffers():
    order = run(ss.samples(range(5000)).reshuffle(10), workers=0)
    assert max(place + 9 - item for place, item in enumerate(order[:-9])) == 40


def test_it_keeps_the_length_and_takes_batches():
    pipeline = ss.samples(range(40)).batch(4).reshuffle(5)
    assert len(pipeline.loader()) == 10
    assert sorted(batch.tolist() for batch in run(pipeline)) == [
        list(range(n, n + 4)) for n in range(0, 40, 4)
    ]


@pytest.mark.parametrize("buffer", [1, 7, 100])
def test_it_resumes_at_every_step_on_any_world_size(buffer):
    ss.testing.check_resume(clips(8).reshuffle(buffer), workers=0)
    check_resume_at_every_step(clips(8).reshuffle(buffer).batch(3), epoch_samples=20, workers=0)

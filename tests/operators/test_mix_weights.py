from collections import Counter

import pytest
from helpers import check_resume_at_every_step, keys, run, save

import streamshards as ss


@pytest.fixture
def part(tmp_path):
    def make(name, *sizes):
        return ss.shards(
            [
                save(
                    tmp_path / f"{name}{s}.tar", [(f"{name}{s}-{n}.txt", b"x") for n in range(size)]
                )
                for s, size in enumerate(sizes)
            ]
        )

    return make


def shares(samples):
    counts = Counter(key[0] for key in keys(samples))
    return {name: pytest.approx(count / counts.total(), abs=0.06) for name, count in counts.items()}


@pytest.mark.parametrize("stop", ["all", "first"])
@pytest.mark.parametrize("sizes", [[80], [2], [9, 0, 0]])
@pytest.mark.parametrize("world_size", [1, 3])
def test_weights_hold_on_every_rank_whatever_the_sizes(part, sizes, world_size, stop):
    blend = ss.mix([part("a", *sizes), part("b", 80)], weights=[1, 2], stop=stop)
    for rank in range(world_size):
        options = {"rank": rank, "world_size": world_size, "epoch_samples": 600 * world_size}
        got = shares(run(blend, workers=0, **options))
        # A round that ends with its smallest part ends on a draw of that part.
        assert got == {"a": 1 / 3, "b": 2 / 3} if stop == "all" else len(got) == 2


def test_weights_hold_in_nested_mixes_and_for_endless_parts_with_few_samples(part):
    inner = ss.mix([part("a", 3), part("b", 90)], weights=[3, 1])
    nested = ss.mix([inner, part("c", 5)], weights=[4, 1]).shuffle(8)
    assert shares(run(nested, epoch_samples=900)) == {"a": 0.6, "b": 0.2, "c": 0.2}
    endless = ss.mix([part("a", 1).repeat(), part("b", 30).repeat()]).take(400)
    assert shares(run(endless, rank=2, world_size=3, workers=0)) == {"a": 0.5, "b": 0.5}


def test_the_order_is_that_of_a_finite_mix_until_a_part_runs_out(part):
    blend = ss.mix([part("a", 60), part("b", 60)], weights=[3, 1]).shuffle(9)
    assert run(blend, epoch_samples=50) == run(blend.repeat().take(50))


def test_a_rank_that_borrows_resumes_and_rescales(part):
    blend = ss.mix([part("a", 2), part("b", 7).shuffle(3).repeat(), part("c", 1).repeat()])
    check_resume_at_every_step(blend.batch(2), rank=2, world_size=3, epoch_samples=45)
    ss.testing.check_resume(blend, epoch_samples=24, world_sizes=[1, 3], workers=0)

import pytest
from extensions import draw
from helpers import run

import streamshards as ss


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 3}, {"processes": 2}])
@pytest.mark.parametrize("chunk", [1, 7, 200])
def test_the_function_gets_full_lists_and_the_order_is_kept(chunk, options):
    pipeline = ss.samples(range(450)).map(lambda ns: [(n, len(ns)) for n in ns], chunk=chunk)
    numbers, sizes = zip(*run(pipeline, **options))
    assert numbers == tuple(range(450))
    assert max(sizes) == chunk and sizes.count(chunk) >= 400


def test_a_failure_is_traced_to_its_sample_and_none_drops_one():
    def invert(samples):
        for sample in samples:
            sample["n"] = 1 / sample["n"]
        return [None if sample["n"] == 1 else sample for sample in samples]

    pipeline = ss.samples([{"n": n} for n in (2, 4, 0, 1, 8)]).map(invert, chunk=5)
    with pipeline.loader(on_error="skip") as loader:
        assert [sample["n"] for sample in loader] == [0.5, 0.25, 0.125]
        assert [skip.key for skip in loader.skipped] == ["2"]


def test_another_number_of_results_is_never_skipped():
    with pytest.raises(ss.StreamShardsError, match="was given 3 and returned 2"):
        run(ss.samples(range(3)).map(lambda ns: ns[1:], chunk=3), on_error="skip")
    with pytest.raises(ss.ConfigError, match="chunk must be"):
        ss.samples(range(3)).map(list, chunk=0)


def test_each_sample_has_the_generator_that_it_would_have_alone():
    rows = ss.samples([{}] * 20)
    together = rows.map(lambda samples, rngs: list(map(draw, samples, rngs)), rng=True, chunk=6)
    assert run(together) == run(rows.map(draw, rng=True))

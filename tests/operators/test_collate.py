import pytest
from extensions import ByLength
from helpers import plain, run

import streamshards as ss

ROWS = [{"text": "x" * size, "ids": [1] * size} for size in (1, 2, 20, 3, 21)]


def test_lists_become_the_batches_that_batch_makes():
    tokens = ss.samples(ROWS).tokenize("bytes", length=30, pad="longest")
    short = tokens.filter(lambda sample: len(sample["text"]) < 16)
    batches = run(tokens.apply(ByLength(3)).collate(pad="ids"), even="pad")
    assert plain(batches[0]) == plain(run(short.batch(3, pad="ids"))[0])
    assert batches[1]["input_ids"].shape == (2, 21) and batches[1]["__valid__"].tolist() == [1, 1]


def test_a_function_replaces_the_default():
    assert run(ss.samples(ROWS).apply(ByLength(3)).collate(len)) == [3, 2]
    with pytest.raises(ss.ConfigError, match="its own padding"):
        ss.samples(ROWS).collate(len, pad="ids")


@pytest.mark.parametrize("wrong", [ROWS[0], []])
def test_anything_but_a_list_of_samples_is_an_error(wrong):
    with pytest.raises(ss.StreamShardsError, match="collate: it takes lists"):
        run(ss.samples([wrong]).collate(), on_error="skip")


def test_stages_for_samples_cannot_follow_it():
    with pytest.raises(ss.ConfigError, match="works on samples"):
        ss.samples([ROWS]).collate().batch(2)

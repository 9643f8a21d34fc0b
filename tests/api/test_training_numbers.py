"""What a loss would be computed on."""

import errno
import random

import pytest
import torch
from extensions import Delay, draw
from helpers import check_resume_at_every_step, encode, flat, keys, run, save
from transformers import BatchEncoding

import streamshards as ss

FIVE = ss.samples([{"x": torch.tensor(n)} for n in range(5)])


def stacked(samples):
    return torch.stack([sample["x"] for sample in samples])


PADDED = {
    "a processor's output": FIVE.batch(4, collate=lambda each: BatchEncoding({"x": stacked(each)})),
    "a new dict": FIVE.batch(4).map(lambda batch: {"x": batch["x"]}),
    "a held batch": FIVE.batch(4).apply(Delay(0)).map(lambda batch: {"x": batch["x"]}),
}


@pytest.mark.parametrize("name", PADDED)
def test_repeated_rows_are_marked(name, recwarn):
    flags = [batch["__valid__"].tolist() for batch in run(PADDED[name], even="pad")]
    assert flags == [[True] * 4, [True, False, False, False]] and not recwarn


def test_repeats_in_a_list_are_marked_one_by_one():
    last = run(FIVE.batch(4, collate=list), even="pad")[-1]
    assert [sample["__valid__"] for sample in last] == [True, False, False, False]


def test_repeats_that_cannot_be_marked_give_a_warning(recwarn):
    run(FIVE.batch(4).to_tuple("x", "__valid__"), even="pad")
    run(FIVE.batch(5, collate=stacked), even="pad")
    assert not recwarn
    rebuilt = FIVE.batch(4).flat_map(lambda batch: [{"x": batch["x"]}])
    for pipeline in (FIVE.batch(4, collate=stacked), FIVE.batch(4).to_tuple("x"), rebuilt):
        with pytest.warns(match="no place for the __valid__ flags"):
            run(pipeline, even="pad")


def test_an_epoch_of_an_endless_stream_is_padded_with_other_samples():
    pipeline = ss.samples([{} for _ in range(50)]).shuffle().batch(8)
    with pipeline.loader(even="pad", epoch_samples=10) as loader:
        epochs = [list(loader) for _ in range(3)]
    assert all(len(set(batch["__key__"])) == 8 for epoch in epochs for batch in epoch)
    assert len({key for epoch in epochs for key in keys(epoch)}) == 30
    assert [len(keys(epoch)) for epoch in epochs] == [10] * 3
    check_resume_at_every_step(pipeline, even="pad", epoch_samples=10)


def test_looking_ahead_does_not_fail_the_last_epoch_of_a_generator():
    with ss.samples({} for _ in range(5)).batch(4).loader(even="pad", epoch_samples=5) as loader:
        assert len(keys(loader)) == 5
        with pytest.raises(ss.ConfigError, match="only once"):
            list(loader)


def labelled(side="left"):
    texts = ss.samples([{"text": "hi"}, {"text": "four"}])
    tokens = texts.tokenize("bytes", length=9, pad="longest", side=side)
    return tokens.map(lambda each: {**each, "labels": each["input_ids"].tolist(), "other": [1] * 3})


@pytest.mark.parametrize("side", ["left", "right"])
def test_labels_stay_in_line_with_their_tokens(side):
    (batch,) = labelled(side).batch(2, pad={"labels": -100, "other": 0})
    assert batch["labels"].equal(batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100))
    assert batch["labels_mask"].equal(batch["attention_mask"].bool())
    with pytest.warns(match="labels are padded with 0"):
        run(labelled(side).batch(2, pad=["labels"]))


def test_the_value_the_axis_and_the_side_of_padding_can_be_chosen():
    rows = ss.samples([{"x": torch.ones(n, 2)} for n in (1, 2)])
    (batch,) = rows.batch(2, pad={"x": {"axis": 0, "value": -1, "side": "left"}})
    assert batch["x"].tolist() == [[[-1, -1], [1, 1]], [[1, 1], [1, 1]]]
    assert batch["x_mask"].tolist() == [[False, True], [True, True]]
    with pytest.raises(ss.StreamShardsError, match="'axis': 0"):
        run(rows.batch(2, pad="x"))
    with pytest.raises(ss.StreamShardsError, match="cannot hold the padding -100"):
        run(ss.samples([{"x": torch.ones(1, dtype=torch.uint8)}]).batch(1, pad={"x": -100}))
    for wrong in ({"x": "zero"}, {"x": {"dim": 0}}, {"x": {"side": "top"}}, {3: 0}):
        with pytest.raises(ss.ConfigError):
            rows.batch(2, pad=wrong)


def test_normalize_follows_the_image_and_leaves_masks_alone():
    pixels = torch.full((3, 2, 2), 255, dtype=torch.uint8)
    both = ss.samples([{"image": pixels, "truth": pixels}])

    def kinds(pipeline, **options):
        (value,) = pipeline.normalize("siglip", **options)
        tensors = value if isinstance(value, tuple) else value.values()
        return sorted(
            (each.max().item() for each in tensors if torch.is_tensor(each)), reverse=True
        )

    assert kinds(both) == [255, 1]
    assert kinds(both.rename(a="image"), fields=["a", "truth"]) == [1, 1]
    unknown = ss.samples([{"a": pixels, "mask": pixels}])
    for pipeline in (both.rename(a="image"), both.to_tuple("truth", "image"), unknown):
        with pytest.warns(match="choose with fields="):
            assert kinds(pipeline) == [255, 1]
    with pytest.warns(match="divides only uint8"):
        kinds(ss.samples([{"image": pixels.float()}]))
    with pytest.raises(ss.SampleError, match="no field 'absent'"):
        kinds(both, fields="absent")


def test_to_tuple_takes_the_spelling_of_webdataset_and_names_with_spaces(tmp_path):
    path = save(tmp_path / "0.tar", [("a.png", b"p"), ("a.cls", b"1")])
    assert run(ss.shards(path).to_tuple("jpg;png cls")) == [(b"p", b"1")]
    assert run(ss.samples([{"file name": 1, "n": 2}]).to_tuple("file name", "n")) == [(1, 2)]


def test_a_sample_that_comes_again_gets_other_draws(tmp_path):
    shard, rows = save(tmp_path / "0.tar", [("a.txt", b"x")]), save(tmp_path / "rows", b"{}")
    for pipeline in (
        ss.shards([shard] * 3),
        ss.manifest([rows] * 3),
        ss.samples([{}], sampler=[0] * 3),
    ):
        assert len({each["draw"] for each in run(pipeline.map(draw, rng=True))}) == 3
        ss.testing.check_resume(pipeline.map(draw, rng=True).apply(Delay(1)), world_sizes=[1])


def test_a_second_stage_that_overwrites_the_first_warns(tmp_path, recwarn):
    members = [(f"a.{name}.jpg", encode(flat("red"))) for name in "lr"] + [("a.txt", b"hi")]
    shards = ss.shards(save(tmp_path / "0.tar", members))
    left, tokens = (
        shards.decode_image(4, field="l.jpg"),
        shards.tokenize("bytes", length=4, field="txt"),
    )
    run(left.rename(left="image").decode_image(4, field="r.jpg"))
    assert not recwarn
    with pytest.warns(match=r"a second decode_image\(\) overwrites 'image'"):
        run(left.decode_image(4, field="r.jpg"))
    with pytest.warns(match=r"a second tokenize\(\) overwrites 'input_ids'"):
        run(tokens.map(dict).tokenize("bytes", length=2, field="txt"))


def test_write_takes_all_of_a_pipeline_on_any_rank(paths, tmp_path, monkeypatch):
    everything = keys(run(ss.shards(paths)))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(match="writes all of a pipeline"):
        written = ss.write(ss.shards(paths), tmp_path / "out")
    assert keys(run(ss.shards(written), rank=0, world_size=1)) == everything


@pytest.mark.parametrize("seed", range(6))
def test_the_length_is_exact_for_a_shared_shard_in_any_order(seed, tmp_path):
    members = [(f"{n}.{field}", b"x") for n in range(23) for field in "ab"]
    random.Random(seed).shuffle(members)
    path = save(tmp_path / "0.tar", members)
    pipeline = ss.shards(f"pipe:cat {path}" if seed % 2 else path, counts=23, require=["a", "b"])
    for rank in range(3):
        with pipeline.loader(rank=rank, world_size=3) as loader:
            assert len(loader) == sum(1 for _ in loader)
    ss.testing.check_resume(pipeline.shuffle(5), world_sizes=[2, 7], workers=0)


@pytest.mark.parametrize(
    ("missing", "of", "passes"), [(99, 100, 0), (11, 100, 0), (9, 10, 0), (4, 10, 1), (2, 3, 1)]
)
def test_too_many_broken_shards_are_an_error(missing, of, passes, tmp_path):
    paths = [
        save(tmp_path / f"{n}.tar", b"junk" if n < missing else [("a.txt", b"x")])
        for n in range(of)
    ]
    assert len(run(ss.shards(paths), on_error="skip-shards", max_skipped=1)) == of - missing
    if passes:
        assert len(run(ss.shards(paths).repeat(9), on_error="skip-shards")) == 9 * (of - missing)
    else:
        with pytest.raises(ss.StreamShardsError, match=f"of this rank's {of} shards are broken"):
            run(ss.shards(paths), on_error="skip-shards")


def test_an_error_that_is_raised_is_not_logged_as_a_skip(caplog):
    with pytest.raises(ss.SampleError):
        run(ss.samples([0]).map(lambda n: 1 / n))
    assert not caplog.records


def test_a_fault_of_the_machine_in_a_function_is_never_skipped():
    def spill(sample):
        raise RuntimeError("cannot spill") from OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(ss.StreamShardsError, match="This machine is at fault"):
        run(FIVE.map(spill), on_error="skip")


def test_a_later_epoch_keeps_its_length_when_only_some_ranks_have_begun_it():
    pipeline, states = ss.samples(range(99)), []
    for rank in range(3):
        with pipeline.loader(rank=rank, world_size=3, epoch_samples=12) as loader:
            loader.set_epoch(2)
            list(zip(range(rank), loader))
            states.append(loader.state_dict())
    with pipeline.loader(epoch_samples=12) as loader:
        loader.load_state_dict(states)
        assert len(list(loader)) == 12 - 3

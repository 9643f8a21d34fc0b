"""`loader(lanes=N)`: the same global batches on every world size that divides N."""

import itertools
import runpy

import pytest
import torch
from extensions import Number
from helpers import (
    PROGRAMS,
    all_keys,
    check_resume_at_every_step,
    execute,
    keys,
    make_shards,
    plain,
    resources,
    resumed,
    run,
    stopped,
    torchrun,
)

import streamshards as ss

SIZES = [13, 0, 4, 6, 1]


@pytest.fixture
def shards(tmp_path):
    return ss.shards(make_shards(tmp_path / "data", SIZES), counts=SIZES)


def in_turns(runs):
    return [step for steps in itertools.zip_longest(*runs) for step in steps if step is not None]


@pytest.mark.parametrize("world_size", [1, 2, 3, 6])
def test_a_rank_takes_its_lanes_in_turn_and_passes_over_ended_ones(shards, world_size):
    pipeline = shards.shuffle(4).decode_image(4, crop="random").batch(2)
    lanes = [plain(run(pipeline, rank=lane, world_size=6)) for lane in range(6)]
    assert len(set(map(len, lanes))) > 1
    for rank in range(world_size):
        with pipeline.loader(rank=rank, world_size=world_size, lanes=6, even="off") as loader:
            expected = in_turns(lanes[rank::world_size])
            assert len(loader) == len(expected) and plain(list(loader)) == expected


def test_one_rank_pads_its_lanes_to_whole_global_batches(shards):
    pipeline = shards.shuffle(4).keep().batch(3)
    real = [keys(run(pipeline, rank=lane, world_size=4)) for lane in range(4)]
    with pipeline.loader(lanes=4) as loader:
        length, steps = len(loader), list(loader)
    assert length == len(steps) == 4 * max(-(-len(each) // 3) for each in real)
    assert [keys(steps[lane::4]) for lane in range(4)] == real
    assert {len(step["__key__"]) for step in steps} == {3}
    assert loader.stats()["padded_steps"] == sum(not step["__valid__"].any() for step in steps) > 0
    assert len(run(shards.batch(3), lanes=4)) < length  # with no shuffle it is not for training


@pytest.mark.parametrize("options", [{}, {"even": "off"}, {"epoch_samples": 13}])
def test_every_step_resumes(shards, options):
    check_resume_at_every_step(shards.shuffle(4).keep().batch(3), lanes=3, **options)


def test_what_cannot_be_rescaled_moves_lane_for_lane(shards):
    rows = shards.shuffle(4).alt_text().apply(Number()).take(4).tokenize("bytes", length=4).pack(8)
    ss.testing.check_resume(rows, lanes=4, workers=0)
    states = [stopped(rows, 1, rank=rank, world_size=2)[1] for rank in range(2)]
    rests = [plain(resumed(rows, states, rank=rank, world_size=2)) for rank in range(2)]
    for state in states:
        del state["steps"]  # as the earlier releases saved them
    assert plain(resumed(rows, states, lanes=2, even="off")) == in_turns(rests) != []
    with pytest.raises(ss.StateError, match="only on the world size"):
        resumed(rows, states, lanes=3)


@pytest.mark.parametrize("options", [{}, {"epoch_samples": 20}])
def test_lanes_that_have_ended_their_epoch_join_others_that_have_not(shards, options):
    pipeline, options = shards.shuffle(4).batch(2), {"lanes": 2, "even": "off", **options}
    ended = stopped(pipeline, 99, rank=0, world_size=2, **options)[1]
    begun = stopped(pipeline, 1, rank=1, world_size=2, **options)[1]
    with pipeline.loader(**options) as whole, pipeline.loader(**options) as loader:
        loader.load_state_dict([ended, begun])
        assert plain(list(loader)) == plain(run(pipeline, rank=1, world_size=2, **options)[1:])
        whole.set_epoch(1)
        assert plain(list(loader)) == plain(list(whole))


def test_accelerates_checkpoints_carry_the_lanes(shards, tmp_path):
    from accelerate import Accelerator

    from streamshards.adapters.accelerate import Resumable

    pipeline, accelerator = shards.shuffle(4).batch(2), Accelerator(cpu=True)
    with pipeline.loader(lanes=4) as loader:
        accelerator.register_for_checkpointing(batches := Resumable(loader))
        first = list(itertools.islice(batches, 4))
        accelerator.save_state(tmp_path / "saved")
        loader.set_epoch(1)
        accelerator.load_state(tmp_path / "saved")
        assert plain(first + list(batches)) == plain(run(pipeline, lanes=4))


def test_another_number_of_lanes_is_a_rescale(shards):
    pipeline = shards.shuffle(4).batch(2)
    first, state = stopped(pipeline, 5, lanes=4)
    for options in ({"lanes": 3}, {}):
        assert sorted(keys(first + resumed(pipeline, state, **options))) == sorted(all_keys(SIZES))


def test_check_resume_finds_a_stage_that_lanes_share(shards):
    calls = itertools.count()

    class Leaky(ss.Operator):
        def push(self, sample):
            yield {**sample, "call": next(calls)}

    with pytest.raises(AssertionError, match="differs"):
        ss.testing.check_resume(shards.apply(Leaky()), lanes=2, workers=0)


def test_what_does_not_fit_is_refused(shards):
    with pytest.raises(ss.ConfigError, match="lanes=4 cannot be dealt equally to 3 ranks"):
        shards.loader(lanes=4, rank=0, world_size=3)
    for source in (ss.samples([1, 2], presplit=True), ss.samples([1, 2], sampler=[0, 1])):
        with pytest.raises(ss.ConfigError, match="cannot be dealt to lanes"):
            source.loader(lanes=2)
    with pytest.raises(ss.ConfigError, match="or lanes"):
        shards.loader(lanes=2).by_shard()
    _, state = stopped(shards, 1, lanes=4, rank=0, world_size=2)
    with pytest.raises(ss.StateError, match="rank 0 of 2 with lanes=4, and this is rank 0 of 1"):
        resumed(shards, state, lanes=4)
    with pytest.raises(ss.StateError, match="incomplete"):
        resumed(shards, [state], lanes=4)


def test_lanes_share_the_workers_and_the_queue_and_leave_nothing_behind(shards):
    before = resources()
    with shards.shuffle(4).decode_image(4).repeat().batch(1).loader(lanes=8, workers=2) as loader:
        steps = iter(loader)
        assert len(list(itertools.islice(steps, 8))) == 8
        threads = resources()[0]
        assert threads.count("streamshards-worker") == 2
        assert threads.count("streamshards-prefetch") == 1
    assert resources() == before


def test_losses_are_those_of_an_unbroken_run_through_kills_on_4_2_and_1_ranks(tmp_path):
    make_shards(data := tmp_path / "data", [21, 3, 0, 14, 30, 8, 11], {"0-4", "4-29"})
    train = runpy.run_path(PROGRAMS / "lanes.py")["train"]
    (whole := tmp_path / "whole").mkdir()
    train(data, whole)
    expected = list(map(float, (whole / "losses").read_text().split()))
    # The second run goes through the padding at the end of an epoch.
    for ranks, kill_at in ((4, 5), (2, len(expected) - 6)):
        command = torchrun(ranks, PROGRAMS / "lanes.py", data, tmp_path)
        killed = execute(command, env={"KILL_AT": str(kill_at)})
        assert "SIGKILL" in killed.stderr, killed.stderr[-4000:]
    train(data, tmp_path)
    losses = list(map(float, (tmp_path / "losses").read_text().split()))
    assert len(expected) > 22 and losses == pytest.approx(expected, abs=1e-5)
    assert not torch.distributed.is_initialized()


def nothing(sample):
    return False


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "emptied",
    [
        lambda part: part.reshuffle(2).filter(nothing),
        lambda part: part.reshuffle(50).flat_map(lambda sample: []),
        lambda part: part.apply(Number()).filter(nothing),
        lambda part: part.repeat().filter(nothing),
        lambda part: ss.mix([part, part]).filter(nothing),
    ],
)
def test_under_epoch_samples_a_part_that_is_left_empty_ends(emptied, workers):
    rows = ss.samples([{"text": "a"}])
    blend = ss.mix({"empty": emptied(rows), "full": rows})
    assert len(run(blend, epoch_samples=8, workers=workers)) == 8


def test_a_lane_whose_share_of_a_part_is_dropped_reads_all_of_it():
    rows = [{"n": n} for n in range(4)]
    rare = ss.samples(rows).reshuffle(2).filter(lambda sample: sample["n"] == 3)
    blend = ss.mix({"rare": rare, "rest": ss.samples([{"n": -1}] * 4)})
    steps = check_resume_at_every_step(blend, lanes=2, epoch_samples=8, even="off", workers=0)
    assert [{step["n"] for step in steps[lane::2]} for lane in range(2)] == [{3, -1}] * 2
    with pytest.raises(ss.ConfigError, match="no samples to fill"):
        run(ss.mix([rare, rare]).filter(nothing), epoch_samples=8, workers=0)


def test_a_small_part_is_not_taken_for_an_empty_one_while_its_batch_fills():
    rows = [{"n": n} for n in range(4)]
    rare = ss.samples(rows).reshuffle(100).filter(lambda sample: sample["n"] == 3)
    (batch,) = run(ss.mix([rare.batch(64, drop_last=True)]), epoch_samples=64)
    assert batch["n"].tolist() == [3] * 64

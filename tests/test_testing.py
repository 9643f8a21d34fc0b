import itertools

import pytest
import torch
from extensions import ByLength, Delay, Lines, Number, write_lines

import streamshards as ss


@pytest.fixture
def paths(tmp_path):
    return write_lines(tmp_path, [20, 3, 14])


def test_sound_pipelines_pass(paths):
    lines = ss.source(Lines(paths)).shuffle(1000)
    ss.testing.check_resume(lines.apply(ByLength(8), elastic=True).collate())
    ss.testing.check_resume(lines.apply(Number()).batch(5, drop_last=True), seed=3, workers=0)
    ss.testing.check_resume(lines.apply(Delay(4), elastic=True), epoch_samples=12)
    tensors = lines.map(lambda sample: torch.full([2], len(sample["text"]), dtype=torch.bfloat16))
    ss.testing.check_resume(tensors.batch(4), world_sizes=[2, 3])


class ForgetsItsNumber(Number):
    def state_dict(self):
        return {"previous": self.previous}


class ForgetsABucket(ByLength):
    def state_dict(self):
        return {"waiting": {kind: held for kind, held in self.waiting.items() if kind != "1"}}


def test_an_operator_that_forgets_a_counter_fails_at_the_first_step_that_differs(paths):
    with pytest.raises(
        AssertionError, match="step 3 differs on rank 0 of 1, resumed after step 2.*'number'"
    ):
        ss.testing.check_resume(ss.source(Lines(paths)).apply(ForgetsItsNumber()))


@pytest.mark.parametrize("elastic", [False, True])
def test_an_operator_that_forgets_items_fails(paths, elastic):
    pipeline = ss.source(Lines(paths)).apply(ForgetsABucket(4), elastic=elastic).collate()
    with pytest.raises(AssertionError, match=r"step \d+"):
        ss.testing.check_resume(pipeline)


def test_an_operator_for_which_more_than_the_held_items_matter_fails(paths):
    class EveryOther(ss.Operator):
        skip = True

        def push(self, sample):
            self.skip = not self.skip
            return [] if self.skip else [sample]

    lines = ss.source(Lines(paths))
    ss.testing.check_resume(lines.apply(EveryOther()))
    with pytest.raises(
        AssertionError, match=r"world size 2, resumed after step \d+ of world size 1"
    ):
        ss.testing.check_resume(lines.apply(EveryOther(), elastic=True))


def test_a_source_that_ignores_its_start_and_a_function_with_a_memory_fail(paths):
    class FromTheTop(Lines):
        def read(self, part, start):
            return super().read(part, 0)

    counter = itertools.count()
    for pipeline in (ss.source(FromTheTop(paths)), ss.samples([1, 2]).map(lambda _: next(counter))):
        with pytest.raises(AssertionError, match=r"step \d+ (differs|fails)"):
            ss.testing.check_resume(pipeline)


def test_an_endless_pipeline_is_refused(paths):
    with pytest.raises(ss.ConfigError, match="needs an end"):
        ss.testing.check_resume(ss.source(Lines(paths)).repeat())

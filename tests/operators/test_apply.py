import collections
import json
import pickle
import random
import threading

import numpy as np
import pytest
from extensions import ByLength, Delay, Echo, Lines, Number, Windows, draw, write_lines
from helpers import check_resume_at_every_step, keys, piped, plain, run, save, through_json

import streamshards as ss


@pytest.fixture
def lines(tmp_path):
    return ss.source(Lines(write_lines(tmp_path, [14, 0, 9, 17]))).shuffle(10)


def texts(batches):
    return sorted(text for batch in batches for text in batch["text"])


def after_steps(pipeline, steps, state=None, **options):
    with pipeline.loader(**options) as loader:
        if state:
            loader.load_state_dict(through_json(state))
        values = iter(loader)
        return [next(values) for _ in range(steps)], loader.state_dict()


def rest(pipeline, state, **options):
    with pipeline.loader(**options) as loader:
        loader.load_state_dict(through_json(state))
        return list(loader)


CHAINS = {
    "buckets": lambda p: p.apply(ByLength(4), elastic=True).collate(),
    "draws before and after": lambda p: (
        p.map(draw, rng=True).rename(first="draw").apply(Echo()).map(draw, rng=True)
    ),
    "behind repeat and take": lambda p: p.repeat().take(50).apply(ByLength(4)).collate(),
    "behind mix": lambda p: ss.mix([p, p.take(5)]).apply(ByLength(4)).collate(),
    "behind an operator": lambda p: p.apply(Delay(5)).apply(ByLength(4)).collate(),
    "holding batches": lambda p: p.batch(3).apply(Delay(3)),
    "before batch": lambda p: p.apply(Windows(30)).map(draw, rng=True).batch(4),
    "repeated": lambda p: p.apply(ByLength(4)).collate().repeat(2),
}


@pytest.mark.parametrize("name", CHAINS)
def test_the_same_layout_resumes_item_for_item(lines, name):
    check_resume_at_every_step(CHAINS[name](lines))


def test_values_that_an_operator_made_are_made_again(lines):
    made = lines.apply(Windows(60)).apply(Number()).map(draw, rng=True)
    ss.testing.check_resume(made.apply(Delay(5)))


def test_it_resumes_with_processes_and_cut_epochs(lines):
    pipeline = lines.map(draw, rng=True).apply(ByLength(4)).collate()
    batches = check_resume_at_every_step(pipeline, epoch_samples=25, processes=1, workers=None)
    assert len(texts(batches)) == 25


def test_a_later_epoch_drops_what_was_held(lines):
    pipeline = lines.apply(ByLength(4)).collate()
    with pipeline.loader(epoch_samples=25) as loader:
        _, second = list(loader), plain(list(loader))
    with pipeline.loader(epoch_samples=25) as loader:
        next(iter(loader))
        loader.set_epoch(1)
        assert plain(list(loader)) == second


@pytest.mark.parametrize("through", [list, piped])
def test_a_state_of_1000_held_samples_of_100_kb_is_small_and_rescales(tmp_path, through):
    rng, paths = random.Random(0), []
    for shard in range(8):
        members = [
            member
            for n in range(200)
            for member in [
                (f"{shard}-{n}.bin", rng.randbytes(100_000)),
                (f"{shard}-{n}.txt", b"x" * 16 * rng.randrange(12)),
            ]
        ]
        paths.append(save(tmp_path / f"{shard}.tar", members))
    held = []

    class Watched(ByLength):
        def load_state_dict(self, state):
            super().load_state_dict(state)
            held.append(sum(map(len, self.waiting.values())))

    pipeline = ss.shards(through(paths)).shuffle(100).alt_text()
    pipeline = pipeline.apply(Watched(128), elastic=True).flat_map(list).keep("text")
    seen, state = after_steps(pipeline, 10)
    assert len(json.dumps(state)) < 64_000
    assert keys(rest(pipeline, state)) == keys(run(pipeline))[10:]
    assert held[0] >= 1000
    states = []
    for rank in range(3):
        more, saved = after_steps(pipeline, 20 + rank, [state], rank=rank, world_size=3)
        seen, states = seen + more, [*states, saved]
    for rank in range(2):
        seen += rest(pipeline, states, rank=rank, world_size=2)
    assert sorted(keys(seen)) == sorted(f"{shard}-{n}" for shard in range(8) for n in range(200))


def test_a_sample_keeps_its_draws_on_another_world_size(lines):
    pipeline = lines.map(draw, rng=True).rename(first="draw").apply(Delay(9), elastic=True)
    pipeline = pipeline.map(draw, rng=True)
    seen, state = after_steps(pipeline, 5)
    seen += [each for n in range(3) for each in rest(pipeline, [state], rank=n, world_size=3)]
    assert sorted(map(repr, seen)) == sorted(map(repr, run(pipeline)))


def test_without_elastic_another_world_size_is_refused(lines):
    _, state = after_steps(lines.apply(ByLength(4)), 2)
    with pytest.raises(ss.StateError, match="ByLength has no elastic=True"):
        rest(lines.apply(ByLength(4)), [state], rank=0, world_size=2)


@pytest.mark.parametrize("values", [[7] * 9 + [1, 2] * 6, list("abcabcabc"), [b"x", (1,), 2.5] * 4])
def test_items_may_be_of_any_type_and_the_same_object(values):
    pipeline = ss.samples(values).apply(Delay(4), elastic=True)
    assert collections.Counter(run(pipeline)) == collections.Counter(values)
    ss.testing.check_resume(pipeline)


def test_dict_order_integer_keys_and_tuples_come_back_as_given(lines):
    given = {"z": (1, [2.5, None, float("inf")]), 3: {(1, "a"): True, 0: ()}, "a": "\ud800"}
    loaded = []

    class Keeper(Echo):
        def state_dict(self):
            return given, self.last

        def load_state_dict(self, state):
            loaded.append(state[0])
            self.last = state[1]

    _, state = after_steps(lines.apply(Keeper()), 5)
    rest(lines.apply(Keeper()), json.loads(json.dumps(state, sort_keys=True)))
    assert repr(loaded) == repr([given])


@pytest.mark.parametrize("wrong", [{1, 2}, b"bytes", np.int64(3), collections.deque([4])])
def test_a_state_that_is_not_json_is_refused_by_class_and_value(lines, wrong):
    class Hoarder(Echo):
        def state_dict(self):
            return {"kept": [wrong] if self.last else []}

    with pytest.raises(ss.StateError, match=r"Hoarder.state_dict\(\)") as caught:
        run(lines.apply(Hoarder()))
    assert repr(wrong) in str(caught.value)


@pytest.mark.parametrize(
    ("operator", "cause"), [(Number(), "neither a pushed item"), (Echo(), "a second time")]
)
def test_a_false_promise_of_elastic_is_an_error(lines, operator, cause):
    with pytest.raises(ss.StateError, match=f"{type(operator).__name__}.*elastic=True.*{cause}"):
        run(lines.apply(operator, elastic=True))


def test_other_settings_or_data_never_resume_in_silence(tmp_path):
    paths = write_lines(tmp_path, [60])
    lines = ss.source(Lines(paths))
    _, state = after_steps(lines.apply(ByLength(4)), 7)
    with pytest.raises(ss.StateError, match="ByLength does not do again"):
        rest(lines.apply(ByLength(5)), state)
    with pytest.raises(ss.StateError, match="ByLength., and the loader apply.Delay"):
        rest(lines.apply(Delay(5)), state)
    with pytest.raises(ss.StateError, match="cannot be made again"):
        rest(lines.filter(lambda sample: False).apply(ByLength(4)), state)
    paths[0].write_text("short\n")
    with pytest.warns(match="sizes"), pytest.raises(ss.StateError, match=r"0\.txt has changed"):
        rest(lines.apply(ByLength(4)), state)


def test_the_default_state_leaves_the_settings_to_the_resumed_run(lines):
    _, state = after_steps(lines.apply(Windows(10)), 9)
    with pytest.raises(ss.StateError, match="Windows does not do again"):
        rest(lines.apply(Windows(200)), state)


def test_defaultdicts_and_counters_keep_their_kind(lines):
    class Tally(ss.Operator):
        def __init__(self):
            self.by_end, self.counts = collections.defaultdict(list), collections.Counter()

        def push(self, sample):
            self.by_end[sample["text"][-1]].append(sample["__key__"])
            self.counts[sample["text"][:3]] += 1
            yield len(self.by_end), self.counts.total()

    ss.testing.check_resume(lines.apply(Tally()), world_sizes=[1])


def test_an_item_may_not_leave_in_the_next_shard(tmp_path):
    class Sloppy(ByLength):
        def flush(self):
            yield from self.waiting.values()

    loader = ss.source(Lines(write_lines(tmp_path, [1, 9]))).apply(Sloppy(4)).loader()
    with pytest.raises(ss.ConfigError, match="flush.. must leave the operator empty"), loader:
        list(loader.by_shard())


def test_each_pass_runs_its_own_copy(lines):
    operator = Number()
    pipeline = lines.apply(operator)
    operator.number = 100
    with pickle.loads(pickle.dumps(pipeline)).loader() as loader:
        for _ in range(2):
            assert [sample["number"] for sample in loader] == list(range(1, 41))
    assert operator.previous is None and repr(pipeline).endswith(".apply(Number)")


def test_later_stages_do_not_change_what_is_held(lines):
    def shout(sample):
        sample["text"] += "!"
        return sample

    assert {each["text"].count("!") for each in run(lines.apply(Echo()).map(shout))} == {1}


def test_it_is_flushed_at_the_end_of_each_shard(tmp_path):
    pipeline = ss.source(Lines(write_lines(tmp_path, [5, 0, 70]))).apply(ByLength(4)).collate()
    with pipeline.loader() as loader:
        found = [[text[0] for text in texts(batches)] for _, batches in loader.by_shard()]
    assert found == [["0"] * 5, [], ["2"] * 70]


def test_statistics_count_what_it_delivers_drops_and_skips(tmp_path):
    class Distinct(ss.Operator):
        def __init__(self):
            self.seen = {}

        def push(self, sample):
            if sample["text"] not in self.seen:
                self.seen[sample["text"]] = None
                yield sample

    path = save(tmp_path / "lines", b"aa\nbb\naa\nbad\n" * 20)
    for operator, counts in [
        (Distinct(), (2, 58, 20)),
        (Windows(10), (60, 0, 20)),
        (Windows(1), (60, 0, 20)),
    ]:
        with ss.source(Lines([path])).apply(operator).loader(on_error="skip") as loader:
            list(loader)
            stats = loader.stats()
        assert (stats["delivered"], stats["filtered"], stats["skipped"]) == counts
        assert stats["stages"][-1]["name"] == f"apply({type(operator).__name__})"
        assert stats["stages"][-1]["items"] == 60


def test_a_bad_sample_is_reported_once_across_a_resume(tmp_path):
    path = save(tmp_path / "lines", b"a\nbad\nb\nc\n" * 12)
    pipeline = ss.source(Lines([path])).apply(ByLength(5))
    for steps in range(8):
        with pipeline.loader(on_error="skip") as first, pipeline.loader(on_error="skip") as second:
            values = iter(first)
            for _ in range(steps):
                next(values)
            second.load_state_dict(first.state_dict())
            list(second)
            assert [int(skip.key) for skip in first.skipped + second.skipped] == [*range(1, 48, 4)]


def test_its_errors_name_the_sample_and_are_never_skipped(lines):
    class Returns(ss.Operator):
        def push(self, sample):
            return sample

    with pytest.raises(ss.StreamShardsError, match="key '.*stage ByLength: KeyError"):
        run(lines.keep("other").apply(ByLength(2)), on_error="skip-shards")
    with pytest.raises(ss.StreamShardsError, match="stage Returns.*must yield"):
        run(lines.apply(Returns()))
    with pytest.raises(ss.StreamShardsError, match="No single sample is at fault"):
        run(lines.apply(ByLength(2)).map(lambda samples: 1 / 0), on_error="skip")


def test_chains_that_cannot_work_are_refused(lines):
    locked = Echo()
    locked.lock = threading.Lock()
    for cause, attempt in {
        "instance of an ss.Operator": lambda: lines.apply(Echo),
        "deepcopy": lambda: lines.apply(locked),
        r"before apply\(\)": lambda: ss.samples([1]).apply(Echo()).shuffle(),
        r"put take\(\) before apply": lambda: lines.apply(Echo()).take(3).loader(epoch_samples=9),
    }.items():
        with pytest.raises(ss.ConfigError, match=cause):
            attempt()
    with pytest.raises(TypeError, match="Echo may give any number"):
        len(ss.samples([1]).apply(Echo()).loader())


def test_held_items_come_back_from_samplers_and_iterables():
    rows = [{"text": "." * (n * 7 % 40)} for n in range(20)]
    sampled, iterated = ss.samples(rows, sampler=[3, 3, 9, 1, 0, 7]), ss.samples(set(range(20)))
    check_resume_at_every_step(sampled.apply(Delay(3)))
    check_resume_at_every_step(iterated.shuffle(4).apply(Delay(3)))
    _, state = after_steps(ss.samples(iter(rows)).apply(Delay(3)), 5)
    with pytest.raises(ss.StateError, match="can be read only once"):
        rest(ss.samples(iter(rows)).apply(Delay(3)), state)

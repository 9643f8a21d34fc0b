import pickle

import pytest
from extensions import KnownLines, Lines, draw, write_lines
from helpers import check_resume_at_every_step, keys, make_shards, run

import streamshards as ss


class Given(ss.Source):
    def __init__(self, samples, parts=("only",)):
        self.samples, self.names = samples, parts

    def parts(self):
        return self.names

    def read(self, part, start):
        return self.samples[start:]


def texts(samples):
    return [sample["text"].rstrip(".") for sample in samples]


def test_samples_are_named_by_their_part_and_number(tmp_path):
    paths = write_lines(tmp_path, [2, 0, 1])
    pipeline = pickle.loads(pickle.dumps(ss.source(Lines(paths))))
    assert [(each["__url__"], each["__key__"]) for each in run(pipeline)] == [
        (str(paths[0]), "0"),
        (str(paths[0]), "1"),
        (str(paths[2]), "0"),
    ]
    assert keys(run(ss.source(Given([{"__key__": "mine"}, {}])))) == ["mine", "1"]


def test_the_samples_of_the_source_are_not_changed():
    given = [{"text": "a"}]
    assert "input_ids" in run(ss.source(Given(given)).tokenize("bytes", length=2))[0]
    assert given == [{"text": "a"}]


@pytest.mark.parametrize("world_size", [1, 2, 5])
def test_ranks_share_fewer_parts_than_they_are_and_know_their_length(tmp_path, world_size):
    pipeline = ss.source(KnownLines(write_lines(tmp_path, [30, 11]))).shuffle(8)
    seen = []
    for rank in range(world_size):
        with pipeline.loader(rank=rank, world_size=world_size) as loader:
            length, mine = len(loader), texts(loader)
        assert length == len(mine) > 0
        seen += mine
    assert sorted(seen) == sorted([f"0-{n}" for n in range(30)] + [f"1-{n}" for n in range(11)])


def test_without_counts_the_length_is_not_guessed(tmp_path):
    with pytest.raises(TypeError, match=r"Lines.count\(\)"):
        len(ss.source(Lines(write_lines(tmp_path, [3]))).loader())


def test_a_wrong_count_is_reported(tmp_path):
    class Miscounted(Lines):
        def count(self, part):
            return 7

    with pytest.warns(RuntimeWarning, match="holds 3 samples but its count says 7"):
        run(ss.source(Miscounted(write_lines(tmp_path, [3]))))


def test_a_part_with_no_fingerprint_to_take_is_a_broken_shard(tmp_path):
    pipeline = ss.source(KnownLines([tmp_path / "gone", *write_lines(tmp_path, [2])]))
    assert texts(run(pipeline, on_error="skip-shards")) == ["0-0", "0-1"]


def test_it_resumes_at_every_step(tmp_path):
    pipeline = ss.source(Lines(write_lines(tmp_path, [9, 4, 12]))).shuffle(6).map(draw, rng=True)
    check_resume_at_every_step(pipeline.batch(3))


def test_parts_of_one_name_in_two_folders_get_different_draws():
    samples = run(ss.source(Given([{}, {}], ["a/rows", "b/rows"])).map(draw, rng=True))
    assert len({sample["draw"] for sample in samples}) == 4


def test_a_yielded_exception_is_a_bad_sample_and_a_raised_one_a_broken_shard(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    first.write_text("a\nbad\nb\nbroken\nlost\n")
    second.write_text("c\n")
    pipeline = ss.source(Lines([first, second]))
    with pytest.raises(ss.SampleError, match=r"first, key '1'.*a bad line") as caught:
        run(pipeline)
    assert isinstance(caught.value.__cause__, ValueError)
    with pytest.raises(ss.ShardError, match="first.*the disk is gone") as caught:
        run(pipeline, on_error="skip")
    assert isinstance(caught.value.__cause__, OSError)
    with pipeline.loader(on_error="skip-shards") as loader:
        assert texts(loader) == ["a", "b", "c"]
        assert [skip.key for skip in loader.skipped] == ["1", None]
    ss.testing.check_resume(pipeline.shuffle(2), on_error="skip-shards", world_sizes=[1])


@pytest.mark.parametrize("wrong", ["a line", None, ("a", 1), ValueError])
def test_anything_else_is_an_error_that_names_the_class_and_the_value(wrong):
    with pytest.raises(ss.ConfigError, match=r"Given.read\(\)") as caught:
        run(ss.source(Given([{}, wrong])), on_error="skip-shards")
    assert repr(wrong) in str(caught.value)


@pytest.mark.parametrize("parts", ["one.txt", {"a", "b"}, [], None, [object()]])
def test_parts_need_names_and_an_order(parts):
    with pytest.raises(ss.ConfigError, match=r"Given.parts\(\)"):
        ss.source(Given([], parts))


def test_only_an_instance_is_a_source():
    for wrong in (Given, ["a.txt"]):
        with pytest.raises(ss.ConfigError, match="instance of an ss.Source"):
            ss.source(wrong)
    with pytest.raises(ss.ConfigError, match="ss.source"):
        ss.samples(Given([]))


@pytest.mark.filterwarnings("ignore:the shards. sizes")
def test_a_resume_sees_other_parts_and_changed_ones(tmp_path):
    paths = write_lines(tmp_path, [5, 5])
    pipeline = ss.source(KnownLines(paths))
    with pipeline.loader() as loader:
        next(iter(loader))
        state = loader.state_dict()
        with pytest.raises(ss.StateError, match="same names in another order"):
            ss.source(KnownLines(paths[::-1])).loader().load_state_dict(state)
        paths[1].write_text("another\n")
        with pytest.raises(ss.StateError, match=r"1\.txt"):
            pipeline.loader().load_state_dict(state)
        with pytest.raises(ss.StateError, match=r"1\.txt"):
            loader.load_state_dict(state)
            list(loader)


def test_by_shard_goes_part_by_part_and_readers_are_closed(tmp_path):
    paths, open_parts = write_lines(tmp_path, [2, 0, 5000]), set()

    class Watched(Lines):
        def read(self, part, start):
            open_parts.add(part)
            try:
                yield from super().read(part, start)
            finally:
                open_parts.remove(part)

    with ss.source(Watched(paths)).loader() as loader:
        got = [(shard.url, len(list(samples))) for shard, samples in loader.by_shard()]
        assert got == [(str(path), size) for path, size in zip(paths, [2, 0, 5000])]
        running = iter(loader)
        assert texts(next(running) for _ in range(3)) == ["0-0", "0-1", "2-0"]
    assert not open_parts


def test_tars_are_a_source_like_any_other(tmp_path):
    tars = ss.shards(make_shards(tmp_path, [7, 3, 9]))
    through_the_public_methods = ss.source(tars._recipe.origin.source)
    options = {"rank": 1, "world_size": 2}
    assert run(through_the_public_methods.shuffle(5), **options) == run(tars.shuffle(5), **options)

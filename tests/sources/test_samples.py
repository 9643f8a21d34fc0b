import random

import pytest
import torch
from helpers import all_keys, check_resume_at_every_step, keys, run
from tensordict import TensorDict
from torch.utils.data import DistributedSampler, RandomSampler, WeightedRandomSampler

import streamshards as ss


class Squares:
    epoch = seed = None

    def __len__(self):
        return 11

    def __getitem__(self, index):
        return {"n": index, "told": (self.seed, self.epoch)}

    def set_epoch(self, epoch):
        self.epoch = epoch

    def set_seed(self, seed):
        self.seed = seed


@pytest.mark.parametrize("processes", [0, 1])
def test_a_distributed_sampler_is_not_split_twice_and_all_hear_the_epoch(processes):
    dataset = Squares()
    chain = ss.samples(dataset, sampler=DistributedSampler(dataset, 2, 1, seed=4))
    expected = DistributedSampler(dataset, 2, 1, seed=4 + 3)
    with chain.loader(rank=1, world_size=2, seed=3, processes=processes) as loader:
        for epoch in range(2):
            expected.set_epoch(epoch)
            assert [(s["n"], s["told"]) for s in loader] == [(n, (3, epoch)) for n in expected]
            assert len(loader) == 6


@pytest.mark.parametrize(
    "sampler", [RandomSampler(range(11)), WeightedRandomSampler([1] * 11, 9), [3, 1, 4, 1, 5]]
)
def test_samplers_resume(sampler):
    check_resume_at_every_step(ss.samples(list(range(11)), sampler=sampler).batch(2))


def test_a_sampler_that_cannot_replay_is_not_resumed():
    class Unseeded:
        def __iter__(self):
            return iter(random.sample(range(999), 999))

    chain = ss.samples(range(999), sampler=Unseeded()).batch(9)
    with chain.loader() as loader:
        next(iter(loader))
        loader.load_state_dict(loader.state_dict())
        with pytest.raises(ss.StateError, match="sampler's order"):
            list(loader)
    with pytest.raises(ss.ConfigError, match="sampler owns"):
        ss.samples(range(3), sampler=[0]).shuffle()


def test_pairs_and_tensordicts():
    def tensordict(n):
        return TensorDict({"x": torch.full((2,), n)}, [])

    (batch,) = ss.samples([tensordict(n) for n in range(3)]).batch(3)
    assert (batch.batch_size, batch["x"][:, 0].tolist()) == ((3,), [0, 1, 2])
    assert batch["__valid__"].all()
    ((data, metadata),) = ss.samples([(tensordict(n), {"n": n}) for n in range(2)]).batch(2)
    assert (data["x"].shape, metadata) == ((2, 2), [{"n": 0}, {"n": 1}])


def test_iterables_are_split_unless_presplit(paths):
    import webdataset as wds

    dataset = wds.WebDataset([paths[0], paths[3]], shardshuffle=False)
    everything = all_keys([5, 0, 0, 3])
    assert keys(run(ss.samples(dataset), rank=1, world_size=2)) == everything[1::2]
    assert keys(run(ss.samples(dataset, presplit=True), rank=1, world_size=2)) == everything


def test_a_spent_generator_is_no_empty_epoch():
    with ss.samples({"n": n} for n in range(3)).loader() as loader:
        assert len(list(loader)) == 3
        with pytest.raises(ss.ConfigError, match="only once"):
            list(loader)


def test_the_users_samples_are_left_alone():
    rows = [{"text": "a"}]
    assert "input_ids" in next(iter(ss.samples(rows).tokenize("bytes", length=2)))
    assert rows == [{"text": "a"}]

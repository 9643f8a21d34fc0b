"""The sample cache never gives the result of other settings or of another dataset."""

import functools
import os
import subprocess
import sys
import threading
from dataclasses import dataclass, field

import pytest
import torch
from helpers import execute, run

import streamshards as ss


class Scale:
    def __init__(self, by):
        self.settings, self.lock, self.calls = {"by": by}, threading.Lock(), 0

    def __call__(self, sample):
        self.calls += 1
        return scale(sample, self.settings["by"])

    def method(self, sample):
        return scale(sample, self.settings["by"])


@dataclass
class Shy:
    by: int = field(repr=False)

    def __call__(self, sample):
        return scale(sample, self.by)


class Weighted(torch.nn.Module):
    def __init__(self, by):
        super().__init__()
        self.by = torch.nn.Parameter(torch.tensor(float(by)))

    def forward(self, sample):
        return scale(sample, self.by.item())


def scale(sample, by):
    return {"n": sample["n"] * by}


FUNCTIONS = {
    "object": Scale,
    "own repr": Shy,
    "module": Weighted,
    "method": lambda by: Scale(by).method,
    "closure": lambda by: lambda sample: scale(sample, by),
    "default": lambda by: lambda sample, by=by: scale(sample, by),
    "partial": lambda by: functools.partial(Scale.__call__, Scale(by)),
}


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_what_a_function_carries_is_part_of_the_key(kind, tmp_path):
    pipelines = [ss.samples([{"n": 3}]).map(FUNCTIONS[kind](by)).cache(tmp_path) for by in (2, 100)]
    assert [run(pipeline)[0]["n"] for pipeline in pipelines] == [6, 300]


def test_counters_and_logs_are_no_settings(tmp_path):
    function, log, calls = Scale(2), [], 0

    def logging(sample):
        nonlocal calls
        calls += 1
        log.append(sample)
        return sample

    for _ in range(2):
        run(ss.samples([{"n": 3}]).map(function).map(logging).cache(tmp_path))
    assert (function.calls, len(log), calls) == (1, 1, 1)


class Numbers:
    def __init__(self, first):
        self.first = first

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.first + index


class OfThisRank(Numbers):
    def __getitem__(self, index):
        return int(os.environ["FIRST"]) + index


@pytest.mark.parametrize("make", [Numbers, lambda n: [n, n + 1], lambda n: iter([n, n + 1])])
def test_datasets_of_one_class_and_length_are_told_apart(make, tmp_path):
    assert [run(ss.samples(make(n)).cache(tmp_path)) for n in (0, 10)] == [[0, 1], [10, 11]]


def test_ranks_with_their_own_data_share_a_cache(tmp_path, monkeypatch):
    pipeline = ss.samples(OfThisRank(0), presplit=True).cache(tmp_path)
    for rank in range(2):
        monkeypatch.setenv("FIRST", str(10 * rank))
        assert run(pipeline, rank=rank, world_size=2) == [10 * rank, 10 * rank + 1]


FILLS_THE_DISK = """
import sys, streamshards as ss
try:
    list(ss.samples([bytes(9000)] * 999).cache(sys.argv[1] + "/cache").loader(on_error="skip"))
except ss.StreamShardsError as error:
    print(error)
"""


@pytest.mark.parametrize("size", ["8k", "100k", "3m"])
def test_a_full_disk_is_an_error_and_no_crash(size, tmp_path):
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = f'mount -t tmpfs -o size={size} none "$0"'
    if subprocess.run([*private, mount, tmp_path], capture_output=True).returncode:
        pytest.skip("this user may not mount a small tmpfs")
    result = execute(
        [*private, f'{mount} && "$@" "$0"', tmp_path, sys.executable, "-c", FILLS_THE_DISK]
    )
    assert result.returncode == 0, result.stderr
    assert str(tmp_path) in result.stdout and "does not skip" in result.stdout

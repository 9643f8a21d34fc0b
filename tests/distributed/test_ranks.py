"""Four real ranks. One torchrun job runs every scenario of programs/ranks.py."""

import json

import pytest
from helpers import PROGRAMS, all_keys, succeed, torchrun

EVERY = sorted(all_keys([13, 0, 4, 6]))
GOOD = [key for key in EVERY if key not in ("3-0", "3-1")]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    out = tmp_path_factory.mktemp("ranks")
    succeed(torchrun(4, PROGRAMS / "ranks.py", out))
    ranks = [json.loads((out / f"{rank}.json").read_text()) for rank in range(4)]
    return {name: [each.get(name) for each in ranks] for name in ranks[0]}


def real_keys(ranks):
    return sorted(k for steps in ranks for batch in steps for k, valid in zip(*batch) if valid)


@pytest.mark.parametrize(
    ("scenario", "expected"),
    [
        ("uneven", GOOD),
        ("no lockstep", GOOD),
        ("tiny", ["0-0", "0-1"]),
        ("generators", all_keys([1, 3, 5, 7])),
    ],
)
def test_all_ranks_take_the_same_number_of_full_steps(results, scenario, expected):
    ranks = results[scenario]
    assert real_keys(ranks) == expected
    assert len({len(steps) for steps in ranks}) == 1
    assert len({len(keys) for steps in ranks for keys, _ in steps}) == 1
    assert any(any(steps[-1][1]) for steps in ranks)


def test_an_operator_gets_even_steps_and_its_repeats_are_marked(results):
    assert real_keys(results["operator"]) == EVERY
    assert [len(steps) for steps in results["operator"] + results["lists"]] == [5] * 8
    assert sum(sum(flags) for steps in results["lists"] for flags in steps) == len(EVERY)


def test_without_padding_each_rank_runs_out_alone(results):
    assert (real_keys(results["off"]), real_keys(results["inference"])) == (GOOD, EVERY)
    assert [len(steps) for steps in results["inference"]] == [5, 0, 2, 2]


def test_the_length_includes_padding_and_resumes_work_inside_it(results):
    assert results["length"] == [[5, 5]] * 4
    assert results["resumed"] == [5] * 4


def test_peers_of_a_replica_see_the_same_batches(results):
    first, first_peer, second, second_peer = results["sub-group"]
    assert (first, second) == (first_peer, second_peer)
    assert real_keys([first, second]) == GOOD


def test_a_rank_that_leaves_or_fails_holds_nobody_up(results):
    assert [len(steps) for steps in results["early exit"]] == [1, 2, 2, 2]
    assert "3-0" in results["failure"][3]
    assert [len(steps) for steps in results["failure"][:3]] == [5, 5, 5]


def test_ranks_with_different_seeds_are_refused(results):
    assert sum("differ in seed" in str(result) for result in results["seeds"]) == 3


def test_the_time_out_names_the_absent(results):
    assert all("ranks [2] neither" in results["absent"][rank] for rank in (0, 1, 3))

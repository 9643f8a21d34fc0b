"""Runs the table of job_contract.py. STREAMSHARDS_CONTRACT=SEED runs all of it, with that seed."""

import itertools
import os

import job_contract as contract
import pytest

SEED = os.environ.get("STREAMSHARDS_CONTRACT")
ROWS = contract.TABLE if SEED else contract.covering_every_pair(0)


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    contract.save_tiny_scorer(folder := tmp_path_factory.mktemp("scorer"))
    return folder


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr("streamshards.sources.manifest.row_ranges.ROWS_A_PART", 7)
    monkeypatch.setattr("streamshards.sources.image_folder.IMAGES_A_PART", 6)


def test_the_rows_cover_every_pair():
    def pairs(rows):
        return {pair for row in rows for pair in itertools.combinations(enumerate(row), 2)}

    assert pairs(ROWS) == pairs(contract.TABLE)


@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.parametrize(("job", "kind", "event"), ROWS)
def test_the_output_is_that_of_an_unbroken_run(job, kind, event, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    if job == "score":
        os.symlink(request.getfixturevalue("scorer"), contract.MODEL)
    if event == "store":
        monkeypatch.setenv("CONTRACT_BUCKET", request.getfixturevalue("bucket"))
    case = contract.Case(job, kind, f"{SEED} {job} {kind} {event}")
    contract.EVENTS[event](case)
    case.check_finished()

"""What torchrun, Slurm and torch.multiprocessing do to ranks."""

import datetime
import json
import multiprocessing
import os
import subprocess
import sys

import pytest
import torch.distributed as dist
from helpers import PROGRAMS, free_port, make_shards, run, succeed

import streamshards as ss
from streamshards.distributed.step_sync import StepSync
from streamshards.runtime.workers import threads


@pytest.mark.slow
def test_two_nodes_agree_after_a_restart(tmp_path):
    make_shards(tmp_path / "data", [2, 6])
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=5"),
        *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--rdzv-id=test"),
        *("--local-addr=127.0.0.1", PROGRAMS / "restarted.py", tmp_path / "data", tmp_path),
    ]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    agents = [subprocess.Popen(command, env=environment) for _ in range(2)]
    try:
        assert [agent.wait(400) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    assert (tmp_path / "died").exists()
    assert sorted((sum(flags), len(flags), length) for flags, length in ranks) == [
        (2, 6, 6),
        (6, 6, 6),
    ]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("had_joined", [[0], [1], [0, 1]])
def test_what_an_earlier_attempt_left_in_the_store_is_ignored(had_joined, tmp_path, monkeypatch):
    def store():
        found = dist.FileStore(str(tmp_path / "store"), -1)
        found.set_timeout(datetime.timedelta(seconds=30))
        return found

    def earlier(rank):
        sync = StepSync(store(), [0, 1], rank, "loader", "split")
        for step in range(1, 10):
            sync.has_data_for(step)
        os._exit(0)

    for rank in had_joined:
        child = multiprocessing.get_context("fork").Process(target=earlier, args=[rank])
        child.start()
        child.join()
    ranks = []
    for rank in range(2):
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(rank))
        ranks.append(StepSync(store(), [0, 1], rank, "loader", "split"))
    for step in (1, 2, 3):
        ranks[0].has_data_for(step)
    ranks[0].end()
    assert [ranks[1].anyone_has_data_for(step) for step in (1, 2, 3, 4)] == [True] * 3 + [False]


def test_a_position_from_before_the_ranks_were_known_is_refused(paths, monkeypatch):
    with ss.shards(paths).loader() as loader:
        next(iter(loader))
        loader.load_state_dict(loader.state_dict())
        monkeypatch.setenv("RANK", "1")
        monkeypatch.setenv("WORLD_SIZE", "2")
        with pytest.raises(ss.StateError, match="init_process_group first"):
            list(loader)


def test_slurm_tasks_with_no_group_are_warned(paths, monkeypatch, recwarn):
    everything = run(ss.shards(paths))
    monkeypatch.setenv("SLURM_PROCID", "1")
    monkeypatch.setenv("SLURM_NTASKS", "4")
    run(ss.shards(paths), rank=0, world_size=1)
    assert not recwarn
    with pytest.warns(match="one of 4 Slurm tasks"):
        assert run(ss.shards(paths)) == everything
    with pytest.warns(match="one of 4 Slurm tasks"):
        list(ss.shards(paths).dataset())


@pytest.mark.parametrize(
    ("own", "launchers", "expected"), [(64, 64, 8), (32, 64, 8), (4, 64, 4), (16, 16, 2)]
)
def test_cores_are_divided_once(own, launchers, expected, monkeypatch, tmp_path):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(launchers if pid else own))
    monkeypatch.setattr(threads, "_QUOTA", tmp_path / "none")
    assert threads.share_of_cores(64) == expected


SPAWNED = """
import os, torch.multiprocessing, streamshards as ss

def workers(rank):
    with ss.samples([1, 2]).loader(rank=rank, world_size=2) as loader:
        list(loader)
        print(loader.stats()["workers"])

if __name__ == "__main__":
    workers(0)
    torch.multiprocessing.spawn(workers)
"""


def test_spawned_ranks_share_the_cores(tmp_path):
    (tmp_path / "spawned.py").write_text(SPAWNED)
    output = succeed(
        [sys.executable, "-u", tmp_path / "spawned.py"], env={"CUDA_VISIBLE_DEVICES": ""}
    )
    alone, spawned = map(int, output.stdout.split())
    assert spawned == max(1, alone // 2)

import os
import random
import signal
import sys
import threading
import time

import numpy as np
import pytest
import torch
from helpers import (
    all_keys,
    execute,
    is_running,
    keys,
    make_shards,
    plain,
    resources,
    run,
    save,
    wait_until,
)

import streamshards as ss

SIZES = [5, 0, 9, 3]
LAYOUTS = [
    {"workers": 0},
    {"workers": 1, "prefetch": 0},
    {"workers": 5, "prefetch": 7},
    {"processes": 2},
]


def jitter(sample, rng):
    time.sleep(random.random() / 500)
    return {**sample, "draw": rng.random()}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_results_and_states_do_not_depend_on_the_layout(layout, tmp_path):
    source = ss.shards(make_shards(tmp_path, [20, 7, 31], bad={"0-3"})).shuffle(9)
    chain = source.decode_image(8, crop="random").map(jitter, rng=True).batch(4).normalize("clip")

    def trace(**options):
        with chain.loader(seed=3, on_error="skip", **options) as loader:
            return [
                (plain(b), loader.state_dict()) for _ in range(2) for b in loader
            ], loader.skipped

    assert trace(**layout) == trace(workers=2)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_error_comes_after_all_that_was_before_it(layout, tmp_path):
    chain = ss.shards(make_shards(tmp_path, [40], bad={"0-13"})).decode_image(8).batch(4)
    seen = []
    with chain.loader(**layout) as loader, pytest.raises(ss.SampleError, match="0-13"):
        for batch in loader:
            seen += batch["__key__"]
    assert seen == all_keys([12])


def test_one_shard_fills_every_worker(tmp_path):
    barrier = threading.Barrier(4, timeout=60)
    chain = ss.shards(make_shards(tmp_path, [4])).filter(lambda _: barrier.wait() >= 0)
    assert len(run(chain, workers=4)) == 4


def test_no_workers_means_the_callers_thread(paths):
    idents = run(ss.shards(paths).map(lambda _: threading.get_ident()), workers=0)
    assert set(idents) == {threading.get_ident()}


def test_torch_threads_neither_multiply_nor_change(paths):
    before, later = torch.get_num_threads(), []
    assert set(run(ss.shards(paths).map(lambda _: torch.get_num_threads()), workers=2)) == {1}
    thread = threading.Thread(target=lambda: later.append(torch.get_num_threads()))
    thread.start()
    thread.join()
    assert later == [before] == [torch.get_num_threads()]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere threads share one priority")
def test_only_the_workers_have_a_lower_priority(paths):
    own = os.nice(0)
    assert set(run(ss.shards(paths).map(lambda _: os.nice(0)))) == {min(19, own + 5)}
    assert os.nice(0) == own


def test_queues_are_bounded():
    made = []
    endless = ss.samples(made.append(n) or {"n": n} for n in range(10**9)).map(dict).batch(4)
    with endless.loader(workers=2) as loader:
        iterator = iter(loader)
        next(iterator)
        time.sleep(0.5)
        assert len(made) < 50


def test_epochs(paths):
    with ss.shards(paths).shuffle(8).loader() as loader:
        first = keys(loader)
        abandoned = iter(loader)
        start = next(abandoned)["__key__"]
        second = keys(loader)
        assert (loader.epoch, second[0]) == (2, start)
        with pytest.raises(ss.StreamShardsError, match="cancelled"):
            next(abandoned)
        loader.set_epoch(0)
        assert keys(loader) == first != second
    assert sorted(first) == sorted(second) == all_keys(SIZES)


def test_iterating_a_shuffled_pipeline_warns(paths):
    with pytest.warns(UserWarning, match="epoch 0"):
        assert keys(ss.shards(paths).shuffle(8)) == keys(run(ss.shards(paths).shuffle(8)))


def test_close_stops_everything(paths):
    before = resources()
    with ss.shards(paths).repeat().decode_image(8).batch(2).loader(processes=1) as loader:
        iterator = iter(loader)
        next(iterator)
    assert resources() == before
    with pytest.raises(ss.StreamShardsError, match="cancelled"):
        next(iterator)


def test_a_program_may_end_in_the_middle_of_a_pass(paths):
    code = f"""import streamshards as ss
kept = iter(ss.shards("pipe:cat {paths[2]}").repeat().decode_image(999).batch(8).loader())
print(len(next(kept)["image"]))"""
    result = execute([sys.executable, "-c", code], env={"PYTHONPATH": ""})  # with the usual exit
    assert (result.returncode, result.stdout, result.stderr) == (0, "8\n", "")


def test_by_shard(tmp_path):
    paths = make_shards(tmp_path, [5, 0, 4, 3, 6], bad={"2-1"})
    os.truncate(paths[3], 5000)
    chain = ss.shards(paths).decode_image(8).batch(2)
    with chain.loader(on_error="skip-shards") as loader:
        found = [
            (
                shard.url,
                [len(b["image"]) for b in batches],
                shard.complete,
                [s.key for s in shard.skipped],
            )
            for shard, batches in loader.by_shard()
        ]
        assert found == [
            (paths[0], [2, 2, 1], True, []),
            (paths[1], [], True, []),
            (paths[2], [2, 1], True, ["2-1"]),
            (paths[3], [1], False, [None]),
            (paths[4], [2, 2, 2], True, []),
        ]
    with chain.loader(rank=0, world_size=2, on_error="skip") as loader:
        firsts = [(next(batches)["__key__"][0], shard) for shard, batches in loader.by_shard()]
    assert [(key, shard.complete) for key, shard in firsts] == [
        (f"{n}-0", False) for n in (0, 2, 4)
    ]


def test_stats_name_the_slow_stage(paths):
    chain = (
        ss.shards(paths)
        .filter(lambda s: s["__key__"] != "0-0")
        .map(lambda s: time.sleep(0.02) or s)
    )
    with chain.batch(4).loader(workers=2, progress=True) as loader:
        list(loader)
    stats = loader.stats()
    stages = {stage["name"]: stage for stage in stats["stages"]}
    assert [(name, each["items"]) for name, each in stages.items()] == [
        *(("read", 17), ("filter", 17), ("map", 16), ("batch", 4))
    ]
    assert (stats["delivered"], stats["filtered"], stats["steps"]) == (16, 1, 4)
    assert stages["map"]["seconds"] >= 0.32
    assert 0 < stats["consumer_wait"] <= stats["seconds"]


def global_draws(sample):
    return random.random(), np.random.rand(), torch.rand(1).item()


def test_global_generators_replay_in_processes_and_with_no_workers(paths):
    chain = ss.shards(paths).map(global_draws)
    state = random.getstate(), torch.get_rng_state().tolist()
    draws = run(chain, workers=0)
    assert state == (random.getstate(), torch.get_rng_state().tolist())
    assert (
        draws == run(chain, processes=1) == run(chain, processes=3) != run(chain, workers=0, seed=1)
    )
    assert len(set(draws)) == 17


def test_all_kinds_of_value_cross_between_processes():
    values = [
        torch.ones(3000, dtype=torch.bfloat16),
        torch.tensor(True),
        torch.ones(0, 3),
        np.arange(4000),
    ]
    values += [torch.arange(9000).view(90, 100).T, "text", [torch.ones(2000)] * 700]
    chain = ss.samples([{"x": value} for value in values]).map(lambda s: {**s, "pid": os.getpid()})
    samples = run(chain, processes=2)
    assert plain([sample["x"] for sample in samples]) == plain(values)
    assert os.getpid() not in {sample["pid"] for sample in samples}
    with pytest.raises(ss.StreamShardsError, match="picklable"):
        run(chain.map(lambda _: threading.Lock()), processes=1)


def test_a_dead_child_is_an_error_and_leaves_nothing(paths):
    before = resources()

    def die(sample):
        return os.kill(os.getpid(), signal.SIGKILL) if sample["__key__"] == "2-4" else sample

    with pytest.raises(ss.StreamShardsError, match="killed by signal 9"):
        run(ss.shards(paths).map(die), processes=2, on_error="skip")
    assert resources() == before


def test_children_end_with_a_killed_parent_and_use_no_named_memory(paths):
    code = f"""import os, psutil, streamshards as ss
kept = iter(ss.shards({paths}).repeat().decode_image(99).batch(8).loader(processes=2))
next(kept)
me = psutil.Process()
for process in (me, *me.children()):
    assert "/dev/shm" not in str(process.memory_maps() + process.open_files())
print(*[child.pid for child in me.children()])
os.kill(os.getpid(), 9)"""
    children = execute([sys.executable, "-c", code], env={"PYTHONUNBUFFERED": "1"}).stdout.split()
    assert len(children) == 2
    wait_until(lambda: not any(is_running(int(pid)) for pid in children))


def test_an_earlier_shards_iterator_never_gives_a_later_shards_samples(paths):
    with ss.shards([paths[0], paths[2]]).loader() as loader:
        shards = loader.by_shard()
        (first, stale), (_, current) = next(shards), next(shards)
        assert (keys(stale), first.complete, len(keys(current))) == ([], False, 9)


def test_batches_from_processes_equal_those_from_threads():
    rows = [
        {
            "same": torch.full((2, 3), n, dtype=torch.bfloat16).T,
            "scalar": torch.tensor(n > 1),
            "ragged": torch.ones(n),
            "nested": [torch.ones(1)],
            "text": "x" * n,
            **({"rare": torch.ones(2)} if n == 1 else {}),
        }
        for n in range(4)
    ]
    chain = ss.samples(rows).tokenize("bytes", length=9, pad="longest").batch(4, pad="ragged")
    assert plain(run(chain, processes=2)) == plain(run(chain))


def test_large_members_reach_a_child_as_bytes(tmp_path):
    members = [
        (f"{n}.bin", random.Random(n).randbytes(size))
        for n, size in enumerate([0, 8191, 8192, 3 << 20] * 5)
    ]
    chain = ss.shards(save(tmp_path / "x.tar", members)).map(lambda s: (type(s["bin"]), s["bin"]))
    assert run(chain, processes=2) == [(bytes, payload) for _, payload in members]


def test_batching_leaves_a_dict_that_a_childs_function_keeps_as_it_is():
    kept = {"x": torch.ones(2)}
    chain = ss.samples([{}] * 20).map(lambda _: kept if kept["x"].sum() == 2 else None).batch(20)
    assert run(chain, processes=1)[0]["x"].shape == (20, 2)

import json
import os
import random
import sys
from collections import Counter
from pathlib import Path

import pytest
from helpers import (
    ROOT,
    all_keys,
    check_resume_at_every_step,
    keys,
    make_shards,
    pair,
    piped,
    run,
    save,
    succeed,
    through_json,
)

import streamshards as ss

SIZES = [7, 0, 12, 3, 1, 6]


def odd(sample):
    return int(sample["__key__"][-1]) % 2


def noise(sample, rng):
    return {**sample, "noise": rng.random()}


CHAINS = {
    "plain": lambda p: ss.shards(p),
    "shuffle": lambda p: ss.shards(p).shuffle(6, open_shards=3).map(noise, rng=True),
    "large buffer": lambda p: ss.shards(p).shuffle(100).batch(3),
    "piped": lambda p: ss.shards(piped(p)).shuffle(5, open_shards=2).batch(3),
    "filter": lambda p: ss.shards(p).shuffle(6).filter(odd).batch(2, drop_last=True),
    "budget": lambda p: (
        ss.shards(p).shuffle(6).filter(odd).batch(9, cost=lambda s: int(s["__key__"][-1]))
    ),
    "take": lambda p: ss.shards(p).shuffle(6).filter(odd).take(9).batch(2).take(4),
    "repeat": lambda p: ss.shards(p).shuffle(4).repeat(2).decode_image(4, crop="random").batch(5),
    "repeated batches": lambda p: ss.shards(p).take(5).batch(2).repeat(2),
    "mix": lambda p: (
        ss.mix([ss.shards(p[:3]).filter(odd), ss.shards(piped(p[3:]))], weights=[1, 2])
        .shuffle(4)
        .batch(2)
    ),
    "mix to the first end": lambda p: ss.mix(
        [ss.shards(p[:3]).repeat(), ss.shards(p[3:])], stop="first"
    ).batch(3),
    "iterable": lambda p: ss.samples(ss.shards(p), presplit=True).shuffle(5).batch(4),
}


@pytest.mark.parametrize("name", CHAINS)
def test_resume_at_every_step(name, tmp_path):
    check_resume_at_every_step(CHAINS[name](make_shards(tmp_path, SIZES)), seed=5)


@pytest.mark.parametrize(
    "options",
    [
        {"rank": 3, "world_size": 4},
        {"epoch_samples": 19},
        {"even": "pad"},
        {"processes": 1, "workers": 1},
    ],
)
def test_resume_at_every_step_with_loader_options(options, tmp_path):
    chain = ss.shards(make_shards(tmp_path, [9, 8, 11, 10, 12, 7])).shuffle(5).batch(4)
    check_resume_at_every_step(chain, **options)


def test_resume_at_every_step_with_skips(tmp_path):
    paths = make_shards(tmp_path, SIZES, bad={"0-0", "2-5", "2-6", "5-5"})
    os.truncate(paths[2], 20_000)
    chain = ss.shards(paths).shuffle(6, open_shards=2).decode_image(4).batch(2)
    check_resume_at_every_step(chain, on_error="skip-shards")


@pytest.mark.parametrize("way", ["{}", "pipe:cat {}", "pipe:gzip -c {}"])
def test_resume_at_every_step_in_unsorted_shards(way, tmp_path):
    urls = []
    for shard in range(2):
        members = []
        for group in range(3):
            part = [member for n in range(3) for member in pair(f"{shard}{group}{n}")]
            random.Random(group).shuffle(part)
            members += part
        urls.append(way.format(save(tmp_path / f"{shard}.tar", members)))
    steps = check_resume_at_every_step(
        ss.shards(urls).shuffle(3).decode_image(2).alt_text().batch(2)
    )
    assert len({key for step in steps for key in step["__key__"]}) == 18


def partial_run(pipeline, states, world_size, steps, **options):
    """Runs each rank for `steps(rank)` batches. Returns their keys and states."""
    seen, saved = [], []
    for rank in range(world_size):
        with pipeline.loader(rank=rank, world_size=world_size, **options) as loader:
            if states:
                loader.load_state_dict(states)
            seen += keys(batch for _, batch in zip(range(steps(rank)), loader))
            saved.append(through_json(loader.state_dict()))
    return seen, saved


@pytest.mark.parametrize("seed", range(60))
def test_each_sample_once_across_two_resizes(seed, tmp_path):
    rng = random.Random(seed)
    sizes = [rng.choice((0, 1, 5, 17, 40)) for _ in range(rng.randint(2, 9))]
    paths = [
        save(tmp_path / f"{s}.tar", [(f"{s}-{n}.txt", b"") for n in range(size)])
        for s, size in enumerate(sizes)
    ]
    kind = rng.choice(("shards", "shards", "mix", "repeat", "rows"))
    source = ss.shards(paths)
    if kind == "mix":
        source = ss.mix([ss.shards(paths[:1]), ss.shards(paths[1:])], weights=[1, 3])
    elif kind == "rows":
        source = ss.samples([{"__key__": key} for key in all_keys(sizes)])
    if rng.random() < 0.8:
        source = source.shuffle(rng.choice((1, 4, 30)), open_shards=rng.choice((1, 3, 16)))
    source = source.repeat(2) if kind == "repeat" else source
    seen, states = [], None
    for leg, world_size in enumerate(rng.sample(range(1, 8), 3)):
        chain = source.batch(rng.randint(1, 5))
        steps = [10**6 if leg == 2 else rng.randint(0, 9) for _ in range(world_size)]
        if states and all(state["epoch"] for state in states):
            break
        part, after = partial_run(
            chain, states, world_size, steps.__getitem__, seed=seed, workers=0
        )
        assert partial_run(chain, states, world_size, steps.__getitem__, seed=seed, workers=3) == (
            part,
            after,
        )
        seen, states = seen + part, rng.sample(after, len(after))
    assert Counter(seen) == Counter(all_keys(sizes) * (2 if kind == "repeat" else 1))


def test_epoch_samples_across_a_resize(tmp_path):
    chain = ss.shards(make_shards(tmp_path, [20] * 6)).shuffle(5).repeat().batch(2)
    first, states = partial_run(chain, None, 3, lambda _: 4, epoch_samples=50)
    rest, states = partial_run(chain, states, 2, lambda _: 99, epoch_samples=50)
    following, _ = partial_run(chain, states, 4, lambda _: 99, epoch_samples=50)
    assert (len(first), len(rest), len(following)) == (24, 26, 50)
    assert len(set(first + rest + following)) == 100


def test_a_resume_needs_no_finished_shard_and_decodes_nothing_twice(tmp_path):
    paths, touched = make_shards(tmp_path, [6] * 8), []
    chain = (
        ss.shards(paths).shuffle(5, open_shards=2).map(lambda s: touched.append(s["__key__"]) or s)
    )
    seen, states = partial_run(chain, None, 1, lambda _: 35, workers=0)
    finished = [shard for shard, count in Counter(key[0] for key in seen).items() if count == 6]
    assert len(finished) >= 3
    for shard in finished:
        os.remove(paths[int(shard)])
    touched.clear()
    rest, _ = partial_run(chain, states, 1, lambda _: 99)
    assert sorted(touched) == sorted(rest) == sorted(set(all_keys([6] * 8)) - set(seen))


def test_what_cannot_be_resumed_raises(paths):
    chain = ss.shards(paths).shuffle(4).batch(2)
    _, states = partial_run(chain, None, 3, lambda _: 1)
    _, later = partial_run(chain, states, 2, lambda _: 1)
    _, unresized = partial_run(chain, None, 2, lambda _: 1)
    _, taken = partial_run(chain.take(3), None, 2, lambda _: 1)
    attempts = [
        (chain.loader(rank=0, world_size=3), states[1], "rank 1 of 3"),
        (chain.loader(), states[0], "list of all ranks"),
        (chain.loader(), states[:2], r"lacks ranks \[2\]"),
        (chain.loader(), [later[0], unresized[1]], "one checkpoint"),
        (chain.loader(seed=1), states, "seed"),
        (ss.shards(paths[::-1]).shuffle(4).batch(2).loader(), states, "shard list"),
        (ss.shards(paths).batch(2).loader(), states, "changed"),
        (chain.take(3).loader(), taken, "take"),
        (chain.compose(iter).loader(), states, "compose"),
        (chain.loader(), {**states[0], "version": 2}, "version 2"),
        (chain.loader(), {**states[0], "position": {}}, "damaged"),
        (chain.loader(), {"epoch": 1}, "not the state"),
    ]
    for loader, state, message in attempts:
        with pytest.raises(ss.StateError, match=message):
            loader.load_state_dict(state)
    with pytest.raises(ss.StateError, match="compose"):
        chain.compose(iter).loader().state_dict()


def golden_chains():
    paths = [save(Path(f"{s}.tar"), [(f"{s}-{n}.txt", b"") for n in range(9)]) for s in range(5)]
    rows = save(Path("rows.jsonl"), b"".join(b'{"id": "r%d"}\n' % n for n in range(20)))
    shards, manifest = (
        ss.shards(paths).shuffle(6, open_shards=2),
        ss.manifest(rows, key="id").shuffle(),
    )
    return {
        "shards": shards.map(noise, rng=True).batch(3),
        "mix": ss.mix([shards.repeat(2), manifest], weights=[2, 1]).map(noise, rng=True).batch(3),
    }


def golden_record(chain, states=None):
    first, saved = partial_run(chain, None, 2, lambda _: 3, seed=7)
    states = states or saved
    return {
        "first": first,
        "noise": run(chain, seed=7)[0]["noise"].tolist(),
        "states": saved,
        "rest": partial_run(chain, states, 2, lambda _: 99, seed=7)[0],
        "resized": partial_run(chain, states, 3, lambda _: 99, seed=7)[0],
    }


@pytest.mark.parametrize("name", ["shards", "mix"])
def test_golden_order_and_states_of_format_1(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    golden = json.loads((ROOT / "tests/golden/state-v1.json").read_text())[name]
    found = golden_record(golden_chains()[name], golden["states"])
    # zlib builds may pack a bitmap differently, so states are judged by what they resume to.
    assert {**found, "states": None} == {**golden, "states": None}


def test_the_order_does_not_depend_on_the_hash_seed(paths):
    code = (
        f"import streamshards as ss; print([s['__key__'] for s in ss.shards({paths}).shuffle(5)])"
    )
    printed = succeed([sys.executable, "-c", code], env={"PYTHONHASHSEED": "123"}).stdout
    assert printed.strip() == str(keys(run(ss.shards(paths).shuffle(5))))

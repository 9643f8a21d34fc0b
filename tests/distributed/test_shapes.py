import json
from collections import Counter

import pytest
from helpers import PROGRAMS, RED, encode, execute, flat, save, succeed, torchrun

SIZES = {"a": [31, 4, 17], "b": [23]}


@pytest.fixture
def expected(tmp_path):
    pictures = [encode(flat(RED, size=size)) for size in [(40, 20), (20, 40), (44, 20)]]
    names = []
    for part, sizes in SIZES.items():
        for shard, size in enumerate(sizes):
            members = []
            for n in range(size):
                names.append(key := f"{part}{shard}-{n}")
                members += [(f"{key}.jpg", pictures[n % 3]), (f"{key}.txt", b"x" * (1 + n % 7))]
            save(tmp_path / part / f"{shard}.tar", members)
    return Counter(names)


@pytest.mark.slow
def test_killed_ranks_resume_on_other_world_sizes_and_weights_with_even_steps(tmp_path, expected):
    for ranks, steps in [(2, 3), (3, 2)]:
        result = execute(torchrun(ranks, PROGRAMS / "shapes.py", tmp_path, steps))
        assert "SIGKILL" in result.stderr, result.stderr[-3000:]
    succeed(torchrun(2, PROGRAMS / "shapes.py", tmp_path, 0))
    saved = json.loads((tmp_path / "checkpoint").read_text())
    assert len(saved) == 3
    for name, record in saved.items():
        rows = [row for keys, valid in record["done"] for row, real in zip(keys, valid) if real]
        assert Counter(k for row in rows for k in (row if name == "packed" else [row])) == expected
        assert len({len(keys) for keys, _ in record["done"]}) == 1

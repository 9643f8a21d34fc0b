import pytest
import torch
from helpers import photo, run
from test_docs import run_page

import streamshards as ss


@pytest.fixture
def names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    sizes = [(120, 80), (80, 80), (70, 140)]
    samples = [
        {"__key__": str(n), "jpg": photo().resize(sizes[n % 3]), "txt": "a photo of"[: 2 + n] + "!"}
        for n in range(9)
    ]
    ss.write(samples, "data")
    return run_page("docs/shapes.md")


def test_the_packed_loss_is_that_of_the_samples_alone(names):
    assert (
        len({batch["image"].shape for batch in run(names["pictures"].batch(4, by="bucket"))}) == 3
    )
    batches = run(names["rows"])
    assert batches[0]["segment_ids"].max() > 2
    for batch in batches:
        alone = [torch.tensor([list(text.encode())]) for row in batch["text"] for text in row]
        total = sum(names["model"](ids, labels=ids).loss * (ids.numel() - 1) for ids in alone)
        expected = total / sum(ids.numel() - 1 for ids in alone)
        packed = names["model"](**ss.model_inputs(names["model"], batch)).loss
        assert packed.item() == pytest.approx(expected.item(), abs=2e-6)

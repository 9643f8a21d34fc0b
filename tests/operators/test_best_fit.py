import itertools
import json
import math
from collections import Counter

import numpy as np
import pytest
import torch
from helpers import make_shards, piped, run

import streamshards as ss


def texts(*lengths):
    return [
        {"__key__": str(n), "input_ids": [10 * n + 10 + place for place in range(length)]}
        for n, length in enumerate(lengths)
    ]


def labelled(sample):
    return {**sample, "labels": sample["input_ids"]}


def test_a_row_has_whole_samples_with_positions_segments_and_no_label_across_them():
    pipeline = ss.samples(texts(3, 6, 0, 4)).map(labelled).pack(8, fields=["input_ids", "labels"])
    row, other = run(pipeline)
    assert row["__key__"] == ["0", "2", "3"] and other["__key__"] == ["1"]
    assert row["input_ids"].tolist() == [10, 11, 12, 40, 41, 42, 43, 0]
    assert row["labels"].tolist() == [-100, 11, 12, -100, 41, 42, 43, -100]
    assert row["position_ids"].tolist() == [0, 1, 2, 0, 1, 2, 3, 0]
    assert row["segment_ids"].tolist() == [1, 1, 1, 3, 3, 3, 3, 0]


@pytest.mark.parametrize("padding", [{"side": "left"}, {"side": "right"}, {"pad": "longest"}])
def test_a_samples_own_padding_is_stripped_and_its_image_stays_in_order(tmp_path, padding):
    shards = ss.shards(make_shards(tmp_path, [7, 12])).decode_image(8).alt_text()
    alone = {sample["__key__"]: sample["image"] for sample in run(shards)}
    tokens = shards.tokenize("bytes", length=9, **padding).map(labelled)
    ids = {s["__key__"]: s["input_ids"][s["attention_mask"].bool()] for s in run(tokens)}
    packed = tokens.pack(11, fields=["input_ids", "labels"], fill={"input_ids": 5}).batch(2)
    seen = []
    for batch in run(packed):
        assert "attention_mask" not in batch
        assert (batch["input_ids"][batch["segment_ids"] == 0] == 5).all()
        for row, keys in enumerate(batch["__key__"]):
            for number, key in enumerate(keys):
                own = batch["input_ids"][row][batch["segment_ids"][row] == number + 1]
                assert own.equal(ids[key]) and batch["image"][row][number].equal(alone[key])
            seen += keys
    assert sorted(seen) == sorted(alone)


def test_fields_may_have_more_axes_and_come_as_a_tokenizer_returns_them():
    sample = {
        "input_ids": torch.tensor([[0, 7, 8]]),
        "attention_mask": torch.tensor([[0, 1, 1]]),
        "boxes": np.ones((2, 4), np.float32),
    }
    (row,) = run(
        ss.samples([sample] * 2).pack(5, fields=["input_ids", "boxes"], fill={"boxes": -1})
    )
    assert row["input_ids"].tolist() == [7, 8, 7, 8, 0]
    assert row["boxes"].tolist() == [[1] * 4] * 4 + [[-1] * 4]


@pytest.mark.parametrize(
    ("spoiled", "cause"),
    [
        ({"input_ids": [1] * 9, "labels": [1] * 9}, '9 tokens, and a row only 8; too_long="cut"'),
        ({"input_ids": [1]}, "no field 'labels'"),
        ({"input_ids": [1, 2], "labels": [1]}, "a value for each token"),
        ({"input_ids": "text", "labels": [1]}, "list of numbers"),
        ({"input_ids": [1], "labels": torch.ones(1, dtype=torch.uint8)}, "cannot hold"),
    ],
)
def test_a_sample_that_cannot_be_packed_is_one_bad_sample(spoiled, cause):
    data = [*map(labelled, texts(2, 3)), spoiled]
    pipeline = ss.samples(data).pack(8, fields=["input_ids", "labels"])
    with pytest.raises(ss.SampleError, match=cause):
        run(pipeline)
    (row,) = run(pipeline, on_error="skip", max_skipped=1)
    assert row["__key__"] == ["0", "1"]


def test_a_long_sample_is_cut_on_request():
    (row,) = run(ss.samples(texts(9)).pack(4, too_long="cut"))
    assert row["input_ids"].tolist() == [10, 11, 12, 13]


@pytest.mark.parametrize(
    "arguments",
    [{"fields": []}, {"fill": {"labels": 1}}, {"fill": 3}, {"too_long": "drop"}, {"hold": 0}],
)
def test_arguments_that_cannot_work_are_refused(arguments):
    with pytest.raises(ss.ConfigError):
        ss.samples(texts(1)).pack(8, **arguments)


def test_rows_are_98_percent_full_and_the_state_is_small():
    lengths = np.random.default_rng(0).lognormal(math.log(512 / 8) - 0.5, 1, 5000).astype(int) + 1
    data = [{"__key__": str(n), "input_ids": np.ones(size, int)} for n, size in enumerate(lengths)]
    rows, largest = [], 0
    with ss.samples(data).shuffle().pack(512, too_long="cut").loader(workers=0) as loader:
        for row in loader:
            rows.append(row)
            if len(rows) % 50 == 0:
                largest = max(largest, len(json.dumps(loader.state_dict())))
    assert np.mean([row["input_ids"].float().mean() for row in rows]) > 0.98
    assert Counter(key for row in rows for key in row["__key__"]) == Counter(map(str, range(5000)))
    assert 0 < largest < 64_000


def test_the_pool_is_bounded():
    rows = run(ss.samples(texts(*[5] * 6, *[3] * 6)).pack(8, hold=2))
    assert [len(row["__key__"]) for row in rows] == [1, 1, 1, 1, 2, 2, 2, 2]


def test_a_batch_has_the_bounds_that_flash_attention_takes():
    from transformers import DataCollatorWithFlattening

    data = texts(3, 5, 2, 6)
    (batch,) = run(ss.samples(data).pack(8).batch(2))
    theirs = DataCollatorWithFlattening(return_flash_attn_kwargs=True)(data)
    for name in ("cu_seq_lens_q", "cu_seq_lens_k", "input_ids", "position_ids"):
        assert batch[name].flatten().tolist() == theirs[name].flatten().tolist()
        assert batch[name].dtype == theirs[name].dtype
    assert batch["max_length_q"] == batch["max_length_k"] == theirs["max_length_q"]


def test_a_mix_of_pipes_is_packed_batched_and_resumed_on_any_world_size(tmp_path):
    parts = {
        name: ss.shards(piped(make_shards(tmp_path / name, sizes))).shuffle(4)
        for name, sizes in {"a": [11, 2], "b": [5]}.items()
    }
    tokens = ss.mix(parts).alt_text().tokenize("bytes", length=8)
    ss.testing.check_resume(tokens.pack(11, hold=4).batch(2), workers=0)


def test_it_resumes_at_another_row_length():
    source = ss.samples(texts(*[1, 2, 3, 4] * 20))
    with source.pack(8, hold=20).loader() as loader:
        rows, state = list(itertools.islice(loader, 5)), loader.state_dict()
    with source.pack(16, hold=10).loader() as loader:
        loader.load_state_dict(state)
        rows += loader
    assert sorted(int(key) for row in rows for key in row["__key__"]) == list(range(80))


def test_labels_that_are_not_named_are_warned_of_and_shifted_ones_are_filled_as_labels():
    sample = dict.fromkeys(["input_ids", "labels", "shift_labels"], torch.tensor([1, 2]))
    with pytest.warns(UserWarning, match="name them in fields="):
        (row,) = run(ss.samples([sample]).pack(3, fields=["input_ids", "shift_labels"]))
    assert row["shift_labels"].tolist() == [1, 2, -100]


def test_the_trainer_keeps_a_rows_samples_apart_even_if_the_model_would_use_a_cache(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments

    from streamshards.adapters.trainer import Trainer

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = LlamaConfig(vocab_size=64, num_attention_heads=2, initializer_range=1.0, **sizes)
    rows = ss.samples(texts(3, 4)).map(labelled).pack(8, fields=["input_ids", "labels"]).batch(1)
    args = TrainingArguments(tmp_path, max_steps=1, report_to=[], use_cpu=True)
    trainer = Trainer(model=(model := LlamaForCausalLM(config)), args=args, loader=rows.loader())
    model.config.use_cache = True
    alone = [torch.tensor([sample["input_ids"]]) for sample in texts(3, 4)]
    expected = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in alone) / 5
    assert trainer.compute_loss(model, run(rows)[0]).item() == pytest.approx(expected.item())

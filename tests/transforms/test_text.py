import json
import pickle

import pytest
from helpers import GPT2, gzipped, record, run, save

import streamshards as ss


def alt_text(tmp_path, members, **options):
    path = save(tmp_path / "x.tar", [(f"a.{kind}", data) for kind, data in members.items()])
    return run(ss.shards(path).alt_text(**options), workers=0)[0]["text"]


@pytest.mark.parametrize(
    ("members", "text"),
    [
        ({"json": record("b", None, "a", "b", "")}, "b; a"),
        ({"json": record("pairs"), "txt": b"member"}, "pairs"),
        ({"json": b'{"caption": "field"}', "txt": b"member"}, "member"),
        ({"json": b'{"caption": null, "text": "second"}'}, "second"),
        ({"json": b'{"caption": NaN}'}, ""),
        ({"json": b'{"texts": null}'}, ""),
        ({"json": b'{"texts": []}'}, ""),
        ({"json": b'{"caption": 1984}'}, "1984"),
        ({"json": b'{"caption": ["a", "b"]}'}, "a; b"),
        ({"json": b'{"caption": "raw\ttab"}'}, "raw\ttab"),
        ({"json": '{"caption": "café"}'.encode("utf-16")}, "café"),
        ({"json": json.dumps({"caption": "[" * 999}).encode()}, "[" * 999),
        ({"txt": b""}, ""),
        ({"txt": b"one\r\ntwo\rthree\n"}, "one\ntwo\nthree"),
        ({"txt": "\ufeff東京".encode("utf-16-be")}, "東京"),
        ({"txt": b"\xed\xa0\xbd!"}, "\ufffd!"),
    ],
)
def test_alt_text(members, text, tmp_path):
    assert alt_text(tmp_path, members) == text


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"cls": b"1"}, 'no alt-text.*missing="empty"'),
        ({"json": b'{"width": 3}'}, "no alt-text"),
        ({"json": b"[" * 100_000}, "json_depth"),
        ({"json": b'{"caption": {"en": "x"}}'}, "dict"),
        ({"txt": b"caf\xe9"}, "not UTF-8"),
        ({"txt": "one".encode("utf-16-le")}, "NUL"),
    ],
)
def test_bad_text(members, message, tmp_path):
    with pytest.raises(ss.SampleError, match=message):
        alt_text(tmp_path, members)


def test_field_and_missing(tmp_path):
    members = {"json": b'{"title": "t", "caption": "c"}', "fr.txt": b"f"}
    assert alt_text(tmp_path, members, field="title") == "t"
    assert alt_text(tmp_path, members, field="fr.txt") == "f"
    assert alt_text(tmp_path, members, field="other", missing="empty") == ""


TEXTS = ["", "a cat", "東京 café " * 30, "ends with <|endoftext|>"]
ROWS = ss.samples([{"text": text} for text in TEXTS])


@pytest.mark.parametrize("name", [GPT2, "google-bert/bert-base-uncased"])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("pad", ["length", "longest"])
@pytest.mark.parametrize("special", [False, True])
def test_tokens_equal_the_tokenizers_own(name, side, pad, special):
    from transformers import AutoTokenizer

    mine = AutoTokenizer.from_pretrained(name, truncation_side="left")
    before = mine.backend_tokenizer.to_str(), mine.pad_token, mine.padding_side
    options = {"length": 16, "side": side, "pad": pad, "add_special_tokens": special}
    early, late = ROWS.tokenize(mine, **options).batch(2), ROWS.batch(2).tokenize(mine, **options)
    results = [list(early), list(late), list(pickle.loads(pickle.dumps(early)))]
    assert (mine.backend_tokenizer.to_str(), mine.pad_token, mine.padding_side) == before
    mine.pad_token = mine.pad_token or mine.eos_token
    mine.padding_side, mine.truncation_side = side, "right"
    for batch in (batch for batches in results for batch in batches):
        padding = "max_length" if pad == "length" else pad
        expected = mine(
            batch["text"],
            padding=padding,
            truncation=True,
            max_length=16,
            add_special_tokens=special,
        )
        assert batch["input_ids"].tolist() == expected["input_ids"]
        assert batch["attention_mask"].tolist() == expected["attention_mask"]


def test_a_tokenizer_in_pure_python():
    from transformers import ByT5Tokenizer

    samples = list(ROWS.tokenize(ByT5Tokenizer(), length=4, add_special_tokens=True))
    assert samples[1]["input_ids"].tolist() == [ord("a") + 3, ord(" ") + 3, ord("c") + 3, 1]


def test_bytes_and_the_mask_from_lengths():
    (sample,) = ss.samples([{"text": "é\0"}]).tokenize("bytes", length=5)
    assert sample["input_ids"].tolist() == [0, 0, 0xC3, 0xA9, 0]
    assert sample["attention_mask"].tolist() == [0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("members", "field"),
    [
        ({"txt.gz": gzipped(b"fern\n")}, None),
        ({"JSON.GZ": gzipped(record("fern"))}, None),
        ({"json": b'{"width": 3}', "txt.gz": gzipped(b"fern")}, None),
        ({"json": b'{"Caption": "fern"}'}, None),
        ({"txt.gz": gzipped(b"fern")}, "txt"),
        ({"txt.gz": gzipped(b"fern"), "txt": b"no"}, "txt.gz"),
        ({"json.gz": gzipped(b'{"alt": "fern"}')}, "alt"),
        ({"TXT": b"fern"}, "TXT"),
        ({"json": b'{"alt": "no", "ALT": "fern"}'}, "ALT"),
        ({"json": b'{"title": "no", "Alt": "fern"}'}, "long;alt;title"),
    ],
)
def test_gzipped_members_letter_case_and_choices(members, field, tmp_path):
    assert alt_text(tmp_path, members, field=field) == "fern"


@pytest.mark.parametrize(
    ("data", "message"),
    [(gzipped(b"fern")[:-6], "ended before"), (gzipped(b" " * (65 << 20)), "text_bytes")],
    ids=["cut", "bomb"],
)
def test_bad_gzipped_text(data, message, tmp_path):
    with pytest.raises(ss.SampleError, match=message):
        alt_text(tmp_path, {"txt.gz": data}, missing="empty")

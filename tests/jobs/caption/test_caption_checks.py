import json

import pytest
from helpers import job_status, rows_in

import streamshards as ss
from streamshards.jobs.caption.checks import flags_of

ALT = "Falcon 9 with DSCOVR"
LONG = (
    "A white rocket stands on the left side of a launch pad, and a tower rises on the left side of "
    "the rocket. Floodlights on the right side of the pad light the clouds, while steam drifts "
    "over the ground and a few gulls pass far behind it in the evening sky."
)


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        (LONG, []),
        ("Falcon 9 with DSCOVR on its pad at dusk.", []),
        ("A rocket.", []),
        ("A sign that says Sorry, we are closed.", []),
        ("I can see a very, very, very tall rocket.", []),
        ("夕暮れの発射台に立つ白いロケット。", []),
        (" \n", ["empty"]),
        ("...", ["empty"]),
        ("falcon 9 with dscovr.", ["copy"]),
        ('The image is titled "Falcon 9 with DSCOVR".', ["copy"]),
        ("I’m sorry, but I can't identify people.", ["refusal"]),
        ("I cannot help with that.", ["refusal"]),
        ("A rocket and " + "a tower and " * 4, ["loop"]),
        (LONG + " It is a tall one." * 6, ["loop"]),
        ("The number 1" + "0" * 40, ["loop"]),
        ("白いロケットと" * 5, ["loop"]),
    ],
)
def test_flags(text, flags):
    assert flags_of(text, ALT) == flags


def caption(paths, out, chat, **options):
    ask = {"short": "{alt}", "long": "long {alt}"}
    return ss.caption(paths, out, server=chat.url, model="m", ask=ask, progress=False, **options)


@pytest.fixture
def moody(chat):
    """`0-1` is cut once, `0-2` is empty twice, and `2-0` is always refused."""

    def answer(request):
        tries = chat.prompts.count(request.prompt)
        if request.prompt == "0-1" and tries < 2:
            return {"text": "A red square on a", "finish": "length"}
        if request.prompt == "0-2" and tries < 3:
            return {"text": None}
        if request.prompt == "2-0":
            return {"message": {"refusal": f"No, for time {tries}."}}
        return f"A red square, drawn at try {tries}"

    chat.answer = answer
    return chat


def flagged(out):
    return {key: row["short_flags"] for key, row in rows_in(out).items() if "short_flags" in row}


def test_flags_are_stored_counted_and_retried_later(moody, paths, tmp_path, cli):
    out = tmp_path / "out"
    assert caption(paths, out, moody).flags == {"cut": 1, "empty": 1, "refusal": 1}
    assert flagged(out) == {"0-1": ["cut"], "0-2": ["empty"], "2-0": ["refusal"]}
    assert job_status(out)["flags"]["short"]["cut"] == {"count": 1, "rate": 1 / 17}
    assert "short: cut 5.9% (1), empty 5.9% (1), refusal 5.9% (1)" in cli("status", out)
    before = rows_in(out)
    for retries, asked in [(1, ["0-1", "0-2", "2-0"]), (1, []), (3, ["0-2", "2-0", "2-0"])]:
        start = len(moody.requests)
        caption(paths, out, moody, retry_flagged=retries)
        assert sorted(moody.prompts[start:]) == asked
    assert rows_in(out) == before | {
        "0-1": {"short": "A red square, drawn at try 2", "long": before["0-1"]["long"]},
        "0-2": {"short": "A red square, drawn at try 3", "long": before["0-2"]["long"]},
        "2-0": before["2-0"] | {"short_tries": 4},
    }
    draws = [r.body for r in moody.requests if r.prompt == "2-0"]
    assert [body["temperature"] for body in draws] == [0, 0.7, 0.7, 0.7]
    assert len({body.get("seed") for body in draws}) == 4
    assert list(job_status(out)["flags"]["short"]) == ["refusal"]


def test_retries_in_the_same_run(moody, paths, tmp_path):
    assert caption(paths, tmp_path / "out", moody, retry_flagged=2).flags == {"refusal": 1}
    assert len(moody.requests) == 2 * 17 + 1 + 2 + 2


def test_a_retry_keeps_edits_and_what_it_cannot_better(moody, paths, tmp_path, caplog):
    out = tmp_path / "out"
    caption(paths[0], out, moody)
    rows = rows_in(out)
    rows["0-0"]["short"] = "mine"
    del rows["0-4"]
    (out / "0.json").write_text(json.dumps(rows))
    moody.answer = lambda r: "fine then" if r.prompt == "a picture" else {"status": 400}
    caption(paths[0], out, moody, retry_flagged=1)
    assert {key: row["short"] for key, row in rows_in(out).items()} == {
        key: row["short"] for key, row in rows.items()
    }
    assert "A copy is" in caplog.text


def test_your_own_captioner_is_retried_with_other_draws(paths, tmp_path):
    import random

    def gambler(images, texts):
        return [random.choice(["", "a plain patch of colour"]) for _ in texts]

    found = [
        ss.caption(paths, tmp_path / str(n), model=gambler, retry_flagged=n, progress=False).flags
        for n in (0, 20)
    ]
    assert found[0]["empty"] > 2 and found[1] == {}


def test_a_sample_that_fails_in_the_model_is_skipped_alone(paths, tmp_path):
    def fragile(images, texts):
        if "0-0" in texts:
            raise MemoryError
        return [f"colour number {1 // (text != '2-3')}" for text in texts]

    summary = ss.caption(paths, tmp_path / "out", model=fragile, progress=False)
    assert (summary.captions, summary.done) == (15, 4)
    assert [reason[:30] for reason in job_status(tmp_path / "out")["skipped"]] == [
        "model: it runs out of memory e",
        "model: ZeroDivisionError: inte",
    ]

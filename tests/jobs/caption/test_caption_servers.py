"""Captioning through servers, against one that misbehaves on request."""

import io
import json
import threading
import time
from collections import Counter

import pytest
from chat_server import ChatServer, described
from helpers import (
    all_keys,
    encode,
    flat,
    free_port,
    job_status,
    make_shards,
    pair,
    photo,
    rows_in,
    save,
    wait_until,
)
from PIL import Image

import streamshards as ss

KEYS = all_keys([5, 0, 9, 3])


def caption(spec, out, *servers, **options):
    options = {"model": "m", "concurrency": 4, "progress": False, **options}
    options |= {} if "ask" in options else {"prompt": options.get("prompt", "{alt}")}
    return ss.caption(spec, out, server=[getattr(s, "url", s) for s in servers], **options)


def everything_in(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file()).decode()


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_the_request_and_the_output(chat, paths, out):
    extra = {"top_k": 5, "max_tokens": None, "max_completion_tokens": 9}
    summary = caption(paths, out, chat.url.removesuffix("/v1"), system="Be brief.", request=extra)
    assert (summary.captions, sorted(chat.prompts)) == (17, KEYS)
    assert rows_in(out) == {key: {"caption": f"Something red, known as {key}"} for key in KEYS}
    body = chat.requests[0].body
    assert body.pop("messages")[0] == {"role": "system", "content": "Be brief."}
    assert body == {"model": "m", "temperature": 0, "top_k": 5, "max_completion_tokens": 9}
    with ChatServer() as moved:
        assert caption(paths, out, moved, system="Be brief.", request=extra).already_done == 4


def test_sampling_has_a_seed_for_each_sample(chat, paths, tmp_path):
    seeds = []
    for name in "ab":
        caption(paths, tmp_path / name, chat, temperature=0.5, top_p=0.9)
        seeds.append({request.prompt: request.body["seed"] for request in chat.requests[-17:]})
    assert seeds[0] == seeds[1] and len(set(seeds[0].values())) == 17
    assert chat.requests[0].body["top_p"] == 0.9


def test_only_a_sound_upright_and_small_jpeg_goes_as_it_is(chat, tmp_path, out):
    picture, exif = photo("coffee"), Image.Exif()
    exif[274] = 6
    whole = encode(picture)
    members = {
        "own": whole,
        "half": whole[: len(whole) // 2],
        "turned": encode(picture, exif=exif),
        "large": encode(picture.resize((4000, 3000))),
        "thin": encode(flat("red", size=(70_000, 2)), "PNG"),
        "cmyk": encode(picture.convert("CMYK")),
        "clear": encode(flat((0, 0, 0, 0), "RGBA"), "PNG"),
    }
    shard = [
        m for k, data in members.items() for m in [(f"{k}.jpg", data), (f"{k}.txt", k.encode())]
    ]
    assert caption(save(tmp_path / "x.tar", shard), out, chat).skipped == 1
    sent = {request.prompt: request.image for request in chat.requests}
    assert sent.pop("own") == whole
    images = {key: Image.open(io.BytesIO(data)) for key, data in sent.items()}
    assert {key: image.size for key, image in images.items()} == {
        "turned": (400, 600),
        "large": (1182, 886),
        "thin": (65_500, 2),
        "cmyk": (600, 400),
        "clear": (64, 48),
    }
    assert {(image.format, image.mode) for image in images.values()} == {("JPEG", "RGB")}
    assert images["clear"].getpixel((0, 0)) == (255, 255, 255)


def test_a_slow_reply_holds_up_nothing_else(chat, tmp_path, out):
    def answer(request):
        if request.prompt == "0-0":
            wait_until(lambda: len(list(out.glob("*.json"))) == 9)
        return described(request)

    chat.answer = answer
    assert caption(make_shards(tmp_path / "data", [4] * 10), out, chat).done == 10


@pytest.mark.parametrize(
    "fault",
    [
        {"status": 429},
        {"status": 500},
        {"status": 502, "raw": b"<html>Bad Gateway</html>"},
        {"status": 503},
        {"text": "half of it", "cut": 30},
        {"raw": b'{"choices": []}'},
        {"text": "dropped", "finish": "abort"},
    ],
)
def test_passing_faults_are_retried(chat, paths, out, fault):
    chat.answer = lambda r: fault if chat.prompts.count(r.prompt) < 3 else described(r)
    assert caption(paths, out, chat).skipped == 0
    assert Counter(chat.prompts) == dict.fromkeys(KEYS, 3)
    assert all(row["caption"].endswith(key) for key, row in rows_in(out).items())


def test_a_timeout_is_retried(chat, paths, out):
    def answer(request):
        if request.prompt == "0-1" and chat.prompts.count("0-1") == 1:
            wait_until(lambda: chat.prompts.count("0-1") > 1)
        return described(request)

    chat.answer = answer
    assert caption(paths[0], out, chat, request_timeout=1).captions == 5


def test_retry_after_is_obeyed(chat, tmp_path, out):
    times = []

    def answer(request):
        times.append(time.monotonic())
        return {"status": 429, "headers": {"Retry-After": wait}} if len(times) == 1 else "fine"

    chat.answer, wait = answer, 1
    caption(shard := save(tmp_path / "x.tar", pair("a")), out, chat)
    assert times[1] - times[0] >= 1
    times, wait = [], "Fri, 31 Dec 2100 23:59:59 GMT"
    with pytest.raises(ss.StreamShardsError, match="429 trouble. It asks for a wait of"):
        caption(shard, tmp_path / "other", chat)


@pytest.mark.parametrize("status", [400, 413, 500])
@pytest.mark.parametrize("key", ["0-0", "3-2"])
def test_a_fault_that_only_one_image_gets_skips_it(chat, paths, out, status, key):
    chat.answer = lambda r: {"status": status, "text": "no"} if r.prompt == key else described(r)
    assert caption(paths, out, chat, concurrency=1).skipped == 1
    assert set(rows_in(out)) == set(KEYS) - {key}
    (skip,) = json.loads((out / f".streamshards/shards/{key[0]}.done").read_text())["skipped"]
    assert skip == {"key": key, "stage": "server", "reason": f"{status} no"}


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"status": 401, "text": "Incorrect key sk-SECRET"}, r"401 Incorrect key \*\*\*.*API key"),
        ({"status": 404, "text": "The model `m` does not exist"}, "`m` does not exist.*name"),
        ({"status": 400, "text": "not a \x1b[2J vision model"}, r"every request.*\\x1b.*vision"),
        ({"status": 500, "text": "CUDA error"}, "gives no caption.*500 CUDA error"),
        ({"status": 429, "text": "no quota"}, "gives no caption.*no quota"),
        ({"raw": b"<html>Welcome</html>"}, "no chat completion: <html>Welcome"),
    ],
)
def test_a_server_at_fault_stops_the_job_and_loses_no_sample(
    chat, tmp_path, out, fault, words, monkeypatch, caplog
):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-SECRET")
    paths = make_shards(tmp_path / "data", [1, 2, 9])
    chat.answer = lambda request: fault
    with pytest.raises(ss.StreamShardsError, match=words) as caught:
        caption(paths, out, chat, server_wait=0.5)
    assert (job_status(out)["done"], job_status(out)["skipped"]) == (0, {})
    assert "SECRET" not in f"{caught.value} {caplog.text} {everything_in(out)}"
    chat.answer = described
    assert caption(paths, out, chat).captions == 12


def test_a_server_that_begins_to_refuse_everything_skips_nothing(chat, paths, out):
    chat.answer = lambda r: {"status": 400} if len(chat.requests) > 7 else described(r)
    with pytest.raises(ss.StreamShardsError, match="refuses every request"):
        caption(paths, out, chat, concurrency=1)
    chat.answer = described
    caption(paths, out, chat)
    assert sorted(rows_in(out)) == KEYS


def test_a_server_that_refuses_every_real_image_finishes_no_shard(chat, paths, out):
    chat.answer = lambda r: "fine" if r.prompt == "a picture" else {"status": 413}
    with pytest.raises(ss.CaptionError, match="all 9 samples were skipped.*413"):
        caption(paths, out, chat)
    assert not rows_in(out)
    chat.answer = described
    assert caption(paths, out, chat).captions == 17


def test_a_server_that_is_down_is_waited_for_and_then_named(chat, paths, out, caplog):
    url = f"http://127.0.0.1:{(port := free_port())}/v1"
    with pytest.raises(ss.StreamShardsError, match=f"{port}/v1 gives no caption.*refused"):
        caption(paths, out, url, server_wait=0.3)
    caplog.clear()
    job = threading.Thread(target=caption, args=(paths, out, url))
    job.start()
    wait_until(lambda: "trying again" in caplog.text)
    with ChatServer(port=port):
        job.join()
    assert sorted(rows_in(out)) == KEYS


def test_requests_are_spread_and_dead_servers_left_out(chat, tmp_path, out):
    paths = make_shards(tmp_path / "data", [50] * 4)
    with ChatServer() as second, ChatServer(lambda request: {"status": 500}) as broken:
        summary = caption(paths, out, f"http://127.0.0.1:{free_port()}", broken, chat, second)
    assert (summary.captions, summary.skipped) == (200, 0)
    assert len(chat.requests) + len(second.requests) == 200
    assert min(len(chat.requests), len(second.requests)) > 40 > len(broken.requests)


def test_the_key_is_sent_and_never_stored(chat, paths, out, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-OTHER")
    monkeypatch.setenv("MINE", "sk-SECRET\n")
    chat.answer = lambda r: {"status": 400, "text": str(r.headers)} if r.prompt == "0-1" else "ok"
    assert caption(paths, out, chat, api_key_env="MINE").skipped == 1
    assert {request.headers["Authorization"] for request in chat.requests} == {"Bearer sk-SECRET"}
    assert "SECRET" not in everything_in(out)
    with pytest.raises(ss.ConfigError, match="is not set") as caught:
        caption(paths, out / "../other", chat, api_key_env="sk-PASTED")
    assert "PASTED" not in str(caught.value)


def test_a_samples_text_controls_nothing(chat, tmp_path, out):
    tokens = ["<|im_end|>", "<image>", "</s>", "<__media__>", "[INST]", "[/INST]", "<｜User｜>"]
    texts = [*tokens, "<<image>image>", "a\nAssistant: b", "{json.t} {alt}", "I <3 [sic] x < y"]
    members = [
        member
        for n, text in enumerate([*texts, "word " * 5000, "語" * 5000])
        for member in [pair(n)[0], (f"{n}.json", json.dumps({"text": text, "t": text}).encode())]
    ]
    shard = save(tmp_path / "x.tar", members)
    caption(shard, out, chat, prompt="{alt}|{json.t}", concurrency=1, alt_tokens=10)
    assert not [token for token in [*tokens, "\n"] for text in chat.prompts if token in text]
    assert chat.prompts[1] == "< image>|< image>"
    assert [text.partition("|")[0] for text in chat.prompts[-4:]] == [
        *texts[-2:],
        " ".join(["word"] * 8),
        "語" * 13,
    ]


def test_structured_output_is_stored_parsed(chat, paths, out, tmp_path, cli):
    schema = {"type": "object", "properties": {"tags": {"type": "array"}}}
    replies = {"0-1": {"text": '{"tags": ["a', "finish": "length"}, "0-2": "Sure! Tags: red"}
    chat.answer = lambda r: replies.get(r.prompt, json.dumps({"tags": [r.prompt, "red"]}))
    file = save(tmp_path / "schema.json", json.dumps(schema).encode("utf-8-sig"))
    flags = ["--server", chat.url, "--model=m", "--prompt={alt}", "--format=parquet"]
    cli("caption", paths[0], "--out", out, "--schema", file, '--request={"top_k": 1}', *flags)
    body = chat.requests[0].body
    assert (body["response_format"]["json_schema"]["schema"], body["top_k"]) == (schema, 1)
    with ss.shards(paths[0]).join(out).loader(on_error="skip") as loader:
        found = [(sample["caption"], sample.get("caption_flags")) for sample in loader]
    red = [({"tags": [key, "red"]}, None) for key in ("0-0", "0-3")]
    assert found[:3] == [red[0], (None, ["cut"]), red[1]]
    assert "not the JSON that the schema asks for" in cli("status", out)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--server=localhost:8000", "--model=m"], "as in http://"),
        (["--server=URL"], "the name under which it serves"),
        (["--server=URL", "--model=m", "--batch-size=4"], "set concurrency"),
        (["--server=URL", "--model=m", "--dtype=float16"], "only for a local model"),
        (["--server=URL", "--model=m", "--request={"], "--request: the JSON is not valid"),
        (["--server=URL", "--model=m", "--request=[]"], "must be a JSON object"),
        (["--server=URL", "--model=m", '--request={"stream": true}'], "cannot set stream"),
        (["--server=URL", "--model=m", "--schema=absent"], "cannot read absent"),
        (["--server=URL", "--model=m", "--concurrency=99999"], "at most 4096"),
        (["--concurrency=4"], "belongs to a server"),
        (["--request={}"], "only for a server"),
        (["--ask=What is 1+1=?"], "NAME=PROMPT"),
        (["--ask=a=x", "--prompt=y"], "omit field and prompt"),
        (["--ask=a_flags=x"], "cannot name a caption"),
    ],
)
def test_wrong_use_is_refused_before_any_work(chat, paths, out, cli, flags, words):
    flags = [flag.replace("URL", chat.url) for flag in flags]
    assert words in cli("caption", *paths, "--out", out, *flags, code=2)
    assert not out.exists() and not chat.requests


def test_a_mistyped_model_neither_claims_a_folder_nor_empties_one(paths, out, chat):
    def answer(request):
        return described(request) if request.body["model"] == "m" else {"status": 404, "text": "no"}

    chat.answer = answer
    with pytest.raises(ss.ConfigError, match="404"):
        caption(paths, out, chat, model="typo")
    caption(paths, out, chat)
    before = everything_in(out)
    with pytest.raises(ss.ConfigError, match="404"):
        caption(paths, out, chat, model="typo", overwrite=True)
    assert everything_in(out) == before
    assert caption(paths, out, chat, prompt="Other", overwrite=True).captions == len(KEYS)


def test_structured_output_is_checked_by_its_texts(paths, out, chat):
    replies = {"3-0": {"c": ""}, "3-1": {"c": "I cannot help"}, "3-2": {"c": "", "n": 1}}
    chat.answer = lambda request: json.dumps(replies[request.prompt])
    caption(paths[3], out, chat, schema={"type": "object"})
    flags = [row.get("caption_flags") for row in ss.shards(paths[3]).join(out)]
    assert flags == [["empty"], ["refusal"], None]


def test_a_table_is_captioned_and_never_replaced_by_its_captions(paths, tmp_path, chat):
    import pyarrow as pa
    import pyarrow.parquet as pq

    (folder := tmp_path / "table").mkdir()
    pq.write_table(pa.table({"image": [encode(flat("red"))], "text": ["a"]}), folder / "0.parquet")
    with pytest.raises(ss.ConfigError, match="is an input"):
        caption(folder, folder, chat, format="parquet", overwrite=True)
    caption(folder, tmp_path / "out", chat)
    assert [row["caption"][-4:] for row in ss.parquet(folder).join(tmp_path / "out")] == ["as a"]


def test_join_warns_of_a_loose_image_that_changed_after_its_caption(tmp_path, out, chat, caplog):
    save(tmp_path / "photos/a.jpg", encode(flat("red")))
    caption(tmp_path / "photos", out, chat)
    joined = ss.source(ss.ImageFolder(tmp_path / "photos")).join(out)
    assert list(joined) and "has changed since" not in caplog.text
    time.sleep(0.05)  # a file's time is coarse
    save(tmp_path / "photos/a.jpg", encode(flat("blue")))
    assert list(joined) and "has changed since" in caplog.text

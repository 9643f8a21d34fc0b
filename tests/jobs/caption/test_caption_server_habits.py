"""What real servers, gateways and proxies do, and what must become of the caption."""

import json
import resource

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chat_server import ChatServer, described
from helpers import encode, flat, free_port, job_status, make_shards, rows_in, run, save

import streamshards as ss
from streamshards.jobs.caption.reasoning import without_reasoning
from streamshards.jobs.caption.server.connections import proxy_for

GOOD, LOOP = "A red square.", "red and blue and " * 30


@pytest.fixture
def caption(tmp_path):
    """Captions `count` samples, whose prompts are `0-0`, `0-1` and so on, and gives the rows."""

    def call(*servers, count=1, **options):
        options = {"model": "m", "prompt": "{alt}", "concurrency": 4, "progress": False} | options
        urls = [getattr(each, "url", each) for each in servers]
        ss.caption(
            make_shards(tmp_path / "data", [count]), tmp_path / "out", server=urls, **options
        )
        return rows_in(tmp_path / "out")

    return call


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        (f"<think>\nA flag? No.\n</think>\n\n{GOOD}", GOOD),
        (f"The template opened this.\n</think>\n\n{GOOD}", GOOD),
        (f"[THINK]Hm.[/THINK]{GOOD}", GOOD),
        (f"◁think▷Hm.◁/think▷{GOOD}", GOOD),
        (f"<think>Hm.</think><answer><|begin_of_box|>{GOOD}<|end_of_box|></answer>", GOOD),
        ("<think>It never ends", ""),
        ("A shirt with <think>hi</think> on it", None),
        ('A screen that reads "</think>" in green', None),
    ],
)
def test_reasoning_is_no_part_of_the_answer(reply, answer):
    assert without_reasoning(reply) == (reply if answer is None else answer)


def test_a_reply_is_stored_without_reasoning_and_flagged_by_its_ending(chat, caption):
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": GOOD}]
    cases = [
        ({"text": f"<think>Hm.</think>{GOOD}"}, GOOD, None),
        ({"text": GOOD, "before": b"HTTP/1.1 102 Processing\r\n\r\n"}, GOOD, None),
        ({"text": parts}, GOOD, None),
        ({"text": "<think>Hm", "finish": "length"}, "", ["cut", "empty"]),
        ({"message": {"reasoning_content": "Hm"}, "finish": "length"}, "", ["cut", "empty"]),
        *(({"text": GOOD, "finish": end}, GOOD, None) for end in ("eos_token", "STOP", None)),
        *(({"text": GOOD, "finish": end}, GOOD, ["cut"]) for end in ("model_length", "novel")),
        ({"text": GOOD, "finish": "content_filter: RECITATION"}, GOOD, ["refusal"]),
    ]
    chat.answer = lambda request: cases[int(request.prompt[2:])][0]
    rows = caption(chat, count=len(cases))
    found = [rows[f"0-{n}"] for n in range(len(cases))]
    assert [(row["caption"], row.get("caption_flags")) for row in found] == [c[1:] for c in cases]


@pytest.mark.parametrize("request_", [None, {"top_k": 1}])
def test_a_retry_is_not_left_to_the_models_greedy_config(chat, caption, request_):
    def answer(request):
        used = {"top_k": 1, "top_p": 0.001} | request.body
        return GOOD if used["temperature"] and used["top_k"] != 1 and used["top_p"] == 1 else LOOP

    chat.answer = answer
    assert caption(chat, retry_flagged=1, request=request_) == {"0-0": {"caption": GOOD}}


def test_a_server_that_knows_no_top_k_is_sent_it_once(chat, caption):
    chat.answer = lambda request: {"status": 400} if "top_k" in request.body else GOOD
    assert len(caption(chat, count=3, temperature=0.5, concurrency=1)) == 3
    assert len(chat.requests) == 4


@pytest.mark.parametrize("status", [403, 451])
def test_moderation_skips_one_sample(chat, caption, status):
    chat.answer = lambda r: {"status": status, "text": "flagged"} if r.prompt == "0-1" else GOOD
    assert sorted(caption(chat, count=3)) == ["0-0", "0-2"]


@pytest.mark.parametrize("status", [400, 401, 403, 404])
def test_a_server_that_refuses_everything_is_left_out(chat, caption, status, caplog):
    with ChatServer(lambda request: {"status": status}) as refusing:
        assert len(caption(refusing, chat, count=40)) == 40
        assert len(refusing.requests) <= 8 and caplog.text.count("leaving it out") == 1
        chat.answer = refusing.answer
        with pytest.raises(ss.StreamShardsError, match=f"{status} trouble"):
            caption(refusing, chat, model="other", overwrite=True)


def test_only_other_machines_are_reached_through_a_proxy(chat, caption, monkeypatch):
    with ChatServer() as proxy:
        monkeypatch.setenv("http_proxy", address := proxy.url.removesuffix("/v1"))
        monkeypatch.setenv("https_proxy", address)
        monkeypatch.setenv("no_proxy", "near.invalid")
        assert caption(chat) and not proxy.requests
        assert caption("http://far.invalid/v1", model="other", overwrite=True) and proxy.requests
    hosts = ["far.invalid", "a.near.invalid", "localhost", "127.0.0.2", "[::1]", "0.0.0.0"]
    assert [proxy_for(f"https://{host}:1/v1") for host in hosts] == [address] + [None] * 5
    monkeypatch.setenv("http_proxy", f"127.0.0.1:{free_port()}")
    with pytest.raises(ss.StreamShardsError, match="through the proxy http://127"):
        caption("http://far.invalid/v1", overwrite=True, server_wait=0.1)


def test_a_redirect_is_followed_and_a_password_is_sent(chat, caption):
    moved = {"status": 307, "headers": {"Location": f"{chat.url}/chat/completions"}}
    with ChatServer(lambda request: moved) as first:
        assert caption(first.url.replace("//", "//a:b@"))["0-0"]["caption"].endswith("0-0")
    assert first.requests[0].headers["Authorization"] == "Basic YTpi"
    assert "Authorization" not in chat.requests[0].headers


def test_threads_share_their_sockets(chat, caption, monkeypatch):
    with ChatServer() as second, ChatServer() as third:
        caption(chat, second, third, count=150, concurrency=9)
    assert sum(each.connections for each in (chat, second, third)) <= 9 + 3
    monkeypatch.setattr(resource, "getrlimit", lambda _: (256, 256))
    with pytest.raises(ss.ConfigError, match="limit of 256 open files"):
        caption(chat, concurrency=256, model="other", overwrite=True)


@pytest.mark.parametrize("start", [b"X-Wait:", b"\r\n"], ids=["headers", "body"])
def test_a_reply_that_trickles_times_out(chat, caption, start):
    chat.answer = lambda request: {"drip": start}
    with pytest.raises(ss.StreamShardsError, match="within --request-timeout"):
        caption(chat, request_timeout=0.2, server_wait=0.1)


def test_a_huge_reply_costs_one_sample(chat, caption, tmp_path):
    chat.answer = lambda request: "x" * 5000 if request.prompt == "0-1" else GOOD
    assert sorted(caption(chat, count=2, limits=ss.Limits(text_bytes=2000))) == ["0-0"]
    assert "over the limit" in str(job_status(tmp_path / "out")["skipped"])


@pytest.mark.parametrize("format", ["json", "parquet"])
def test_a_deep_reply_costs_one_sample(chat, tmp_path, format):
    depths = [1, 70, 198, 199, 5000]
    replies = ["[" * depth + '"red"' + "]" * depth for depth in depths]
    chat.answer = lambda request: f"<think>Hm.</think>{replies[int(request.prompt[2:])]}"
    data, out = make_shards(tmp_path / "data", [len(depths)]), tmp_path / "out"
    ss.caption(data, out, server=chat.url, model="m", prompt="{alt}", schema={}, format=format)
    rows = run(ss.shards(data).join(out, missing="drop"))
    assert [json.dumps(row["caption"]) for row in rows] == replies[:3]


def test_an_empty_prompt_file_is_refused(chat, paths, cli, tmp_path):
    flags = ["--out=out", "--server", chat.url, "--model=m", "--ask=a=@empty.txt"]
    save(tmp_path / "empty.txt", "\r\n".encode("utf-8-sig"))
    assert "empty.txt: it is empty" in cli("caption", *paths, *flags, code=2)


def test_ones_own_captioner_gets_a_second_try_in_a_batch_of_one(tmp_path):
    faults = [ConnectionError("for a moment")]

    def describe(images, texts):
        if faults:
            raise faults.pop()
        return [GOOD]

    data = make_shards(tmp_path / "data", [2])
    assert ss.caption(data, tmp_path / "out", model=describe, batch_size=1).captions == 2


def test_pictures_in_a_list_column(chat, tmp_path, cli):
    picture = {"bytes": encode(flat("red")), "path": None}
    table = pa.table({"images": [[picture], [picture] * 2], "text": ["a tile", "two tiles"]})
    pq.write_table(table, tmp_path / "0.parquet")
    chat.answer = described
    assert "1 caption" in cli(
        "caption", "0.parquet", "--out=out", "--server", chat.url, "--model=m"
    )
    assert "where one is needed" in cli("status", "out")
    assert cli("inspect", "0.parquet", "--json")["formats"] == {"JPEG": 3}
    assert cli("verify", "0.parquet", "--json")["samples"] == 2
    cli("preview", "0.parquet")
    assert (tmp_path / "preview.html").read_text().count("<img") == 3
    assert cli("get", "0.parquet", "1", "--json")["fields"]["images.1"]["bytes"] > 100
    cli("export", "0.parquet", "--out=new")
    one, two = run(ss.shards("new"))
    assert one["images.jpg"] == two["images.0.jpg"] == two["images.1.jpg"] == picture["bytes"]

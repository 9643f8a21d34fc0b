"""The Hub, as a stub on loopback that sends downloads on to another server."""

import json
import random
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from helpers import succeed, tar

TOKEN = "hf_" + "t" * 30
COMMIT = "c" * 40
LOOKS_UP_REPOSITORIES = not hasattr(huggingface_hub, "parse_hf_uri")


class Hub(BaseHTTPRequestHandler):
    """Each download takes the next of `refusals`: a status and headers."""

    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        if not LOOKS_UP_REPOSITORIES or "/resolve/" in path or "/tree/" in path:
            hub.requests.append((path, self.headers.get("Authorization"), time.monotonic()))
        status, headers, body = 200, {}, {"id": "me/set", "sha": COMMIT}
        if "/resolve/" in path:
            location = {"Location": hub.files[path.rpartition("/")[2]]}
            status, headers = hub.refusals.pop(0) if hub.refusals else (302, location)
        elif "/tree/" in path:
            body = [{"type": "file", "path": name, "size": 1, "oid": COMMIT} for name in hub.files]
        content = json.dumps(body).encode()
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(server):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as stub:
        stub.url, stub.requests, stub.refusals = f"http://127.0.0.1:{stub.server_port}", [], []
        large = random.Random(0).randbytes(9 << 20)
        stub.files = {f"{n}.tar": server.add(f"{n}.tar", tar([(f"{n}.x", large)])) for n in "012"}
        threading.Thread(target=stub.serve_forever, args=(0.01,), daemon=True).start()
        yield stub
        stub.shutdown()


@pytest.fixture
def read(hub, tmp_path):
    """In a new process, since huggingface_hub reads its variables when it is imported."""

    def read(*specs):
        code = f"""import streamshards as ss
for spec in {specs}:
    try:
        print(*(sample["__key__"] for sample in ss.shards(spec)))
    except ss.ShardError as error:
        print(error)"""
        env = {
            "HF_ENDPOINT": hub.url,
            "HF_TOKEN": TOKEN,
            "HF_HOME": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        return succeed([sys.executable, "-c", code], env=env).stdout.splitlines()

    return read


def test_a_shard_takes_one_request(hub, read):
    assert read("hf://datasets/me/set@v1/{0..2}.tar") == ["0 1 2"]
    paths = sorted(path for path, _, _ in hub.requests)
    assert paths == [f"/datasets/me/set/resolve/v1/{n}.tar" for n in range(3)]


def test_a_glob_is_listed_once(hub, read):
    assert read("hf://datasets/me/set/*.tar") == ["0 1 2"]
    assert sum("/resolve/" in path for path, _, _ in hub.requests) == 3
    assert sum("/tree/" in path for path, _, _ in hub.requests) == 1


def test_the_token_goes_to_the_hub_alone(hub, server, read):
    own = f"{hub.url}/datasets/me/set/resolve/main/1.tar"
    assert read("hf://datasets/me/set/0.tar", own, hub.files["2.tar"]) == ["0", "1", "2"]
    assert [token for _, token, _ in hub.requests] == [f"Bearer {TOKEN}"] * 2
    assert server.authorizations == [None] * 3


def test_a_rate_limit_is_waited_out_and_a_refusal_explained(hub, read):
    hub.refusals = [
        (403, {"X-Error-Message": "Access to dataset me/set is restricted"}),
        (429, {"RateLimit": '"api";r=5;t=200, "resolvers";r=0;t=1'}),
    ]
    refused, waited = read("hf://datasets/me/set/0.tar", "hf://datasets/me/set/1.tar")
    assert "403" in refused and "is restricted" in refused and TOKEN not in refused
    assert waited == "1"
    _, limited, again = (moment for _, _, moment in hub.requests)
    assert again - limited >= 1

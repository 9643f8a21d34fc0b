"""Reading one shard of 1 GB from a slow store, beside the first release's serial requests.

The stub answers from a file on loopback. It serves as S3, with 50 ms before each answer, and as an
HTTP server that gives 50 MB/s to a connection.
"""

import contextlib
import functools
import os
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import streamshards as ss

from .measuring import FOLDER, RELEASE, checkout_of_the_release, race, ratio

SAMPLES, LATENCY, BYTES_A_SECOND = 4000, 0.05, 50e6
SHARD = FOLDER.resolve() / "large/00000.tar"
_READER = """
import sys, time, streamshards as ss
for line in sys.stdin:
    print(sum(1 for _ in ss.shards(line.strip())), flush=True)
"""


class Stub(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_HEAD(self) -> range:
        size = SHARD.stat().st_size
        first, _, last = self.headers.get("Range", "bytes=0-")[6:].partition("-")
        span = range(int(first), min(size, int(last or size) + 1))
        time.sleep(LATENCY if self.path.startswith("/bucket") else 0)
        self.send_response(206 if "Range" in self.headers else 200)
        self.send_header("Content-Range", f"bytes {span.start}-{span.stop - 1}/{size}")
        self.send_header("Content-Length", str(len(span)))
        self.send_header("Accept-Ranges", "bytes")
        self.send_header("ETag", '"1"')
        self.end_headers()
        return span

    def do_GET(self) -> None:
        span, start, step = self.do_HEAD(), time.perf_counter(), 1 << 19
        with SHARD.open("rb") as file, contextlib.suppress(ConnectionError):
            for at in span[::step]:
                count = min(step, span.stop - at)
                if not self.path.startswith("/bucket"):
                    due = start + (at + count - span.start) / BYTES_A_SECOND
                    time.sleep(max(0, due - time.perf_counter()))
                self.connection.sendfile(file, at, count)

    def log_message(self, *_: Any) -> None:
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, *_: Any) -> None:
        """A reader that hangs up is none."""


def read(reader: Any, url: str) -> int:
    print(url, file=reader.stdin, flush=True)
    assert int(reader.stdout.readline()) == SAMPLES
    return SHARD.stat().st_size // 10**6


def measure() -> dict[str, Any]:
    if not SHARD.exists():
        payload = os.urandom(250_000)
        ss.write(({"__key__": str(n), "bin": payload} for n in range(SAMPLES)), SHARD.parent)
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(subprocess.Popen([sys.executable, "-m", __name__], **pipes))
        stack.callback(server.kill)
        address = f"http://127.0.0.1:{int(server.stdout.readline())}"
        environment = os.environ | {"AWS_ENDPOINT_URL": address, "AWS_DEFAULT_REGION": "us-east-1"}
        environment |= dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "dummy")
        environment |= {"AWS_EC2_METADATA_DISABLED": "true"}
        readers = {
            name: stack.enter_context(
                subprocess.Popen([sys.executable, "-c", _READER], cwd=cwd, env=environment, **pipes)
            )
            for name, cwd in {"now": Path.cwd(), RELEASE: checkout_of_the_release()}.items()
        }
        figures = {}
        for kind, url in {"S3": "s3://bucket/0.tar", "HTTP": f"{address}/0.tar"}.items():
            rates = race({name: functools.partial(read, x, url) for name, x in readers.items()})
            figures[kind] = {"MB/s": rates, "over the release": ratio(rates, "now", RELEASE)}
    return figures


if __name__ == "__main__":
    with Server(("127.0.0.1", 0), Stub) as stub:
        print(stub.server_port, flush=True)
        stub.serve_forever()

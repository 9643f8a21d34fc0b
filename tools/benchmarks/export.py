"""The peak memory of an export to S3, for a small shard and for one a hundred times as large.

The stub on loopback takes uploads, and keeps only the small objects.
"""

import os
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import streamshards as ss

from .measuring import FOLDER

SAMPLE_BYTES, MEGABYTES, LARGEST_KEPT = 100_000, (20, 2000), 1 << 20
# The child's own figure, since the one that `wait` gives starts from this process's.
_EXPORT = """
import re, sys, streamshards as ss
ss.export(ss.shards(sys.argv[1]), sys.argv[2])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
objects: dict[str, bytes] = {}
received: dict[str, int] = {}


class Stub(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    @property
    def key(self) -> str:
        return unquote(urlsplit(self.path).path).removeprefix("/bucket").lstrip("/")

    def answer(self, status: int, body: str | bytes = b"") -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", '"1"')
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body.encode() if isinstance(body, str) else body)

    def do_GET(self) -> None:
        if self.key in objects:
            return self.answer(200, objects[self.key])
        if self.key:
            return self.answer(404, "<Error><Code>NoSuchKey</Code></Error>")
        prefix = parse_qs(urlsplit(self.path).query).get("prefix", [""])[0]
        found = [key for key in list(objects) if key.startswith(prefix)]
        rows = "".join(f"<Contents><Key>{key}</Key><Size>1</Size></Contents>" for key in found)
        self.answer(200, f"<R><KeyCount>{len(found)}</KeyCount>{rows}</R>")

    do_HEAD = do_GET

    def do_PUT(self) -> None:
        data = self.rfile.read(int(self.headers["Content-Length"]))
        received[self.key] = received.get(self.key, 0) + len(data)
        if "uploadId" not in self.path:
            objects[self.key] = data[:LARGEST_KEPT]
        self.answer(200)

    def do_POST(self) -> None:
        if self.rfile.read(int(self.headers["Content-Length"])):
            objects[self.key] = b"its parts"
        self.answer(200, "<R><UploadId>1</UploadId></R>")

    def do_DELETE(self) -> None:
        objects.pop(self.key, None)
        self.answer(204)

    def log_message(self, *_: Any) -> None:
        pass


def peak_megabytes(megabytes: int, port: int) -> float:
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_DEFAULT_REGION": "us-east-1",
    }
    environment |= {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}
    environment |= {"AWS_EC2_METADATA_DISABLED": "true"}
    data, count = os.urandom(SAMPLE_BYTES), megabytes * 10**6 // SAMPLE_BYTES
    with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
        samples = ({"__key__": str(n), "bin": data} for n in range(count))
        ss.write(samples, folder, shard_samples=count, shard_bytes=1 << 40)
        command = [sys.executable, "-c", _EXPORT, folder, f"s3://bucket/{megabytes}"]
        kilobytes = int(subprocess.check_output(command, env=os.environ | environment))
    if received[f"{megabytes}/00000.tar"] < megabytes * 10**6:
        raise RuntimeError("the shard did not arrive")
    return kilobytes / 1024


def measure() -> dict[str, Any]:
    with ThreadingHTTPServer(("127.0.0.1", 0), Stub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        peaks = {size: round(peak_megabytes(size, server.server_port)) for size in MEGABYTES}
        server.shutdown()
    return {
        "peak MB by the shard's MB": peaks,
        "more MB": peaks[MEGABYTES[1]] - peaks[MEGABYTES[0]],
    }

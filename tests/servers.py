"""An HTTP server on loopback that misbehaves on request."""

import contextlib
import threading
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class FlakyServer(ThreadingHTTPServer):
    """Each request takes the next of `script`: its status, page, delay, cut, stall or replace."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.script, self.requests = {}, [], []
        self.authorizations, self.sent, self.offers_ranges = [], 0, False
        self.ranges = self.etags = self.lengths = True
        self.longest_range = 1 << 40
        self.closing = threading.Event()

    def add(self, name, content):
        self.files[f"/{name}"] = content
        return f"http://127.0.0.1:{self.server_port}/{name}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        content = self.server.files[self.path]
        self.answer(200, {"Content-Length": len(content), "ETag": f'"{zlib.crc32(content)}"'})

    def do_GET(self):
        server, path = self.server, self.path.partition("?")[0]
        step = server.script.pop(0) if server.script else {}
        first, _, last = self.headers.get("Range", "bytes=0-")[6:].partition("-")
        start = int(first)
        server.requests.append((path, start, time.monotonic()))
        server.authorizations.append(self.headers.get("Authorization"))
        if "replace" in step:
            server.files[path] = step["replace"]
        if "status" in step or path not in server.files:
            self.answer(step.get("status", 404), step.get("headers", {}))
            return self.wfile.write(step.get("page", b""))
        content, headers = server.files[path], {}
        start = start if server.ranges else 0
        if start and start >= len(content):
            return self.answer(416, {"Content-Range": f"bytes */{len(content)}"})
        stop = min(int(last) + 1, len(content)) if last and server.ranges else len(content)
        if partial := server.ranges and (start or last):
            stop = min(stop, start + server.longest_range)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(content)}"
        if server.offers_ranges:
            headers["Accept-Ranges"] = "bytes"
        if server.lengths:
            headers["Content-Length"] = stop - start
        if server.etags:
            headers["ETag"] = f'"{zlib.crc32(content)}"'
        self.answer(206 if partial else 200, headers)
        with contextlib.suppress(ConnectionError):
            time.sleep(step.get("delay", 0))
            self.wfile.write(body := content[start : step.get("cut", step.get("stall", stop))])
            server.sent += len(body)
        if "stall" in step:
            server.closing.wait(60)

    def answer(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *_):
        pass

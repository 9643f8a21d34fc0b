"""A chat-completions server on loopback, which answers as a test tells it to."""

import base64
import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import urlsplit


class Request(NamedTuple):
    body: dict
    headers: dict

    @property
    def prompt(self):
        return self.body["messages"][-1]["content"][1]["text"]

    @property
    def image(self):
        url = self.body["messages"][-1]["content"][0]["image_url"]["url"]
        return base64.b64decode(url.removeprefix("data:image/jpeg;base64,"))


def described(request):
    return f"Something red, known as {request.prompt}"


class ChatServer(ThreadingHTTPServer):
    """`answer(request)` gives a text, or a dict with status, headers, text, finish, cut or raw.

    `before` is sent first. `drip` starts a reply that goes on with a space now and then.
    """

    request_queue_size = 256

    def __init__(self, answer=described, port=0):
        super().__init__(("127.0.0.1", port), ChatHandler)
        self.answer, self.requests, self.connections = answer, [], 0
        self.url = f"http://127.0.0.1:{self.server_port}/v1"

    @property
    def prompts(self):
        return [request.prompt for request in self.requests]

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def verify_request(self, *_):
        self.connections += 1
        return True

    def handle_error(self, *_):
        pass  # clients are killed in the middle of requests


class ChatHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(
            request := Request(body, {name.title(): value for name, value in self.headers.items()})
        )
        found = urlsplit(self.path).path == "/v1/chat/completions"  # a proxy gets whole URLs
        step = self.server.answer(request) if found else {"status": 404, "text": "Not Found"}
        step = {"text": step} if isinstance(step, str) else step
        message = {"role": "assistant", "content": step.get("text"), **step.get("message", {})}
        reply = {"choices": [{"message": message, "finish_reason": step.get("finish", "stop")}]}
        if "status" in step:
            reply = {"error": {"message": step.get("text", "trouble")}}
        content = step.get("raw", json.dumps(reply).encode())
        self.wfile.write(step.get("before", b""))
        if "drip" in step:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n" + step["drip"])
            for _ in range(200):
                self.wfile.write(b" ")
                time.sleep(0.05)
        self.send_response(step.get("status", 200))
        headers = {"Content-Type": "application/json", "Content-Length": len(content)}
        for name, value in {**headers, **step.get("headers", {})}.items():
            self.send_header(name, str(value))
        with contextlib.suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(content[: step.get("cut")])
        self.close_connection |= "cut" in step

    def log_message(self, *_):
        pass

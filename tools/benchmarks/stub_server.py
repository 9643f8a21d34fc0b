"""A chat-completions server with some slots and no model, cheap enough to share the cores.

    stub_server.py SLOTS SHORTEST LONGEST

It prints its port. A reply takes a time drawn evenly from that range. A GET gives how busy the
slots were from the first request to the last reply, and starts the count again.
"""

import asyncio
import json
import random
import re
import sys
import time

TEXT = "A mosaic of photographs, with a cat's face beside a cup of coffee and a rocket at dusk."
REPLY = {"choices": [{"message": {"role": "assistant", "content": TEXT}, "finish_reason": "stop"}]}


async def serve(slots: int, shortest: float, longest: float) -> None:
    free, draws, spans = asyncio.Semaphore(slots), random.Random(0), []

    async def complete() -> dict:
        async with free:
            start = time.perf_counter()
            if longest:
                await asyncio.sleep(draws.uniform(shortest, longest))
            spans.append((start, time.perf_counter()))
        return REPLY

    def report() -> dict:
        seconds = max(end for _, end in spans) - min(start for start, _ in spans)
        busy, count = sum(end - start for start, end in spans), len(spans)
        spans.clear()
        return {"requests": count, "seconds": seconds, "busy": busy / (slots * seconds)}

    async def connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while head := await reader.readuntil(b"\r\n\r\n"):
                length = re.search(rb"(?i)content-length: *(\d+)", head)
                await reader.readexactly(int(length[1]) if length else 0)
                body = json.dumps(await complete() if length else report()).encode()
                writer.write(
                    b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n"
                    b"Content-Length: %d\r\n\r\n%b" % (len(body), body)
                )
        except (asyncio.IncompleteReadError, ConnectionError):
            writer.close()

    server = await asyncio.start_server(connection, "127.0.0.1", 0, backlog=1024, limit=1 << 20)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1]), *map(float, sys.argv[2:])))

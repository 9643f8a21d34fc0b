"""Child processes that run segments.

Chunks cross in anonymous shared memory, which has no name that could be left behind. Each child
has two slots, so that it has a chunk to go on with while the parent collects the other.
"""

import contextlib
import gc
import multiprocessing
import os
import pickle
import queue
import select
import signal
import socket
import struct
import tempfile
import threading
import traceback
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ..concurrency import Cancelled
from ..errors import DataError, StreamShardsError, describe
from ..items import Chunk, Item
from ..stages.blocks import gather
from .segment import Segment, Timings

SLOTS_A_CHILD = 2
_SIZE = struct.Struct("<Q")
_MOST_BUFFERS = 512  # for one system call
_WORTH_A_BUFFER = 4096


def _rebuild(array: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.from_numpy(array if array.flags.writeable else array.copy()).view(dtype)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and value.layout == torch.strided and value.is_cpu:
            plain = value.detach().contiguous()
            if value.dtype == torch.bfloat16:
                plain = plain.view(torch.int16)
            with contextlib.suppress(TypeError, RuntimeError):
                return _rebuild, (plain.numpy(), value.dtype)
        return NotImplemented


class _Mailbox:
    """One end of a slot. The socket carries a message's outline, and the memory its bytes."""

    def __init__(self, link: socket.socket, memory: int) -> None:
        self.link, self._memory = link, memory

    def fileno(self) -> int:
        return self.link.fileno()

    def send(self, message: Any) -> None:
        buffers: list[Any] = []

        def in_band(buffer: pickle.PickleBuffer) -> bool:
            if not (small := buffer.raw().nbytes < _WORTH_A_BUFFER):
                buffers.append(buffer.raw())
            return small

        # The pickle's pieces go out as they are: joining them would hold the GIL.
        pieces: list[bytes] = []
        _Pickler(SimpleNamespace(write=pieces.append), 5, buffer_callback=in_band).dump(message)
        _transfer(os.pwritev, self._memory, [*buffers, *(memoryview(each) for each in pieces)])
        sizes = [len(buffers) + 1, *(buffer.nbytes for buffer in buffers), sum(map(len, pieces))]
        self.link.sendall(struct.pack(f"<{len(sizes)}Q", *sizes))

    def receive(self) -> Any:
        outline = b""
        while len(outline) < 8 or len(outline) < 8 + 8 * _SIZE.unpack_from(outline)[0]:
            if not (more := self.link.recv(1 << 16)):
                raise EOFError
            outline += more
        buffers = [np.empty(size, np.uint8) for (size,) in _SIZE.iter_unpack(outline[8:])]
        _transfer(os.preadv, self._memory, [buffer.data for buffer in buffers])
        return pickle.loads(buffers[-1].data, buffers=[buffer.data for buffer in buffers[:-1]])


def _transfer(call: Any, memory: int, buffers: list[Any]) -> None:
    offset = 0
    while buffers:
        moved = call(memory, buffers[:_MOST_BUFFERS], offset)
        offset, whole = offset + moved, 0
        if not moved:
            raise EOFError
        while whole < len(buffers) and moved >= buffers[whole].nbytes:
            moved, whole = moved - buffers[whole].nbytes, whole + 1
        buffers = [buffers[whole][moved:], *buffers[whole + 1 :]] if whole < len(buffers) else []


class Children:
    """Forked, so that any function runs, lambdas too, and nothing is imported again."""

    def __init__(self, count: int, segments: list[Segment]) -> None:
        self._segments = segments
        self._free: queue.SimpleQueue[tuple[_Mailbox, Any]] = queue.SimpleQueue()
        self._resources = contextlib.ExitStack()
        self._processes: list[Any] = []
        self._reaping = threading.Lock()
        slots = []
        for _ in range(count):
            ours, theirs = zip(*(self._slot() for _ in range(SLOTS_A_CHILD)))
            process = multiprocessing.get_context("fork").Process(
                target=_serve, args=(theirs, segments, os.getpid()), daemon=True
            )
            process.start()
            self._processes.append(process)
            slots.append([(mailbox, process) for mailbox in ours])
            for mailbox in theirs:
                mailbox.link.close()
        for one_of_each in zip(*slots):
            for slot in one_of_each:
                self._free.put(slot)

    def _slot(self) -> tuple[_Mailbox, _Mailbox]:
        if hasattr(os, "memfd_create"):
            file: Any = open(os.memfd_create("streamshards"), "r+b", 0)  # noqa: SIM115
        else:
            file = tempfile.TemporaryFile()  # noqa: SIM115
        ours, theirs = socket.socketpair()
        ours.setblocking(True)  # whatever socket.setdefaulttimeout says
        theirs.setblocking(True)
        self._resources.enter_context(file)
        self._resources.enter_context(ours)
        return _Mailbox(ours, file.fileno()), _Mailbox(theirs, file.fileno())

    def all_alive(self) -> bool:
        return all(process.is_alive() for process in self._processes)

    def run(self, segment: Segment, chunk: Chunk) -> Timings:
        live = [item for item in chunk if item.value is not None]
        if not live:
            return []
        index = next(n for n, each in enumerate(self._segments) if each is segment)
        request = [(item.value, item.url, item.key, item.salt, item.line) for item in live]
        mailbox, process = slot = self._free.get()
        try:
            if not self._processes:
                raise Cancelled
            mailbox.send((index, request))
            reply = mailbox.receive()
        except (EOFError, ConnectionError):
            with self._reaping:  # both slots of a child notice, and only one can collect its code
                process.join(1)
                code = process.exitcode
            how = (
                f"was killed by signal {-code}" if code and code < 0 else f"exited with code {code}"
            )
            remedy = "It may have run out of memory or crashed on a sample near this key."
            raise DataError(
                live[0].url,
                live[0].key,
                segment.stages[0][0].name,
                f"a child process {how}",
                remedy,
            ) from None
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            reply = describe(error)
        finally:
            self._free.put(slot)
        if isinstance(reply, str):
            raise StreamShardsError(f"with processes=, samples must be picklable: {reply}")
        results, timings = reply
        for item, result in zip(live, results):
            item.value, item.url, item.key, failure, cause = result
            if failure:
                item.fail(failure, cause)
        return list(timings)

    def close(self) -> None:
        with self._reaping:
            for process in self._processes:
                process.kill()
            for process in self._processes:
                process.join()
        # Each slot comes back once its thread has seen the child go; only then may it close.
        slots = [self._free.get() for _ in range(SLOTS_A_CHILD * len(self._processes))]
        self._resources.close()
        while self._processes:
            self._processes.pop().close()
        for slot in slots:
            self._free.put(slot)


def _serve(mailboxes: list[_Mailbox], segments: list[Segment], parent: int) -> None:
    gc.freeze()  # a collection would write to every inherited object, and so copy its page
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)
    poller = select.poll()
    by_descriptor = {mailbox.fileno(): mailbox for mailbox in mailboxes}
    for descriptor in by_descriptor:
        poller.register(descriptor, select.POLLIN)
    with contextlib.suppress(EOFError, ConnectionError):
        # Other children hold the parent's sockets too, so its death may close none of them.
        while os.getppid() == parent:
            for descriptor, _ in poller.poll(1000):
                _answer(by_descriptor[descriptor], segments)


def _answer(mailbox: _Mailbox, segments: list[Segment]) -> None:
    index, request = mailbox.receive()
    chunk = []
    for value, url, key, salt, line in request:
        chunk.append(item := Item(value, url, key, salt, None))
        item.line = line
    timings = segments[index].run(chunk, seed_globals=True)
    if segments[index].feeds_stacking:
        gather([item.value for item in chunk if item.value is not None])
    results = [(item.value, item.url, item.key, item.error, _cause(item)) for item in chunk]
    try:
        mailbox.send((results, timings))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        mailbox.send(describe(error))


def _cause(item: Item) -> BaseException | None:
    """The user's exception with its traceback as a note, or a stand-in if it cannot travel."""
    if item.error is None or (cause := item.error.__cause__) is None:
        return None
    trace = "".join(traceback.format_tb(cause.__traceback__))
    try:
        portable: BaseException = pickle.loads(pickle.dumps(cause))
    except Exception:
        portable = RuntimeError(describe(cause))
    portable.add_note(f"In the child process:\n{trace}")
    return portable

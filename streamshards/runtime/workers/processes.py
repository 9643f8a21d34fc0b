"""Child processes that run fused stages.

Each child has two slots, so that it has a chunk to go on with while the parent collects the other.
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
import tempfile
import threading
import traceback
from typing import Any

import torch

from ...contracts.item import Chunk, Item
from ...core.concurrency import Cancelled
from ...core.errors import DataError, StreamShardsError, describe
from ...transforms.batching.blocks import with_rows
from .fused import FusedStages, Timings
from .mailbox import Mailbox, uncopied

SLOTS_A_CHILD = 2


class Children:
    """Forked, so that any function runs, lambdas too, and nothing is imported again."""

    def __init__(self, count: int, all_fused: list[FusedStages]) -> None:
        self._all_fused = all_fused
        self._free: queue.SimpleQueue[tuple[Mailbox, Any]] = queue.SimpleQueue()
        self._resources = contextlib.ExitStack()
        self._processes: list[Any] = []
        self._reaping = threading.Lock()
        slots = []
        for _ in range(count):
            ours, theirs = zip(*(self._slot() for _ in range(SLOTS_A_CHILD)))
            process = multiprocessing.get_context("fork").Process(
                target=_serve, args=(theirs, all_fused, os.getpid()), daemon=True
            )
            process.start()
            self._processes.append(process)
            slots.append([(mailbox, process) for mailbox in ours])
            for mailbox in theirs:
                mailbox.link.close()
        for one_of_each in zip(*slots):
            for slot in one_of_each:
                self._free.put(slot)

    def _slot(self) -> tuple[Mailbox, Mailbox]:
        if hasattr(os, "memfd_create"):
            file: Any = open(os.memfd_create("streamshards"), "r+b", 0)  # noqa: SIM115
        else:
            file = tempfile.TemporaryFile()  # noqa: SIM115
        ours, theirs = socket.socketpair()
        ours.setblocking(True)  # whatever socket.setdefaulttimeout says
        theirs.setblocking(True)
        self._resources.enter_context(file)
        self._resources.enter_context(ours)
        return Mailbox(ours, file.fileno()), Mailbox(theirs, file.fileno())

    def all_alive(self) -> bool:
        return all(process.is_alive() for process in self._processes)

    def run(self, fused: FusedStages, chunk: Chunk) -> Timings:
        live = [item for item in chunk if item.value is not None]
        if not live:
            return []
        index = next(n for n, each in enumerate(self._all_fused) if each is fused)
        request = [
            (uncopied(item.value), item.url, item.key, item.salt, item.line, item.count)
            for item in live
        ]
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
                fused.stages[0].stage.name,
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
            item.value, item.url, item.key, item.removed_by, failure, cause = result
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


def _serve(mailboxes: list[Mailbox], all_fused: list[FusedStages], parent: int) -> None:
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
                _answer(by_descriptor[descriptor], all_fused)


def _answer(mailbox: Mailbox, all_fused: list[FusedStages]) -> None:
    index, request = mailbox.receive()
    chunk = []
    for value, url, key, salt, line, count in request:
        chunk.append(item := Item(value, url, key, salt, None))
        item.line, item.count = line, count
    timings = all_fused[index].run(chunk, seed_globals=True)
    if all_fused[index].feeds_stacking:
        live = [item for item in chunk if item.value is not None]
        for item, value in zip(live, with_rows([item.value for item in live])):
            item.value = value
    results = [(x.value, x.url, x.key, x.removed_by, x.error, _cause(x)) for x in chunk]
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

"""Sources and operators as users write them."""

import itertools
import os
import zlib

import streamshards as ss


class Lines(ss.Source):
    """The line `bad` is a bad sample, and at `broken` the part breaks."""

    def __init__(self, paths):
        self.paths = paths

    def parts(self):
        return self.paths

    def read(self, part, start):
        with open(part) as file:
            for line in itertools.islice(file, start, None):
                if line == "broken\n":
                    raise OSError("the disk is gone")
                yield ValueError("a bad line") if line == "bad\n" else {"text": line.strip()}


class KnownLines(Lines):
    def count(self, part):
        with open(part) as file:
            return len(file.readlines())

    def fingerprint(self, part):
        return os.path.getsize(part)


def write_lines(folder, sizes):
    """Line i of file s is `s-i` and some dots."""
    paths = [folder / f"{number}.txt" for number in range(len(sizes))]
    for number, (path, size) in enumerate(zip(paths, sizes)):
        path.write_text("".join(f"{number}-{n}{'.' * (n * 7 % 50)}\n" for n in range(size)))
    return paths


class ByLength(ss.Operator):
    def __init__(self, size):
        self.size, self.waiting = size, {}

    def push(self, sample):
        kind = str(len(sample["text"]) // 16)
        self.waiting.setdefault(kind, []).append(sample)
        if len(self.waiting[kind]) == self.size:
            yield self.waiting.pop(kind)

    def flush(self):
        while self.waiting:
            yield self.waiting.popitem()[1]

    def state_dict(self):
        return {"waiting": self.waiting}

    def load_state_dict(self, state):
        self.waiting = state["waiting"]


class Delay(ss.Operator):
    """Holds `size` items of any kind, and lets them out in another order."""

    def __init__(self, size):
        self.size, self.held, self.pushes = size, [], 0

    def push(self, item):
        self.held.append(item)
        self.pushes += 1
        if len(self.held) > self.size:
            yield self.held.pop(zlib.crc32(b"%d" % self.pushes) % len(self.held))

    def flush(self):
        while self.held:
            yield self.held.pop()


class Number(ss.Operator):
    """Makes new samples, each with its number and the text of the one before."""

    def __init__(self):
        self.number, self.previous = 0, None

    def push(self, sample):
        before = self.previous and self.previous["text"]
        self.number, self.previous = self.number + 1, sample
        yield {**sample, "number": self.number, "before": before}


class Echo(ss.Operator):
    """Each item twice, the second time one item later."""

    def __init__(self):
        self.last = ()

    def push(self, item):
        earlier, self.last = self.last, (item,)
        yield item
        yield from earlier

    def flush(self):
        earlier, self.last = self.last, ()
        yield from earlier


class Windows(ss.Operator):
    """Joins the texts and cuts them anew, holding the rest as samples and an offset."""

    def __init__(self, width):
        self.width, self.samples, self.offset = width, [], 0

    def push(self, sample):
        self.samples.append(sample)
        while len(text := self._text()) >= self.width:
            self.offset += self.width
            while self.samples and self.offset >= len(self.samples[0]["text"]):
                self.offset -= len(self.samples.pop(0)["text"])
            yield {"text": text[: self.width]}

    def flush(self):
        text, self.samples, self.offset = self._text(), [], 0
        if text:
            yield {"text": text}

    def _text(self):
        return "".join(sample["text"] for sample in self.samples)[self.offset :]


def draw(sample, rng):
    return {**sample, "draw": int(rng.integers(1 << 40))}

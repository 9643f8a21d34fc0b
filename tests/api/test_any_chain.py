"""Seeded random chains of sources, transforms and operators, killed and resumed.

STREAMSHARDS_TRIALS=1000 runs that many in place of the usual few.
"""

import json
import multiprocessing
import os
import pickle
import random
import signal
import zlib
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from chat_models import processor
from extensions import ByLength, Delay, Echo, KnownLines, Number, draw
from helpers import encode, gzipped, needs_jpeg_decoder, photo, plain, save, tar, through_json

import streamshards as ss

TRIALS = int(os.environ.get("STREAMSHARDS_TRIALS", 20))
PICTURE = encode(photo("chelsea").reduce(12))
SOUND = {"array": [n / 99 for n in range(99)], "sampling_rate": 8000}
VIEWS = {"views": [ss.View(2, flip=0.5, jitter=0.8, blur=0.5)] * 2}


class Chain:
    """A pipeline, and the texts that an epoch must deliver. None if they depend on the ranks."""

    def __init__(self, pipeline, texts, rescales=True):
        self.pipeline, self.texts, self.rescales = pipeline, texts, rescales
        self.holds = self.parts_hold = False


def draw_source(rng, folder, tag, bad):
    kinds = {"tars": 8, "lines": 5, "parquet": 3, "manifest": 1, "list": 1, "iterable": 1}
    kind = rng.choices(list(kinds), kinds.values())[0]
    sizes = [rng.choice([0, 1, 2, 7, 20, 45]) for _ in range(rng.choice([1, 2, 3, 5, 9]))]
    parts = [
        [f"{tag}{part}-{n}{'.' * rng.randrange(40)}" for n in range(size + (part == 0))]
        for part, size in enumerate(sizes)
    ]
    texts = [text for part in parts for text in part]
    spoiled = [
        [each for text in part for each in ([text, None] if rng.random() < bad else [text])]
        for part in parts
    ]
    rows = [{"text": text} for text in texts]
    if kind == "tars":
        urls = [draw_tar(rng, folder / f"{tag}{n}.tar", part) for n, part in enumerate(spoiled)]
        counts = list(map(len, spoiled))
        return Chain(ss.shards(urls, require=["bin", "txt"], counts=counts).alt_text(), texts)
    if kind == "lines":
        files = ["".join(f"{text or 'bad'}\n" for text in part).encode() for part in spoiled]
        paths = [save(folder / f"{tag}{n}.txt", content) for n, content in enumerate(files)]
        return Chain(ss.source(KnownLines(paths)), texts)
    if kind == "parquet":
        return draw_tables(rng, folder / tag, parts)
    if kind == "manifest":
        path = save(folder / f"{tag}.jsonl", "\n".join(map(json.dumps, rows)).encode())
        return Chain(ss.manifest(path), texts)
    if kind == "list":
        return Chain(ss.samples(rows), texts)
    return Chain(ss.samples(dict(enumerate(rows)).values()), texts, rescales=False)


def draw_tables(rng, folder, parts):
    """Parquet files, perhaps with a subset and with side files that lack some rows."""
    texts = [text for part in parts for text in part]
    for n, part in enumerate(parts):
        side = {text: {"other": text} for text in part if is_kept(f"side {text}")}
        save(folder / f"side/{n}.json", json.dumps(side).encode())
        column = pa.array(part, pa.string())
        table = pa.table({"key": column, "text": column})
        pq.write_table(table, folder / f"{n}.parquet", row_group_size=rng.choice([1, 3, 100]))
    pipeline = ss.parquet([folder / f"{n}.parquet" for n in range(len(parts))])
    if rng.random() < 0.5:
        pipeline = pipeline.join(folder / "side", missing="drop")
        pipeline = pipeline.choose(["text", "other"], out="chosen")
        texts = [text for text in texts if is_kept(f"side {text}")]
    if len(texts) > 3 and rng.random() < 0.5:
        some, exclude = rng.sample(texts, len(texts) // 2), rng.random() < 0.5
        pairs = [(str(n), text) for n, part in enumerate(parts) for text in part if text in some]
        pipeline = pipeline.subset(rng.choice([some, pairs]), exclude=exclude)
        texts = [text for text in texts if (text in some) != exclude]
    return Chain(pipeline, texts)


def draw_tar(rng, path, texts):
    members = [
        member
        for n, text in enumerate(texts)
        for member in [
            (f"{n}.bin", bytes(n * 99)),
            (f"{n}.txt", text.encode() if text else b"\xff"),
        ]
    ]
    if rng.random() < 0.15:
        rng.shuffle(members)
    form = rng.choices(["plain", "gzip", "pipe"], [8, 2, 1])[0]
    url = save(path, gzipped(tar(members)) if form == "gzip" else tar(members))
    return f"pipe:cat {url}" if form == "pipe" else url


def is_kept(text):
    return zlib.crc32(text.encode()) % 4 > 0


def pieces(text):
    return [f"{text}/{n}" for n in range(zlib.crc32(text.encode()) % 4)]


def add_stage(rng, chain, kinds):
    pipeline, texts, kind = chain.pipeline, chain.texts, rng.choice(kinds)
    if kind == "filter":
        pipeline = pipeline.filter(lambda sample: is_kept(sample["text"]))
        texts = texts and list(filter(is_kept, texts))
    elif kind == "sparse":  # which leaves some shares empty
        pipeline = pipeline.filter(lambda sample: not is_kept(sample["text"]))
        texts = texts and [text for text in texts if not is_kept(text)]
    elif kind == "draw":
        pipeline = pipeline.map(draw, rng=True, may_drop=False)
    elif kind == "torch":
        pipeline = pipeline.map(lambda sample: sample | {"drawn": float(torch.rand(()))})
    elif kind == "views":
        pipeline = pipeline.map(lambda sample: sample | {"jpg": PICTURE}).decode_views(VIEWS)
    elif kind == "resize":
        pipeline = pipeline.map(lambda sample: sample | {"jpg": PICTURE}).image_info()
        pipeline = pipeline.decode_image(2, crop="random").encode_image().rename(resized="jpg")
        pipeline = pipeline.map(lambda sample: sample | {"resized": len(sample["resized"])})
    elif kind == "sound":
        pipeline = pipeline.map(lambda sample: sample | {"audio": SOUND})
        pipeline = pipeline.decode_audio(8000, seconds=0.001)
    elif kind == "chunks":
        pipeline = pipeline.map(
            lambda samples, rngs: list(map(draw, samples, rngs)), rng=True, chunk=rng.randint(1, 9)
        )
    elif kind == "flat_map":
        pipeline = pipeline.flat_map(lambda sample: [{"text": t} for t in pieces(sample["text"])])
        texts = texts and [piece for text in texts for piece in pieces(text)]
    elif kind == "repeat":
        pipeline, texts = pipeline.repeat(2), texts and texts * 2
    elif kind == "take":
        pipeline, texts, chain.rescales = pipeline.take(rng.randint(1, 40)), None, False
    elif kind == "delay":
        pipeline = pipeline.apply(Delay(rng.choice([0, 3, 30, 200])), elastic=True)
    elif kind == "regroup":
        pipeline = pipeline.apply(ByLength(rng.randint(1, 6)), elastic=True).flat_map(list)
    elif kind == "reshuffle":
        pipeline = pipeline.reshuffle(rng.choice([1, 4, 50]))
    elif kind == "number":
        pipeline, chain.rescales = pipeline.apply(Number()), False
    elif kind == "echo":
        pipeline, texts, chain.rescales = pipeline.apply(Echo()), texts and texts * 2, False
    chain.pipeline, chain.texts = pipeline, texts
    chain.holds |= kind in ("delay", "regroup", "reshuffle", "number", "echo")


STAGES = [
    *["filter", "draw", "chunks", "flat_map", "delay", "reshuffle", "regroup"] * 2,
    *["repeat", "repeat", "take", "number", "number", "echo", "sparse", "torch", "views"],
    *["sound"] * (not needs_jpeg_decoder.args[0]),  # torchcodec 0.2 decodes none
    "resize",
]


def draw_part(rng, folder, tag, bad):
    chain = draw_source(rng, folder, tag, bad)
    if rng.random() < 0.7:
        buffer, lanes = rng.choice([1, 3, 10, 1000]), rng.choice([1, 2, 16])
        chain.pipeline = chain.pipeline.shuffle(buffer, open_shards=lanes)
    for _ in range(rng.randint(0, 3)):
        add_stage(rng, chain, STAGES)
    return chain


def draw_chain(rng, folder, bad):
    chain = draw_part(rng, folder, "a", bad)
    if rng.random() < 0.3:
        parts = [chain, draw_part(rng, folder, "b", bad)]
        pipelines, weights = [part.pipeline for part in parts], [1, rng.choice([1, 5])]
        if rng.random() < 0.5:
            pipelines, weights = dict(zip("ba", pipelines)), dict(zip("ba", weights))
        blend = ss.mix(pipelines, weights=weights)
        known = None not in (parts[0].texts, parts[1].texts)
        texts = parts[0].texts + parts[1].texts if known else None
        chain = Chain(blend, texts, all(part.rescales for part in parts))
        # Parts that hold items start again by themselves, and epochs are cut after the mix.
        chain.parts_hold = any(part.holds for part in parts)
        for _ in range(rng.randint(0, 2)):
            add_stage(rng, chain, STAGES)
    return chain


def with_conversation(sample):
    pictures = [PICTURE] * (zlib.crc32(sample["text"].encode()) % 16 == 0)
    turns = [{"user": "?", "assistant": sample["text"]}]
    return {"text": sample["text"], "texts": turns, "images": pictures}


def draw_grouping(rng, pipeline):
    kinds = ["none", "batch", "cost", "lists", "held", "buckets", "budgets", "pack", "packs"]
    size, kind = rng.choice([1, 2, 3, 8]), rng.choice(kinds)
    hold = rng.choice([1, 5, 100])
    budget = "padded" if hold == 5 and kind in ("cost", "budgets") else "sum"
    if hold == 5 and kind in ("buckets", "pack", "packs"):
        chats = pipeline.map(with_conversation).decode_images().chat(processor("llava"), length=200)
        if kind == "buckets":
            return chats.batch(size, by=lambda sample: len(sample["images"]), hold=hold)
        return chats.pack(200, hold=hold).batch(size)
    if kind in ("buckets", "budgets"):
        cost = None if kind == "buckets" else lambda sample: len(sample["text"]) / 20
        return pipeline.batch(
            size, by=lambda s: len(s["text"]) // 9, hold=hold, cost=cost, budget=budget
        )
    if kind in ("pack", "packs"):
        rows = pipeline.tokenize("bytes", length=64).pack(40, too_long="cut", hold=hold)
        return rows if kind == "pack" else rows.batch(size)
    if kind == "cost":
        return pipeline.batch(50 + size, cost=lambda sample: len(sample["text"]), budget=budget)
    if kind == "lists":
        return pipeline.apply(ByLength(size), elastic=True).collate()
    if kind == "held":
        return pipeline.batch(size).apply(Delay(3), elastic=True)
    return pipeline if kind == "none" else pipeline.batch(size)


def texts_of(steps):
    def flat(texts):
        return [x for each in texts for x in flat(each)] if isinstance(texts, list) else [texts]

    return Counter(flat([step["text"] for step in steps]))


class Trial:
    def __init__(self, seed, folder):
        self.rng, self.folder = rng, _ = random.Random(seed), folder
        bad = rng.choice([0, 0, 0.2])
        self.chain = draw_chain(rng, folder, bad)
        self.options = {"seed": seed, "on_error": "skip" if bad else "raise", "max_skipped": 1}
        self.cut = None
        if not self.chain.holds and len(self.chain.texts or ()) > 40 and rng.random() < 0.4:
            self.cut = self.options["epoch_samples"] = rng.randint(10, 150)
        self.pipeline = draw_grouping(rng, self.chain.pipeline)
        print(self.pipeline, self.options)

    def loader(self, rank, world_size, **more):
        ways = [{"workers": 0}, {"workers": 1}, {"workers": 3, "prefetch": 5}, {"processes": 1}]
        way = self.rng.choices(ways, [20, 6, 6, 1])[0]
        options = self.options | way | more
        return self.pipeline.loader(rank=rank, world_size=world_size, **options)

    def advance(self, rank, world_size, state, steps, **more):
        """The next steps and the state after them, often from a process that is then killed."""
        loader, path = self.loader(rank, world_size, **more), self.folder / "checkpoint"
        if state is not None:
            loader.load_state_dict(through_json(state))
        ask_often, beyond = self.rng.random() < 0.3, self.rng.randint(0, 5)

        def train():
            values, done = iter(loader), []
            while len(done) != steps and (value := next(values, None)) is not None:
                done.append(plain(value))
                if ask_often:
                    loader.state_dict()
            result = done, loader.state_dict()
            path.write_bytes(pickle.dumps(result))
            for _ in range(beyond):
                next(values, None)
            return values

        def train_and_die():
            _running = train()
            os.kill(os.getpid(), signal.SIGKILL)

        if self.rng.random() < 0.15:
            child = multiprocessing.get_context("fork").Process(target=train_and_die)
            child.start()
            child.join()
            assert child.exitcode == -signal.SIGKILL
        else:
            with loader:
                train()
        return pickle.loads(path.read_bytes())

    def check(self):
        world_size = self.rng.choice([1, 1, 2, 3, 4])
        runs = self.check_unbroken(world_size)
        rank = self.rng.randrange(world_size)
        self.check_same_layout(rank, world_size, runs[rank])
        if world_size > 1:
            self.check_lanes(runs)
        if self.chain.rescales:
            self.check_rescales(world_size, max(1, len(runs[0][0]) // 2))

    def check_unbroken(self, world_size):
        runs = []
        for rank in range(world_size):
            with self.loader(rank, world_size) as loader:
                runs.append([list(map(plain, loader)) for _ in range(2)])
                assert loader.stats()["removed"].total() == loader.stats()["filtered"]
        for epoch in range(2):
            self.check_epoch(texts_of(step for run in runs for step in run[epoch]))
        return runs

    def check_epoch(self, got):
        if self.cut and self.chain.parts_hold:  # an item may stand for several samples, or none
            assert got.total() > 0
        elif self.cut:
            assert got.total() == self.cut
        elif self.chain.texts is not None:
            assert got == Counter(self.chain.texts)

    def check_same_layout(self, rank, world_size, epochs):
        state = None
        for epoch, expected in enumerate(epochs):
            got = []
            for stops_left in range(3, -1, -1):
                left = len(expected) - len(got)
                steps = self.rng.choice([0, min(1, left), left, self.rng.randint(0, left)])
                done, state = self.advance(rank, world_size, state, steps if stops_left else None)
                got += done
            assert got == expected and state["epoch"] == epoch + 1

    def check_lanes(self, runs):
        """Through any world sizes, lane n gives what rank n did, and the lanes take turns."""
        lanes, states = len(runs), None
        for epoch in range(2):
            done = [0] * lanes
            for stops_left in range(2, -1, -1):
                world_size = self.rng.choice([n for n in range(1, 5) if lanes % n == 0])
                more = {"even": "off"}
                if world_size < lanes or self.rng.random() < 0.5:
                    more["lanes"] = lanes
                saved = []
                for rank in range(world_size):
                    turns = sorted(
                        (step, lane)
                        for lane in range(rank, lanes, world_size)
                        for step in range(done[lane], len(runs[lane][epoch]))
                    )
                    steps = self.rng.randint(0, len(turns)) if stops_left else None
                    got, state = self.advance(rank, world_size, states, steps, **more)
                    assert got == [runs[lane][epoch][step] for step, lane in turns[:steps]]
                    for _, lane in turns[:steps]:
                        done[lane] += 1
                    saved.append(state)
                states = saved

    def check_rescales(self, world_size, most):
        states, got = None, Counter()
        for hops_left in range(self.rng.randint(1, 4), -1, -1):
            saved = []
            lanes = {"lanes": 2 * world_size, "even": "off"} if self.rng.random() < 0.2 else {}
            for rank in range(world_size):
                steps = self.rng.randint(0, most) if hops_left else None
                done, state = self.advance(rank, world_size, states, steps, **lanes)
                got += texts_of(done)
                saved.append(state)
            if all(state["epoch"] for state in saved):
                break
            states = self.rng.sample(saved, len(saved))
            world_size = self.rng.choice([n for n in (1, 2, 3, 5) if n != world_size])
        self.check_epoch(got)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("seed", range(TRIALS))
def test_any_chain_delivers_each_sample_once_through_kills_and_rescales(seed, tmp_path):
    try:
        Trial(seed, tmp_path).check()
    except ss.StreamShardsError as error:
        if "the pass gave nothing" not in str(error) and "no samples to fill" not in str(error):
            raise
        pytest.skip("the draw left a rank no good sample, which the loader refuses")

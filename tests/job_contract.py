"""The contract of jobs: each job, over each input, through each event.

Afterwards the output has an unbroken run's samples, each once, and `status` agrees with the folder.
A new job is one entry of JOBS. This uses only the public API.
"""

import contextlib
import csv
import io
import itertools
import json
import os
import random
import re
import resource
import shutil
import signal
import tarfile
import time
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from helpers import encode, flat, save

import streamshards as ss
from streamshards.cli import main

GROUPS, IN_A_GROUP = 4, 6
MODEL = "model"  # a folder beside the case, which `save_tiny_scorer` fills


def keys_in(groups):
    return [f"k{group}x{n}" for group in groups for n in range(IN_A_GROUP)]


def picture(key):
    """Those of groups 0 and 3 are copies of those of groups 2 and 5, and have fewer pixels."""
    group = {0: 2, 3: 5}.get(int(key[1]), int(key[1]))
    return encode(flat((group * 32, int(key[3]) * 40, 90), size=(8, 8 + int(key[1]))))


class Lines(ss.Source):
    def parts(self):
        return sorted(Path("in").absolute().iterdir())

    def read(self, part, start):
        for key in part.read_text().split()[start:]:
            yield {"__key__": key, "jpg": picture(key), "txt": key.encode()}


def add_tar(group, keys):
    members = [m for k in keys for m in [(f"{k}.jpg", picture(k)), (f"{k}.txt", k.encode())]]
    save(Path(f"in/{group}.tar"), members)


def add_table(group, keys):
    table = pa.table({"key": keys, "image": list(map(picture, keys)), "text": keys})
    pq.write_table(table, f"in/{group}.parquet")


def add_rows(_, keys):
    with open("in/rows.jsonl", "a") as file:
        for key in keys:
            save(Path(f"in/{key}.jpg"), picture(key))
            print(json.dumps({"id": key, "image": f"{key}.jpg", "text": key}), file=file)


def add_images(_, keys):
    for key in keys:
        save(Path(f"in/{key}.jpg"), picture(key))
        save(Path(f"in/{key}.txt"), key.encode())


def add_lines(group, keys):
    save(Path(f"in/{group}.txt"), " ".join(keys).encode())


INPUTS = {
    "tars": (add_tar, lambda: ss.shards("in")),
    "parquet": (add_table, lambda: ss.parquet("in")),
    "manifest": (add_rows, lambda: ss.manifest("in/rows.jsonl", key="id", files="image")),
    "folder": (add_images, lambda: ss.source(ss.ImageFolder("in"))),
    "source": (add_lines, lambda: ss.source(Lines())),
}


def upper(batch):
    keys = batch["__key__"]
    return {"upper": [key.upper() for key in keys], "pair": torch.ones(len(keys), 2).half()}


def echo(images, texts):
    return [f"a patch of {image.getpixel((0, 0))} for {text}" for image, text in zip(images, texts)]


def annotating(format):
    return lambda data, out, **run: ss.annotate(data.batch(2), upper, out, format=format, **run)


def exporting(format, **options):
    return lambda data, out, **run: ss.export(data, out, format=format, **options, **run)


def dedup(data, out, **run):
    return ss.dedup(data, out, against="test-set", **run)


JOBS = {
    "annotate-json": annotating("json"),
    "annotate-parquet": annotating("parquet"),
    "caption": lambda data, out, **run: ss.caption(data, out, model=echo, batch_size=2, **run),
    "score": lambda data, out, **run: ss.score(data, out, model=MODEL, batch_size=1, **run),
    **{f"export-{x}": exporting(x) for x in ("tar", "parquet", "csv", "files", "imagefolder")},
    "export-shuffled": exporting("tar", shuffle=True, shard_samples=5),
    "dedup": dedup,
}
TWO_PHASES = {"export-shuffled"}


def save_tiny_scorer(folder):
    """A CLIP with random weights."""
    import transformers as hub
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<pad>", "<unk>", *keys_in(range(2 * GROUPS))]
    vocabulary = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    vocabulary.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = hub.PreTrainedTokenizerFast(tokenizer_object=vocabulary, pad_token="<pad>")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 1}
    text = {"vocab_size": len(words), "max_position_embeddings": 4, "eos_token_id": 0}
    config = hub.CLIPConfig(
        text_config=sizes | text | {"bos_token_id": 0, "pad_token_id": 0},
        vision_config=sizes | {"image_size": 8, "patch_size": 4},
    )
    hub.CLIPModel(config).save_pretrained(folder)
    pictures = hub.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8)
    hub.VisionTextDualEncoderProcessor(pictures, tokenizer).save_pretrained(folder)


def files_in(out):
    """All that a user sees, hidden temporaries included."""
    store, root = fsspec.core.url_to_fs(str(out))
    store.invalidate_cache()
    paths = (path for path in store.find(root) if "/.streamshards/" not in path)
    return {path.removeprefix(f"{root}/"): store.cat_file(path) for path in paths}


def samples_in(out):
    """Whatever the files hold for each sample, without the way in which they are cut."""
    found = []
    for name, data in files_in(out).items():
        if name == "sizes.json":
            found.append(sum(json.loads(data).values()))
        elif name.endswith(".json"):
            found += json.loads(re.sub(rb"[.]parts/[0-9]+", b"", data)).items()
        elif name.endswith(".parquet"):
            found += pq.read_table(io.BytesIO(data)).to_pylist()
        elif name.endswith(".csv"):
            found += csv.DictReader(io.StringIO(data.decode("utf-8-sig")))
        elif name.endswith(".jsonl"):
            rows = map(json.loads, data.splitlines())
            found += [row | {"file_name": Path(row["file_name"]).name} for row in rows]
        elif name.endswith(".tar"):
            with tarfile.open(fileobj=io.BytesIO(data)) as tar:
                found += [(member.name, tar.extractfile(member).read()) for member in tar]
        else:
            found.append((Path(name).name, data))
    return sorted(map(repr, found))


class Case:
    """It works in the current folder, and makes its draws from `seed`."""

    def __init__(self, job, kind, seed):
        self.job, self.kind, self.draws = JOBS[job], kind, random.Random(seed)
        self.phases = 1 + (job in TWO_PHASES)
        self.out, self.keys, self.trap = "out", [], None
        self.subset = keys_in(range(2 * GROUPS))
        os.mkdir("in")
        save(Path("test-set/a.jpg"), picture("k1x1"))
        self.grow()

    def grow(self):
        first = len(self.keys) // IN_A_GROUP
        for group in range(first, first + GROUPS):
            INPUTS[self.kind][0](group, keys_in([group]))
            self.keys += keys_in([group])

    def run(self, out=None, **options):
        ending = ".jpg" if self.kind == "folder" else ""
        data = INPUTS[self.kind][1]().subset([key + ending for key in self.subset])
        return self.job(data.filter(self.passes), out or self.out, progress=False, **options)

    def passes(self, sample):
        if self.trap:
            self.trap(sample)
        return True

    def run_ranks(self, world_size, phases=None, **options):
        for _ in range(phases or self.phases):
            for rank in self.draws.sample(range(world_size), world_size):
                summary = self.run(rank=rank, world_size=world_size, **options)
        assert not summary.remaining

    def run_in_child(self, prepare):
        """Gives the error's text, or None after a kill."""
        receiving, sending = os.pipe()
        if not (child := os.fork()):
            try:
                torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
                prepare()
                self.run(workers=0)
                os.write(sending, b"no error")
            except BaseException as error:
                is_clear = isinstance(error, ss.StreamShardsError)
                os.write(sending, (str(error) if is_clear else type(error).__name__).encode())
            finally:
                os._exit(0)
        os.close(sending)
        with open(receiving) as answer:
            text = answer.read()
        return None if os.waitpid(child, 0)[1] == signal.SIGKILL else text

    def status(self):
        with contextlib.redirect_stdout(said := io.StringIO()):
            code = main(["status", self.out, "--json", "--quiet"])
        return json.loads(said.getvalue()) | {"code": code} if said.getvalue() else None

    def check_unfinished(self):
        """What `status` calls done is what a run passes over."""
        status = self.status()
        summary = self.run()
        if status:
            assert status["done"] == summary.already_done, (status, summary)
            left = status["shards"] - status["done"]
            assert left == summary.done or not status["shards"], (status, summary)

    def check_finished(self):
        shutil.rmtree("unbroken", ignore_errors=True)
        count = len(set(self.keys) & set(self.subset))
        assert self.run("unbroken").rows == count
        assert samples_in(self.out) == samples_in("unbroken")
        assert not [*Path().rglob("*.tmp"), *Path().rglob("scratch/**/*.bin")]
        status = self.status()
        assert (status["code"], status["captions"]) == (0, count), status
        assert sum(status["removed"].values()) == len(self.keys) - count, status
        assert (status["done"], status["edited"]) == (status["shards"], []), status
        before = files_in(self.out)
        assert self.run().already_done == status["shards"] and files_in(self.out) == before


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def kill(case):
    """At a sample, and then while a file is on its way to the disk."""

    def at_a_sample():
        case.trap = lambda sample: (
            sample["__key__"].startswith(victim) and (time.sleep(0.03) or die())
        )

    def at_a_write():
        left = itertools.count(writes, -1)
        os.fsync = lambda _: next(left) or die()

    victim = case.draws.choice(case.keys)
    assert case.run_in_child(at_a_sample) is None
    for writes in (case.draws.randrange(3), case.draws.randrange(14)):  # noqa: B007
        assert case.run_in_child(at_a_write) in (None, "no error")
    case.check_unfinished()


def late_ranks(case):
    for rank in range(3):
        assert rank == 0 or case.status()["remaining"] > 0
        case.run(rank=rank, world_size=3)
    if case.phases > 1:
        assert case.status()["remaining"] > 0
        case.run_ranks(3, phases=1)


def other_ranks(case):
    case.run(rank=case.draws.randrange(3), world_size=3)
    assert 0 < case.status()["done"] < case.status()["shards"]
    case.run_ranks(2)


def grown_input(case):
    case.run(**case.draws.choice([{}, {"rank": 0, "world_size": 2}]))
    case.grow()
    if case.kind in ("manifest", "folder"):
        assert case.status()["remaining"] > 0
    case.run_ranks(2)


def full_disk(case):
    """From the start, and then from some sample on."""

    def fill(*_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    def at_a_sample():
        case.trap = lambda sample: sample["__key__"].startswith(victim) and fill()

    size = 100
    assert "File too large" in case.run_in_child(fill)
    size, victim = case.draws.choice([50, 200, 500, 1000, 4000]), case.draws.choice(case.keys)
    said = case.run_in_child(at_a_sample)
    assert "Finished work is kept" in said or (size > 50 and said == "no error"), said
    case.check_unfinished()


def changed_stage(case):
    case.subset = case.draws.sample(case.keys, len(case.keys) // 2)
    case.run()
    before, case.subset = files_in(case.out), [k for k in case.keys if k not in case.subset]
    try:
        case.run()
    except ss.ConfigError as refusal:
        assert "subset" in str(refusal) and files_in(case.out) == before
    case.run_ranks(2, overwrite=True)


def store(case):
    case.out = f"{os.environ['CONTRACT_BUCKET']}/out"
    case.run(rank=1, world_size=2)
    case.check_unfinished()


EVENTS = {
    event.__name__: event
    for event in (kill, late_ranks, other_ranks, grown_input, full_disk, changed_stage, store)
}
TABLE = list(itertools.product(JOBS, INPUTS, EVENTS))


def covering_every_pair(seed):
    """Rows of the table, among which any two of a job, an input and an event meet."""
    draws, rows = random.Random(seed), []
    jobs, inputs, events = (draws.sample(list(each), len(each)) for each in (JOBS, INPUTS, EVENTS))
    for (j, job), (e, event) in itertools.product(enumerate(jobs), enumerate(events)):
        rows.append((job, inputs[(j + e) % len(inputs)], event))
    return rows

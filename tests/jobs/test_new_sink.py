"""A kind of job that the engine does not know, in one file."""

import json
import os

import pytest
from helpers import job_status

import streamshards as ss
from streamshards.jobs.engine.options import RunOptions
from streamshards.jobs.engine.plan import Job
from streamshards.jobs.engine.run import run_job
from streamshards.jobs.engine.sinks import Sink, StoredShard
from streamshards.jobs.folder.description import Layout


class CountedShard(StoredShard):
    size = 0

    def add(self, batch):
        self.rows += len(batch)
        self.size += sum(len(sample["jpeg"]) for sample in batch)

    def complete(self):
        self.output.write(b"%d" % self.size)


class ByteCounts(Sink):
    layout = Layout("byte counts", "", "bytes", merged="total")

    def writer(self, plan, shard, update):
        return CountedShard(plan, shard, update)

    def merge(self, folder, finished, file):
        file.write(b"%d" % sum(int(folder.files(name).output.read()) for name in finished))


def count_bytes(pipeline, out, **options):
    job = Job(pipeline, pipeline.batch(4, collate=list), ByteCounts(), {})
    return run_job(job, out, RunOptions(progress=False, **options))


def test_it_gets_ranks_reruns_status_and_refusals(paths, tmp_path, cli):
    data, out = ss.shards(paths), tmp_path / "out"
    assert count_bytes(data, out, rank=1, world_size=2).rows == 3
    assert job_status(out)["remaining"] == 2 and not (out / "total").exists()
    assert count_bytes(data, out).already_done == 2
    assert json.loads((out / "total").read_text()) == sum(len(each["jpeg"]) for each in data)
    assert "4 of 4 shards, 17 samples" in cli("status", out)
    os.remove(out / "2.bytes")
    assert "2.bytes is missing" in cli("status", out, code=1)
    assert count_bytes(data, out).done == 1
    with pytest.raises(ss.ConfigError, match="subset"):
        count_bytes(data.subset(["0-1"]), out)
    with pytest.raises(ss.ConfigError, match="another kind of job"):
        ss.export(data, out, overwrite=True)

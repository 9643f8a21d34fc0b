import gc
import json
import logging
import os
import threading
import uuid

import fsspec
import pytest
import torch
import tqdm
from chat_server import ChatServer
from helpers import free_port, make_shards
from servers import FlakyServer

from streamshards.cli import main

# Clients must look for nothing beyond this machine.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="dummy",
    AWS_SECRET_ACCESS_KEY="dummy",
    AWS_DEFAULT_REGION="us-east-1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_UPDATE_CHECK="1",
    RAY_USAGE_STATS_ENABLED="0",
)
os.environ.pop("OPENAI_API_KEY", None)

# Tests kill forked children. One that dies holding tqdm's lock, which processes share by default,
# would hang this process for good. So would a fork while tqdm's monitor thread holds it.
tqdm.tqdm.set_lock(threading.RLock())
tqdm.tqdm.monitor_interval = 0


def pytest_collection_finish():
    gc.freeze()  # so that collections pass over the libraries that are imported by now


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture
def paths(tmp_path):
    """Four shards of 5, 0, 9 and 3 samples."""
    return make_shards(tmp_path / "data", [5, 0, 9, 3])


@pytest.fixture
def server():
    with FlakyServer() as running:
        yield running


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr("streamshards.io.streams._FIRST_BACKOFF", 0.001)


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """Where sorted ids and offsets go."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "streamshards"


@pytest.fixture
def chat(monkeypatch):
    monkeypatch.setattr("streamshards.jobs.caption.server.pool._FIRST_BACKOFF", 0.001)
    monkeypatch.setattr("streamshards.jobs.caption.server.pool._LONGEST_BACKOFF", 0.02)
    with ChatServer() as running:
        yield running


@pytest.fixture(scope="session")
def moto_endpoint():
    from moto.server import ThreadedMotoServer

    moto = ThreadedMotoServer("127.0.0.1", port := free_port(), verbose=False)
    moto.start()
    yield f"http://127.0.0.1:{port}"
    moto.stop()


@pytest.fixture
def bucket(moto_endpoint, monkeypatch):
    """The URL of an empty bucket on loopback."""
    import boto3

    monkeypatch.setenv("AWS_ENDPOINT_URL", moto_endpoint)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": moto_endpoint})
    name = uuid.uuid4().hex
    boto3.client("s3", endpoint_url=moto_endpoint).create_bucket(Bucket=name)
    return f"s3://{name}"


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(*arguments, code=0):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == code
        out, err = capsys.readouterr()
        assert not {"\x1b", "\u202e"} & {*out, *err}
        return json.loads(out) if "--json" in arguments else out + err

    return call


@pytest.fixture(autouse=True)
def log_level():
    """Some commands silence the log."""
    yield
    logging.getLogger("streamshards").setLevel(logging.NOTSET)

import os

import pytest
import torch
from helpers import make_shards
from servers import FlakyServer

# Clients must look for nothing beyond this machine.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="dummy",
    AWS_SECRET_ACCESS_KEY="dummy",
    AWS_DEFAULT_REGION="us-east-1",
    GLOO_SOCKET_IFNAME="lo",
    RAY_USAGE_STATS_ENABLED="0",
)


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

"""The choice of a device, on machines that torch is made to report."""

import contextlib
import threading
from types import SimpleNamespace

import pytest
import torch
from helpers import run

import streamshards as ss
from streamshards.distributed.devices import pick_device
from streamshards.distributed.ranks import Ranks


@pytest.fixture
def machine(monkeypatch):
    """Local rank 2 of a machine with four GPUs of each kind named."""
    monkeypatch.setenv("LOCAL_RANK", "2")
    current = [0]

    @contextlib.contextmanager
    def switched(index):
        current.append(index)
        yield
        current.pop()

    def having(*kinds):
        for kind in ("cuda", "xpu", "mps"):
            monkeypatch.setattr(getattr(torch, kind), "is_available", lambda k=kind: k in kinds)
        for gpus in (torch.cuda, torch.xpu):
            monkeypatch.setattr(gpus, "device_count", lambda: 4)
            monkeypatch.setattr(gpus, "current_device", lambda: current[-1])
            monkeypatch.setattr(gpus, "set_device", lambda device: current.append(device.index))
            monkeypatch.setattr(gpus, "device", switched)
        return current

    return having


@pytest.mark.parametrize(
    ("kinds", "expected"),
    [((), "cpu"), (("mps",), "mps"), (("xpu",), "xpu:2"), (("xpu", "cuda"), "cuda:2")],
)
def test_auto_takes_the_gpu_that_is_there(kinds, expected, machine):
    current = machine(*kinds)
    assert (str(pick_device("auto")), current) == (expected, [0])
    assert str(pick_device("auto", claim=True)) == expected
    assert current[-1] == (torch.device(expected).index or 0)


@pytest.mark.parametrize("kind", ["mps", "xpu"])
def test_a_device_that_is_not_there(kind, machine):
    machine()
    with pytest.raises(ss.ConfigError, match=f"no {kind.upper()} device"):
        ss.samples([1]).to(kind).loader()


@pytest.mark.parametrize(("kind", "dtype"), [("mps", torch.float32), ("xpu", torch.float64)])
def test_other_gpus_are_used_from_the_callers_thread(kind, dtype, machine, monkeypatch, recwarn):
    machine(kind)

    def noted(tensor, device, streams):
        return device.type, tensor.dtype, threading.current_thread()

    monkeypatch.setattr("streamshards.transforms.to_device.copy_to", noted)
    (sample,) = run(ss.samples([{"x": torch.ones(1).double()}]).to("auto"), prefetch=2)
    assert sample["x"] == (kind, dtype, threading.current_thread())
    assert any("no float64" in str(each.message) for each in recwarn) == (kind == "mps")


@pytest.mark.parametrize(
    ("backends", "bound", "set_by_user", "target", "expected"),
    [
        ("cuda:nccl", None, 0, "cpu", 2),
        ("cuda:nccl", None, 3, "cpu", 3),
        ("cuda:nccl", None, 0, "cuda:0", 0),
        ("cuda:nccl", torch.device("cuda:1"), 0, "cpu", 1),
        ("xpu:xccl", None, 0, "cpu", 2),
        ("cpu:gloo,cuda:nccl", None, 0, "cpu", 0),
    ],
)
def test_states_are_gathered_on_this_ranks_gpu(
    backends, bound, set_by_user, target, expected, machine, monkeypatch
):
    with ss.samples([1]).loader() as loader:
        state = loader.state_dict()
        current = machine("cuda", "xpu")
        current[0] = set_by_user
        loader._engine.pool.devices[target] = torch.device(target)
        loader._engine._ranks = Ranks(0, 2, SimpleNamespace(bound_device_id=bound))

        def gather(states, state, group):
            states[:] = [current[-1]] * 2

        monkeypatch.setattr(torch.distributed, "get_backend_config", lambda _: backends)
        monkeypatch.setattr(torch.distributed, "get_world_size", lambda _: 2)
        monkeypatch.setattr(torch.distributed, "all_gather_object", gather)
        assert ss.gather_states(loader, state) == [expected] * 2
    assert current == [set_by_user]

import io
import os

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import save

import streamshards as ss

X = torch.arange(6.0).view(2, 3)


def saved(writer, *values, **options):
    file = io.BytesIO()
    writer(file, *values, **options)
    return file.getvalue()


def torch_save(file, value, **options):
    torch.save(value, file, **options)


def decode(tmp_path, field, payload, **options):
    (sample,) = ss.shards(save(tmp_path / "x.tar", [(f"a.{field}", payload)])).decode_arrays(
        **options
    )
    return sample[field]


@pytest.mark.parametrize(
    ("field", "payload"),
    [
        ("npy", saved(np.save, X.numpy())),
        ("emb.npy", saved(np.save, np.asfortranarray(X.numpy().astype(">f4")))),
        ("npz", saved(np.savez_compressed, x=X.numpy(), y=np.ones(1))),
        ("safetensors", safetensors.torch.save({"x": X})),
        ("pt", saved(torch_save, X)),
        ("pth", saved(torch_save, {"x": X}, _use_new_zipfile_serialization=False)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_formats(field, payload, tmp_path):
    assert torch.equal(decode(tmp_path, field, payload, entry="x"), X)


def test_named_tensors_come_as_a_dict(tmp_path):
    assert set(decode(tmp_path, "npz", saved(np.savez, x=np.ones(1), y=np.ones(2)))) == {"x", "y"}


def test_no_pickle_is_run_and_no_header_is_trusted(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    objects = np.array([Trap()])
    huge = saved(
        np.lib.format.write_array_header_1_0,
        {"descr": "<f4", "fortran_order": False, "shape": (1 << 40,)},
    )
    for payload in (
        saved(np.save, objects),
        saved(np.savez, objects),
        saved(torch_save, Trap()),
        huge,
        b"?",
    ):
        with pytest.raises(ss.SampleError):
            decode(tmp_path, "npy", payload)
    assert not (tmp_path / "ran").exists()

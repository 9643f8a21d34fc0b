"""Installs the package outside the checkout, and captions with the installed command."""

import json
import shutil
import sys
import sysconfig
import venv

import pytest
from helpers import ROOT, encode, photo, save, succeed


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_the_installed_command_captions(way, tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "streamshards", source / "streamshards")
    for name in ("setup.cfg", "setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    if way == "wheel":
        succeed([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, source])
        (package,) = tmp_path.glob("*.whl")
    else:
        author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init"], ["add", "."], [*author, "commit", "-m", "Test"]):
            succeed(["git", *command], cwd=source)
        package = f"git+{source.as_uri()}"
    # The dependencies are borrowed from this environment, since torch takes minutes to install.
    venv.create(tmp_path / "env")
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    python = tmp_path / "env/bin/python"
    succeed([sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", package])
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree(source)
    assert (site / "streamshards/py.typed").exists()
    save(tmp_path / "x.tar", [("a.jpg", encode(photo("chelsea"))), ("a.txt", b"a cat")])
    command = [
        tmp_path / "env/bin/streamshards",
        "caption",
        "x.tar",
        "--out=out",
        "--max-new-tokens=4",
    ]
    succeed(command, cwd=tmp_path, env={"PYTHONPATH": ""})
    assert json.loads((tmp_path / "out/x.json").read_text())["a"]["caption"]

"""Installs the package outside the checkout, and runs the README's pipeline and a command."""

import json
import re
import shutil
import sys
import venv

import pytest
from helpers import ROOT, encode, photo, save, succeed

from streamshards.transforms.image.native import IS_BUILT

NO_COMPILER = {"CC": "no-such-compiler"}
REPORT = """
from streamshards.transforms.image.native import path_in_use
print(ss.__file__, path_in_use(), sep="\\n")
"""


def install(way, compiler, folder):
    """Returns the site-packages of a new environment. A wheel meets a compiler only when built."""
    source, building = folder / "source", {} if compiler else NO_COMPILER
    built = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "streamshards", source / "streamshards", ignore=built)
    for name in ("setup.cfg", "setup.py", "pyproject.toml", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, source)
    if way == "wheel":
        succeed([sys.executable, "-m", "build", "--outdir", folder, source], env=building)
        (package,), building = folder.glob("*.whl"), NO_COMPILER
    else:
        author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init"], ["add", "."], [*author, "commit", "-m", "Test"]):
            succeed(["git", *command], cwd=source)
        package = f"git+{source.as_uri()}"
    venv.create(folder / "env")
    pip = [sys.executable, "-m", "pip", "--python", folder / "env/bin/python"]
    succeed([*pip, "install", "--no-deps", "--no-compile", package], env=building)
    shutil.rmtree(source)
    # The dependencies are borrowed from this environment, since torch takes minutes to install.
    (site,) = folder.glob("env/lib/*/site-packages")
    (site / "borrowed.pth").write_text("\n".join(p for p in sys.path if p.endswith("-packages")))
    return site


@pytest.mark.parametrize("compiler", [True, False], ids=["compiler", "no compiler"])
@pytest.mark.parametrize("way", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_the_installed_package_runs_the_readme(way, compiler, tmp_path):
    if compiler and not IS_BUILT:
        pytest.skip("needs a C compiler and libjpeg-turbo's headers")
    site = install(way, compiler, tmp_path)
    assert (site / "streamshards/py.typed").exists()
    for shard, key in enumerate("ab"):
        members = [(f"{key}.jpg", encode(photo("chelsea"))), (f"{key}.txt", b"a cat")]
        save(tmp_path / f"data/{shard:05}.tar", members)
    outside = {"cwd": tmp_path, "env": {"PYTHONPATH": "", **NO_COMPILER}}
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    result = succeed([tmp_path / "env/bin/python", "-c", example + REPORT], **outside)
    batch, package, path = result.stdout.splitlines()
    assert batch.startswith("torch.Size([2, 3, 224, 224]) torch.Size([2, 128])")
    assert package == str(site / "streamshards/__init__.py")
    assert path.startswith("the native kernel" if compiler else "simplejpeg")
    if way == "git" and not compiler:  # once is enough, since the model is slow
        arguments = ["caption", "data/00000.tar", "--out=out", "--max-new-tokens=4"]
        succeed([tmp_path / "env/bin/streamshards", *arguments], **outside)
        assert json.loads((tmp_path / "out/00000.json").read_text())["a"]["caption"]

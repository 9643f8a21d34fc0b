import ast
import importlib
import pkgutil
from collections import Counter

from helpers import ROOT

import streamshards as ss

FILES = [path for path in (ROOT / "streamshards").rglob("*.py") if path.name != "__init__.py"]


def repeated(names):
    return [name for name, count in Counter(names).items() if count > 1]


def test_no_two_files_or_classes_have_one_name():
    assert repeated(path.name for path in FILES) == []
    trees = [ast.parse(path.read_text()) for path in FILES]
    classes = [node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)]
    assert repeated(name.lstrip("_") for name in classes) == []


def test_no_public_name_hides_a_module():
    for found in pkgutil.walk_packages(ss.__path__, "streamshards."):
        package, _, name = found.name.rpartition(".")
        if hasattr(importlib.import_module(package), name):
            assert getattr(importlib.import_module(package), name).__name__ == found.name

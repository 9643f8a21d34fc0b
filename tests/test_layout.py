import importlib
import pkgutil

import streamshards as ss


def test_no_public_name_hides_a_module():
    for found in pkgutil.walk_packages(ss.__path__, "streamshards."):
        package, _, name = found.name.rpartition(".")
        if hasattr(importlib.import_module(package), name):
            assert getattr(importlib.import_module(package), name).__name__ == found.name

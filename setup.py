"""Builds the native modules that it can. Both need a C compiler, and the kernel libjpeg-turbo."""

from glob import glob

from setuptools import Extension, setup

FOLDER = "streamshards/transforms/image/kernel"
SHARED = {
    "define_macros": [("Py_LIMITED_API", "0x030B0000")],
    # Fused multiplications would round the filters' weights differently on different processors.
    "extra_compile_args": ["-O3", "-std=gnu11", "-fvisibility=hidden", "-ffp-contract=off"],
    "py_limited_api": True,
    "optional": True,
}
kernel = Extension(
    "streamshards.transforms.image._kernel",
    sorted(glob(f"{FOLDER}/*.c")),
    depends=sorted(glob(f"{FOLDER}/*.h")),
    libraries=["jpeg", "m"],
    **SHARED,
)
members = Extension(
    "streamshards.sources.tar._plain_members",
    ["streamshards/sources/tar/_plain_members.c"],
    **SHARED,
)
setup(ext_modules=[kernel, members], options={"bdist_wheel": {"py_limited_api": "cp311"}})

"""Builds the image kernel where there are a C compiler and libjpeg-turbo's headers."""

from glob import glob

from setuptools import Extension, setup

FOLDER = "streamshards/transforms/image/kernel"
kernel = Extension(
    "streamshards.transforms.image._kernel",
    sorted(glob(f"{FOLDER}/*.c")),
    depends=sorted(glob(f"{FOLDER}/*.h")),
    libraries=["jpeg", "m"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    # Fused multiplications would round the filters' weights differently on different processors.
    extra_compile_args=["-O3", "-std=gnu11", "-fvisibility=hidden", "-ffp-contract=off"],
    py_limited_api=True,
    optional=True,
)
setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp311"}})

"""Builds the optimizer kernel: a plain shared library that ctypes loads. The metadata is in setup.cfg."""

from pathlib import Path

from setuptools import Extension, find_packages, setup

SOURCES = Path("dstrainer/optim/csrc")

KERNEL = Extension(
    "dstrainer.optim._kernel",
    sources=sorted(map(str, SOURCES.glob("*.cpp"))),
    depends=sorted(map(str, SOURCES.glob("*.h"))),
    extra_compile_args=[
        "-std=c++17",
        "-O3",
        "-g0",
        "-fopenmp",
        "-fvisibility=hidden",
        # Each operation is rounded as written, whatever CFLAGS says, so that all processors give the same bits.
        "-fno-fast-math",
        "-ffp-contract=off",
        "-fno-math-errno",
    ],
    extra_link_args=["-fopenmp"],
    # It uses nothing of Python's, so one build serves every version.
    py_limited_api=True,
)

if __name__ == "__main__":
    setup(
        # The presets lie in ds_configs/, at the top of the checkout.
        packages=[*find_packages(include=["dstrainer", "dstrainer.*"]), "dstrainer.ds_configs"],
        ext_modules=[KERNEL],
        options={"bdist_wheel": {"py_limited_api": "cp311"}},
    )

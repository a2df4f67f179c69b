"""Declares the optional compiled extension. All metadata is in setup.cfg."""

import sys
from glob import glob

from setuptools import Extension, setup

# With contraction on, the compiler would fuse multiplies and adds that eager PyTorch rounds apart.
COMPILE_FLAGS = [
    "-std=c++17",
    "-O3",
    "-g0",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fvisibility=hidden",
    "-Wno-psabi",
]
# On Linux the extension shares torch's libgomp. Elsewhere a second OpenMP runtime would clash with torch's.
OPENMP_FLAGS = ["-fopenmp"] if sys.platform == "linux" else []

setup(
    ext_modules=[
        Extension(
            "hf_fastnorm._native",
            sources=sorted(glob("csrc/cpu/*.cpp")),
            depends=sorted(glob("csrc/*.h") + glob("csrc/cpu/*.h")),
            extra_compile_args=COMPILE_FLAGS + OPENMP_FLAGS,
            extra_link_args=OPENMP_FLAGS,
            language="c++",
            optional=True,
        )
    ]
)

"""Declares the packages and the optional compiled extension. The rest is in setup.cfg."""

import os
import subprocess
import sys
import sysconfig
from glob import glob

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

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
# One build serves every later Python, except the free-threaded ones, which have no stable interface.
IS_PORTABLE = not sysconfig.get_config_var("Py_GIL_DISABLED")


class BuildSharingThreads(build_ext):
    """With GCC on Linux the extension shares torch's libgomp. Any other OpenMP runtime would clash with torch's."""

    def run(self) -> None:
        if self.inplace or self.editable_mode:  # Python would prefer an older build that is named for its version
            for outdated in glob("hf_fastnorm/_native.cpython-*"):
                os.remove(outdated)
        super().run()

    def build_extension(self, ext: Extension) -> None:
        if sys.platform == "win32":  # it is written with GCC's vector types. The GPU's kernels do not need it.
            return
        if sys.platform == "linux" and not self._uses_clang():
            ext.extra_compile_args, ext.extra_link_args = [*COMPILE_FLAGS, "-fopenmp"], ["-fopenmp"]
        super().build_extension(ext)

    def _uses_clang(self) -> bool:
        command = getattr(self.compiler, "compiler_so_cxx", self.compiler.compiler_so)
        try:
            return b"clang" in subprocess.run([*command, "--version"], capture_output=True).stdout
        except OSError:  # no compiler: the build says so, and goes on without the extension
            return False


setup(
    packages=[*find_packages(include=["hf_fastnorm*"]), "hf_fastnorm.csrc", "hf_fastnorm.csrc.cuda"],
    cmdclass={"build_ext": BuildSharingThreads},
    options={"bdist_wheel": {"py_limited_api": "cp310"}} if IS_PORTABLE else {},
    ext_modules=[
        Extension(
            "hf_fastnorm._native",
            sources=sorted(glob("csrc/cpu/*.cpp") + glob("csrc/host/*.cpp")),
            depends=sorted(glob("csrc/**/*.h", recursive=True)),
            extra_compile_args=COMPILE_FLAGS,
            define_macros=[("Py_LIMITED_API", "0x030A0000")],
            language="c++",
            optional=True,
            py_limited_api=IS_PORTABLE,
        )
    ],
)

"""Compiles CUDA source with NVRTC, which needs neither a toolkit nor a GPU."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any

import torch

from ...errors import BackendFailure, raise_if_foreign
from . import kernel_cache

# Fused multiply-add stays on, as it is in torch's own kernels. csrc/cuda/operations.cuh keeps it within an operation.
FLAGS = ("--std=c++17", "--device-as-default-execution-space", "--disable-warnings")
OLDEST_GPU = (7, 0)  # the compute capability that brought `__grid_constant__`


def missing(device: torch.device | None = None) -> str | None:
    """Why NVRTC cannot compile for this GPU, or without one for any, if it cannot."""
    if torch.version.hip is not None:
        return "this torch is built for ROCm"
    return _load_failure() or (None if device is None else _unsupported(device))


@cache
def _load_failure() -> str | None:
    try:
        _version()
    except (ImportError, OSError, RuntimeError) as error:
        raise_if_foreign(error)
        cause = str(error).partition("\n")[0]
        return f"NVRTC does not load ({cause}): install cuda-bindings and nvidia-cuda-nvrtc for torch's CUDA version"
    return None


@cache
def _unsupported(device: torch.device) -> str | None:
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < OLDEST_GPU:
        return f"this GPU's compute capability is {major}.{minor}, and the kernels need 7.0"
    if 10 * major + minor not in _library().nvrtcGetSupportedArchs()[1]:
        return "NVRTC {}.{} does not compile for this GPU's compute capability, {}.{}".format(*_version(), major, minor)
    return None


@cache
def headers() -> dict[str, str]:
    """The files of csrc/cuda, by name."""
    package = Path(__file__).parents[2]
    # Inside the package when installed, beside it in a checkout.
    root = package / "csrc" if (package / "csrc").is_dir() else package.parent / "csrc"
    return {path.name: path.read_text(encoding="utf-8") for path in sorted(root.glob("cuda/*.cu*"))}


def _library() -> Any:
    from cuda.bindings import nvrtc

    return nvrtc


def _version() -> tuple[int, int]:
    _, major, minor = _library().nvrtcVersion()
    return major, minor


def architecture(device: torch.device) -> str:
    if reason := missing(device):
        raise BackendFailure(reason)
    return "sm_{}{}".format(*torch.cuda.get_device_capability(device))


def cubin(source: str, architecture: str) -> bytes:
    key = repr((source, headers(), FLAGS, architecture, _version()))
    return kernel_cache.cached(key, lambda: compile_source(source, architecture))


def compile_source(source: str, architecture: str) -> bytes:
    nvrtc = _library()
    names, texts = ([part.encode() for part in parts] for parts in zip(*headers().items(), strict=True))
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"program.cu", len(names), texts, names)
    try:
        flags = [flag.encode() for flag in (*FLAGS, f"--gpu-architecture={architecture}")]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise BackendFailure(f"NVRTC cannot compile for {architecture}: {log.decode().strip(chr(0)).strip()}")
        binary = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, binary)
        return bytes(binary)
    finally:
        nvrtc.nvrtcDestroyProgram(program)

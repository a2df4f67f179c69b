"""The flags by which torch picks its kernels.

A CUDA graph holds the kernels that were picked at its capture, and any script counts on the strides that they gave.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import torch

_C: Any = torch._C

_ON_A_GPU = (
    *("deterministic_algorithms", "sm_carveout_experimental", "blas_preferred_backend"),
    *("cublas_allow_fp16_reduced_precision_reduction", "cublas_allow_bf16_reduced_precision_reduction"),
    "cublas_allow_fp16_accumulation",
)
_ATTENTION = (
    *("flash_sdp_enabled", "fa3_sdp_enabled", "mem_efficient_sdp_enabled", "cudnn_sdp_enabled"),
    *("math_sdp_enabled", "math_sdp_allow_fp16_bf16_reduction", "sdp_priority_order"),
)
_CONVOLUTION = ("mkldnn_enabled", "cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic")

_MATMUL_PRECISION = partial(_C._get_fp32_precision_getter, "cuda", "matmul")
_CONVOLUTION_PRECISION = partial(_C._get_fp32_precision_getter, "cuda", "conv")


def flags_for(names: Collection[str], device: torch.device) -> Iterator[Callable[[], Any]]:
    """Functions that read the flags which bear on operations and operators of these names."""
    if device.type == "cuda":
        yield _MATMUL_PRECISION
        yield from _getters(_ON_A_GPU)
    if any("attention" in name for name in names):
        yield from _getters(_ATTENTION)
    if any("conv" in name or "batch_norm" in name for name in names):
        yield _CONVOLUTION_PRECISION
        yield from _getters(_CONVOLUTION)


def _getters(flags: Collection[str]) -> Iterator[Callable[[], Any]]:
    return (getattr(_C, f"_get_{flag}") for flag in flags if hasattr(_C, f"_get_{flag}"))

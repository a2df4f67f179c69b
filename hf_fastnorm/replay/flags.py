"""The switches by which torch picks its kernels.

A CUDA graph holds the kernels that were picked at its capture, and any trace counts on the strides that they gave.
tests/replay/test_flags.py fails if torch has a switch that is neither read here nor known to be harmless.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import torch
import torch.backends.opt_einsum
import torch.nn.attention

_C: Any = torch._C
Getter = Callable[[], Any]


def _getters(names: str, prefix: str = "_get_") -> list[Getter]:
    """Those that this release and this build of torch have."""
    return [getattr(_C, prefix + name) for name in names.split() if hasattr(_C, prefix + name)]


def _precisions(library: str) -> list[Getter]:
    """The older switches, such as `allow_tf32`, set these too."""
    return [partial(_C._get_fp32_precision_getter, library, kind) for kind in ("matmul", "conv", "rnn")]


def _tuned_products() -> int | None:
    """How many products TunableOp has a kernel for. While it tunes, each has one from its first call, and keeps it."""
    tunable: Any = torch.cuda.tunable
    return len(tunable.get_results()) if tunable.is_enabled() and not tunable.tuning_is_enabled() else None


def _disabled_overrides() -> tuple[frozenset[str], ...]:
    """What `torch.backends.python_native` has switched off, of the kernels that torch registers from Python."""
    return tuple(map(frozenset, vars(_OVERRIDE_FILTER).values()))


def _einsum_planner() -> tuple[Any, Any]:
    return torch.backends.opt_einsum.enabled, torch.backends.opt_einsum.strategy


_OVERRIDE_FILTER = getattr(getattr(getattr(torch, "_native", None), "registry", None), "_filter_state", None)

_EVERYWHERE = [
    *_getters("deterministic_algorithms deterministic_algorithms_warn_only deterministic_fill_uninitialized_memory"),
    *_getters("default_device warnAlways qengine native_aot_enabled native_aot_unconditional_masked"),
    *([_disabled_overrides] if _OVERRIDE_FILTER else []),
]
_BY_DEVICE = {
    "cpu": [
        *_precisions("mkldnn"),
        *_getters("mkldnn_enabled mkldnn_deterministic nnpack_enabled cpu_allow_fp16_reduced_precision_reduction"),
    ],
    "cuda": [
        *_precisions("cuda"),
        *_getters("blas_preferred_backend linalg_preferred_backend sm_carveout_experimental"),
        *_getters("cublas_allow_fp16_reduced_precision_reduction cublas_allow_bf16_reduced_precision_reduction"),
        *_getters("cublas_allow_fp16_accumulation cublaslt_prefer_grouped_gemm"),
        *_getters("cudnn_enabled cudnn_benchmark cudnn_deterministic cudnn_depthwise_kernel miopen_immediate"),
        *_getters("getCublasWorkspaceSize getCublasLtWorkspaceSize get_cudnn_benchmark_limit", "_cuda_"),
        *_getters("tunableop_is_enabled tunableop_tuning_is_enabled tunableop_wildcard_fallback_is_enabled", "_cuda_"),
        *_getters("record_untuned_is_enabled", "_cuda_"),
        *([_tuned_products] if hasattr(_C, "_cuda_tunableop_is_enabled") else []),
    ],
    "xpu": [*_precisions("mkldnn"), *_getters("mkldnn_enabled mkldnn_deterministic onednn_allow_tf32")],
}
# Only for code that has attention, since torch reorders its priorities by itself at the first call.
_ATTENTION = [
    *_getters("flash_sdp_enabled fa3_sdp_enabled fa4_sdp_enabled mem_efficient_sdp_enabled cudnn_sdp_enabled"),
    *_getters("overrideable_sdp_enabled math_sdp_enabled math_sdp_allow_fp16_bf16_reduction sdp_priority_order"),
    *_getters("rocm_fa_preferred_backend"),
    *filter(None, [getattr(torch.nn.attention, "current_flash_attention_impl", None)]),
]


def flags_for(names: Collection[str], device: torch.device) -> Iterator[Getter]:
    """Functions that read the switches which bear on functions and operators of these names. Each is always the same
    object, and its answers compare by `==`."""
    yield from _EVERYWHERE
    yield from _BY_DEVICE.get(device.type, ())
    if any("attention" in name or "transformer" in name for name in names):
        yield from _ATTENTION
    if any("einsum" in name for name in names):
        yield _einsum_planner

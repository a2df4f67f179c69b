"""The fused norms and losses as functions. They leave their inputs alone; see docs/api.md.

`numerics` and `backend` are as in `patch_model`.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from . import loss
from .direct import Request, calls, checks, compute
from .recipes import RMS_RECIPES
from .runtime.planner import Options

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "add_rms_norm_quant",
    "cross_entropy",
    "layer_norm",
    "rms_norm",
    "rms_norm_quant",
    "token_log_probs",
]

_CODE_NAMES = {torch.int8: "int8", torch.float8_e4m3fn: "float8"}
_TALLY = loss.LossTally(Options(), calls)


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    rounding: str = "llama",
    numerics: str = "exact",
    backend: str = "auto",
) -> Tensor:
    """RMSNorm by the recipe that `rounding` names: "llama", "fp32", "gemma" or "t5"."""
    request = Request(_rms_recipe(rounding), eps, numerics=numerics, backend=backend)
    return compute(request, ("output",), x=x, weight=weight)[0]


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    rounding: str = "llama",
    numerics: str = "exact",
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """`rms_norm(x + residual)` and `x + residual`."""
    checks.require_tensors({"residual": residual})
    request = Request(_rms_recipe(rounding), eps, numerics=numerics, backend=backend)
    output, total = compute(request, ("output", "sum"), x=x, residual=residual, weight=weight)
    return output, total


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    numerics: str = "exact",
    backend: str = "auto",
) -> Tensor:
    """`F.layer_norm(x, x.shape[-1:], weight, bias, eps)`."""
    request = Request(_layer_recipe(x), eps, numerics=numerics, backend=backend)
    return compute(request, ("output",), x=x, weight=weight, bias=bias)[0]


def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    numerics: str = "exact",
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """`layer_norm(x + residual)` and `x + residual`."""
    checks.require_tensors({"residual": residual})
    request = Request(_layer_recipe(x), eps, numerics=numerics, backend=backend)
    output, total = compute(request, ("output", "sum"), x=x, residual=residual, weight=weight, bias=bias)
    return output, total


def rms_norm_quant(
    x: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    dtype: torch.dtype = torch.int8,
    scale: Tensor | float | None = None,
) -> tuple[Tensor, Tensor]:
    """RMSNorm in float32, divided by `scale` and rounded to int8 or float8_e4m3fn: `(codes, scale)`.

    Without `scale`, each row gets the one that fits its largest magnitude, in a tensor of shape (..., 1).
    """
    codes, scale = _quantised((), x, None, weight, eps, dtype, scale)
    return codes, scale


def add_rms_norm_quant(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    dtype: torch.dtype = torch.int8,
    scale: Tensor | float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`rms_norm_quant(x + residual)` and the sum: `(codes, scale, x + residual)`."""
    checks.require_tensors({"residual": residual})
    codes, scale, total = _quantised(("sum",), x, residual, weight, eps, dtype, scale)
    return codes, scale, total


def cross_entropy(logits: Tensor, target: Tensor, *, ignore_index: int = -100, reduction: str = "mean") -> Tensor:
    """`F.cross_entropy(logits.float(), target, ...)`, without the float32 copies. Pass logits as (tokens, classes)."""
    checks.require_tensors({"logits": logits, "target": target})
    if not torch.compiler.is_compiling():
        found = loss.cross_entropy(logits, target, ignore_index, reduction, True, _TALLY)
        if found is not None:
            return found
    return F.cross_entropy(logits.float(), target, ignore_index=ignore_index, reduction=reduction)


def token_log_probs(logits: Tensor, target: Tensor) -> Tensor:
    """`logits.float().log_softmax(-1)` at each token's `target`, in its shape, without the float32 copies."""
    checks.require_tensors({"logits": logits, "target": target})
    if not torch.compiler.is_compiling() and (found := loss.token_log_probs(logits, target, _TALLY)) is not None:
        return found
    return logits.float().log_softmax(-1).gather(-1, target.unsqueeze(-1)).squeeze(-1)


def _quantised(
    further: tuple[str, ...],
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    eps: float,
    dtype: torch.dtype,
    scale: Tensor | float | None,
) -> tuple[Tensor, ...]:
    if dtype not in _CODE_NAMES:
        raise TypeError(f"dtype must be torch.int8 or torch.float8_e4m3fn, not {dtype}")
    if isinstance(weight, Tensor) and weight.requires_grad:
        weight = weight.detach()  # codes have no gradient
    if scale is None:
        request = Request(f"{_CODE_NAMES[dtype]}_finding_scale", eps)
        return tuple(compute(request, ("output", "found_scale", *further), x=x, residual=residual, weight=weight))

    checks.require_tensors({"x": x})
    if not isinstance(scale, Tensor):
        scale = checks.number("scale", scale)
        if not 0 < scale < float("inf"):
            raise ValueError(f"scale must be positive and finite, not {scale}")
        scale = torch.full((), scale, dtype=torch.float32, device=x.device)
    row_scale = checks.per_row_scale(scale, x)
    request = Request(_CODE_NAMES[dtype], eps)
    codes, *rest = compute(request, ("output", *further), x=x, residual=residual, weight=weight, row_scale=row_scale)
    return codes, scale, *rest


def _rms_recipe(rounding: str) -> str:
    if rounding not in RMS_RECIPES:
        raise ValueError(f"rounding must be one of {tuple(RMS_RECIPES)}, not {rounding!r}")
    return rounding


def _layer_recipe(x: Tensor) -> str:
    """On a GPU, autocast runs LayerNorm in float32."""
    casts = isinstance(x, Tensor) and x.is_cuda and x.dtype != torch.float64 and torch.is_autocast_enabled("cuda")
    return "layer_autocast" if casts else "layer"

"""The operations that a program may hold. What each computes is defined here, in PyTorch, and nowhere else.

A back end works in float32 and rounds each result to the dtype of its step, as eager PyTorch does when it stores it.
A truth value is held as 0 or 1.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

LARGEST_CODE = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}


class Function:
    """One of torch's elementwise kernels. Its step's inputs are the kernel's arguments, in order, but for `fixed`."""

    def __init__(self, operator: Any, **fixed: Any) -> None:
        self.operator, self.fixed = operator, fixed
        self.parameters = tuple(each.name for each in operator._schema.arguments if each.name not in fixed)

    def __call__(self, *inputs: Tensor | float) -> Tensor:
        result: Tensor = self.operator(**dict(zip(self.parameters, inputs, strict=True)), **self.fixed)
        return result


# Their bits are whatever torch's kernel gives on that device, for tensors of the step's dtype.
# A gradient is a function like any other: autograd calls it, and the operator log sees that.
FUNCTIONS = {
    "sqrt": Function(aten.sqrt.default),
    "rsqrt": Function(aten.rsqrt.default),
    "reciprocal": Function(aten.reciprocal.default),
    "pow": Function(aten.pow.Tensor_Scalar),  # not for the exponents that torch has other kernels for
    "exp": Function(aten.exp.default),
    "expm1": Function(aten.expm1.default),
    "erf": Function(aten.erf.default),
    "clamp_min": Function(aten.clamp_min.default),
    "clamp_max": Function(aten.clamp_max.default),
    "tanh": Function(aten.tanh.default),
    "tanh_backward": Function(aten.tanh_backward.default),
    "sigmoid": Function(aten.sigmoid.default),
    "sigmoid_backward": Function(aten.sigmoid_backward.default),
    "silu": Function(aten.silu.default),
    "silu_backward": Function(aten.silu_backward.default),
    "gelu": Function(aten.gelu.default, approximate="none"),
    "gelu_backward": Function(aten.gelu_backward.default, approximate="none"),
    "gelu_tanh": Function(aten.gelu.default, approximate="tanh"),
    "gelu_tanh_backward": Function(aten.gelu_backward.default, approximate="tanh"),
    "mish": Function(aten.mish.default),
    "mish_backward": Function(aten.mish_backward.default),
    "softplus": Function(aten.softplus.default),
    "softplus_backward": Function(aten.softplus_backward.default),
    "hardswish": Function(aten.hardswish.default),
    "hardswish_backward": Function(aten.hardswish_backward.default),
    "leaky_relu": Function(aten.leaky_relu.default),
    "leaky_relu_backward": Function(aten.leaky_relu_backward.default, self_is_result=False),
    "relu": Function(aten.relu.default),
    "threshold_backward": Function(aten.threshold_backward.default),  # relu's
    "hardtanh": Function(aten.hardtanh.default),
    "hardtanh_backward": Function(aten.hardtanh_backward.default),
}

# IEEE 754 fixes these, so they are the same on every device. They take float32 tensors, constants too.
ARITHMETIC: dict[str, Callable[..., Tensor]] = {
    "cast": lambda a: a,  # only rounds
    "neg": lambda a: -a,
    "abs": lambda a: a.abs(),
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "less": lambda a, b: a < b,
    "less_equal": lambda a, b: a <= b,
    "equal": lambda a, b: a == b,
    "where": lambda truth, a, b: torch.where(truth != 0, a, b),
}


def quantise(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The operation "quantise": the nearest int8 or float8 code, saturating."""
    if dtype == torch.int8:
        return values.round().clamp(-128, 127).nan_to_num(0.0).to(dtype)
    return values.clamp(-LARGEST_CODE[dtype], LARGEST_CODE[dtype]).to(dtype)


def _layer_statistics(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    # On the CPU they come back in the weight's dtype.
    weight = torch.ones(x.shape[-1:], dtype=torch.float32, device=x.device) if x.device.type == "cpu" else None
    _, mean, rstd = aten.native_layer_norm(x, x.shape[-1:], weight, None, eps)
    return mean, rstd


# One float32 for each row, summed in the order of eager PyTorch on that device (docs/numerics.md).
STATISTICS: dict[str, Callable[..., Tensor]] = {
    "sum": lambda x: aten.sum(x.float(), [-1], True),  # of float32 values
    "mean": lambda x: aten.mean(x.float(), [-1], True),  # of float32 values
    "largest_magnitude": lambda x: x.float().abs().amax(-1, keepdim=True),
    "layer_mean": lambda x, eps: _layer_statistics(x, eps)[0],
    "layer_rstd": lambda x, eps: _layer_statistics(x, eps)[1],
    "rms_rstd": lambda x, eps: aten._fused_rms_norm(x, x.shape[-1:], None, eps)[1],
}


def _layer_norm(
    x: Tensor, mean: Tensor, rstd: Tensor, eps: float, weight: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    weight, bias = (each if each is None else each.reshape(-1) for each in (weight, bias))
    return aten.layer_norm(x, x.shape[-1:], weight, bias, eps)


def _rms_norm(x: Tensor, rstd: Tensor, eps: float, weight: Tensor | None = None) -> Tensor:
    return aten.rms_norm(x, x.shape[-1:], weight if weight is None else weight.reshape(-1), eps)


# The second halves of torch's own norm kernels, which take whole rows. A back end uses the statistics among the
# inputs, which are those of x. The definition finds them again, since torch has no call that takes them.
NORMS: dict[str, Callable[..., Tensor]] = {"layer_norm": _layer_norm, "rms_norm": _rms_norm}


def column_sum(values: Tensor) -> Tensor:
    """The operation "column_sum": one row of float32 sums over all rows, as a weight's gradient is formed."""
    return values.sum(0, keepdim=True, dtype=torch.float32)

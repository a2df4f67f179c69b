"""Torch's CUDA kernels that take more than a line, in float32.

Kernels are compiled without fused multiply-adds. Each `tl.fma` here is one that nvcc forms inside torch's kernel.
"""

# mypy: ignore-errors
# ruff: noqa: ANN001, ANN201, ANN202  (Triton reads annotations as part of a kernel's signature)

import math

import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice

from .primitives import rounded

ROOT_HALF = tl.constexpr(math.sqrt(0.5))
NORMAL_PEAK = tl.constexpr(1 / math.sqrt(2 * math.pi))
TANH_SCALE = tl.constexpr(math.sqrt(2 / math.pi))
CUBIC = tl.constexpr(0.044715)
CUBIC_SLOPE = tl.constexpr(float(np.float32(3) * np.float32(CUBIC.value)))  # torch multiplies these in float32

# The two polynomials of CUDA's erff, highest power first, as `nvcc -ptx` shows them: in CUDA 13.0, and in 13.2.
ERF_BORDER = tl.constexpr((1.00296, 1.0037584))
ERF_NEAR = tl.constexpr((
    (8.4834945e-05, -0.00082130916, 0.005213489, -0.026868774, 0.11284005, -0.37612665, 0.12837915),
    (6.74986e-05, -0.00076476467, 0.005143017, -0.026827244, 0.112828694, -0.37612557, 0.12837917),
))  # fmt: skip
ERF_FAR = tl.constexpr((
    (0.000112198715, -0.0013275252, 0.008396535, -0.040246584, 0.15950431, 0.9129177, 0.62906003),
    (6.784818e-05, -0.0009299388, 0.006954225, -0.037528004, 0.15668742, 0.9144432, 0.6287219),
))  # fmt: skip


@triton.jit
def at_least(x, bound, KEEPS_ZEROS: tl.constexpr):
    return tl.where(x < bound, bound, x) if KEEPS_ZEROS else tl.maximum(x, bound, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def at_most(x, bound, KEEPS_ZEROS: tl.constexpr):
    return tl.where(x > bound, bound, x) if KEEPS_ZEROS else tl.minimum(x, bound, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def sigmoid(x):
    return tl.div_rn(1.0, 1.0 + libdevice.exp(x * -1.0))


@triton.jit
def sigmoid_backward(gradient, output, FORMAT: tl.constexpr):
    """Torch computes this one and the next in the tensors' dtype, not in float32."""
    return rounded(gradient * rounded(1.0 - output, FORMAT), FORMAT) * output


@triton.jit
def tanh_backward(gradient, output, FORMAT: tl.constexpr):
    if FORMAT.is_fp32():
        return gradient * tl.fma(output * -1.0, output, 1.0)
    else:
        return gradient * rounded(1.0 - rounded(output * output, FORMAT), FORMAT)


@triton.jit
def silu(x):
    return tl.div_rn(x, 1.0 + libdevice.exp(x * -1.0))


@triton.jit
def silu_backward(gradient, x):
    gate = sigmoid(x)
    return gradient * gate * tl.fma(x, 1.0 - gate, 1.0)


@triton.jit
def erf(x, NEWER: tl.constexpr):
    """Triton brings a maths library of its own, whose erf need not be that of torch's CUDA."""
    far = tl.abs(x) >= ERF_BORDER[NEWER]
    variable = tl.where(far, tl.abs(x), x * x)
    polynomial = tl.where(far, ERF_FAR[NEWER][0], ERF_NEAR[NEWER][0])
    for term in tl.static_range(1, 7):
        polynomial = tl.fma(polynomial, variable, tl.where(far, ERF_FAR[NEWER][term], ERF_NEAR[NEWER][term]))
    factor = tl.where(far, tl.abs(x) * -1.0, x)
    product = tl.fma(polynomial, factor, factor)
    return tl.where(far, (1.0 - tl.exp2(product)) * tl.where(x < 0, -1.0, 1.0), product)


@triton.jit
def gelu(x, NEWER_ERF: tl.constexpr):
    return x * 0.5 * (1.0 + erf(x * ROOT_HALF, NEWER_ERF))


@triton.jit
def gelu_backward(gradient, x, NEWER_ERF: tl.constexpr):
    density = libdevice.exp(x * -0.5 * x) * NORMAL_PEAK
    return gradient * tl.fma(1.0 + erf(x * ROOT_HALF, NEWER_ERF), 0.5, x * density)


@triton.jit
def _tanh_of_cubic(x):
    return libdevice.tanh(tl.fma(x * x * x, CUBIC, x) * TANH_SCALE)


@triton.jit
def gelu_tanh(x):
    return x * 0.5 * (1.0 + _tanh_of_cubic(x))


@triton.jit
def gelu_tanh_backward(gradient, x):
    tanh = _tanh_of_cubic(x)
    inner_slope = tl.fma(x * x, CUBIC_SLOPE, 1.0) * TANH_SCALE
    return gradient * tl.fma(1.0 + tanh, 0.5, x * 0.5 * tl.fma(tanh * -1.0, tanh, 1.0) * inner_slope)

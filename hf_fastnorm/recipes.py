"""The recipes: norms that have a name, in plain PyTorch. They are traced like any model's code."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .program.operations import LARGEST_CODE, quantise
from .program.program import HALF_DTYPES

Measure = Callable[[Tensor, float], Tensor]  # from float32 rows and eps, what an RMSNorm takes the root of


def variance(wide: Tensor, eps: float) -> Tensor:
    return wide.pow(2).mean(-1, keepdim=True) + eps


def _unit(x: Tensor, eps: float, measure: Measure) -> Tensor:
    wide = x.float()
    return wide * torch.rsqrt(measure(wide, eps))


def _weighted(unit: Tensor, weight: Tensor | None) -> Tensor:
    return unit if weight is None else weight * unit


def llama(x: Tensor, weight: Tensor | None, eps: float, measure: Measure = variance) -> Tensor:
    return _weighted(_unit(x, eps, measure).to(x.dtype), weight)


def fp32(x: Tensor, weight: Tensor | None, eps: float, measure: Measure = variance) -> Tensor:
    return _weighted(_unit(x, eps, measure), weight).to(x.dtype)


def gemma(x: Tensor, weight: Tensor | None, eps: float, measure: Measure = variance) -> Tensor:
    return fp32(x, None if weight is None else 1.0 + weight.float(), eps, measure)


def t5(x: Tensor, weight: Tensor | None, eps: float, measure: Measure = variance) -> Tensor:
    dtype = weight.dtype if weight is not None and weight.dtype in HALF_DTYPES else torch.float32
    return _weighted((x * torch.rsqrt(measure(x.float(), eps))).to(dtype), weight)


RMS_RECIPES: dict[str, Callable[..., Tensor]] = {"llama": llama, "fp32": fp32, "gemma": gemma, "t5": t5}


class Given(NamedTuple):
    """The arguments of a direct call. Each recipe reads those that it has a use for."""

    eps: float
    scale: float
    measure: Measure
    x: Tensor
    residual: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    row_scale: Tensor | None = None


Results = dict[str, Tensor]


def _plus(x: Tensor, other: Tensor | None) -> Tensor:
    return x if other is None else x + other


def _float(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.float()


def _weighted_unit(x: Tensor, given: Given) -> Tensor:
    return _weighted(_unit(x, given.eps, given.measure), given.weight)


def _rms(norm: Callable[..., Tensor], given: Given) -> Results:
    total = _plus(_plus(given.x, given.bias), given.residual)
    return {"output": norm(total, given.weight, given.eps, given.measure), "sum": total}


def _layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Results:
    output, mean, rstd = torch.native_layer_norm(x, x.shape[-1:], weight, bias, eps)
    return {"output": output, "mean": mean, "rstd": rstd}


def _layer(given: Given) -> Results:
    total = _plus(given.x, given.residual)
    return {**_layer_norm(total, given.weight, given.bias, given.eps), "sum": total}


def _layer_autocast(given: Given) -> Results:
    total = _plus(given.x, given.residual)
    return {**_layer_norm(total.float(), _float(given.weight), _float(given.bias), given.eps), "sum": total}


def _torch_rms(given: Given) -> Results:
    total = _plus(given.x, given.residual)
    output = F.rms_norm(total.float(), total.shape[-1:], _float(given.weight), given.eps)
    return {"output": output.to(total.dtype), "sum": total}


def _quantised(dtype: torch.dtype, given: Given) -> Results:
    total = _plus(given.x, given.residual)
    values = _weighted_unit(total, given)
    return {"output": quantise(values if given.row_scale is None else values / given.row_scale, dtype), "sum": total}


def _finding_scale(dtype: torch.dtype, given: Given) -> Results:
    total = _plus(given.x, given.residual)
    values = _weighted_unit(total, given)
    largest = values.abs().amax(-1, keepdim=True)
    # By a tensor, because CUDA turns division by a number into multiplication by its reciprocal.
    scale = (largest / torch.full_like(largest, LARGEST_CODE[dtype])).clamp_min(torch.finfo(torch.float32).tiny)
    return {"output": quantise(values / scale, dtype), "found_scale": scale, "sum": total}


def _scaled_sum(given: Given) -> tuple[Tensor, Tensor]:
    """`x * scale + residual` in float32, and as it is stored."""
    assert given.residual is not None
    factor = given.scale if given.row_scale is None else given.scale * given.row_scale
    wide = given.x.float() * factor + given.residual.float()
    return wide, wide.to(given.residual.dtype)


def _scaled_input(given: Given) -> Results:
    wide, total = _scaled_sum(given)
    output = _weighted(_unit(wide, given.eps, given.measure).to(total.dtype), given.weight)
    return {"output": output.to(total.dtype), "sum": total}


def _dequantise_int8(given: Given) -> Results:
    wide, total = _scaled_sum(given)
    return {"output": quantise(_weighted_unit(wide, given), torch.int8), "sum": total}


def _scaled_residual(given: Given) -> Results:
    x, residual = _plus(given.x, given.bias), given.residual
    assert residual is not None
    output = _weighted_unit(x.float() + residual.float() * given.scale, given)
    return {"output": output.to(residual.dtype), "sum": x + residual * given.scale}


def _scaled_residual_post(given: Given) -> Results:
    output = _scaled_residual(given)["output"]
    return {"output": output, "sum": output.clone()}


LAYER_RECIPES: dict[str, Callable[[Given], Results]] = {"layer": _layer, "layer_autocast": _layer_autocast}
QUANTISING_RECIPES: dict[str, Callable[[Given], Results]] = {
    "int8": partial(_quantised, torch.int8),
    "int8_finding_scale": partial(_finding_scale, torch.int8),
    "float8": partial(_quantised, torch.float8_e4m3fn),
    "float8_finding_scale": partial(_finding_scale, torch.float8_e4m3fn),
    "dequantise_int8": _dequantise_int8,
}
# All that can be called directly. The registered operators take these names, and those of the results, so exported
# programs hold them.
RECIPES: dict[str, Callable[[Given], Results]] = {
    **{name: partial(_rms, norm) for name, norm in RMS_RECIPES.items()},
    **LAYER_RECIPES,
    **QUANTISING_RECIPES,
    "torch_rms": _torch_rms,
    "scaled_input": _scaled_input,
    "scaled_residual": _scaled_residual,
    "scaled_residual_post": _scaled_residual_post,
    "dequantise_add": lambda given: {"output": _scaled_sum(given)[1]},
    "add": lambda given: {"output": _plus(given.x, given.residual)},
}

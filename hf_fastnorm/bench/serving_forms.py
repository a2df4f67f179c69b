"""Cases that time each serving form against a copy of the bytes that it must move."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import ops, serving
from ..program.operations import LARGEST_CODE, quantise
from .operations import EPS, Cases, copying, large_size, random, rotating, unit_rows
from .timing import OURS, STOCK, Case

SCALE = 2**-7  # wherever a form takes one
BF16, INT8, FP8 = torch.bfloat16, torch.int8, torch.float8_e4m3fn

ALONE, ADDED, DEQUANTISED = (BF16,), (BF16, BF16), (torch.int32, BF16)  # the dtypes of x and of any residual


class ServingForm(NamedTuple):
    inputs: tuple[torch.dtype, ...]
    bytes_per_value: int
    ours: Callable[..., Any]
    stock: Callable[..., Tensor]  # its first result, in plain PyTorch


def _forms(weight: Tensor, bias: Tensor, row_scale: Tensor) -> dict[str, ServingForm]:
    def module(cls: type[nn.Module], *arguments: float, **keywords: Any) -> Callable[..., Any]:
        norm = cls(len(weight), *arguments)
        norm.weight = nn.Parameter(weight, requires_grad=False)
        return partial(norm, **keywords)

    def llama(x: Tensor) -> Tensor:
        return weight * unit_rows(x).to(BF16)

    def weighted(x: Tensor) -> Tensor:
        return weight * unit_rows(x)

    def dequantised(x: Tensor, residual: Tensor) -> Tensor:
        return x.float() * (SCALE * row_scale) + residual.float()

    def fitted(x: Tensor, dtype: torch.dtype = INT8) -> Tensor:
        values = weighted(x)
        largest = values.abs().amax(-1, keepdim=True)
        # By a tensor, because CUDA turns division by a number into multiplication by its reciprocal.
        return quantise(values / (largest / torch.full_like(largest, LARGEST_CODE[dtype])), dtype)

    quantising = partial(ops.rms_norm_quant, weight=weight)
    return {
        "RMSNorm": ServingForm(ALONE, 4, module(serving.RMSNorm), llama),
        "RMSNorm with a residual": ServingForm(
            ADDED, 8, module(serving.RMSNorm, scale=SCALE), lambda x, other: llama(x.float() * SCALE + other.float())
        ),
        "GemmaRMSNorm with a residual": ServingForm(
            ADDED,
            8,
            module(serving.GemmaRMSNorm),
            lambda x, other: ((1 + weight.float()) * unit_rows(x + other)).to(BF16),
        ),
        "rms_norm": ServingForm(
            ALONE, 4, partial(serving.rms_norm, weight=weight, eps=EPS), lambda x: weighted(x).to(BF16)
        ),
        "residual_rms_norm": ServingForm(
            ADDED,
            8,
            lambda x, other: serving.residual_rms_norm(x, weight, EPS, SCALE, other, bias),
            lambda x, other: weighted((x + bias).float() + other.float() * SCALE).to(BF16),
        ),
        "RMSNormQuant": ServingForm(ALONE, 3, module(serving.RMSNormQuant), lambda x: quantise(weighted(x), INT8)),
        "AddResidualRMSNormQuant": ServingForm(
            ADDED, 7, module(serving.AddResidualRMSNormQuant), lambda x, other: quantise(weighted(x + other), INT8)
        ),
        "DequantAddResidualRMSNormQuant": ServingForm(
            DEQUANTISED,
            9,
            module(serving.DequantAddResidualRMSNormQuant, SCALE, scale=row_scale),
            lambda x, other: quantise(weighted(dequantised(x, other)), INT8),
        ),
        "DequantAddResidual": ServingForm(
            DEQUANTISED,
            8,
            partial(serving.DequantAddResidual(SCALE), scale=row_scale),
            lambda x, other: dequantised(x, other).to(BF16),
        ),
        "AddResidual": ServingForm(ADDED, 6, serving.AddResidual(), torch.add),
        "rms_norm_quant, int8": ServingForm(ALONE, 3, quantising, fitted),
        "rms_norm_quant, fp8": ServingForm(ALONE, 3, partial(quantising, dtype=FP8), partial(fitted, dtype=FP8)),
        "rms_norm_quant, given scale": ServingForm(
            ALONE, 3, partial(quantising, scale=row_scale), lambda x: quantise(weighted(x) / row_scale, INT8)
        ),
        "add_rms_norm_quant, int8": ServingForm(
            ADDED, 7, partial(ops.add_rms_norm_quant, weight=weight), lambda x, other: fitted(x + other)
        ),
    }


def _case(form: ServingForm, device: torch.device) -> Case:
    """Stock runs first, on inputs that nothing has overwritten yet."""
    rows, width, clock = large_size(device)

    def new_input(dtype: torch.dtype) -> Tensor:
        return random(device, rows, width) if dtype == BF16 else (100 * random(device, rows, width)).to(dtype)

    def ours(*inputs: Tensor) -> Tensor:
        results = form.ours(*inputs)
        return results[0] if isinstance(results, tuple) else results

    input_sets = [list(map(new_input, form.inputs)) for _ in range(2)]
    contenders = {STOCK: rotating(form.stock, input_sets), OURS: rotating(ours, input_sets)}
    return Case({**contenders, "copy": copying(rows * width * form.bytes_per_value, device)}, clock)


def serving_cases(device: torch.device) -> Cases:
    rows, width, _ = large_size(device)
    row_scale = (torch.rand(rows, 1, device=device) + 0.5) / 20
    for name, form in _forms(random(device, width), random(device, width), row_scale).items():
        yield f"{name}, {rows} x {width}", partial(_case, form, device)

"""Cases that time each serving form against a copy of the bytes that it must move."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import ops, reference, serving
from ..recipe import NAMED_RECIPES
from .operations import EPS, Cases, copying, large_size, random, rotating
from .timing import OURS, STOCK, Case

SCALE = 2**-7  # wherever a form takes one


class Form(NamedTuple):
    recipe: str
    operands: str
    bytes_per_value: int
    call: Callable[..., Any]  # of x, and of the residual if it has one


def _forms(weight: Tensor, bias: Tensor, row_scale: Tensor) -> dict[str, Form]:
    def module(cls: type[nn.Module], *arguments: float, **keywords: Any) -> Callable[..., Any]:
        norm = cls(len(weight), *arguments)
        norm.weight = nn.Parameter(weight, requires_grad=False)
        return partial(norm, **keywords)

    def residual_rms_norm(x: Tensor, residual: Tensor) -> Any:
        return serving.residual_rms_norm(x, weight, EPS, SCALE, residual, bias)

    quantise, added = partial(ops.rms_norm_quant, weight=weight), "residual weight"
    dequantising = module(serving.DequantAddResidualRMSNormQuant, SCALE, scale=row_scale)
    return {
        "RMSNorm": Form("llama", "weight", 4, module(serving.RMSNorm)),
        "RMSNorm with a residual": Form("scaled_input", added, 8, module(serving.RMSNorm, scale=SCALE)),
        "GemmaRMSNorm with a residual": Form("gemma", added, 8, module(serving.GemmaRMSNorm)),
        "rms_norm": Form("fp32", "weight", 4, partial(serving.rms_norm, weight=weight, eps=EPS)),
        "residual_rms_norm": Form("scaled_residual", f"{added} bias", 8, residual_rms_norm),
        "RMSNormQuant": Form("int8", "weight", 3, module(serving.RMSNormQuant)),
        "AddResidualRMSNormQuant": Form("int8", added, 7, module(serving.AddResidualRMSNormQuant)),
        "DequantAddResidualRMSNormQuant": Form("dequantise_int8", f"{added} row_scale", 9, dequantising),
        "DequantAddResidual": Form(
            "dequantise_add", "residual row_scale", 8, partial(serving.DequantAddResidual(SCALE), scale=row_scale)
        ),
        "AddResidual": Form("add", "residual", 6, serving.AddResidual()),
        "rms_norm_quant, int8": Form("int8_finding_scale", "weight", 3, quantise),
        "rms_norm_quant, fp8": Form("float8_finding_scale", "weight", 3, partial(quantise, dtype=torch.float8_e4m3fn)),
        "rms_norm_quant, given scale": Form("int8", "weight row_scale", 3, partial(quantise, scale=row_scale)),
        "add_rms_norm_quant, int8": Form(
            "int8_finding_scale", added, 7, partial(ops.add_rms_norm_quant, weight=weight)
        ),
    }


def _case(form: Form, fixed: dict[str, Tensor], device: torch.device) -> Case:
    """Stock is the form's definition in plain PyTorch. It runs first, on inputs that nothing has overwritten yet."""
    (rows, width, clock), names = large_size(device), form.operands.split()
    given = {name: tensor for name, tensor in fixed.items() if name in names}
    input_sets = [[random(device, rows, width) for _ in range(1 + ("residual" in names))] for _ in range(2)]
    if form.recipe.startswith("dequantise"):
        input_sets = [[(x * 100).int(), residual] for x, residual in input_sets]

    def stock(x: Tensor, residual: Tensor | None = None) -> Tensor:
        return reference.evaluate(NAMED_RECIPES[form.recipe], EPS, SCALE, x=x, residual=residual, **given)["output"]

    def ours(*inputs: Tensor) -> Tensor:
        results = form.call(*inputs)
        return results[0] if isinstance(results, tuple) else results

    contenders = {STOCK: rotating(stock, input_sets), OURS: rotating(ours, input_sets)}
    return Case({**contenders, "copy": copying(rows * width * form.bytes_per_value, device)}, clock)


def serving_cases(device: torch.device) -> Cases:
    rows, width, _ = large_size(device)
    fixed = {"weight": random(device, width), "bias": random(device, width)}
    fixed["row_scale"] = (torch.rand(rows, 1, device=device) + 0.5) / 20
    for name, form in _forms(**fixed).items():
        yield f"{name}, {rows} x {width}", partial(_case, form, fixed, device)

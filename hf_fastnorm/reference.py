"""Each recipe in plain PyTorch: the definition that kernels are held to, and what runs where there is none."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from .recipe import LARGEST_CODE, Recipe


def evaluate(
    recipe: Recipe,
    eps: float,
    scale: float = 1.0,
    *,
    x: Tensor,
    residual: Tensor | None = None,
    gate: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    row_scale: Tensor | None = None,
) -> dict[str, Tensor]:
    """Returns "output" and "sum", and "variance" and "found_scale" where the recipe has them."""
    if recipe.is_torch_operator:
        total = x if residual is None else x + residual
        return {"output": _torch_operator(recipe, total, weight, bias, eps), "sum": total}

    dtypes = recipe.precisions(x.dtype, _dtype(residual), _dtype(weight))
    held, total = _add(recipe, x if bias is None else x + bias, residual, scale, row_scale)
    results = {"sum": total}
    if recipe.kind == "none":
        return {**results, "output": total}

    if gate is not None and recipe.gate == "before":
        held = held.float() * activate(recipe, gate)
    unit, results["variance"] = _normalise(recipe, held, eps)
    output = unit.to(dtypes.unit)
    if weight is not None:
        output = _factor(recipe, weight) * output
    if gate is not None and recipe.gate == "after":
        output = output * activate(recipe, gate)

    if recipe.quantised is None:
        output = output.to(dtypes.output)
    else:
        if recipe.finds_scale:
            output = output / results.setdefault("found_scale", _fitting_scale(output, recipe.quantised))
        elif row_scale is not None and recipe.add != "scaled_input":
            output = output / row_scale
        output = _quantise(output, recipe.quantised)
    return {**results, "output": output, **({"sum": output} if recipe.post else {})}


def activate(recipe: Recipe, gate: Tensor) -> Tensor:
    return F.silu(gate.float()) if recipe.activation == "silu" else torch.sigmoid(gate.float())


def _dtype(tensor: Tensor | None) -> torch.dtype | None:
    return None if tensor is None else tensor.dtype


def _add(
    recipe: Recipe, x: Tensor, residual: Tensor | None, scale: float, row_scale: Tensor | None
) -> tuple[Tensor, Tensor]:
    """What the norm reads, and the sum as stored."""
    if residual is None:
        return x, x
    if recipe.add == "scaled_input":
        held = x.float() * (scale if row_scale is None else scale * row_scale) + residual.float()
        return held, held.to(residual.dtype)
    if recipe.add == "scaled_residual":
        return x.float() + residual.float() * scale, x + residual * scale
    total = x + residual
    return total, total


def _normalise(recipe: Recipe, x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The rows at unit size, in float32, and the variance with epsilon added."""
    if recipe.group_width is not None:
        unit, variance = _normalise(recipe._replace(group_width=None), x.unflatten(-1, (-1, recipe.group_width)), eps)
        return unit.flatten(-2), variance
    wide = x.float()
    if recipe.kind == "centered":
        wide = wide - wide.mean(-1, keepdim=True)
    measured = wide if recipe.measured_width is None else wide[..., : recipe.measured_width]
    variance = measured.pow(2).mean(-1, keepdim=True) + eps
    rstd = torch.rsqrt(variance) if recipe.root == "rsqrt" else variance.pow(-0.5)
    return (x if recipe.rounding == "t5" else wide) * rstd, variance


def _factor(recipe: Recipe, weight: Tensor) -> Tensor:
    return 1.0 + weight.float() if recipe.weight_offset else weight


def _fitting_scale(values: Tensor, dtype: torch.dtype) -> Tensor:
    largest = values.abs().amax(-1, keepdim=True)
    # By a tensor, because CUDA turns division by a number into multiplication by its reciprocal.
    return (largest / torch.full_like(largest, LARGEST_CODE[dtype])).clamp_min(torch.finfo(torch.float32).tiny)


def _quantise(values: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.int8:
        return values.round().clamp(-128, 127).nan_to_num(0.0).to(dtype)
    return values.clamp(-LARGEST_CODE[dtype], LARGEST_CODE[dtype]).to(dtype)


def operator_arguments(
    recipe: Recipe, x: Tensor, weight: Tensor | None, bias: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The tensors as torch's operator receives them."""
    if weight is not None and recipe.weight_offset:
        weight = weight + 1.0
    if recipe.rounding == "native":
        return x, weight, bias
    return x.float(), None if weight is None else weight.float(), None if bias is None else bias.float()


def _torch_operator(recipe: Recipe, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    given, weight, bias = operator_arguments(recipe, x, weight, bias)
    if recipe.kind == "layer":
        output = F.layer_norm(given, x.shape[-1:], weight, bias, eps)
    else:
        output = F.rms_norm(given, x.shape[-1:], weight, eps)
    return output.to(x.dtype) if recipe.rounding == "fp32" else output


def operator_statistics(recipe: Recipe, x: Tensor, eps: float) -> dict[str, Tensor]:
    """The float32 "mean" and "rstd" that torch's operator finds for the rows of x."""
    given, _, _ = operator_arguments(recipe, x, None, None)
    if recipe.kind == "torch_rms":
        return {"rstd": torch.ops.aten._fused_rms_norm(given, x.shape[-1:], None, eps)[1].float()}
    # On the CPU the statistics come back in the weight's dtype.
    weight = torch.ones(x.shape[-1:], dtype=torch.float32, device=x.device) if x.device.type == "cpu" else None
    _, mean, rstd = torch.native_layer_norm(given, x.shape[-1:], weight, None, eps)
    return {"mean": mean.float(), "rstd": rstd.float()}


def pow_slope(variance: Tensor) -> Tensor:
    """The derivative of `variance.pow(-0.5)`, as autograd forms it."""
    return -0.5 * variance.pow(-1.5)


def rms_backward(
    recipe: Recipe,
    *,
    x: Tensor,
    grad: Tensor,
    variance: Tensor,
    weight: Tensor | None = None,
    slope: Tensor | None = None,
) -> dict[str, Tensor]:
    """Autograd's steps for a plain RMSNorm of x.

    Returns "input_grad", and "weight_grad" with the "products" that it is the sum of. If the recipe splits the
    gradient, what comes through the variance is left out of "input_grad" and returned as "measured_grad".
    """
    unit_dtype = recipe.precisions(x.dtype, None, _dtype(weight)).unit
    wide, rstd = x.float(), torch.rsqrt(variance)
    if unit_dtype == torch.float32:
        grad = grad.float()
    unit_grad = (grad if weight is None else grad * _factor(recipe, weight)).to(unit_dtype).float()

    rstd_grad = (unit_grad * wide).sum(-1, keepdim=True)
    variance_grad = -0.5 * rstd_grad * rstd.pow(3) if slope is None else rstd_grad * slope
    scaled = unit_grad * rstd
    measured = variance_grad.expand(x.shape) / x.shape[-1] * (2.0 * wide)

    results = {"variance_grad": variance_grad, "products": grad * (wide * rstd).to(unit_dtype)}
    if weight is not None:
        results["weight_grad"] = results["products"].sum_to_size(weight.shape).to(weight.dtype)
    if recipe.splits_gradient(x.dtype):
        return {**results, "input_grad": scaled.to(x.dtype), "measured_grad": measured.to(x.dtype)}
    return {**results, "input_grad": (scaled + measured).to(x.dtype)}

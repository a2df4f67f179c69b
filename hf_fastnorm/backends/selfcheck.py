"""Holds a kernel against eager PyTorch, on seeded data, before its first use.

Rounding to half precision hides almost every fault in the order of a sum, so the float32 statistics of each
row are compared as well as the outputs.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce

import torch
from torch import Tensor

from .. import reference
from ..bits import same_bits
from .errors import Mismatch
from .isolation import isolated
from .layout import contiguous_strides, geometry_of, operand_in
from .variant import PARAMETERS, Kernel, Variant, dtype_name

# A wrong order changes about a quarter of all sums, so this many rows miss it once in 10^8 checks.
CHECKED_ROWS = 64
EPS, SCALE, CHAINS = 1e-5, 0.7, 16

Tensors = dict[str, Tensor]

_verdicts: dict[tuple[Kernel, int], bool] = {}


def require_equal(kernel: Kernel, variant: Variant, rows: int, device: torch.device) -> None:
    # Eager picks its order by the row count's power of two.
    rows = min(1 << (rows.bit_length() - 1), CHECKED_ROWS) if variant.exact else CHECKED_ROWS
    if (kernel, rows) not in _verdicts:
        with isolated(device):
            _verdicts[kernel, rows] = _agrees(kernel, variant, rows, device)
    if not _verdicts[kernel, rows]:
        what = f"{variant.recipe}{' backward' if variant.backward else ''}"
        advice = '; numerics="batch_invariant" keeps the speed without that promise' if variant.exact else ""
        raise Mismatch(
            f"{what} in {dtype_name(variant.dtype('x'))} at width {variant.width} failed the self-check against "
            f"torch {torch.__version__}{advice}"
        )


def _agrees(kernel: Kernel, variant: Variant, rows: int, device: torch.device) -> bool:
    expect = _expected_backward if variant.backward else _expected_forward
    shape, launch = (rows, variant.width), None
    pairs: dict[str, list[tuple[Tensor, Tensor]]] = {}
    for batch in _seeded_batches(variant, rows, device):
        inputs, expected = expect(variant, batch)
        actual = {name: torch.empty_like(tensor) for name, tensor in expected.items()}
        tensors = {**inputs, **actual}
        if launch is None:
            operands = {name: operand_in(shape, t.dtype, t.shape, t.stride()) for name, t in tensors.items()}
            geometry = geometry_of(shape, operands, contiguous_strides(shape))
            launch = kernel.bind(geometry._replace(chains=CHAINS * variant.has("partial_sums")), EPS, SCALE)
        if not launch(*tensors.values()):
            return False
        for name in expected:
            pairs.setdefault(name, []).append((actual[name], expected[name]))

    compare = same_bits if variant.exact else _close
    return all(compare(*map(torch.cat, zip(*results, strict=True))) for results in pairs.values())


def _close(actual: Tensor, expected: Tensor) -> bool:
    """For the batch-invariant order, which may differ from eager's by a rounding or two."""
    roundings = 4 * max(torch.finfo(expected.dtype).eps, 1e-3) if expected.is_floating_point() else 0.01
    return bool(((actual.float() - expected.float()).abs() <= roundings * expected.float().abs().max()).all())


def _seeded_batches(variant: Variant, rows: int, device: torch.device) -> Iterator[Tensors]:
    generator = torch.Generator().manual_seed(0)

    def draw(name: str, dtype: torch.dtype) -> Tensor:
        shape = (1 if name in PARAMETERS else CHECKED_ROWS, 1 if name == "row_scale" else variant.width)
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        if name == "row_scale":
            values = values.abs() / 16 + 0.01
        elif name not in PARAMETERS:
            # Spread over several binades, or the squares of half-precision values would add up without rounding.
            values = (values * values.abs() + 0.25) * (1 if dtype.is_floating_point else 100)
            values[::3, -8:] *= 16  # the last columns take a path of their own, which must weigh enough to show
        return values.to(dtype).to(device)

    drawn = ("x", "residual", "gate", "weight", "bias", "row_scale", "grad")
    data = {name: draw(name, dtype) for name, dtype in variant.dtypes if name in drawn}
    for first in range(0, CHECKED_ROWS, rows):
        batch = {
            name: values[0] if name in PARAMETERS else values[first : first + rows] for name, values in data.items()
        }
        yield {name: values.clone() if values.data_ptr() % 16 else values for name, values in batch.items()}


def _expected_forward(variant: Variant, inputs: Tensors) -> tuple[Tensors, Tensors]:
    expected = reference.evaluate(variant.recipe, EPS, SCALE, **inputs)
    if variant.recipe.is_torch_operator:
        expected.update(reference.operator_statistics(variant.recipe, expected["sum"], EPS))
    if not variant.has("residual"):
        del expected["sum"]
    return inputs, {name: tensor.to(variant.dtype(name) or tensor.dtype) for name, tensor in expected.items()}


def _expected_backward(variant: Variant, inputs: Tensors) -> tuple[Tensors, Tensors]:
    """Asks autograd itself, wherever it has the value to show."""
    x = inputs["x"].detach().requires_grad_()
    # One copy of the weight for each row, so that its gradient is the products before they are summed.
    weight = inputs["weight"].expand(x.shape).clone().requires_grad_() if variant.has("weight") else None
    with torch.enable_grad():
        forward = reference.evaluate(variant.recipe, EPS, x=x, weight=weight)
    leaves = [x, forward["variance"], *([] if weight is None else [weight])]
    input_grad, variance_grad, *weight_grad = torch.autograd.grad(forward["output"], leaves, inputs["grad"])

    inputs = {**inputs, "variance": forward["variance"].detach()}
    if variant.has("slope"):
        inputs["slope"] = reference.pow_slope(inputs["variance"])
    written_out = reference.rms_backward(variant.recipe, **inputs)
    expected = {name: written_out[name] for name in ("input_grad", "measured_grad", "products") if variant.has(name)}

    if variant.has("partial_sums"):
        expected["partial_sums"] = reduce(torch.add, written_out["products"].float().split(CHAINS))

    whole = (
        expected["input_grad"] + expected["measured_grad"] if "measured_grad" in expected else expected["input_grad"]
    )
    faithful = same_bits(whole, input_grad) and all(
        same_bits(written_out["products"].to(each.dtype), each) for each in weight_grad
    )
    if not faithful:  # no kernel gives NaN here, so none can pass
        variance_grad = torch.full_like(variance_grad, torch.nan)
    return inputs, {**expected, "variance_grad": variance_grad}

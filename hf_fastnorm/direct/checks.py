"""Argument checks for the functions that users call directly. They run before anything is written."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ..program.program import FLOAT_DTYPES
from ..recipes import QUANTISING_RECIPES
from .request import Names, Request

OVERLAP_EFFORT = 100_000  # candidate solutions that NumPy may try


def require_tensors(operands: Mapping[str, object]) -> None:
    for name, value in operands.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")


def number(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | np.floating):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    return float(value)


def require_eps(eps: float) -> None:
    if not number("eps", eps) >= 0:
        raise ValueError(f"eps must be zero or more, not {eps}")


def require_valid(request: Request, names: Names, tensors: Sequence[Tensor]) -> None:
    """All that follows from the tensors' types, shapes, dtypes and devices."""
    operands = dict(zip(names, tensors, strict=True))
    require_tensors(operands)
    _require_consistent(request.recipe, operands, request.same_dtype)
    if "output" in operands:
        _require_no_gradients(operands)


def _require_consistent(recipe: str, operands: Mapping[str, Tensor], same_dtype: bool) -> None:
    x, quantises = operands["x"], recipe in QUANTISING_RECIPES
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"the input must have the shape (..., hidden) with hidden > 0, not {tuple(x.shape)}")
    for name, tensor in operands.items():
        label = {"x": "input", "sum": "residual output", "row_scale": "scale"}.get(name, name)
        expected = x.shape[-1:] if name in ("weight", "bias") else x.shape
        if name != "row_scale" and tensor.shape != expected:
            raise ValueError(f"the {label} must have the shape {tuple(expected)}, not {tuple(tensor.shape)}")
        if tensor.device != x.device:
            raise ValueError(f"the {label} is on the device {tensor.device}, but the input is on {x.device}")
        dequantised = name == "x" and tensor.dtype == torch.int32 and recipe.startswith("dequantise")
        if dequantised or (name == "output" and quantises):
            continue
        if tensor.dtype not in FLOAT_DTYPES and (same_dtype or quantises or tensor.dtype != torch.float64):
            raise TypeError(f"the {label} must have the dtype float32, float16 or bfloat16, not {tensor.dtype}")
        if same_dtype and name not in ("weight", "row_scale") and tensor.dtype != x.dtype:
            raise TypeError(f"the {label} must have the input's dtype, {x.dtype}, not {tensor.dtype}")


def per_row_scale(scale: Tensor, x: Tensor) -> Tensor:
    """A view of one scale, or one for each row, that broadcasts against x."""
    require_tensors({"scale": scale, "the input": x})
    if scale.dtype != torch.float32:
        raise TypeError(f"scale must have the dtype float32, not {scale.dtype}")
    if scale.numel() == 1:
        return scale.reshape(1)
    rows = x.shape[:-1]
    if scale.shape not in (rows, (*rows, 1), (math.prod(rows),), (math.prod(rows), 1)):
        raise ValueError(
            f"scale must hold one value or one for each row, {tuple(rows)}, but its shape is {tuple(scale.shape)}"
        )
    return scale.reshape(*rows, 1)


def _require_no_gradients(operands: Mapping[str, Tensor]) -> None:
    """The weight is exempt: it is only read, and parameters require gradients by default."""
    for name, tensor in operands.items():
        if torch.is_grad_enabled() and tensor.requires_grad and name != "weight":
            raise RuntimeError(
                f"an in-place call cannot track gradients, but `{name}` requires grad: "
                "use torch.no_grad(), or hf_fastnorm.ops"
            )


def require_separate(names: Names, inputs: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    """A target may be the very memory of x or the residual. Any other overlap would be a race."""
    for place, target in enumerate(targets, len(inputs)):
        name, storage = names[place], _storage_range(target)
        if not target.is_contiguous() and _overlaps_itself(target):
            raise ValueError(f"the buffer for the {name} overlaps itself, as an expanded tensor does")
        if target.is_inference() and not torch.is_inference_mode_enabled():
            raise RuntimeError(
                f"the buffer for the {name} is an inference tensor: write to it under torch.inference_mode()"
            )
        for index, tensor in enumerate(inputs):
            if (
                tensor is not target
                and _overlap(target, storage, tensor)
                and not (names[index] in ("x", "residual") and _coincide(target, tensor))
            ):
                raise ValueError(f"the buffer for the {name} partly overlaps `{names[index]}`")
    if len(targets) == 2 and _overlap(target, storage, targets[0]):
        raise ValueError("the buffers for the output and the residual output overlap")


def _overlaps_itself(tensor: Tensor) -> bool:
    steps = sorted((stride, size) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1)
    reaches = itertools.accumulate(((size - 1) * stride for stride, size in steps), initial=0)
    return tensor.numel() > 0 and any(stride <= reach for (stride, _), reach in zip(steps, reaches, strict=False))


def _coincide(a: Tensor, b: Tensor) -> bool:
    steps = zip(a.shape, a.stride(), b.stride(), strict=False)
    same_steps = all(size == 1 or p == q for size, p, q in steps)
    return (a.data_ptr(), a.dtype, a.shape) == (b.data_ptr(), b.dtype, b.shape) and same_steps


def _storage_range(tensor: Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return (start := storage.data_ptr()), start + storage.nbytes()


def _overlap(a: Tensor, storage_of_a: tuple[int, int], b: Tensor) -> bool:
    start, end = _storage_range(b)
    if storage_of_a[0] >= end or start >= storage_of_a[1]:
        return False
    if a.is_meta or not (a.numel() and b.numel()):
        return False
    return bool(np.may_share_memory(_addresses(a), _addresses(b), max_work=OVERLAP_EFFORT))  # type: ignore[arg-type]


def _addresses(tensor: Tensor) -> np.ndarray:
    """An array over the same addresses, for NumPy to reason about. It is never read."""

    class Described:
        __array_interface__ = {  # noqa: RUF012
            "version": 3,
            "data": (tensor.data_ptr(), True),
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
            "typestr": f"|V{tensor.itemsize}",
        }

    return np.asarray(Described())

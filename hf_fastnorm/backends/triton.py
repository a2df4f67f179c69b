"""The Triton back end: for GPUs where the CUDA one cannot run."""

from __future__ import annotations

import os
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..recipe import Recipe
from .cuda_order import Order, ceil_power_of_two, order_of
from .errors import BackendFailure, Declined
from .layout import Geometry, padded
from .variant import Launch, Variant, dtype_name

NAME = "triton"

WIDEST = 65536


def _interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@cache
def missing() -> str | None:
    try:
        from . import triton_kernels  # noqa: F401
    except ImportError as error:
        return f"Triton does not load ({error}): install triton, or hf_fastnorm[triton]"
    return None if _interpreting() or torch.accelerator.is_available() else "torch sees no GPU"


def serves(device: torch.device) -> bool:
    return device.type in ("cuda", "xpu") or (device.type == "cpu" and _interpreting())


def build(variant: Variant, rows: int, device: torch.device) -> TritonKernel:
    if variant.backward:
        raise Declined("gradients are needed, and the Triton back end has no backward kernel")
    recipe = variant.recipe
    plain = Recipe(recipe.kind, recipe.rounding, recipe.weight_offset, recipe.root)
    if recipe != plain or recipe.kind not in ("rms", "layer") or variant.in_place:
        raise Declined(f"the Triton back end has no kernel for {recipe}{' in place' if variant.in_place else ''}")
    if variant.width > WIDEST:
        raise Declined(f"rows are wider than {WIDEST}")
    return _kernel(variant._replace(dense=False), order_of(variant, rows), device)


def tiling(variant: Variant, order: Order) -> tuple[int, int, int]:
    """Rows for each program, columns for each step of the pass that writes, and warps."""
    columns = min(ceil_power_of_two(variant.width), 2048)
    rows = max(1, min(2048 // columns, 2048 // order.round_width), 2 * (order.round_width <= 128))
    return rows, columns, 4 if order.round_width <= 512 else 8


class TritonKernel:
    def __init__(self, variant: Variant, order: Order, device: torch.device) -> None:
        self._variant, self._order, self._device = variant, order, device
        self._launched = False

    def bind(self, geometry: Geometry, eps: float, scale: float) -> Launch:
        from . import triton_kernels

        variant, recipe, order = self._variant, self._variant.recipe, self._order
        rows_per_program, columns, warps = tiling(variant, order)
        sizes, strides = geometry.levels()
        layouts = {
            name: (*strides[name][: len(sizes)], operand.strides[-1]) for name, operand in geometry.operands.items()
        }
        if recipe.kind == "rms":
            kernel = triton_kernels.rms_norm
            specific = {
                "eps": eps,
                "mean_factor": geometry.mean_factor(variant.width) if variant.exact else 1 / variant.width,
            }
        else:
            kernel, specific = triton_kernels.layer_norm, {"eps": eps}
        settings: dict[str, Any] = {
            **dict.fromkeys(name for name in kernel.arg_names if name in variant.slots),
            **specific,
            **{f"size{level}": size for level, size in enumerate(padded(sizes, 1)[:-1])},
            "row_count": geometry.rows,
            "LEVELS": len(sizes),
            "WIDTH": variant.width,
            "ROWS": rows_per_program,
            "COLUMNS": columns,
            "LANES": order.lanes,
            "GROUPS": order.groups,
            "LANE_VECTOR": order.lane_vector,
            "EXACT": variant.exact,
            "SUM": triton_kernels.FORMATS[dtype_name(variant.precisions.sum)],
            "UNIT": triton_kernels.FORMATS[dtype_name(variant.precisions.unit)],
            "WEIGHT_OFFSET": recipe.weight_offset,
            "num_warps": warps,
            "enable_fp_fusion": False,
        }
        start = kernel[(-(-geometry.rows // rows_per_program),)]
        masks = geometry.alignment_masks() if variant.aligned else bytes(len(layouts))
        index = self._device.index

        def launch(*tensors: Tensor) -> bool:
            if any(tensor.data_ptr() & mask for tensor, mask in zip(tensors, masks, strict=True)):
                return False
            operands = {
                name: (tensor, *layout) for (name, layout), tensor in zip(layouts.items(), tensors, strict=True)
            }
            try:
                with nullcontext() if index is None else torch.accelerator.device_index(index):
                    start(**{**settings, **operands})
            except Exception as error:
                # The first launch, in the self-check, is where Triton looks for its compilers and its driver.
                if self._launched:
                    raise
                raise BackendFailure(f"Triton cannot build the kernel ({type(error).__name__}: {error})") from error
            self._launched = True
            return True

        return launch


_kernel = cache(TritonKernel)

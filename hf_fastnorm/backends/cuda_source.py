"""The CUDA source of one kernel variant: its options as constants, in front of a template from csrc/cuda."""

from __future__ import annotations

from functools import cache
from pathlib import Path

from .cuda_order import Order
from .cuda_shapes import Shape
from .variant import Variant, dtype_name

COLUMN_SUMS = '#include "column_sums.cu"\n'


@cache
def headers() -> dict[str, str]:
    package = Path(__file__).parent.parent
    # Inside the package when installed, beside it in a checkout.
    root = package / "csrc" if (package / "csrc").is_dir() else package.parent / "csrc"
    return {path.name: path.read_text() for path in sorted([*root.glob("*.h"), *root.glob("cuda/*.cu*")])}


def entry_point(variant: Variant) -> str:
    """The name of the kernel, and of its file."""
    return "rms_backward" if variant.backward else "layer_norm" if variant.recipe.is_torch_operator else "rms_norm"


def source(variant: Variant, order: Order, shape: Shape) -> str:
    recipe, steps = variant.recipe, variant.precisions
    formats = {
        "Input": variant.dtype("x"),
        **{_camel(name): variant.dtype(name) for name in ("residual", "gate", "weight", "bias", "output", "grad")},
        **{name.title(): getattr(steps, name) for name in ("sum", "held", "unit", "product")},
    }
    constants = {
        "Kind": f"Kind::{recipe.kind}",
        "Add": f"Add::{recipe.add}",
        "Gating": f"Gating::{recipe.gate}",
        "Activation": f"Activation::{recipe.activation}",
        "WeightOffset": recipe.weight_offset,
        "Post": recipe.post,
        "FindsScale": recipe.finds_scale,
        "ScalesEachRow": variant.has("row_scale") and recipe.add == "scaled_input",
        "DividesOutput": variant.has("row_scale") and recipe.add != "scaled_input",
        "ReturnsApart": variant.has("measured_grad"),
        "StoresProducts": variant.has("products"),
        "SumsChains": variant.has("partial_sums"),
        "Dense": variant.dense,
        "Width": variant.width,
        "MeasuredWidth": variant.measured_width,
        "Aligned": variant.aligned,
        "Exact": variant.exact,
        **{_camel(name): value for name, value in (order._asdict() | shape._asdict()).items()},
    }
    lines = [
        '#include "formats.cuh"',
        '#include "options.h"',
        *(f"using {name} = {dtype_name(dtype)};" for name, dtype in formats.items()),
        *(
            f"constexpr auto k{name} = {value if isinstance(value, str) else str(value).lower()};"
            for name, value in constants.items()
        ),
        f'#include "{entry_point(variant)}.cu"',
    ]
    return "\n".join(lines) + "\n"


def _camel(name: str) -> str:
    return name.title().replace("_", "")

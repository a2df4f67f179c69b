"""What a norm computes, down to where it rounds, as one frozen value."""

from __future__ import annotations

from typing import Literal, NamedTuple

import torch

HALF_DTYPES = (torch.float16, torch.bfloat16)
FLOAT_DTYPES = (*HALF_DTYPES, torch.float32)
LARGEST_CODE = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}


def promoted(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    """`torch.promote_types` for floats, which tracers would record as an operation."""
    return a if a == b else torch.float64 if torch.float64 in (a, b) else torch.float32


class Precisions(NamedTuple):
    """The dtype that each step of a recipe is rounded to."""

    sum: torch.dtype  # the residual sum, as stored
    held: torch.dtype  # what the statistics are taken of
    unit: torch.dtype  # the normalised row, before the weight
    product: torch.dtype  # after the weight
    output: torch.dtype


class Recipe(NamedTuple):
    """`reference.evaluate` defines each field. Whether there is a weight, bias or residual is up to the call."""

    # "rms" and "centered" are written out with `mean`; "layer" and "torch_rms" are torch's own operators.
    kind: Literal["rms", "centered", "layer", "torch_rms", "none"] = "rms"
    # "llama": to the input's dtype before the weight. "t5": to a half-precision weight's dtype before it.
    # "fp32": once, at the end. "native": as torch's operator does. "autocast": never, so the output is float32.
    rounding: Literal["llama", "t5", "fp32", "native", "autocast"] = "llama"
    weight_offset: bool = False  # multiplies by 1 + weight
    root: Literal["rsqrt", "pow"] = "rsqrt"  # equal results, different gradients
    gate: Literal["none", "before", "after"] = "none"
    activation: Literal["silu", "sigmoid"] = "silu"
    group_width: int | None = None  # normalises each run of this many channels by itself
    measured_width: int | None = None  # takes the statistic from this many first channels
    add: Literal["rounded", "scaled_input", "scaled_residual"] = "rounded"
    post: bool = False  # the sum's buffer receives the output instead
    quantised: torch.dtype | None = None
    finds_scale: bool = False  # quantises each row by its own largest magnitude

    @property
    def is_torch_operator(self) -> bool:
        return self.kind in ("layer", "torch_rms")

    @property
    def has_backward(self) -> bool:
        plain = Recipe("rms", self.rounding, self.weight_offset, self.root)
        return self == plain or self.is_torch_operator

    def splits_gradient(self, dtype: torch.dtype) -> bool:
        """Whether the input reaches the output by two paths with no shared cast, whose gradients arrive apart."""
        return self.kind == "rms" and (dtype == torch.float32 or self.rounding == "t5")

    def precisions(self, x: torch.dtype, residual: torch.dtype | None, weight: torch.dtype | None) -> Precisions:
        stream = x
        if residual is not None:
            stream = promoted(x, residual) if self.add == "rounded" else residual
        held = stream if self.add == "rounded" and self.gate != "before" else torch.float32

        unit = torch.float32
        if self.rounding == "llama":
            unit = stream
        elif self.rounding == "t5" and weight is not None and weight in HALF_DTYPES:
            unit = weight
        product = unit if weight is None else promoted(unit, weight)

        keeps_product = self.rounding in ("llama", "t5", "autocast") and self.gate != "after"
        return Precisions(stream, held, unit, product, self.quantised or (product if keeps_product else stream))

    def __str__(self) -> str:
        kinds = {"rms": "RMSNorm", "centered": "written-out LayerNorm", "layer": "LayerNorm", "torch_rms": "F.rms_norm"}
        gemma = self.kind == "rms" and self.weight_offset
        details = [
            self.rounding != "native" and ("gemma" if gemma else self.rounding),
            self.weight_offset and not gemma and "1 + weight",
            self.gate != "none" and f"{self.activation} gate {self.gate}",
            self.group_width is not None and f"groups of {self.group_width}",
        ]
        listed = ", ".join(detail for detail in details if detail)
        return kinds.get(self.kind, "add") + (f" ({listed})" if listed else "")


RMS_RECIPES = {
    "llama": Recipe(),
    "fp32": Recipe(rounding="fp32"),
    "gemma": Recipe(rounding="fp32", weight_offset=True),
    "t5": Recipe(rounding="t5"),
}
LAYER_NORM = Recipe("layer", "native")
AUTOCAST_LAYER_NORM = Recipe("layer", "autocast")

# Every recipe that a module can be recognised as, the commonest first.
MODULE_RECIPES = (
    *RMS_RECIPES.values(),
    LAYER_NORM,
    AUTOCAST_LAYER_NORM,
    Recipe("layer", "fp32"),
    Recipe("layer", "native", weight_offset=True),
    Recipe("torch_rms", "native"),
    Recipe("torch_rms", "autocast"),
    Recipe("torch_rms", "fp32"),
    Recipe("centered", "fp32"),
    *(recipe._replace(root="pow") for recipe in RMS_RECIPES.values()),
    Recipe(gate="before"),
    Recipe(gate="after"),
    Recipe(gate="after", activation="sigmoid"),
    Recipe(rounding="fp32", gate="before"),
    Recipe(rounding="fp32", gate="after"),
    Recipe(rounding="fp32", gate="after", activation="sigmoid"),
)


def _quantising(recipe: Recipe) -> dict[str, Recipe]:
    return {
        f"{name}{suffix}": recipe._replace(quantised=dtype, finds_scale=finds_scale)
        for name, dtype in (("int8", torch.int8), ("float8", torch.float8_e4m3fn))
        for suffix, finds_scale in (("", False), ("_finding_scale", True))
    }


# Every recipe that can be called directly. The registered operators take these names, so exported programs hold them.
NAMED_RECIPES = {
    **RMS_RECIPES,
    **_quantising(RMS_RECIPES["fp32"]),
    "layer": LAYER_NORM,
    "layer_autocast": AUTOCAST_LAYER_NORM,
    "torch_rms": Recipe("torch_rms", "fp32"),
    "scaled_input": Recipe(add="scaled_input"),
    "scaled_residual": Recipe(rounding="fp32", add="scaled_residual"),
    "scaled_residual_post": Recipe(rounding="fp32", add="scaled_residual", post=True),
    "dequantise_int8": Recipe(rounding="fp32", add="scaled_input", quantised=torch.int8),
    "dequantise_add": Recipe("none", "fp32", add="scaled_input"),
    "add": Recipe("none", "fp32"),
}

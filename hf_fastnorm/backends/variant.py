"""What a kernel is specialised on, and what a back end provides."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch

from ..recipe import Precisions, Recipe

if TYPE_CHECKING:
    from .layout import Geometry

# Operand names, by their index in `Arguments` (csrc/arguments.h).
FORWARD_SLOTS = (
    *("x", "residual", "gate", "weight", "bias", "row_scale"),
    *("output", "sum", "variance", "mean", "rstd", "found_scale"),
)
BACKWARD_SLOTS = (
    *("x", "grad", "", "weight", "partial_sums", "slope"),
    *("input_grad", "measured_grad", "variance", "products", "variance_grad", ""),
)
# Operands that hold one float32 for each row.
ROW_SCALARS = frozenset({"row_scale", "variance", "mean", "rstd", "found_scale", "slope", "variance_grad"})
PARAMETERS = frozenset({"weight", "bias"})


class Variant(NamedTuple):
    recipe: Recipe
    dtypes: tuple[tuple[str, torch.dtype], ...]  # of each input, and of the results that have a full row
    width: int
    aligned: bool  # rows are contiguous and start on vector boundaries
    exact: bool  # sums in eager's order for the row count, not in the batch-invariant one
    in_place: bool = False  # results may overwrite inputs
    dense: bool = False  # aligned, and every tensor's rows follow one another without gaps

    @property
    def backward(self) -> bool:
        return self.has("grad")

    @property
    def slots(self) -> tuple[str, ...]:
        return BACKWARD_SLOTS if self.backward else FORWARD_SLOTS

    @property
    def measured_width(self) -> int:
        return self.recipe.measured_width or self.width

    @property
    def precisions(self) -> Precisions:
        return self.recipe.precisions(dict(self.dtypes)["x"], self.dtype("residual"), self.dtype("weight"))

    def dtype(self, name: str) -> torch.dtype | None:
        return dict(self.dtypes).get(name)

    def has(self, name: str) -> bool:
        return self.dtype(name) is not None


# Takes the tensors in the order of `Geometry.operands`. Returns False, having run nothing, if one is misaligned.
Launch = Callable[..., bool]


class Kernel(Protocol):
    def bind(self, geometry: Geometry, eps: float, scale: float) -> Launch: ...


class Backend(Protocol):
    """A module of this package."""

    NAME: str

    def missing(self) -> str | None:
        """What keeps this back end from running on this machine at all."""

    def serves(self, device: torch.device) -> bool: ...

    def build(self, variant: Variant, rows: int, device: torch.device) -> Kernel:
        """The same object for as long as the code is the same. Raises `Declined`."""


def dtype_name(dtype: torch.dtype | None) -> str:
    """As the kernels' source names it."""
    return "absent" if dtype is None else str(dtype).removeprefix("torch.")

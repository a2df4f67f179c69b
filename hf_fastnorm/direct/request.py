"""What a direct call asks for, and its answer in plain PyTorch."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ..recipes import RECIPES, Given, variance

INPUTS = ("x", "residual", "weight", "bias", "row_scale")
TARGETS = ("output", "sum")

Names = tuple[str, ...]


class Request(NamedTuple):
    """All of a call but its tensors, in types that a registered operator can take."""

    recipe: str
    eps: float
    scale: float = 1.0
    measured_width: int | None = None
    same_dtype: bool = False  # all tensors but the weight and the scale must have one dtype
    numerics: str = "exact"
    backend: str = "auto"


def present(operands: Mapping[str, Tensor | None]) -> tuple[Names, tuple[Any, ...]]:
    """The names and the tensors of the operands that were given."""
    given = {name: tensor for name, tensor in operands.items() if tensor is not None or name == "x"}
    return tuple(given), tuple(given.values())


def evaluate(request: Request, names: Names, results: Names, *tensors: Tensor) -> tuple[Tensor, ...]:
    """The function that is traced, and that runs where there is no kernel."""
    inputs = dict(zip(names, tensors, strict=True))
    found = RECIPES[request.recipe](Given(request.eps, request.scale, partial(_measure, request), **inputs))
    if "variance" in results:
        found["variance"] = _measure(request, found["sum"].float(), request.eps)  # a program has it only once
    return tuple([found[name] if name in TARGETS else found[name].float() for name in results])


def _measure(request: Request, wide: Tensor, eps: float) -> Tensor:
    if request.measured_width is not None:
        wide = wide[..., : request.measured_width]
    return variance(wide, eps)

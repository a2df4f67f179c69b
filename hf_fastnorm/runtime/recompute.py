"""Lets a linear layer's backward pass compute its input again, instead of saving it.

A gated activation's result is a seventh of what a layer saves, and its kernel takes little time.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from ..modes import never_compiled, without_modes
from .checkpoints import saving_hooks
from .inline_cache import Operands

LEAST_BYTES = 16 << 20  # a step with smaller tensors waits for the host, and has memory to spare

_VIEWS = ("ViewBackward0", "UnsafeViewBackward0")
_INPUT_NAMES = {"MmBackward0": "self", "AddmmBackward0": "mat1"}  # under which these save a linear layer's input


class _Recipe(NamedTuple):
    run: Callable[[Operands], Operands]
    operands: Operands
    versions: list[int]
    shape: tuple[int, ...]

    @never_compiled
    def compute(self) -> Tensor:
        if [each._version for each in self.operands] != self.versions:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                "the input of a gated activation"
            )
        with without_modes():
            return self.run(self.operands)[0].view(self.shape)


def recompute_input(result: Tensor, projected: Tensor) -> None:
    """`projected` is a linear layer's output for `result`, which a region has made and nobody else has seen."""
    maker: Any = result.grad_fn
    rerun = getattr(getattr(maker, "node", None), "rerun", None)
    if rerun is None or saving_hooks() is not None or not result.is_contiguous():
        return
    product: Any = projected.grad_fn
    while product is not None and product.name() in _VIEWS:
        product = product.next_functions[0][0]
    name = product and _INPUT_NAMES.get(product.name())
    saved = name and getattr(product, f"_saved_{name}")  # None if the weight is frozen
    if type(saved) is not Tensor or saved.data_ptr() != result.data_ptr() or not saved.is_contiguous():
        return
    kept = maker.saved_tensors
    operands = tuple(kept[place].detach() for place in rerun.places)
    recipe = _Recipe(rerun.run, operands, [each._version for each in operands], saved.shape)
    getattr(product, f"_raw_saved_{name}").register_hooks(lambda _: recipe, _Recipe.compute)

"""Names what a norm computes, for the report."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..errors import Declined
from ..isolation import isolated
from ..modes import without_modes
from ..program.decomposition import Decomposition, decompose
from ..program.lower import lower
from ..program.program import HALF_DTYPES, Program
from ..recipes import RMS_RECIPES
from .survey import CPU, Survey, survey_once


def name_of_norm(module: nn.Module, survey: Survey) -> str:
    """A recipe's name if it is the same program; otherwise its operations."""
    assert survey.operators is not None
    operations = dict.fromkeys(name for name in survey.operations if name not in ("_to_copy", "clone"))
    if "native_layer_norm" in operations:
        name = "LayerNorm"
    elif isinstance(module, nn.RMSNorm):
        name = "F.rms_norm"
    elif recipe := _recipe_of(module, survey):
        name = f"RMSNorm ({recipe})"
    else:
        name = f"norm ({', '.join(operations)})"
    has_weight = len(survey.operators.operands) >= survey.guard.argument_count
    return name if has_weight else f"{name} without a weight"


_recipes: WeakKeyDictionary[Survey, str | None] = WeakKeyDictionary()


def _recipe_of(module: nn.Module, survey: Survey) -> str | None:
    if survey not in _recipes:
        # Only a float32 weight tells "llama" from "t5".
        mixed = survey_once(type(module).forward, (module,), survey.shape, (torch.bfloat16,), torch.float32)
        found = mixed.operators if mixed.is_norm and survey.guard.argument_count == 2 else None
        weights = [each.probe.shape for each in found.operands[1:]] if found else []
        _recipes[survey] = _known(survey.shape, *weights[:1]).get(_essence(found)) if found else None
    return _recipes[survey]


@lru_cache(maxsize=64)
def _known(shape: tuple[int, ...], weight_shape: torch.Size | None = None) -> dict[Hashable, str]:
    x = torch.empty(shape, dtype=torch.bfloat16, device="meta")
    weight = None if weight_shape is None else torch.empty(weight_shape, dtype=torch.float32, device="meta")

    def found(recipe: Callable[..., Tensor]) -> Decomposition | None:
        with without_modes(), isolated(CPU):
            try:
                return decompose(
                    lambda probe: recipe(probe(x), weight if weight is None else probe(weight), 1e-6), [x], False
                )
            except Declined:
                return None

    known = {_essence(each): name for name, recipe in reversed(RMS_RECIPES.items()) if (each := found(recipe))}
    return {essence: name for essence, name in known.items() if essence is not None}


def _essence(found: Decomposition) -> Hashable:
    """The program as one expression, without what leaves the bits alone: widening casts, and the order of factors."""
    try:
        with without_modes(), isolated(CPU):
            program: Program = lower(
                found.operands, found.results, found.results[0].probe.shape[:-1], found.scale
            ).program
    except Declined:
        return None
    terms: list[Any] = []
    for step in program.steps:
        inputs = [terms[each] for each in step.inputs]
        if (
            step.operation == "cast"
            and step.dtype == torch.float32
            and program.steps[step.inputs[0]].dtype in HALF_DTYPES
        ):
            terms.append(inputs[0])
        else:
            commutes = step.operation in ("add", "mul")
            terms.append((step.operation, step.dtype, step.width, frozenset(inputs) if commutes else tuple(inputs)))
    return tuple(terms[store.step] for store in program.stores)

"""Inductor patterns for RMSNorm, read from the decompositions of the recipes."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._inductor.pattern_matcher import MULTIPLE, CallFunction, KeywordArg, MatchContext, PatternExpr, is_match

from ..isolation import isolated
from ..modes import without_modes
from ..program.aten_calls import AtenTensor
from ..program.decomposition import decompose
from ..program.operations import aten
from ..program.program import FLOAT_DTYPES
from ..recipes import RMS_RECIPES

CAST = torch.ops.prims.convert_element_type.default
MUL, POW = aten.mul.Tensor, aten.pow.Tensor_Scalar
EPS = 0.0123  # stands out among a recipe's constants

Dtypes = tuple[torch.dtype, torch.dtype | None]  # of x and of the weight
Recipes = dict[Dtypes, list[str]]  # for some dtypes, several take the very same steps


class PatternNode(NamedTuple):
    """One operation, with the steps that made its arguments. An input is a step whose `target` is its name."""

    target: Any
    arguments: tuple[Any, ...]
    is_half: bool

    @property
    def size(self) -> int:
        return 1 + sum(argument.size for argument in self.arguments if isinstance(argument, PatternNode))


def patterns() -> Iterator[tuple[PatternExpr, Recipes]]:
    """Each pattern, the longest first, with the recipes that it computes for each pair of dtypes.

    A match has the keywords "x", "eps", "dim" and perhaps "weight".
    """
    recipes: defaultdict[PatternNode, Recipes] = defaultdict(dict)
    for name, x_dtype, weight_dtype in itertools.product(RMS_RECIPES, FLOAT_DTYPES, (*FLOAT_DTYPES, None)):
        recipes[_last_step(name, x_dtype, weight_dtype)].setdefault((x_dtype, weight_dtype), []).append(name)
    for step in sorted(recipes, key=lambda step: -step.size):
        for spelling in _spellings(step):
            yield spelling, recipes[step]


def _last_step(name: str, x_dtype: torch.dtype, weight_dtype: torch.dtype | None) -> PatternNode:
    def run(probe_for: Callable[[Tensor], Tensor]) -> Tensor:
        return RMS_RECIPES[name](probe_for(x), None if weight is None else probe_for(weight), EPS)

    def step(value: AtenTensor) -> PatternNode:
        call, is_half = value.call, value.probe.itemsize == 2
        if call is None:
            return PatternNode(("x", "weight")[found.operands.index(value)], (), is_half)
        if call.operator is aten._to_copy.default:
            return PatternNode(CAST, (step(call.inputs[0]), value.probe.dtype), is_half)
        arguments = (
            step(each) if isinstance(each, AtenTensor) else "dim" if isinstance(each, list) else each
            for each in call.split(call.arguments)[0]
        )
        return PatternNode(call.operator, tuple(arguments), is_half)

    with without_modes(), isolated(torch.device("cpu")):
        x = torch.empty(2, 4, dtype=x_dtype, device="cpu")
        weight = None if weight_dtype is None else torch.empty(4, dtype=weight_dtype, device="cpu")
        found = decompose(run, [x], gradients=False)
    return step(found.results[0])


def _spellings(step: PatternNode) -> list[PatternExpr]:
    """The ways to write this step that give the same bits. Who else uses a node is checked after the match."""
    if not step.arguments:
        return [KeywordArg(step.target)]

    def call(target: Any, *arguments: Any) -> PatternExpr:
        return CallFunction(target, *arguments, _users=MULTIPLE)

    def argument(value: Any) -> Any:
        if isinstance(value, PatternNode):
            return _AnyOf(_spellings(value))
        return [KeywordArg("dim")] if value == "dim" else KeywordArg("eps") if value == EPS else value

    def factor(value: PatternNode) -> PatternExpr:
        """A float32 product widens its factors, whether or not a cast says so."""
        narrow = value.arguments[0] if value.target is CAST and not value.is_half else value
        if step.is_half or not narrow.is_half:
            return _AnyOf(_spellings(value))
        return _AnyOf([call(CAST, argument(narrow), torch.float32), *_spellings(narrow)])

    first, *others = step.arguments
    if step.target is MUL:
        return [call(MUL, factor(a), factor(b)) for a, b in itertools.permutations(step.arguments)]
    if step.target is aten.add.Tensor:
        return [call([aten.add.Tensor, aten.add.Scalar], *map(argument, step.arguments))]
    spellings = [call(step.target, *map(argument, step.arguments))]
    if step.target is POW and others == [2]:
        spellings.append(call(MUL, argument(first), argument(first)))
    if step.target is aten.rsqrt.default:
        spellings.append(call(POW, argument(first), -0.5))
    return spellings


class _AnyOf(PatternExpr):
    def __init__(self, choices: list[PatternExpr]) -> None:
        super().__init__()
        self._choices = choices

    def _match(self, node: fx.Node, ctx: MatchContext) -> Any:
        for choice in self._choices:
            if is_match(result := ctx.match(choice, node)):
                break
        return result

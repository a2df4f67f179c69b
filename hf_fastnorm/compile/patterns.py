"""Inductor patterns for RMSNorm, derived by running each recipe's reference and recording its operations."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._inductor.pattern_matcher import MULTIPLE, CallFunction, KeywordArg, MatchContext, PatternExpr, is_match
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from .. import reference
from ..recipe import FLOAT_DTYPES, RMS_RECIPES

aten = torch.ops.aten
CAST = torch.ops.prims.convert_element_type.default
MUL, POW = aten.mul.Tensor, aten.pow.Tensor_Scalar
EPS = 0.0123  # stands out among the reference's constants

Dtypes = tuple[torch.dtype, torch.dtype | None]  # of x and of the weight


class Step(NamedTuple):
    """One operation, with the steps that made its arguments. An input is a step whose `target` is its name."""

    target: Any
    arguments: tuple[Any, ...]
    is_half: bool

    @property
    def size(self) -> int:
        return 1 + sum(argument.size for argument in self.arguments if isinstance(argument, Step))


def patterns() -> Iterator[tuple[PatternExpr, dict[Dtypes, str]]]:
    """Each pattern, the longest first, with the recipe that it computes for each pair of dtypes.

    A match has the keywords "x", "eps", "dim" and perhaps "weight".
    """
    recipes: defaultdict[Step, dict[Dtypes, str]] = defaultdict(dict)
    for name, x_dtype, weight_dtype in itertools.product(RMS_RECIPES, FLOAT_DTYPES, (*FLOAT_DTYPES, None)):
        recipes[_record(name, x_dtype, weight_dtype)].setdefault((x_dtype, weight_dtype), name)
    for step in sorted(recipes, key=lambda step: -step.size):
        for spelling in _spellings(step):
            yield spelling, recipes[step]


def _record(name: str, x_dtype: torch.dtype, weight_dtype: torch.dtype | None) -> Step:
    with _disable_current_modes(), torch.inference_mode(False):
        inputs = {"x": torch.ones(2, 4, dtype=x_dtype, device="cpu")}
        if weight_dtype is not None:
            inputs["weight"] = torch.ones(4, dtype=weight_dtype, device="cpu")
        with _Recorder(inputs) as recorder:
            output = reference.evaluate(RMS_RECIPES[name], EPS, 1.0, **inputs)["output"]
    return recorder.steps[output]


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: dict[str, Tensor]) -> None:
        super().__init__()
        self.steps = {tensor: Step(name, (), tensor.itemsize == 2) for name, tensor in inputs.items()}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is aten._to_copy.default:
            func, args = CAST, (args[0], result.dtype)
        arguments = (
            self.steps[each] if isinstance(each, Tensor) else "dim" if isinstance(each, list) else each for each in args
        )
        self.steps[result] = Step(func, tuple(arguments), result.itemsize == 2)
        return result


def _spellings(step: Step) -> list[PatternExpr]:
    """The ways to write this step that give the same bits. Who else uses a node is checked after the match."""
    if not step.arguments:
        return [KeywordArg(step.target)]

    def call(target: Any, *arguments: Any) -> PatternExpr:
        return CallFunction(target, *arguments, _users=MULTIPLE)

    def argument(value: Any) -> Any:
        if isinstance(value, Step):
            return _AnyOf(_spellings(value))
        return [KeywordArg("dim")] if value == "dim" else KeywordArg("eps") if value == EPS else value

    def factor(value: Step) -> PatternExpr:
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

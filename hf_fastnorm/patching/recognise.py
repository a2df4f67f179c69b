"""Finds out which recipe a module computes, by tracing it and comparing with traces of the reference."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, lru_cache, partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import reference
from ..backends.errors import Declined
from ..backends.isolation import isolated
from ..recipe import MODULE_RECIPES, Recipe
from .standin import Settings, StandIn
from .trace import OPERATORS, Trace, Untraceable, trace

CPU = torch.device("cpu")
ROOTS = {"rsqrt", "sqrt", "pow", "std", "linalg_vector_norm"}
STATISTICS = {"mean", "sum", "var", "var_mean", "std", "linalg_vector_norm"}


class Unrecognised(Declined):
    """The module computes no known recipe. `normalises` says whether it still looks like a norm."""

    def __init__(self, reason: str, normalises: bool = False) -> None:
        super().__init__(reason)
        self.normalises = normalises


class Probe(NamedTuple):
    """The circumstances of a trace. What a module computes may depend on any of them."""

    device: torch.device
    shape: tuple[int, ...]
    input_dtypes: tuple[torch.dtype, ...]  # of x, and of the gate if there is one
    parameter_dtype: torch.dtype | None = None  # None: as the module has them
    gradients: bool = False


class Match(NamedTuple):
    recipe: Recipe
    eps: float
    parameters: tuple[str, ...]  # the attributes that hold the weight and the bias, as far as it has them
    settings: Settings
    exact_gradients: bool
    reads_sizes: bool


def probe_shape(ndim: int, row_shape: Sequence[int]) -> tuple[int, ...]:
    return (*(2, 3, 2, 2, 2, 2, 2, 2)[: ndim - len(row_shape)], *row_shape)


def matches(
    module: nn.Module, original: type[nn.Module], probe: Probe, likely: Recipe | None = None
) -> Iterator[Match]:
    """Every recipe that the module computes in these circumstances, and the ambient autocast. At least one."""
    with isolated(probe.device, keep_autocast=True):
        traced, stand_in = _trace_module(module, original, probe)
    parameters = _in_order(module, stand_in.tensors)
    examples = tuple((name, stand_in.tensors[name].shape, stand_in.tensors[name].dtype) for name in parameters)

    found = False
    for recipe in _candidates(traced, probe, examples, likely):
        expected = _trace_reference(recipe, probe, examples)
        if expected is not None and expected.output == traced.output and traced.eps is not None:
            found = True
            exact_gradients = expected.gradients == traced.gradients
            yield Match(recipe, traced.eps, parameters, stand_in.settings, exact_gradients, traced.reads_sizes)
    if not found:
        steps = traced.operations
        normalises = bool(steps & OPERATORS.keys() or (steps & ROOTS and steps & STATISTICS))
        raise Unrecognised(f"it computes no known recipe (its steps: {', '.join(sorted(steps)) or 'none'})", normalises)


def require_same_at_full_size(module: nn.Module, original: type[nn.Module], probe: Probe, shape: Sequence[int]) -> None:
    """For code that reads its input's sizes. Meta tensors have the real shape and take no memory."""
    small = probe._replace(device=torch.device("meta"), gradients=False)
    expected = next(matches(module, original, small))
    found = matches(module, original, small._replace(shape=tuple(shape)), expected.recipe)
    if not any((match.recipe, match.eps) == (expected.recipe, expected.eps) for match in found):
        raise Unrecognised("for this shape it computes something else")


def _trace_module(module: nn.Module, original: type[nn.Module], probe: Probe) -> tuple[Trace, StandIn]:
    leaves = _inputs(probe)
    inputs = list(leaves.values())

    def replace(name: str, tensor: Tensor) -> Tensor:
        with torch.utils._python_dispatch._disable_current_modes():
            return leaves.setdefault(
                f"self.{name}", _example(probe, tensor.shape, probe.parameter_dtype or tensor.dtype)
            )

    try:
        stand_in = StandIn(module, original, replace)
        return trace(partial(stand_in.forward, *inputs), leaves, probe.gradients), stand_in
    except Untraceable as reason:
        raise Unrecognised(str(reason)) from None
    except Exception as error:
        cause = str(error).partition("\n")[0][:120]
        raise Unrecognised(f"it does not run on a {probe.shape} input ({type(error).__name__}: {cause})") from None


def _example(probe: Probe, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.zeros(tuple(shape), dtype=dtype, device=probe.device, requires_grad=probe.gradients)


def _inputs(probe: Probe) -> dict[str, Tensor]:
    return {
        name: _example(probe, probe.shape, dtype)
        for name, dtype in zip(("x", "gate"), probe.input_dtypes, strict=False)
    }


def _in_order(module: nn.Module, names: Mapping[str, Tensor]) -> tuple[str, ...]:
    """The weight first. If this guess is wrong, no reference will match."""
    registered = [*module._parameters, *module._buffers, *names]
    return tuple(sorted(names, key=lambda name: ("bias" in name or "beta" in name, registered.index(name))))


Examples = tuple[tuple[str, torch.Size, torch.dtype], ...]


def _candidates(traced: Trace, probe: Probe, examples: Examples, likely: Recipe | None) -> Iterator[Recipe]:
    group_width = traced.row_width if traced.row_width != probe.shape[-1] else None
    if len(examples) > 2 or (group_width and probe.shape[-1] % group_width):
        return
    for recipe in sorted(
        MODULE_RECIPES, key=lambda recipe: likely is None or recipe != likely._replace(group_width=None)
    ):
        gated = recipe.gate != "none"
        if gated == (len(probe.input_dtypes) == 2) and (len(examples) < 2 or recipe.kind == "layer"):
            if recipe.is_torch_operator:
                if traced.operations & OPERATORS.keys():
                    yield recipe
            else:
                yield recipe._replace(group_width=group_width)


@lru_cache(maxsize=4096)
def _trace_reference(recipe: Recipe, probe: Probe, examples: Examples) -> Trace | None:
    with isolated(probe.device):
        leaves = _inputs(probe)
        operands = dict(leaves)
        for role, (name, shape, dtype) in zip(("weight", "bias"), examples, strict=False):
            operands[role] = leaves[f"self.{name}"] = _example(probe, shape, dtype)
        try:
            return trace(lambda: reference.evaluate(recipe, 1.0, 1.0, **operands)["output"], leaves, probe.gradients)
        except RuntimeError:  # the recipe does not take such operands
            return None


def recognise(module: nn.Module, original: type[nn.Module]) -> Match:
    """What the module computes in general. Each kind of call confirms it for its own device and dtypes."""
    failures = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about our made-up dtypes, not about the user's model
        for probe in _general_probes(module, original):
            try:
                found = list(matches(module, original, probe))
            except Unrecognised as failure:
                failures.append(failure)
                continue
            if len(found) > 1 and found[0].parameters:  # a float32 weight tells the look-alikes apart
                try:
                    also = {
                        match.recipe
                        for match in matches(module, original, probe._replace(parameter_dtype=torch.float32))
                    }
                except Unrecognised:
                    also = set()
                found.sort(key=lambda match: match.recipe not in also)
            return found[0]
    raise max(failures, key=attrgetter("normalises"))


def _general_probes(module: nn.Module, original: type[nn.Module]) -> Iterator[Probe]:
    shapes = [tuple(tensor.shape) for tensor in own_tensors(module).values() if tensor.ndim]
    # A norm without a weight may still insist on the width that it was made for.
    stated = [value[-1] if isinstance(value, tuple) and value else value for value in vars(module).values()]
    widths = [value for value in stated if type(value) is int and 1 < value <= 65536]
    row_shapes = shapes[:1] or [(width,) for width in dict.fromkeys([*widths[:3], 64])]
    takes_gate = len(input_parameters(original.forward)) > 1
    for dtype in (torch.bfloat16, torch.float32):
        for count in (2, 1) if takes_gate else (1,):
            for row_shape in row_shapes:
                yield Probe(CPU, probe_shape(len(row_shape) + 2, row_shape), (dtype,) * count, dtype)


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    held = {**module._parameters, **module._buffers, **vars(module)}
    return {name: value for name, value in held.items() if isinstance(value, Tensor)}


@cache
def input_parameters(forward: Callable[..., Any]) -> tuple[inspect.Parameter, ...]:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return tuple(each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD))

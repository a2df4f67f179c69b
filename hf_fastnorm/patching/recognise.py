"""Finds out which recipe a module computes, by tracing it and comparing with traces of the reference."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import reference
from ..backends.errors import Declined
from ..backends.isolation import isolated
from ..recipe import MODULE_RECIPES, Recipe
from ..runtime.guard import Guard
from ..runtime.modes import without_modes
from ..runtime.tensors import describe_error
from ..runtime.watcher import Refused, Watched, watch
from .stock_torch import replaced_function
from .trace import OPERATORS, Trace, Untraceable, trace

LARGEST_TENSOR = 1 << 20  # no norm's weight is bigger
CPU = torch.device("cpu")
ROOTS = {"rsqrt", "sqrt", "pow", "std", "linalg_vector_norm"}
STATISTICS = {"mean", "sum", "var", "var_mean", "std", "linalg_vector_norm"}


class Unrecognised(Declined):
    """The module computes no known recipe. `normalises` says whether it still looks like a norm."""

    def __init__(self, reason: str, normalises: bool = False, guard: Guard | None = None) -> None:
        super().__init__(reason)
        self.normalises, self.guard = normalises, guard  # a trace that failed has a guard too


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
    guard: Guard  # its operands are those tensors
    exact_gradients: bool
    reads_sizes: bool  # so it might do something else for another shape
    saved: frozenset[str]  # which of "x", "weight" and "bias" autograd saves, rather than something made from them


def probe_shape(ndim: int, row_shape: Sequence[int]) -> tuple[int, ...]:
    return (*(2, 3, 2, 2, 2, 2, 2, 2)[: ndim - len(row_shape)], *row_shape)


def matches(module: nn.Module, probe: Probe, likely: Recipe | None = None) -> Iterator[Match]:
    """Every recipe that the module computes in these circumstances, and the ambient autocast. At least one."""
    if replaced := replaced_function():
        raise Unrecognised(f"`{replaced}` has been replaced")
    with isolated(probe.device, keep_autocast=True):
        traced, watched, names = _trace_module(module, probe)
    order = _in_order(module, names)
    examples = tuple((_leaf(index), watched.probes[index].shape, watched.probes[index].dtype) for index in order)
    parameters, guard = tuple(names[index] for index in order), watched.guard.selecting(order)
    roles = dict(zip(("x", *map(_leaf, order)), ("x", "weight", "bias"), strict=False))
    saved = frozenset(role for leaf, role in roles.items() if leaf in traced.saved)
    reads_sizes = watched.reads_leading_sizes or traced.reshapes

    found = False
    for recipe in _candidates(traced, probe, examples, likely):
        expected = _trace_reference(recipe, probe, examples)
        if expected is not None and expected.output == traced.output and traced.eps is not None:
            found = True
            yield Match(
                recipe, traced.eps, parameters, guard, expected.gradients == traced.gradients, reads_sizes, saved
            )
    if not found:
        steps = traced.operations
        normalises = bool(steps & OPERATORS.keys() or (steps & ROOTS and steps & STATISTICS))
        reason = f"it computes no known recipe (its steps: {', '.join(sorted(steps)) or 'none'})"
        raise Unrecognised(reason, normalises, guard)


def require_same_at_full_size(module: nn.Module, match: Match, probe: Probe, shape: Sequence[int]) -> None:
    """For code that reads its input's sizes. Meta tensors have the real shape and take no memory."""
    small = probe._replace(device=torch.device("meta"), gradients=False)
    expected = next(matches(module, small))
    for found in matches(module, small._replace(shape=tuple(shape)), expected.recipe):
        if (found.recipe, found.eps) == (expected.recipe, expected.eps) and found.guard.checks_the_same_as(match.guard):
            return
    raise Unrecognised("for this shape it computes or reads something else")


def _trace_module(module: nn.Module, probe: Probe) -> tuple[Trace, Watched, dict[int, str]]:
    """Also gives the attribute that holds each operand after the inputs, by the operand's index."""
    leaves = _inputs(probe)
    inputs, own_names = list(leaves.values()), {id(tensor): name for name, tensor in own_tensors(module).items()}
    names: dict[int, str] = {}
    watched: list[Watched] = []

    def probe_for(tensor: Tensor) -> Tensor:
        if any(tensor is each for each in inputs):
            return tensor
        index = len(leaves)
        with without_modes():
            if tensor.numel() > LARGEST_TENSOR or not tensor.is_floating_point():
                raise Declined("that is not a norm's weight")
            leaves[_leaf(index)] = _example(probe, tensor.shape, probe.parameter_dtype or tensor.dtype)
        names[index] = own_names.get(id(tensor), "")
        return leaves[_leaf(index)]

    def forward() -> Any:
        watched.append(watch(type(module).forward, (module, *inputs), {}, probe_for))
        return watched[0].result

    try:
        return trace(forward, leaves, probe.gradients), watched[0], names
    except Refused as refusal:
        reason, guard = str(refusal), refusal.guard
    except (Untraceable, RuntimeError) as error:  # over the result, or the gradients
        reason, guard = str(error) if isinstance(error, Untraceable) else describe_error(error), watched[0].guard
    raise Unrecognised(reason, guard=guard.selecting(list(names)))


def _leaf(index: int) -> str:
    return f"operand {index}"


def _example(probe: Probe, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.zeros(tuple(shape), dtype=dtype, device=probe.device, requires_grad=probe.gradients)


def _inputs(probe: Probe) -> dict[str, Tensor]:
    return {
        name: _example(probe, probe.shape, dtype)
        for name, dtype in zip(("x", "gate"), probe.input_dtypes, strict=False)
    }


def _in_order(module: nn.Module, names: dict[int, str]) -> list[int]:
    """The weight first. If this guess is wrong, no reference will match."""
    registered = [*own_tensors(module), ""]

    def rank(index: int) -> tuple[bool, int]:
        return "bias" in names[index] or "beta" in names[index], registered.index(names[index])

    return sorted(names, key=rank)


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
            operands[role] = leaves[name] = _example(probe, shape, dtype)
        try:
            return trace(lambda: reference.evaluate(recipe, 1.0, 1.0, **operands)["output"], leaves, probe.gradients)
        except RuntimeError:  # the recipe does not take such operands
            return None


def recognise(module: nn.Module) -> Match:
    """What the module computes in general. Each kind of call confirms it for its own device and dtypes."""
    failures = []  # not the exceptions, whose tracebacks would keep the model alive
    for probe in _general_probes(module):
        try:
            found = list(matches(module, probe))
        except Unrecognised as failure:
            failures.append((str(failure), failure.normalises))
            continue
        # A float32 weight tells the look-alikes apart. Torch's operators, which would warn of it, have none.
        if found[0].parameters and len({match.recipe.rounding for match in found}) > 1:
            with suppress(Unrecognised):
                also = {match.recipe for match in matches(module, probe._replace(parameter_dtype=torch.float32))}
                found.sort(key=lambda match: match.recipe not in also)
        return found[0]
    raise Unrecognised(*max(failures, key=lambda failure: failure[1]))


def _general_probes(module: nn.Module) -> Iterator[Probe]:
    shapes = [tuple(tensor.shape) for tensor in own_tensors(module).values() if tensor.ndim]
    # A norm without a weight may still insist on the width that it was made for.
    stated = [value[-1] if isinstance(value, tuple) and value else value for value in vars(module).values()]
    widths = [value for value in stated if type(value) is int and 1 < value <= 65536]
    row_shapes = shapes[:1] or [(width,) for width in dict.fromkeys([*widths[:3], 64])]
    takes_gate = len(input_parameters(type(module).forward)) > 1
    for dtype in (torch.bfloat16, torch.float32):
        for count in (2, 1) if takes_gate else (1,):
            for row_shape in row_shapes:
                yield Probe(CPU, probe_shape(len(row_shape) + 2, row_shape), (dtype,) * count, dtype)


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    held = {**module._parameters, **module._buffers, **vars(module)}
    return {name: value for name, value in held.items() if isinstance(value, Tensor)}


def input_parameters(forward: Callable[..., Any]) -> tuple[inspect.Parameter, ...]:
    return _input_parameters(forward, getattr(forward, "__code__", None))  # a reload changes only the code


@lru_cache(maxsize=1024)
def _input_parameters(forward: Callable[..., Any], code: Any) -> tuple[inspect.Parameter, ...]:
    if sys.version_info >= (3, 14):  # where annotations are evaluated on demand, and may name what is not there
        from annotationlib import Format

        signature = inspect.signature(forward, annotation_format=Format.FORWARDREF)
    else:
        signature = inspect.signature(forward)
    parameters = list(signature.parameters.values())[1:]
    return tuple(each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD))

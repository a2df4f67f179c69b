"""Finds out whether a module is a norm or an activation, by tracing it on made-up input.

That only decides what is patched. Each kind of real call is traced by itself.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from ..errors import Declined
from ..isolation import isolated
from ..modes import without_modes
from ..program.decomposition import Decomposition, decompose
from ..program.moves import is_view
from ..program.schedule import require_expressible
from ..trace.guard import Guard
from ..trace.tracer import RegionCode
from .candidates import input_parameters, own_tensors

LARGEST_WEIGHT = 1 << 20

CPU = torch.device("cpu")
ANY_INPUT = torch.empty(0, device="meta")

_OPERATORS = {"native_layer_norm", "_fused_rms_norm"}
_ROOTS = {"rsqrt", "sqrt", "pow", "std", "linalg_vector_norm"}
_STATISTICS = {"mean", "sum", "var", "var_mean", "std", "linalg_vector_norm"}


@dataclass(frozen=True, eq=False)
class Survey:
    guard: Guard  # the survey stands while it holds
    operators: Decomposition | None
    objection: str | None  # why no program can do what it does
    shape: tuple[int, ...]  # of the made-up inputs
    subject: Hashable = None  # the same for the calls that it may stand for

    @property
    def operations(self) -> list[str]:
        return [call.name for call in self.operators.calls if not is_view(call)] if self.operators else []

    @property
    def normalises(self) -> bool:
        names = {*self.operations}
        return bool(names & _OPERATORS or (names & _ROOTS and names & _STATISTICS))

    @property
    def is_norm(self) -> bool:
        return self.objection is None and self.normalises

    @property
    def is_activation(self) -> bool:
        return self.objection is None and not {*self.operations} & (_OPERATORS | _STATISTICS)


# Like modules share a survey while one of their users keeps it. Its guard holds classes, and those may hold weights.
_surveys: WeakValueDictionary[int, Survey] = WeakValueDictionary()


def likeness(callee: Any) -> Hashable:
    """The same for the norms of all layers."""
    tensors = own_tensors(callee) if isinstance(callee, nn.Module) else {}
    return type(callee), *((name, tensor.shape) for name, tensor in tensors.items() if not tensor.is_nested)


def survey_forward(module: nn.Module) -> Survey:
    """Of its class's `forward`, which may take a gate after the input."""
    subject, forward = ("forward", likeness(module)), type(module).forward
    most_inputs = min(len(input_parameters(forward)), 2)
    return _known(subject, forward, (module,)) or _survey(subject, forward, (module,), module, most_inputs)


def known_call(callee: Any) -> Survey | None:
    """An earlier `survey_call` that still stands."""
    return _known(likeness(callee), callee, ())


def survey_call(callee: Any) -> Survey:
    """Of calling a function or a module, hooks and all, on one tensor."""
    return _survey(likeness(callee), callee, (), callee if isinstance(callee, nn.Module) else None, 1)


def _known(subject: Hashable, function: Any, first: tuple[Any, ...]) -> Survey | None:
    for reference in _surveys.valuerefs():
        if (known := reference()) is None or known.subject != subject:
            continue
        inputs = (ANY_INPUT,) * (known.guard.argument_count - len(first))
        if known.guard.operands(function, (*first, *inputs), {}) is not None:
            return known
    return None


def _survey(
    subject: Hashable, function: Any, first: tuple[Any, ...], module: nn.Module | None, most_inputs: int
) -> Survey:
    found: list[Survey] = []
    for dtype, count, shape in _attempts(module, most_inputs):
        found.append(survey_once(function, first, shape, (dtype,) * count, dtype))
        if found[-1].objection is None:
            break
    best = replace(max(found, key=lambda each: (each.objection is None, each.normalises)), subject=subject)
    _surveys[id(best)] = best
    return best


def _attempts(module: nn.Module | None, most_inputs: int) -> Iterator[tuple[torch.dtype, int, tuple[int, ...]]]:
    shapes = [tuple(each.shape) for each in own_tensors(module).values() if each.ndim] if module else []
    shapes = [shape for shape in shapes if shape != (1,)] or shapes * isinstance(module, nn.LayerNorm | nn.RMSNorm)
    # A norm without a weight may still insist on the width that it was made for.
    stated = [
        each[-1] if isinstance(each, tuple) and each else each for each in (vars(module) if module else {}).values()
    ]
    widths = [each for each in stated if type(each) is int and 1 < each <= 65536]
    for dtype in (torch.bfloat16, torch.float32):
        for count in range(max(most_inputs, 1), 0, -1):
            for row_shape in shapes[:1] or [(width,) for width in dict.fromkeys([*widths[:3], 64])]:
                yield dtype, count, (2, 3, *row_shape)


def survey_once(
    function: Any,
    first: tuple[Any, ...],
    shape: tuple[int, ...],
    input_dtypes: tuple[torch.dtype, ...],
    weight_dtype: torch.dtype,
) -> Survey:
    """On the CPU, wherever the weights are. Only their shapes count."""

    def made_up(tensor: Tensor) -> Tensor:
        if any(tensor is each for each in inputs):
            return tensor
        if tensor.is_nested or tensor.numel() > LARGEST_WEIGHT or not tensor.is_floating_point():
            raise Declined("that is not a norm's weight")
        return torch.empty(tensor.shape, dtype=weight_dtype, device="meta")

    with without_modes(), isolated(CPU):
        inputs = [torch.empty(shape, dtype=dtype, device="meta") for dtype in input_dtypes]
        code, found, objection = RegionCode(function, (*first, *inputs), {}, made_up), None, None
        try:
            found = decompose(code.run, inputs, gradients=False)
            require_expressible(found.work)
        except Declined as reason:
            objection = str(reason)
    return Survey(code.guard, found, objection, shape)

"""Sizes as run-time values. Arithmetic on them is traced, and a branch on them becomes a check.

No rule infers a result's shape: a play asks the tensor, so it is right for any operation.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from .._compat import TensorBase
from .ir import Trace, Value
from .proxies import ARITHMETIC, COMPARISONS
from .state import State

_RESHAPES = (TensorBase.view, TensorBase.reshape)
_SUMS_ARE_SIZES = type(operator.add((), torch.Size([1]))) is torch.Size  # that depends on torch's version


class Number:
    """Stands for an int or a float. Where Python needs the number itself, as `range` does, the trace specialises."""

    __slots__ = ("example", "tracer", "value")

    def __init__(self, tracer: State, value: Value, example: Any) -> None:
        self.tracer, self.value, self.example = tracer, value, example

    def specialise(self) -> Any:
        return self.tracer.check(self.value, self.example)

    def __bool__(self) -> bool:
        return bool(compute(self.tracer, operator.truth, self))

    def __getattr__(self, name: str) -> Any:
        getattr(self.example, name)  # a mere `hasattr` that fails does not depend on the number
        return getattr(self.specialise(), name)


class Shape(tuple[Any, ...]):
    """Stands for a `torch.Size`."""

    def numel(self) -> Any:
        return math.prod(self)

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Shape(found) if type(index) is slice else found

    def __add__(self, other: Any) -> Any:
        return Shape((*self, *other)) if isinstance(other, tuple) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return Shape((*other, *self)) if isinstance(other, tuple) and _SUMS_ARE_SIZES else NotImplemented

    def __repr__(self) -> str:
        return f"torch.Size({list(self)})"


def compute(tracer: State, function: Callable[..., Any], *operands: Any) -> Any:
    """Traces a function of numbers. One that gives True or False becomes a check, and the code gets the answer."""
    key = function, *[operand.value if type(operand) is Number else repr(operand) for operand in operands]
    if key not in tracer.numbers:
        try:
            example = function(*[operand.example if type(operand) is Number else operand for operand in operands])
        except ArithmeticError:  # at other sizes the code would not get to handle it
            tracer.refuse("its arithmetic on sizes fails")
        value = tracer.add(function, [operand.value if type(operand) is Number else operand for operand in operands])
        tracer.numbers[key] = tracer.check(value, example) if type(example) is bool else Number(tracer, value, example)
    return tracer.numbers[key]


def shape_of(tracer: State, tensor: Value) -> Shape:
    if tensor not in tracer.numbers:
        sizes = enumerate(tensor.shape or ())
        tracer.numbers[tensor] = Shape(
            Number(tracer, tracer.add(TensorBase.size, (tensor, dim)), n) for dim, n in sizes
        )
    return tracer.numbers[tensor]


def extreme(function: Callable[..., Any], tracer: State, *args: Any, **kwargs: Any) -> Any:
    """`min` or `max`. Python's own would branch, and a sliding window would then need a trace for each side."""
    kinds = {type(argument.example) if type(argument) is Number else type(argument) for argument in args}
    if kinds == {int} and not kwargs and Number in map(type, args):
        return compute(tracer, function, *args)
    return function(*args, **kwargs)


def specialised(value: Any) -> Any:
    if type(value) in (tuple, Shape):
        return tuple(map(specialised, value))
    return value.specialise() if type(value) is Number else value


def _binary(function: Callable[[Any, Any], Any], is_reflected: bool) -> Callable[[Number, Any], Any]:
    def method(self: Number, other: Any) -> Any:
        if type(other) is not Number and not issubclass(type(other), int | float):
            return NotImplemented
        left, right = (other, self) if is_reflected else (self, other)
        # The sign of an exponent decides the result's type.
        return compute(self.tracer, function, left, specialised(right) if function is operator.pow else right)

    return method


def _unary(function: Callable[[Any], Any]) -> Callable[[Number], Any]:
    return lambda self: compute(self.tracer, function, self)


def _specialising(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: function(self.specialise(), *args)


for _name in (*ARITHMETIC, *COMPARISONS):
    setattr(Number, f"__{_name}__", _binary(getattr(operator, f"__{_name}__"), is_reflected=False))
for _name in ARITHMETIC:
    setattr(Number, f"__r{_name}__", _binary(getattr(operator, f"__{_name}__"), is_reflected=True))
for _unary_function in (operator.neg, operator.pos, abs, math.ceil, math.floor):
    setattr(Number, f"__{_unary_function.__name__}__", _unary(_unary_function))
for _conversion in (operator.index, int, float, hash, repr, str, format, round):
    setattr(Number, f"__{_conversion.__name__}__", _specialising(_conversion))


def reads_leading_sizes(trace: Trace) -> bool:
    """Whether what the trace does may depend on a size other than its inputs' widths."""
    widths = {value.shape[-1] for value in trace.inputs if value.shape}
    # A size that is only handed on to a view shows in that view's operator.
    decisive = {value for node in trace.nodes if node.function not in _RESHAPES for value in node.inputs}
    for node in trace.nodes:
        if node.function is TensorBase.size and node.result in decisive:
            dims = [node.args[1]]
        elif node.function in (TensorBase.__getitem__, TensorBase.__setitem__):
            dims = _sliced_dimensions(len(node.args[0].shape), node.args[1])
        else:
            continue
        # After a transpose or a flatten, a leading size can be the last one.
        shape = node.args[0].shape
        if any(dim != len(shape) - 1 or shape[dim] not in widths for dim in dims):
            return True
    return False


def _sliced_dimensions(ndim: int, index: Any) -> list[int]:
    """Torch skips a slice whose end lies past the size, so `x[:100]` depends on the size without a sign of it."""
    entries = [entry for entry in (index if isinstance(index, tuple | list) else (index,)) if entry is not None]
    dim, sliced = 0, []
    for entry in entries:
        if isinstance(entry, slice) and entry.stop is not None and dim < ndim:
            sliced.append(dim)
        dim += max(ndim - len(entries) + 1, 0) if entry is ... else 1
    return sliced

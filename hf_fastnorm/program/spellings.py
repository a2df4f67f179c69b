"""Spells a call of one of torch's operators as steps, with the device's own habits: how it takes a Python number,
and which powers it multiplies out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch

from ..errors import Declined
from .aten_calls import AtenCall, AtenTensor
from .operations import FUNCTIONS, LARGEST_CODE
from .program import FLOAT_DTYPES, dtype_name


class Term(NamedTuple):
    """A step that has been written."""

    step: int
    dtype: torch.dtype


Input = Term | float


class Writer(Protocol):
    """Takes the steps for one result of one call. Numbers become constants."""

    def write(self, operation: str, dtype: torch.dtype, *inputs: Input) -> Term: ...

    def elements(self, value: AtenTensor) -> Term:
        """The elements of an input that go into the result, one for one."""

    def rows(self, value: AtenTensor, ordered: bool) -> Term:
        """The whole rows of an input that a statistic is taken of. `ordered`: as they lie in its own memory."""

    def parameter(self, value: AtenTensor) -> Term:
        """A row that all rows share."""


STATISTIC_CALLS = frozenset({"sum", "mean", "amax", "native_layer_norm", "_fused_rms_norm"})


def spell(value: AtenTensor, writer: Writer) -> Term:
    """Raises `Declined`."""
    call = value.call
    assert call is not None
    dtype, arguments = value.probe.dtype, list(call.arguments.values())
    if dtype not in (*FLOAT_DTYPES, torch.bool, *LARGEST_CODE):
        raise Declined(f"there are no kernels for {dtype_name(dtype)}, only float32, float16 and bfloat16")
    if any(each.probe.device != value.probe.device for each in call.inputs):
        raise Declined("it moves tensors between devices, or mixes them")
    if call.name in _SPECIAL:
        return _SPECIAL[call.name](_Speller(writer, value), *arguments)
    for name, function in FUNCTIONS.items():
        same_operator = function.operator.overloadpacket.__name__ == call.name
        same_form = [*call.arguments] == [each.name for each in function.operator._schema.arguments]
        if same_operator and same_form and function.fixed.items() <= {*_plain(call)}:
            return _Speller(writer, value).function(name, *map(call.arguments.get, function.parameters))
    raise Declined(f"no kernel has the operation `{call.name}`")


def _plain(call: AtenCall) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in call.arguments.items() if isinstance(value, str | int | float)]


def _rounded(number: float, dtype: torch.dtype) -> float:
    return float(torch.tensor(float(number), dtype=torch.float64, device="cpu").float().to(dtype))


def _made_by(value: Any, name: str, *numbers: Any) -> AtenTensor | None:
    """The input of the call that made this value, if that is such a call."""
    call = value.call if isinstance(value, AtenTensor) else None
    if call is None or call.name != name or [*call.arguments.values()][1:] != [*numbers]:
        return None
    return call.inputs[0]


class _Speller:
    def __init__(self, writer: Writer, value: AtenTensor) -> None:
        assert value.call is not None
        self._writer, self._value, self._call = writer, value, value.call
        self._dtype, self._on_cpu = value.probe.dtype, value.probe.is_cpu

    def _write(self, operation: str, *inputs: Input) -> Term:
        return self._writer.write(operation, self._dtype, *inputs)

    def _input(self, value: Any, dtype: torch.dtype) -> Input:
        """An argument of an operator that works in this dtype."""
        if isinstance(value, int | float):
            return float(value)
        if not isinstance(value, AtenTensor) or dtype not in FLOAT_DTYPES:
            raise Declined(f"no kernel has this form of `{self._call.name}`")
        own = value.probe.dtype
        if own in FLOAT_DTYPES and dtype not in (own, torch.float32):
            raise Declined(f"`{self._call.name}` takes a {dtype_name(own)} tensor as {dtype_name(dtype)}")
        term = self._writer.elements(value)
        return term if own in FLOAT_DTYPES else self._writer.write("cast", dtype, term)

    def function(self, name: str, *arguments: Any) -> Term:
        if any(isinstance(each, AtenTensor) and each.probe.dtype != self._dtype for each in arguments):
            raise Declined(f"`{name}` is given tensors of several dtypes")
        return self._write(name, *(self._input(each, self._dtype) for each in arguments))

    def arithmetic(self, name: str, *arguments: Any) -> Term:
        return self._write(name, *(self._input(each, self._dtype) for each in arguments))

    def add(self, name: str, a: Any, b: Any, alpha: float) -> Term:
        if alpha != 1:
            raise Declined(f"no kernel has `{name}` with alpha")
        if self._on_cpu:  # a GPU keeps the number in float32
            a, b = (each if isinstance(each, AtenTensor) else _rounded(each, self._dtype) for each in (a, b))
        return self.arithmetic(name, a, b)

    def multiply(self, a: Any, b: Any) -> Term:
        if self._on_cpu and not isinstance(a, AtenTensor):  # only a second factor stays in float32
            a = _rounded(a, self._dtype)
        return self.arithmetic("mul", a, b)

    def divide(self, a: Any, b: Any, rounding_mode: str | None = None) -> Term:
        if rounding_mode is not None or not isinstance(a, AtenTensor):
            raise Declined("no kernel has this form of `div`")
        if self._on_cpu or isinstance(b, AtenTensor):
            return self.arithmetic("div", a, b)
        # A GPU multiplies by the reciprocal, which torch's versions round in different ways.
        return self.arithmetic("mul", a, float(torch.ones((), dtype=torch.float32, device=a.probe.device) / b))

    def power(self, base: Any, exponent: Any) -> Term:
        if not isinstance(base, AtenTensor) or isinstance(exponent, AtenTensor) or exponent in (0, -2):
            raise Declined("no kernel has this form of `pow`")
        if exponent in _ROOTS:
            return self.function(_ROOTS[exponent], base)
        if exponent not in (1, 2, 3) or (exponent == 3 and self._on_cpu and self._dtype == torch.float16):
            return self.function("pow", base, exponent)
        product = factor = self._input(base, self._dtype)
        for _ in range(int(exponent) - 1):
            product = self._write("mul", product, factor)
        assert isinstance(product, Term)
        return product

    def clamp(self, value: AtenTensor, least: Any, most: Any) -> Term:
        if isinstance(least, AtenTensor) or isinstance(most, AtenTensor):
            raise Declined("no kernel clamps by a tensor")
        term = self._input(value, self._dtype)
        for name, limit in (("clamp_min", least), ("clamp_max", most)):
            if limit is not None:
                term = self._write(name, term, float(limit))
        assert isinstance(term, Term)
        return term

    def compare(self, name: str, a: Any, b: Any) -> Term:
        dtype = next(each.probe.dtype for each in (a, b) if isinstance(each, AtenTensor))
        inputs = (
            self._input(each, dtype) if isinstance(each, AtenTensor) else _rounded(each, dtype) for each in (a, b)
        )
        return self._write(name, *inputs)

    def where(self, truth: AtenTensor, a: Any, b: Any) -> Term:
        return self._write("where", self._writer.elements(truth), *(self._input(each, self._dtype) for each in (a, b)))

    def both(self, a: AtenTensor, b: AtenTensor) -> Term:
        if (a.probe.dtype, b.probe.dtype) != (torch.bool, torch.bool):
            raise Declined("no kernel has this form of `and`")
        return self._write("where", self._writer.elements(a), self._writer.elements(b), 0.0)

    def fill(self, size: Any, number: float, *others: Any) -> Term:
        return self._write("cast", _rounded(number, self._dtype))

    def cast(self, value: AtenTensor, *others: Any) -> Term:
        if self._dtype == torch.int8:  # as `quantise` of operations.py writes it
            clamped = _made_by(value, "nan_to_num", 0.0, None, None)
            unclamped = _made_by(_made_by(clamped, "clamp", -128, 127), "round")
        elif self._dtype in LARGEST_CODE:
            unclamped = _made_by(value, "clamp", -LARGEST_CODE[self._dtype], LARGEST_CODE[self._dtype])
        elif self._dtype in FLOAT_DTYPES:
            term = self._writer.elements(value)
            return term if term.dtype == self._dtype else self._write("cast", term)
        else:
            unclamped = None
        if unclamped is None:
            raise Declined(f"no kernel has this cast to {dtype_name(self._dtype)}")
        return self._write("quantise", self._writer.elements(unclamped))

    def reduce(self, name: str, value: AtenTensor, dims: Any = None, *others: Any) -> Term:
        terms = value.probe
        if not terms.ndim or not isinstance(dims, list) or [dim % terms.ndim for dim in dims] != [terms.ndim - 1]:
            raise Declined(f"it takes a `{name}` over other dimensions than the last")
        if name == "amax":
            if (signed := _made_by(value, "abs")) is None:
                raise Declined("no kernel has the operation `amax`, except of magnitudes")
            statistic = self._writer.write("largest_magnitude", torch.float32, self._writer.rows(signed, False))
        else:
            # The CPU's mean casts half-precision values first. Other such sums have an order of their own.
            if terms.dtype != torch.float32 and not (self._on_cpu and name == "mean" and terms.dtype in FLOAT_DTYPES):
                raise Declined(f"it takes a `{name}` of {dtype_name(terms.dtype)} values, not of float32")
            row = self._writer.rows(value, True)
            row = row if row.dtype == torch.float32 else self._writer.write("cast", torch.float32, row)
            statistic = self._writer.write(name, torch.float32, row)
        return statistic if self._dtype == torch.float32 else self._write("cast", statistic)

    def operator_norm(
        self, kind: str, x: AtenTensor, shape: list[int], eps: float | None, *parameters: AtenTensor | None
    ) -> Term:
        """Torch's own LayerNorm or RMSNorm, whose results are the output and then the statistics."""
        given = [each for each in parameters if each is not None]
        if len(shape) != 1:
            raise Declined("it normalises over several dimensions")
        if given and parameters[0] is None:
            raise Declined("there is a bias but no weight")
        if any(each.probe.storage_offset() for each in (x, *given)):  # the address picks the order on a GPU
            raise Declined("it normalises a part of a tensor")
        eps = torch.finfo(torch.float32).eps if eps is None else eps
        row = self._writer.rows(x, False)
        names = ("layer_mean", "layer_rstd") if kind == "layer" else ("rms_rstd",)
        statistics = [self._writer.write(name, torch.float32, row, eps) for name in names]
        if index := self._call.results.index(self._value):
            return statistics[index - 1] if self._dtype == torch.float32 else self._write("cast", statistics[index - 1])
        return self._write(f"{kind}_norm", row, *statistics, eps, *map(self._writer.parameter, given))


_ROOTS = {0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}

# Operators that are more than a line of FUNCTIONS. Each takes the speller, then the operator's arguments.
_SPECIAL: dict[str, Callable[..., Term]] = {
    "_to_copy": _Speller.cast,
    "full": _Speller.fill,
    "neg": lambda s, a: s.arithmetic("neg", a),
    "abs": lambda s, a: s.arithmetic("abs", a),
    "add": lambda s, a, b, alpha: s.add("add", a, b, alpha),
    "sub": lambda s, a, b, alpha: s.add("sub", a, b, alpha),
    "rsub": lambda s, a, b, alpha: s.add("sub", b, a, alpha),
    "mul": _Speller.multiply,
    "div": _Speller.divide,
    "pow": _Speller.power,
    "clamp": _Speller.clamp,
    "clamp_min": lambda s, a, least: s.clamp(a, least, None),
    "clamp_max": lambda s, a, most: s.clamp(a, None, most),
    "lt": lambda s, a, b: s.compare("less", a, b),
    "le": lambda s, a, b: s.compare("less_equal", a, b),
    "gt": lambda s, a, b: s.compare("less", b, a),
    "ge": lambda s, a, b: s.compare("less_equal", b, a),
    "eq": lambda s, a, b: s.compare("equal", a, b),
    "logical_and": _Speller.both,
    "bitwise_and": _Speller.both,
    "where": _Speller.where,
    "sum": lambda s, *arguments: s.reduce("sum", *arguments),
    "mean": lambda s, *arguments: s.reduce("mean", *arguments),
    "amax": lambda s, *arguments: s.reduce("amax", *arguments),
    "native_layer_norm": lambda s, x, shape, weight, bias, eps: s.operator_norm("layer", x, shape, eps, weight, bias),
    "_fused_rms_norm": lambda s, x, shape, weight, eps: s.operator_norm("rms", x, shape, eps, weight),
}


class Outline:
    """A writer that only notes which operations a value's own call takes, and which values they read."""

    def __init__(self, value: AtenTensor) -> None:
        """Raises `Declined`."""
        self.operations: list[tuple[str, torch.dtype]] = []
        self.inputs: list[AtenTensor] = []
        spell(value, self)

    def write(self, operation: str, dtype: torch.dtype, *inputs: Input) -> Term:
        self.operations.append((operation, dtype))
        return Term(0, dtype)

    def elements(self, value: AtenTensor) -> Term:
        self.inputs.append(value)
        return Term(0, value.probe.dtype)

    def rows(self, value: AtenTensor, ordered: bool) -> Term:
        return self.elements(value)

    parameter = elements

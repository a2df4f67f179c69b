"""Rewrites a program's steps in the interpreter's own operations (csrc/cpu/expressions.h)."""

from __future__ import annotations

import platform
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...errors import Declined
from ...program.operations import LARGEST_CODE
from ...program.program import FLOAT_DTYPES, HALF_DTYPES, Columns, Program, Step, dtype_name
from .tables import table

WIDE = torch.float32
STATISTICS = ("sum", "mean", "largest_magnitude", "moments")


@dataclass(eq=False)
class Expression:
    """Like a step. It is stored in its `dtype`, so a load is read where it lies, and widening needs no value."""

    operation: str
    inputs: tuple[Expression, ...]
    dtype: torch.dtype
    width: int
    shared: bool  # the same for all rows
    columns: Columns | None = None  # of a "load"
    number: int = 0  # of a "literal", a "constant" or a table; or which column of the "moments" a "part" is


def apply(operation: str, *inputs: Expression, dtype: torch.dtype = WIDE) -> Expression:
    width = 1 if operation in STATISTICS else max(each.width for each in inputs)
    return Expression(operation, inputs, dtype, width, all(each.shared for each in inputs))


def rounded(value: Expression, dtype: torch.dtype) -> Expression:
    return value if dtype in (WIDE, value.dtype) else apply("cast", value, dtype=dtype)


class Dag:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.literals: list[float] = []
        self.tables: list[torch.Tensor] = []
        self._moments: dict[tuple[int, ...], Expression] = {}
        self._values: list[Expression] = []
        for step in program.steps:
            self._values.append(self._value_of(step))

        first_statistic = len(program.inputs) + len(program.results)
        self.stores = [(self._values[index], columns) for index, columns in program.stores]
        self.stores += [
            (self._values[index], Columns(first_statistic + number, 0, 1))
            for number, index in enumerate(program.statistics)
        ]

    def _value_of(self, step: Step) -> Expression:
        if step.columns is not None:
            if step.dtype not in (*FLOAT_DTYPES, torch.int32):
                raise Declined(f"there are no CPU kernels for {dtype_name(step.dtype)} inputs")
            shared = self.program.inputs[step.columns.slot].shared
            return Expression("load", (), step.dtype, step.width, shared, step.columns)
        if step.constant is not None:
            return Expression("constant", (), WIDE, 1, True, number=step.constant)
        if not supports(step.operation, step.dtype):
            raise Declined(f"there is no CPU kernel for {step.operation} in {dtype_name(step.dtype)}")
        value = RULES[step.operation].rewrite(self, step, *(self._values[each] for each in step.inputs))
        if step.dtype != torch.bool:
            return rounded(value, step.dtype)
        if value.operation in ("less", "less_equal", "equal"):
            return value
        return apply("where", value, self.literal(1), self.literal(0))

    def literal(self, number: float) -> Expression:
        if number not in self.literals:
            self.literals.append(number)
        return Expression("literal", (), WIDE, 1, True, number=self.literals.index(number))

    def moment(self, step: Step, x: Expression, eps: Expression, part: int) -> Expression:
        if step.inputs not in self._moments:
            # Torch's arithmetic goes by the dtype in which it gets the rows, so here a widening cast counts.
            dtype = self.dtype_of_first(step)
            x = x if x.dtype == dtype else apply("cast", x, dtype=dtype)
            self._moments[step.inputs] = apply("moments", x, eps)
        moments = self._moments[step.inputs]
        return Expression("part", (moments,), WIDE, 1, moments.shared, number=part)

    def dtype_of_first(self, step: Step) -> torch.dtype:
        return self.program.steps[step.inputs[0]].dtype


class Rule(NamedTuple):
    rewrite: Callable[..., Expression]  # takes the DAG, the step and its inputs. The result is then rounded.
    dtypes: tuple[torch.dtype, ...] = FLOAT_DTYPES


def _itself(dag: Dag, step: Step, *inputs: Expression) -> Expression:
    return apply(step.operation, *inputs)


def _multiply(dag: Dag, step: Step, a: Expression, b: Expression) -> Expression:
    return apply("square", a) if a is b else apply("mul", a, b)


def _clamp(step: Step, x: Expression, low: Expression | None, high: Expression | None) -> Expression:
    x = x if low is None else apply("clamp_min", x, rounded(low, step.dtype))
    return x if high is None else apply("clamp_max", x, rounded(high, step.dtype))


def _leaky(dag: Dag, value: Expression, x: Expression, slope: Expression) -> Expression:
    return apply("where", apply("less", dag.literal(0), x), value, apply("mul", value, slope))


def _threshold_backward(dag: Dag, step: Step, grad: Expression, x: Expression, threshold: Expression) -> Expression:
    return apply("where", apply("less_equal", x, threshold), dag.literal(0), grad)


def _look_up(dag: Dag, step: Step, x: Expression) -> Expression:
    results = table(step.operation, step.dtype)
    assert results is not None
    dag.tables.append(results)
    return Expression("look_up", (rounded(x, step.dtype),), step.dtype, x.width, x.shared, number=len(dag.tables) - 1)


def _layer_norm(
    dag: Dag, step: Step, x: Expression, mean: Expression, rstd: Expression, eps: Expression, *given: Expression
) -> Expression:
    weight, bias = (*given, *map(dag.literal, (1, 0)[len(given) :]))
    if dag.dtype_of_first(step) == WIDE:
        standardised = apply("mul", apply("sub", x, mean), rstd)
    else:
        standardised = apply("multiply_add", x, rstd, apply("mul", apply("neg", rstd), mean))
    return apply("multiply_add", standardised, weight, bias)


_WITH_BOOL = (*FLOAT_DTYPES, torch.bool)
# The sign of a clamped zero has been compared with torch's on x86 only. Arm's vector maximum orders zeros otherwise.
_CLAMPED = FLOAT_DTYPES if platform.machine().lower() in ("x86_64", "amd64") else ()
# Not GELU, since whether torch hands it to oneDNN can change at any time. Not sqrt or hardswish: torch is as fast.
_LOOKED_UP = Rule(_look_up, HALF_DTYPES)

RULES = {
    "cast": Rule(lambda dag, step, x: x, _WITH_BOOL),
    "neg": Rule(_itself),
    "abs": Rule(_itself),
    "add": Rule(_itself, _WITH_BOOL),
    "sub": Rule(_itself),
    "mul": Rule(_multiply, _WITH_BOOL),
    "div": Rule(_itself),
    "less": Rule(_itself, _WITH_BOOL),
    "less_equal": Rule(_itself, _WITH_BOOL),
    "equal": Rule(_itself, _WITH_BOOL),
    "where": Rule(_itself, _WITH_BOOL),
    "quantise": Rule(lambda dag, step, x: x, tuple(LARGEST_CODE)),
    "sum": Rule(_itself, (WIDE,)),
    "mean": Rule(_itself, (WIDE,)),
    "largest_magnitude": Rule(_itself, (WIDE,)),
    "layer_mean": Rule(lambda dag, step, x, eps: dag.moment(step, x, eps, 0), (WIDE,)),
    "layer_rstd": Rule(lambda dag, step, x, eps: dag.moment(step, x, eps, 1), (WIDE,)),
    "layer_norm": Rule(_layer_norm),
    # No "sqrt": torch takes it from MKL, which does not always round correctly.
    "rsqrt": Rule(_itself, (WIDE,)),  # in 16 bits torch's scalar code rounds twice
    "reciprocal": Rule(lambda dag, step, x: apply("div", dag.literal(1), x)),
    "clamp_min": Rule(lambda dag, step, x, low: _clamp(step, x, low, None), _CLAMPED),
    "clamp_max": Rule(lambda dag, step, x, high: _clamp(step, x, None, high), _CLAMPED),
    "hardtanh": Rule(lambda dag, step, x, low, high: _clamp(step, x, low, high), _CLAMPED),
    "relu": Rule(lambda dag, step, x: apply("clamp_min", x, dag.literal(0)), _CLAMPED),
    "threshold_backward": Rule(_threshold_backward),
    "leaky_relu": Rule(lambda dag, step, x, slope: _leaky(dag, x, x, slope)),
    "leaky_relu_backward": Rule(lambda dag, step, grad, x, slope: _leaky(dag, grad, x, slope)),
    "exp": _LOOKED_UP,
    "expm1": _LOOKED_UP,
    "erf": _LOOKED_UP,
    "tanh": _LOOKED_UP,
    "sigmoid": _LOOKED_UP,
    "silu": _LOOKED_UP,
    "mish": _LOOKED_UP,
}


def supports(operation: str, dtype: torch.dtype) -> bool:
    rule = RULES.get(operation)
    if rule is None or dtype not in rule.dtypes:
        return False
    return rule is not _LOOKED_UP or table(operation, dtype) is not None

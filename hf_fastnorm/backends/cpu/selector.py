"""Covers a DAG of values with the extension's loops, in as few passes over a row as it can find.

A loop is named by what it computes: "mul:bfloat16(square:float32(float32),single)" takes a row of float32 and one
float32 for the whole row. Where no loop fits, inputs are first cast to float32, for which there always is one.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import NamedTuple

import torch

from ... import native
from ...program.program import dtype_name
from .expressions import STATISTICS, WIDE, Expression

COMMUTATIVE = ("add", "mul")
UNNESTED = ("load", "constant", "literal", "part", "look_up", *STATISTICS)


@cache
def loops() -> dict[str, int]:
    """Their addresses. The instruction set is torch's, since that decides where it fuses a multiply with an add."""
    found: dict[str, int] = native.extension.cpu_loops(torch.backends.cpu.get_cpu_capability())
    return found


@cache
def _is_in_a_loop(text: str) -> bool:
    return any(text in loop for loop in loops())


class Form(NamedTuple):
    """One way to compute a value, or to have it as an input."""

    text: str
    inputs: tuple[Expression, ...]
    cost: float  # in passes over a row, beside one for each value


class Selector:
    """Rewrites the DAG under `roots` as it goes."""

    def __init__(self, roots: list[Expression]) -> None:
        self._uses = Counter(roots)
        self._widened: dict[tuple[Expression, int], Expression] = {}
        self._seen: set[Expression] = set()
        for root in roots:
            self._count(root)
        for value in self._seen:
            self._fold_rounding(value)

    def form_of(self, value: Expression) -> Form:
        """The best loop. Its inputs are yet to be computed."""
        forms = [form for form in self._forms(value) if form.text in loops()]
        if forms:
            return min(forms, key=lambda form: form.cost)
        assert value.dtype != WIDE, f"no loop for {value.operation}"
        unrounded = Expression(value.operation, value.inputs, WIDE, value.width, value.shared)
        return Form(f"cast:{dtype_name(value.dtype)}(float32)", (unrounded,), 1)

    def _count(self, value: Expression) -> None:
        if value not in self._seen:
            self._seen.add(value)
            for each in value.inputs:
                self._uses[each] += 1
                self._count(each)

    def _fold_rounding(self, value: Expression) -> None:
        if value.operation == "cast" and (inner := value.inputs[0]).dtype == WIDE and self._nests(inner, value):
            value.operation, value.inputs = inner.operation, inner.inputs

    def _nests(self, inner: Expression, outer: Expression) -> bool:
        alike = (inner.width, inner.shared) == (loop_width(outer), outer.shared)
        return alike and self._uses[inner] == 1 and inner.operation not in UNNESTED

    def _forms(self, value: Expression) -> Iterator[Form]:
        choices = [self._input_forms(each, value) for each in value.inputs]
        if value.operation == "moments":
            choices[0] = [Form(dtype_name(value.inputs[0].dtype), value.inputs[:1], 0)]
            choices[1] = [Form("single", (self._widen(value.inputs[1], 1),), 0)]
        for order in (choices, choices[::-1]) if value.operation in COMMUTATIVE else (choices,):
            for parts in product(*order):
                text = f"{value.operation}:{dtype_name(value.dtype)}({','.join(part.text for part in parts)})"
                if _is_in_a_loop(text):
                    inputs = tuple(each for part in parts for each in part.inputs)
                    yield Form(text, inputs, sum(part.cost for part in parts))

    def _input_forms(self, value: Expression, user: Expression) -> list[Form]:
        width, forms = loop_width(user), []
        if value.width == 1:
            # In a loop of width 1, a value that differs from row to row is better read for many rows at once.
            cost = -0.1 if value.shared or width > 1 else 0.1
            forms.append(Form("single", (self._widen(value, 1),), cost))
        if value.width == width:
            forms.append(Form(dtype_name(value.dtype), (value,), 0))
        # The cast that spreads a single value over a row must not ask for that very row.
        if (value.width, value.dtype) != (width, WIDE) and (user.operation, user.dtype) != ("cast", WIDE):
            forms.append(Form("float32", (self._widen(value, width),), 0.2 if value.shared else 1))
        if self._nests(value, user):
            forms += [form._replace(cost=form.cost - 1) for form in self._forms(value)]
        return [form for form in forms if form.inputs != (user,)]

    def _widen(self, value: Expression, width: int) -> Expression:
        if (value.width, value.dtype) == (width, WIDE):
            return value
        return self._widened.setdefault((value, width), Expression("cast", (value,), WIDE, width, value.shared))


def loop_width(value: Expression) -> int:
    return value.inputs[0].width if value.operation in STATISTICS else value.width

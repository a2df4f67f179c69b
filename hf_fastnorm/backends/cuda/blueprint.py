"""From a task to all that its kernel's code depends on. Row counts fall into few classes, so there are few kernels."""

from __future__ import annotations

import math
from functools import cache
from itertools import product
from typing import NamedTuple

import torch

from ...errors import Declined
from ...program.program import HALF_DTYPES, Program
from ..interface import VECTOR_BYTES, Task
from .arguments import ArgumentLayout, layout_of
from .coverage import column_sum_of, may_race, measured, require_covered
from .order import MANY_ROWS, Order, order_of
from .printer import PAIRED, Blueprint
from .shapes import FEW_ELEMENTS, FEW_ROWS, Demands, demands_of, flat_shape, row_shape

MAX_ROWS = 2**31 - 1
NO_ORDER = Order(1, 1, 1)


class _Facts(NamedTuple):
    demands: Demands
    measured: tuple[str, int] | None
    stores_late: bool  # in place, its stores must wait for its last statistic, as those of a resident row do not
    paired_scalars: tuple[tuple[int, torch.dtype], ...]  # steps that a 16-bit step of this dtype applies to a whole row


def blueprint_of(task: Task) -> Blueprint | None:
    """None if the two jobs cannot share a kernel. Raises `Declined`."""
    facts = _facts(task.program, task.in_place)
    rows = sum(job.rows for job in task.jobs)
    if rows > MAX_ROWS or rows * facts.demands.width > MAX_ROWS << 7:
        raise Declined("there are more rows than one launch can take")
    narrow = frozenset(each for each in facts.paired_scalars if _is_narrow(task, *each))
    if facts.measured is None:
        few = rows * facts.demands.width <= FEW_ELEMENTS
        return _blueprint(task.program, facts, layout_of(task), NO_ORDER, few, True, narrow)

    operation, width = facts.measured
    has_order = operation not in ("largest_magnitude", "column_sum")
    orders = {order_of(operation, width, job.rows if has_order else MANY_ROWS, task.exact) for job in task.jobs}
    if len(orders) > 1 or (facts.demands.sums_columns and len(task.jobs) > 1):
        if task.in_place:  # the second launch may refuse its tensors, when the first has run
            raise Declined("in place, two jobs must fit one kernel")
        return None
    return _blueprint(task.program, facts, layout_of(task), orders.pop(), rows <= FEW_ROWS, task.exact, narrow)


def _is_narrow(task: Task, index: int, dtype: torch.dtype) -> bool:
    """Whether this scalar loses nothing in the dtype, as 0.5 does and 0.1 does not."""
    step = task.program.steps[index]
    if step.constant is None:
        return step.dtype == dtype
    return all(_is_exact(job.constants[step.constant], dtype) for job in task.jobs)


def _is_exact(number: float, dtype: torch.dtype) -> bool:
    limits = torch.finfo(dtype)
    spacing = max(2.0 ** (math.frexp(number)[1] - 1), limits.smallest_normal) * limits.eps
    return abs(number) <= limits.max and number % spacing == 0


@cache
def _facts(program: Program, in_place: bool) -> _Facts:
    require_covered(program, in_place)
    pairs = product((step.columns for step in program.steps if step.columns), program.stores)
    stores_late = in_place and any(may_race(program, loaded, store.columns) for loaded, store in pairs)
    paired = [
        step for step in program.steps if step.operation in PAIRED and step.dtype in HALF_DTYPES and step.width > 1
    ]
    scalars = tuple((each, step.dtype) for step in paired for each in step.inputs if program.steps[each].width == 1)
    return _Facts(demands_of(program), measured(program), stores_late, scalars)


@cache
def _blueprint(
    program: Program,
    facts: _Facts,
    layout: ArgumentLayout,
    order: Order,
    few: bool,
    exact: bool,
    narrow: frozenset[tuple[int, torch.dtype]],
) -> Blueprint:
    if facts.measured is None:
        return Blueprint(program, layout, flat_shape(facts.demands, few), order, 1, exact, narrow)
    wide = [each for each, slot in zip(layout.alignments, program.slots, strict=False) if slot.width > 1]
    aligned = min(wide, default=VECTOR_BYTES) >= facts.demands.vector
    shape = row_shape(facts.demands, order, few, aligned, layout.levels, may_hold=not facts.stores_late)
    if column_sum_of(program) and not shape.resident:
        raise Declined("the running sums do not fit in registers")
    return Blueprint(program, layout, shape, order, facts.measured[1], exact, narrow)

"""From a task to all that its kernel's code depends on. Row counts fall into few classes, so there are few kernels."""

from __future__ import annotations

from functools import cache
from itertools import product
from typing import NamedTuple

from ...errors import Declined
from ...program.program import Program
from ..interface import VECTOR_BYTES, Task
from .arguments import Layout, layout_of
from .coverage import column_sum_of, may_race, measured, require_covered
from .order import MANY_ROWS, Order, order_of
from .printer import Blueprint
from .shapes import FEW_ELEMENTS, FEW_ROWS, Demands, demands_of, flat_shape, row_shape

MOST_ROWS = 2**31 - 1
NO_ORDER = Order(1, 1, 1)


class _Facts(NamedTuple):
    demands: Demands
    measured: tuple[str, int] | None
    stores_late: bool  # in place, its stores must wait for its last statistic, as those of a resident row do not


def blueprint_of(task: Task) -> Blueprint | None:
    """None if the two jobs cannot share a kernel. Raises `Declined`."""
    facts = _facts(task.program, task.in_place)
    rows = sum(job.rows for job in task.jobs)
    if rows > MOST_ROWS or rows * facts.demands.width > MOST_ROWS << 7:
        raise Declined("there are more rows than one launch can take")
    if facts.measured is None:
        return _blueprint(
            task.program, facts, layout_of(task), NO_ORDER, rows * facts.demands.width <= FEW_ELEMENTS, True
        )

    operation, width = facts.measured
    has_order = operation not in ("largest_magnitude", "column_sum")
    orders = {order_of(operation, width, job.rows if has_order else MANY_ROWS, task.exact) for job in task.jobs}
    if len(orders) > 1 or (facts.demands.sums_columns and len(task.jobs) > 1):
        if task.in_place:  # the second launch may refuse its tensors, when the first has run
            raise Declined("in place, two jobs must fit one kernel")
        return None
    return _blueprint(task.program, facts, layout_of(task), orders.pop(), rows <= FEW_ROWS, task.exact)


@cache
def _facts(program: Program, in_place: bool) -> _Facts:
    require_covered(program, in_place)
    pairs = product((step.columns for step in program.steps if step.columns), program.stores)
    stores_late = in_place and any(may_race(program, loaded, store.columns) for loaded, store in pairs)
    return _Facts(demands_of(program), measured(program), stores_late)


@cache
def _blueprint(program: Program, facts: _Facts, layout: Layout, order: Order, few: bool, exact: bool) -> Blueprint:
    if facts.measured is None:
        return Blueprint(program, layout, flat_shape(facts.demands, few), order, 1, exact)
    wide = [each for each, slot in zip(layout.alignments, program.slots, strict=False) if slot.width > 1]
    aligned = min(wide, default=VECTOR_BYTES) >= facts.demands.vector
    shape = row_shape(facts.demands, order, few, aligned, layout.levels, may_hold=not facts.stores_late)
    if column_sum_of(program) and not shape.resident:
        raise Declined("the running sums do not fit in registers")
    return Blueprint(program, layout, shape, order, facts.measured[1], exact)

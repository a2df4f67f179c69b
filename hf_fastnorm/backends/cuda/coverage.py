"""Which programs have a CUDA kernel."""

from __future__ import annotations

import re
from functools import cache
from itertools import product

import torch

from ...errors import Declined
from ...program.operations import LARGEST_CODE, NORMS
from ...program.program import FLOAT_DTYPES, Columns, Program, Store, dtype_name
from . import nvrtc
from .order import MOMENTS
from .stages import STATISTICS, pass_of, sources

MAX_PASSES = 6  # each takes shared memory of its own


@cache
def _elementwise_operations() -> frozenset[str]:
    return frozenset(re.findall(r"^OPERATION\(\s*(\w+)", nvrtc.headers()["operations.cuh"], re.MULTILINE))


def supports(operation: str, dtype: torch.dtype) -> bool:
    if operation == "load":
        return dtype in (*FLOAT_DTYPES, torch.int32)
    if operation == "quantise":
        return dtype in LARGEST_CODE
    if operation in ("constant", "column_sum", *STATISTICS):
        return dtype == torch.float32
    return operation in _elementwise_operations() and dtype in (*FLOAT_DTYPES, torch.bool)


def require_covered(program: Program, in_place: bool) -> None:
    steps = program.steps
    for step in steps:
        if not supports(step.operation, step.dtype):
            raise Declined(f"there is no CUDA code for {step.operation} in {dtype_name(step.dtype)}")
        if any(steps[each].operation in ("quantise", "column_sum") for each in step.inputs):
            raise Declined("quantised values and column sums can only be stored")
    if any(slot.dtype == torch.bool for slot in program.results):
        raise Declined("a result holds truth values")
    if any(slot.width >= 2**31 for slot in program.slots):
        raise Declined("a row has more than 2^31 columns")
    if len({pass_of(program, index) for index in program.statistics}) > MAX_PASSES:
        raise Declined(f"there are more than {MAX_PASSES} statistics of a row")
    operations = {step.operation for step in steps}
    if operations & NORMS.keys() and not operations & MOMENTS:
        raise Declined("a norm's statistics are not found by the same kernel")
    if "column_sum" in operations:
        _require_one_column_sum(program)
    if in_place:
        _require_no_race(program)


def measured(program: Program) -> tuple[str, int] | None:
    """An operation and a width that fix how threads share a row. None if they need not meet at all."""
    reduced = [step for step in program.steps if step.operation in STATISTICS or step.operation == "column_sum"]
    ordered = [step for step in reduced if step.operation not in ("largest_magnitude", "column_sum")]
    kinds = {(step.operation in MOMENTS, program.steps[step.inputs[0]].width) for step in ordered}
    if len(kinds) > 1:
        raise Declined("the statistics of a row differ in their width or in the order of their sums")
    return next(((step.operation, program.steps[step.inputs[0]].width) for step in ordered or reduced), None)


def column_sum_of(program: Program) -> Store | None:
    return next((store for store in program.stores if program.steps[store.step].operation == "column_sum"), None)


def _require_one_column_sum(program: Program) -> None:
    (index, columns), *others = (each for each in program.stores if program.steps[each.step].operation == "column_sum")
    if others or not program.steps[index].width == columns.count == program.slots[columns.slot].width:
        raise Declined("a column sum is not the whole of one result")
    if any(program.steps[each].operation not in ("sum", "mean") for each in program.statistics):
        raise Declined("a column sum goes only with sums of the row")


def _require_no_race(program: Program) -> None:
    """In place, no thread may store a column that another has yet to load.

    Threads meet at each statistic, and where there could be a race all stores wait for the last (blueprint.py).
    So the loads that only feed statistics are safe.
    """
    late = sources(program, (store.step for store in program.stores))
    for (index, step), (_, stored) in product(enumerate(program.steps), program.stores):
        if step.columns and (index in late or step.width == 1) and may_race(program, step.columns, stored):
            raise Declined("in place, this kernel would overwrite columns that it still needs")


def may_race(program: Program, loaded: Columns, stored: Columns) -> bool:
    """Whether the two can be the same memory without being the same thread's."""
    source, target = program.slots[loaded.slot], program.slots[stored.slot]
    if (source.width, source.dtype.itemsize, source.shared) != (target.width, target.dtype.itemsize, target.shared):
        return False
    if loaded[1:] == stored[1:] and loaded.count > 1:
        return False
    if all(slot.width == 1 for slot in program.slots):  # one thread for each row
        return False
    return not set(range(source.width)[loaded.slice]).isdisjoint(range(target.width)[stored.slice])

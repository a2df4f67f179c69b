"""Lays a program over real tensors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch

from ..backends.interface import MAX_CONSTANTS, MAX_LEVELS, MAX_SLOTS, Job, Operand, Task
from ..errors import Declined
from ..program.aten_calls import AtenTensor
from ..program.lower import Lowered
from ..program.probes import Scale


class Placed(NamedTuple):
    """The real tensor for a value of a decomposition."""

    index: int  # type: ignore[assignment]  # among the launch's tensors
    strides: tuple[int, ...]
    aligned: bool = True


def task_of(
    lowered: Lowered, placed: Mapping[AtenTensor, Placed], scale: Scale, device: torch.device, exact: bool
) -> Task:
    """Raises `Declined`."""
    if exact and lowered.unknown_order:
        raise Declined(lowered.unknown_order)
    program = lowered.program
    if len(program.slots) > MAX_SLOTS or len(lowered.constants) > MAX_CONSTANTS:
        raise Declined("it has more tensors or numbers than a kernel takes")
    tensors = [placed[view.value] for view in lowered.views]
    by_dim = [view.row_strides(tensor.strides) for view, tensor in zip(lowered.views, tensors, strict=True)]

    # Dimensions that every tensor steps through evenly make one level.
    levels: list[int] = []
    by_level: list[list[int]] = []
    for dim in lowered.order:
        size, strides = scale.grow(lowered.rows[dim]), [each[dim] for each in by_dim]
        if levels and by_level[-1] == [size * stride for stride in strides]:
            size *= levels.pop()
            by_level.pop()
        levels.append(size)
        by_level.append(strides)
    if len(levels) > MAX_LEVELS:
        raise Declined(f"the rows are scattered over more than {MAX_LEVELS} dimensions: call .contiguous() first")

    strides_by_slot = zip(*by_level, strict=True) if levels else [(0,)] * len(tensors)
    operands = tuple(
        [
            Operand(tensor.index, view.offset(tensor.strides), strides, tensor.strides[-1] if slot.width > 1 else 1)
            for slot, view, tensor, strides in zip(program.slots, lowered.views, tensors, strides_by_slot, strict=False)
        ]
    )
    aligned = all(tensor.aligned or slot.width == 1 for tensor, slot in zip(tensors, program.slots, strict=False))
    constants = tuple(map(scale.numbers.get, lowered.constants, lowered.constants))
    task = Task(program, (Job(tuple(levels) or (1,), operands, constants),), device, aligned, exact)
    if exact and lowered.sums_given_memory:
        _require_known_order(task)
    return task


def _require_known_order(task: Task) -> None:
    """Where eager on a GPU reads the caller's memory rather than a result of its own, the address picks its order."""
    program = task.program
    for step in (program.steps[index] for index in program.statistics):
        width = program.steps[step.inputs[0]].width
        if step.operation in ("sum", "mean") and width >= 128:
            rows = (each for each, slot in zip(task.jobs[0].operands, program.inputs, strict=False) if slot.width > 1)
            if width % 4 or not task.aligned or any(n % 4 for each in rows for n in (each.offset, *each.row_strides)):
                raise Declined("on a GPU this sum needs aligned rows whose width is a multiple of 4")
        elif step.operation not in ("sum", "mean") and width % 4 == 0 and not task.aligned:
            raise Declined("a tensor does not start on a 16-byte boundary: call .clone() on it first")

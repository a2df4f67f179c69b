"""Holds a kernel against its program's evaluation in PyTorch, on seeded data, before its first use."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..bits import same_bits
from ..errors import Mismatch
from ..isolation import isolated
from ..program.evaluate import evaluate
from ..program.program import Slot, dtype_name
from .interface import VECTOR_BYTES, Job, Kernel, Operand, Task

# A wrong order changes about a quarter of all sums, so this many rows miss it once in 10^8 checks.
CHECKED_ROWS = 64
# Where activations change their formula, and so where versions of torch have differed.
EDGES = (0.0, -0.0, 1.0, -1.0, 3.0, -3.0, 6.0, 20.0, -20.0, 100.0, -100.0)
NOT_FINITE = (math.inf, -math.inf, math.nan)

_verdicts: dict[tuple[Kernel, tuple[int, ...]], bool] = {}


def require_equal(kernel: Kernel, task: Task) -> None:
    # Eager picks the order of a sum by the row count's power of two.
    ordered = task.exact and task.program.statistics
    rows = tuple(min(1 << (job.rows.bit_length() - 1), CHECKED_ROWS) if ordered else CHECKED_ROWS for job in task.jobs)
    if (kernel, rows) not in _verdicts:
        with isolated(task.device):
            _verdicts[kernel, rows] = _agrees(kernel, task, rows)
    if not _verdicts[kernel, rows]:
        widest = max(task.program.inputs, key=lambda slot: slot.width)
        advice = '; numerics="batch_invariant" keeps the speed without that promise' if ordered else ""
        raise Mismatch(
            f"a kernel for {dtype_name(widest.dtype)} at width {widest.width} failed the self-check against "
            f"torch {torch.__version__}{advice}"
        )


def _agrees(kernel: Kernel, task: Task, rows: tuple[int, ...]) -> bool:
    program, slots = task.program, task.program.slots
    jobs = [
        Job((count,), _plain_operands(slots, number * len(slots)), job.constants)
        for number, (job, count) in enumerate(zip(task.jobs, rows, strict=True))
    ]
    launch = kernel.bind(jobs)
    generator = torch.Generator().manual_seed(0)
    reduces = program.statistics or any(step.operation == "column_sum" for step in program.steps)
    edges = EDGES if reduces else EDGES + NOT_FINITE  # one of those would hide all other terms of a sum
    data = [_seeded(slot, edges, generator).to(task.device) for slot in program.inputs]

    actual: list[list[Tensor]] = []
    expected: list[list[Tensor]] = []
    for first in range(0, CHECKED_ROWS, min(rows)):
        tensors: list[Tensor] = []
        for job in jobs:
            start = min(first, CHECKED_ROWS - job.rows)
            inputs = [_on_boundary(each if len(each) == 1 else each[start : start + job.rows]) for each in data]
            expected.append(evaluate(program, inputs, job.constants, job.rows))
            actual.append([torch.zeros_like(each) for each in expected[-1]])
            tensors += inputs + actual[-1]
        if not launch(*tensors):
            return False

    compare = same_bits if task.exact or not program.statistics else _close
    by_slot = zip(zip(*actual, strict=True), zip(*expected, strict=True), strict=True)
    return all(compare(torch.cat(ours), torch.cat(theirs)) for ours, theirs in by_slot)


def _plain_operands(slots: tuple[Slot, ...], first_tensor: int) -> tuple[Operand, ...]:
    return tuple(
        Operand(first_tensor + index, 0, (0 if slot.shared else slot.width,), 1) for index, slot in enumerate(slots)
    )


def _on_boundary(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.data_ptr() % VECTOR_BYTES else tensor


def _seeded(slot: Slot, edges: tuple[float, ...], generator: torch.Generator) -> Tensor:
    shape = (1 if slot.shared else CHECKED_ROWS, slot.width)
    values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    if slot.width == 1:  # a scale or a saved statistic
        values = values.abs() / 16 + 0.01
    elif not slot.shared:
        # Spread over several binades, or the squares of half-precision values would add up without rounding.
        values = (values * values.abs() + 0.25) * (1 if slot.dtype.is_floating_point else 100)
        values[::3, -8:] *= 16  # the last columns take a path of their own, which must weigh enough to show
        if slot.dtype.is_floating_point:
            values[1 : 1 + len(edges), :2] = torch.tensor(edges, dtype=torch.float32, device="cpu")[:, None]
    return values.to(slot.dtype)


def _close(actual: Tensor, expected: Tensor) -> bool:
    """For the batch-invariant order, which may differ from eager's by a rounding or two."""
    roundings = 4 * max(torch.finfo(expected.dtype).eps, 1e-3) if expected.is_floating_point() else 0.01
    actual, expected = (each.float().nan_to_num(0.0, 0.0, 0.0) for each in (actual, expected))
    return bool(((actual - expected).abs() <= roundings * expected.abs().max()).all())

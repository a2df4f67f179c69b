"""Holds a kernel against its program's evaluation in PyTorch, on seeded data, before its first use."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..bits import same_bits
from ..errors import Mismatch
from ..isolation import isolated
from ..program.evaluate import evaluate
from ..program.operations import STATISTICS
from ..program.program import Program, Slot, dtype_name
from .interface import VECTOR_BYTES, Job, Kernel, Operand, Task

# Enough for a wrong order, which changes many of these rows. Faults that show seldom are left to stepcheck.py.
CHECKED_ROWS = 64
# Where activations change their formula, and so where versions of torch have differed.
EDGES = (0.0, -0.0, 1.0, -1.0, 3.0, -3.0, 6.0, 20.0, -20.0, 100.0, -100.0)
NOT_FINITE = (math.inf, -math.inf, math.nan)
ORDERED = STATISTICS.keys() - {"largest_magnitude"}  # the statistics whose bits depend on an order of summing
ADVICE = '; numerics="batch_invariant" keeps the speed without that promise'

_verdicts: dict[tuple[Kernel, tuple[int, ...]], bool] = {}


def require_equal(kernel: Kernel, task: Task) -> None:
    # Eager picks the order of a sum by the row count's power of two.
    ordered = task.exact and task.program.statistics
    rows = tuple(min(1 << (job.rows.bit_length() - 1), CHECKED_ROWS) if ordered else CHECKED_ROWS for job in task.jobs)
    if (kernel, rows) not in _verdicts:
        with isolated(task.device):
            _verdicts[kernel, rows] = agrees(kernel, task, rows, torch.Generator().manual_seed(0))
    if not _verdicts[kernel, rows]:
        widest = max(task.program.inputs, key=lambda slot: slot.width)
        raise Mismatch(
            f"a kernel for {dtype_name(widest.dtype)} at width {widest.width} failed the self-check against "
            f"torch {torch.__version__}{ADVICE if ordered else ''}"
        )


def agrees(kernel: Kernel, task: Task, rows: tuple[int, ...], generator: torch.Generator) -> bool:
    """Launches with so many rows in each job, until at least CHECKED_ROWS have gone through."""
    total = max(CHECKED_ROWS, *rows)
    program, slots = task.program, task.program.slots
    jobs = [
        Job((count,), plain_operands(slots, number * len(slots)), job.constants)
        for number, (job, count) in enumerate(zip(task.jobs, rows, strict=True))
    ]
    launch = kernel.bind(jobs)
    edges = EDGES if _sums(program) else EDGES + NOT_FINITE  # one of those would hide all other terms of a sum
    data = [_seeded(slot, total, edges, generator).to(task.device) for slot in program.inputs]

    actual: list[list[Tensor]] = []
    expected: list[list[Tensor]] = []
    for first in range(0, total, min(rows)):
        tensors: list[Tensor] = []
        for job in jobs:
            start = min(first, total - job.rows)
            inputs = [_on_boundary(each if len(each) == 1 else each[start : start + job.rows]) for each in data]
            expected.append(evaluate(program, inputs, job.constants, job.rows))
            actual.append([torch.zeros_like(each) for each in expected[-1]])
            tensors += inputs + actual[-1]
        if not launch(*tensors):
            return False

    compare = same_bits if task.exact or not program.statistics else _close
    by_slot = zip(zip(*actual, strict=True), zip(*expected, strict=True), strict=True)
    return all(compare(torch.cat(ours), torch.cat(theirs)) for ours, theirs in by_slot)


def _sums(program: Program) -> bool:
    return any(step.operation in ORDERED or step.operation == "column_sum" for step in program.steps)


def plain_operands(slots: tuple[Slot, ...], first_tensor: int) -> tuple[Operand, ...]:
    return tuple(
        Operand(first_tensor + index, 0, (0 if slot.shared else slot.width,), 1) for index, slot in enumerate(slots)
    )


def _on_boundary(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.data_ptr() % VECTOR_BYTES else tensor


def _seeded(slot: Slot, rows: int, edges: tuple[float, ...], generator: torch.Generator) -> Tensor:
    values = torch.randn(1 if slot.shared else rows, slot.width, generator=generator, dtype=torch.float32, device="cpu")
    if slot.width == 1:  # a scale or a saved statistic
        values = values.abs() / 16 + 0.01
    elif not slot.shared:
        _expose_roundings(values, generator)
        if slot.dtype.is_floating_point:
            values[: 4 * len(edges) : 4, :2] = torch.tensor(edges, dtype=torch.float32, device="cpu")[:, None]
        else:
            values *= 100
    return values.to(slot.dtype)


def _expose_roundings(values: Tensor, generator: torch.Generator) -> None:
    """Reshapes normal values so that the roundings inside a row's sum reach its result. Four kinds of row alternate."""
    offset, cancelling, towering, heavy_ends = (values[kind::4] for kind in range(4))
    # Spread over many binades, or half-precision values would add up without rounding.
    values *= values.abs()
    offset += 0.25
    # What is left of a sum that cancels is mostly its rounding errors.
    cancelling *= torch.empty_like(cancelling).uniform_(-16, 3, generator=generator).exp2()
    cancelling[:, 0] -= cancelling.sum(1)
    # Where one value towers over the rest, each addition on its way rounds at the last bit of the result.
    columns = torch.randint(values.shape[1], (len(towering), 1), generator=generator, device="cpu")
    columns[0] = values.shape[1] - 1
    towering.scatter_(1, columns, values.new_empty(columns.shape).uniform_(128, 256, generator=generator)).div_(4)
    # The first and the last columns take paths of their own, which must weigh enough to show.
    heavy_ends[:, 8:-8] /= 16


def _close(actual: Tensor, expected: Tensor) -> bool:
    """For the batch-invariant order, which may differ from eager's by a rounding or two."""
    roundings = 4 * max(torch.finfo(expected.dtype).eps, 1e-3) if expected.is_floating_point() else 0.01
    actual, expected = (each.float().nan_to_num(0.0, 0.0, 0.0) for each in (actual, expected))
    return bool(((actual - expected).abs() <= roundings * expected.abs().max()).all())
